"""allot run --report."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.admin import Terminal, refusal
from support.harness import ALLOT, wait_until

REPORT = [ALLOT, "run", "--report", "--ranks", 1, "--"]

LAUNCHER = """
import os, subprocess, sys
work = ["import time\\nwhile time.process_time() < 1.5: pass", "import time; time.sleep(1.5)"]
job = {**os.environ, "LOCAL_WORLD_SIZE": "2"}
ranks = [
    subprocess.Popen([sys.executable, "-c", code], env={**job, "LOCAL_RANK": str(rank)})
    for rank, code in enumerate(work)
]
for rank in ranks:
    rank.wait()
"""

# Prints each signal's number as it comes, and ends on SIGTERM.
ECHO_SIGNALS = """
import signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print("got", int(number), flush=True)
"""


def rows(report):
    lines = report.split("MORE THREADS?\n")[1].split("\n\n")[0].splitlines()
    names = ["rank", "pid", "budget", "threads", "cpu", "use", "wait", "loan", "busy", "verdict"]
    return [dict(zip(names, line.split(maxsplit=9))) for line in lines]


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def sockets_of(pid):
    return sum(fd.is_socket() for fd in Path(f"/proc/{pid}/fd").iterdir())


def start_reported(bed, *command):
    return bed.start(*REPORT, *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_reports_each_rank(live):
    live.join(name="stranger")
    result = live.run(
        ALLOT, "run", "--report", "--ranks", 2, "--threads", 1, "--", sys.executable, "-c", LAUNCHER
    )
    busy, idle = rows(result.stderr)
    assert (result.returncode, result.stdout, busy["rank"], idle["rank"]) == (0, "", "0", "1")
    assert float(busy["cpu"]) >= 0.5 and float(idle["cpu"]) <= 0.3
    assert busy["verdict"] in ("likely", "no, CPUs short")  # the latter where other work takes the CPUs
    assert idle["verdict"] == "no, threads idle"
    assert max(map(len, result.stderr.splitlines())) <= 80


def test_even_the_shortest_job_has_its_row_and_its_exit_status(node):
    result = node.run(*REPORT, "sh", "-c", "echo $$ $OMP_NUM_THREADS; exit 7")
    (row,) = rows(result.stderr)
    assert (result.returncode, result.stdout) == (7, f"{row['pid']} {row['threads']}\n")


def test_without_a_daemon_it_reports_the_total(bed):
    result = bed.run(*REPORT, sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass")
    assert result.returncode == 0 and "no daemon followed the job" in result.stderr
    assert float(re.search(r"used ([\d.]+) s", result.stderr)[1]) >= 0.2


def test_follows_the_job_across_a_daemon_restart(live):
    job = live.start(
        *REPORT, "sh", "-c", "echo $$; read line", **dict.fromkeys(["stdin", "stdout", "stderr"], -1)
    )
    pid = int(job.stdout.readline())
    wait_until(lambda: live.member(pid))
    connected = sockets_of(job.pid)
    live.kill(live.daemon)
    wait_until(lambda: sockets_of(job.pid) < connected)
    live.start_daemon()
    wait_until(lambda: sockets_of(job.pid) == connected)
    errors = job.communicate("\n", timeout=20)[1]
    assert job.returncode == 0 and [row["pid"] for row in rows(errors)] == [str(pid)]


def test_a_missing_command_gets_no_report(node):
    assert refusal(node, *REPORT[1:], "no-such-command")[0] == 127


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_dies_as_the_command_did(node, number):
    result = node.run(*REPORT, "sh", "-c", f"kill -{int(number)} $$")
    assert result.returncode == -number and len(rows(result.stderr)) == 1


def test_the_command_inherits_what_it_would_without_a_report(node):
    def odd_signals():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})

    for command in (["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        plain, reported = (node.run(*start, *command, preexec_fn=odd_signals) for start in ([], REPORT))
        assert (reported.returncode, reported.stdout) == (0, plain.stdout)


def test_forwards_signals(node):
    job = start_reported(node, sys.executable, "-c", ECHO_SIGNALS)
    job.stdout.readline()
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGRTMIN):
        job.send_signal(number)
        assert job.stdout.readline() == f"got {int(number)}\n"
    job.terminate()
    assert job.wait(20) == 0


def test_a_signal_to_the_whole_group_reaches_the_command_once(node):
    job = start_reported(node, sys.executable, "-c", ECHO_SIGNALS)
    job.stdout.readline()
    for _ in range(3):
        # Real-time signals queue, so a second delivery cannot merge with the first.
        os.killpg(job.pid, signal.SIGRTMIN)
        assert job.stdout.readline() == f"got {int(signal.SIGRTMIN)}\n"
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == f"got {int(signal.SIGUSR1)}\n"
    job.terminate()
    assert (job.stdout.read(), job.wait(20)) == ("", 0)


@pytest.mark.parametrize(("trap", "expected"), [("-", "Stopped"), ("''", "read on")])
def test_control_z_stops_the_job_only_if_it_stops_the_command(node, trap, expected):
    command = shlex.join(
        map(str, [*REPORT, "sh", "-c", f"trap {trap} TSTP; echo re''ady; read x; echo read $x"])
    )
    with Terminal(node, ["bash", "--norc"], width=200) as terminal:
        terminal.tmux("send-keys", command, "Enter")
        terminal.wait_for("ready")
        terminal.tmux("send-keys", "C-z", "on", "Enter")
        assert ("Stopped" in terminal.wait_for(expected)) == (expected == "Stopped")


@pytest.mark.skipif(os.geteuid() != 0, reason="a PID namespace needs root")
def test_report_and_explain_work_in_a_pid_namespace(node):
    inside = ["unshare", "--pid", "--fork", "--mount-proc"]
    if node.run(*inside, "true").returncode:
        pytest.skip("this machine allows no PID namespace")
    result = node.run(*inside, *REPORT, "sh", "-c", "allot explain --json $$")
    assert json.loads(result.stdout)["joined"] and len(rows(result.stderr)) == 1


def test_control_c_reaches_the_command_once(node):
    with Terminal(node, [*REPORT, sys.executable, "-c", ECHO_SIGNALS]) as terminal:
        terminal.wait_for("ready")
        parent = int(terminal.fact("pane_pid"))
        # While the parent is stopped, a second delivery cannot merge with the first.
        os.kill(parent, signal.SIGSTOP)
        terminal.tmux("send-keys", "C-c")
        terminal.wait_for("got 2")
        os.kill(parent, signal.SIGCONT)
        os.kill(parent, signal.SIGRTMIN)
        assert terminal.wait_for(f"got {int(signal.SIGRTMIN)}").count("got 2") == 1


def test_killing_the_parent_kills_the_command(node):
    job = start_reported(node, "sh", "-c", "echo $$; exec sleep 1000")
    pid = int(job.stdout.readline())
    job.kill()
    wait_until(lambda: state_of(pid) == "Z")


def test_the_parent_does_not_hold_the_commands_output_open(node):
    job = start_reported(node, "sh", "-c", "echo done; exec sleep 30 >&-")
    assert job.stdout.read() == "done\n" and job.poll() is None
