"""What `allot run` adds to a command, and what the daemon and helpers cost while jobs run."""

import os
import shutil
import time
from pathlib import Path
from statistics import median

from support.harness import ALLOT, Bed, wait_until

from common import column, cpu_seconds, paired, show

TRUE, ENV = shutil.which("true"), shutil.which("env")


def milliseconds(bed, *command):
    time.sleep(0.003)
    start = time.perf_counter()
    os.waitpid(os.posix_spawn(command[0], command, bed.environment), 0)
    return (time.perf_counter() - start) * 1000


def helpers_of(bed):
    def is_helper(process):
        try:
            named = (process / "comm").read_text() == "allot-helper\n"
            return named and bytes(bed.socket) in (process / "environ").read_bytes()
        except OSError:
            return False

    return [process.name for process in Path("/proc").glob("[0-9]*") if is_helper(process)]


def wakeups(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[2])


with Bed() as bed:
    bed.start_daemon()
    commands = [(ALLOT, "run", "--", TRUE), (ENV, TRUE), (ENV, TRUE), (TRUE,)]
    rows = [[milliseconds(bed, *command) for command in commands] for _ in range(200)]
    added = median((run - bare) / env for run, env, _, bare in rows)
    run, env = median(column(rows, 0)), median(column(rows, 1))
    figure = f"{run:.2f} ms; adds {added:.2f} times the {env:.2f} ms of env true"
    show("allot run -- true", f"{figure} (control {paired(rows, 2, 1):.2f})", "under 3 times", added < 3)

    wait_until(lambda: not bed.members())
    time.sleep(0.5)
    before = wakeups(bed.daemon.pid)
    time.sleep(2)
    woken = wakeups(bed.daemon.pid) - before
    show("daemon without members", f"{woken} wake-ups in 2 s", "none", woken == 0)

    for _ in range(64):
        bed.start(ALLOT, "run", "--", "sleep", "infinity")
    wait_until(lambda: len(bed.members()) == 64 and len(helpers_of(bed)) == 64)
    time.sleep(10)
    pids = [bed.daemon.pid, *helpers_of(bed)]
    before = sum(map(cpu_seconds, pids))
    time.sleep(4)
    percent = (sum(map(cpu_seconds, pids)) - before) / 4 * 100
    show("daemon and helpers, 64 steady members", f"{percent:.2f}% of one CPU", "under 2%", percent < 2)
