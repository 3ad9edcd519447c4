"""The daemon that `allot run` starts for a user where the node has none."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import struct
from pathlib import Path
from subprocess import PIPE

import pytest
from support.harness import PREFIX, Connection, is_running, wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or os.path.exists("/run/allot"),
    reason="needs root, to act as a user who has no daemon, and a node without a system daemon",
)


class Account:
    """A user of this test's alone, with a copy of the programs that they can reach."""

    def __init__(self, bed):
        self.bed = bed
        self.uid = 100_000 + os.getpid()
        self.directory = Path(f"/dev/shm/allot-{self.uid}")
        for part in ("bin", "libexec"):
            shutil.copytree(PREFIX / part, bed.directory / part)

    def start(self, script, env=None, **options):
        env = {"ALLOT_SOCKET": None, "PATH": f"{self.bed.directory}/bin:/usr/bin:/bin", **(env or {})}
        return self.bed.start("sh", "-c", script, env=env, user=self.uid, cwd="/", **options)

    def ask(self):
        """The daemon's pid and its Status, or None if none answers."""
        for path in self.directory.glob("*.sock"):
            with contextlib.suppress(OSError, EOFError), Connection(path) as connection:
                peer = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                return struct.unpack("3i", peer)[0], connection.call("Status")
        return None

    def daemon_of(self, *jobs):
        def listing():
            pid, status = self.ask() or (None, {"members": []})
            return {member["pid"] for member in status["members"]} == {job.pid for job in jobs} and pid

        return wait_until(listing)


@pytest.fixture
def account(bed):
    made = Account(bed)
    yield made
    for process in bed.processes:
        bed.kill(process)
    if answer := made.ask():
        os.kill(answer[0], signal.SIGTERM)
        wait_until(lambda: not is_running(answer[0]))
    shutil.rmtree(made.directory, ignore_errors=True)


JOB = "exec allot run -- sleep infinity"


def test_racing_launches_start_one_daemon_with_or_without_a_runtime_directory(account):
    runtime = account.bed.directory / "runtime"
    runtime.mkdir(0o700)
    shutil.chown(runtime, account.uid)
    envs = [{"XDG_RUNTIME_DIR": each, "HWLOC_SYNTHETIC": "core:1001 pu:1"} for each in [runtime, None] * 8]
    jobs = [account.start(f"read go; {JOB}", env=env, stdin=PIPE) for env in envs]
    for job in jobs:
        job.stdin.close()
    daemon = account.daemon_of(*jobs)
    assert account.ask()[1]["node"]["processors"] == os.cpu_count()
    assert account.directory.stat().st_mode & 0o777 == 0o700
    assert b"--idle-exit" in Path(f"/proc/{daemon}/cmdline").read_bytes()


def test_it_sheds_the_affinity_policy_and_soft_limits_of_the_job_that_starts_it(account):
    daemon = account.daemon_of(
        account.start("ulimit -St 5; exec taskset -c 0 chrt -b 0 allot run -- sleep infinity")
    )
    assert os.sched_getaffinity(daemon) >= os.sched_getaffinity(0)
    assert os.sched_getscheduler(daemon) == os.SCHED_OTHER
    assert "unlimited" in Path(f"/proc/{daemon}/limits").read_text().splitlines()[1].split()[3]


@pytest.mark.parametrize("handicap", ["renice -n 19 $$ >/dev/null", "chrt -ip 0 $$", "ulimit -n 64"])
def test_one_that_cannot_shed_them_is_replaced_by_the_next_launch(account, handicap):
    held_back = account.start(f"{handicap}; {JOB}")
    first = account.daemon_of(held_back)
    second = account.daemon_of(held_back, account.start(JOB))
    assert second != first
    assert os.getpriority(os.PRIO_PROCESS, second) <= max(os.getpriority(os.PRIO_PROCESS, 0), 0)
    files = next(
        line for line in Path(f"/proc/{second}/limits").read_text().splitlines() if "open files" in line
    )
    assert int(files.split()[3]) >= min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 19)


@pytest.mark.parametrize("loss", ["killed", "deleted"])
def test_a_running_job_gets_another(account, loss):
    job = account.start(JOB)
    first = account.daemon_of(job)
    os.kill(first, signal.SIGKILL) if loss == "killed" else shutil.rmtree(account.directory)
    wait_until(lambda: not is_running(first))
    assert account.daemon_of(job) != first
