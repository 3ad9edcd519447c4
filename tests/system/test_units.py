"""The installed units, the daemon's side of systemd's protocols, and the packaging's scripts.

tests/guest runs them under the real systemd and Slurm.
"""

import os
import re
import signal
import socket

import pytest
from support import topology
from support.harness import ALLOTD, PREFIX, wait_until

SYSTEM_UNITS = PREFIX / "lib/systemd/system"
USER_UNITS = PREFIX / "lib/systemd/user"
PROLOG = PREFIX / "share/allot/slurm/task-prolog"


def succeeds(bed, *command, **options):
    done = bed.run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(("manager", "units"), [("--system", SYSTEM_UNITS), ("--user", USER_UNITS)])
def test_units_are_valid_and_name_installed_man_pages(bed, manager, units):
    environment = {"XDG_RUNTIME_DIR": bed.directory, "MANPATH": PREFIX / "share/man"}
    command = ("systemd-analyze", manager, "verify", "--recursive-errors=no", *units.iterdir())
    assert succeeds(bed, *command, env=environment).stderr == ""


@pytest.mark.parametrize("unit", ["allotd.service", "allot-metrics.service"])
def test_exposure_is_at_most_1_5(bed, unit):
    succeeds(bed, "systemd-analyze", "security", "--offline=true", "--threshold=15", SYSTEM_UNITS / unit)


def test_the_daemon_serves_a_passed_socket_and_leaves_it_in_place(bed):
    activator = bed.start("systemd-socket-activate", "--listen", bed.socket, ALLOTD, "--config", os.devnull)
    wait_until(lambda: listening(bed.socket))
    assert bed.call("Status")["ledger"] == str(bed.socket)
    activator.terminate()
    assert activator.wait(20) == 0 and bed.socket.is_socket()


def listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def test_the_daemon_notifies_systemd(bed):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(bed.directory / "notify"))
        manager.settimeout(20)
        unread = []

        def expect(pattern):
            """Reads on to the next assignment that matches."""

            def matches():
                unread.extend([] if unread else manager.recv(4096).decode().splitlines())
                return re.fullmatch(pattern, unread.pop(0))

            wait_until(matches)

        bed.environment.update(NOTIFY_SOCKET=manager.getsockname(), WATCHDOG_USEC="200000")
        bed.start_daemon()
        expect("READY=1")
        expect("WATCHDOG=1")
        bed.join(ranks=2)
        expect("STATUS=Members: 2,.*")
        bed.daemon.send_signal(signal.SIGHUP)
        expect("RELOADING=1")
        expect("READY=1")
        bed.daemon.terminate()
        expect("STOPPING=1")
        assert bed.daemon.wait(20) == 0


def test_the_default_config_shows_valid_settings_and_sets_none(bed):
    default = (PREFIX / "share/allot/allot.conf").read_text()
    node = topology.write(bed.directory / "node.xml")
    settings = bed.start_daemon(node, config=default).call("Status")["node"]
    assert (settings["divisor"], settings["reserved"], settings["lending"]) == (2, "", True)
    bed.stop_daemon()
    assert (
        bed.start_daemon(node, config=re.sub(r"(?m)^#(?=\w)", "", default)).call("Status")["node"]["reserved"]
        == "0-3"
    )


def test_the_prolog_prints_what_slurm_reads_and_the_budget_is_the_tasks(node):
    task = node.start("sleep", "infinity")
    environment = {"SLURM_TASK_PID": task.pid, "CUDA_VISIBLE_DEVICES": 3, "PATH": "/nonexistent"}
    lines = succeeds(node, PROLOG, env=environment).stdout.splitlines()
    assert "export OMP_NUM_THREADS=6" in lines and all(
        re.fullmatch(r"export \w+=[\w/.-]+|unset \w+", line) for line in lines
    )
    assert node.member(task.pid)["devices"] == [topology.address(3)]
    node.kill(task)
    wait_until(lambda: not node.members())


def test_the_prolog_is_silent_when_disabled(node):
    environment = {"ALLOT_DISABLE": 1, "SLURM_TASK_PID": os.getpid()}
    assert succeeds(node, PROLOG, env=environment).stdout == ""
    assert node.members() == []


@pytest.mark.parametrize(("task", "speaks"), [(0, True), (1, False)])
def test_the_prolog_has_slurm_print_the_first_tasks_warnings(node, task, speaks):
    pid = node.start("sleep", "infinity").pid
    environment = {"SLURM_TASK_PID": pid, "SLURM_LOCALID": task, "OMP_NUM_THREADS": "many"}
    lines = succeeds(node, PROLOG, env=environment).stdout.splitlines()
    assert ("print allot: ignoring OMP_NUM_THREADS=many, which is not a thread count" in lines) == speaks


@pytest.mark.parametrize(
    ("python_path", "is_set"), [("/mine", True), ("/long" * 1000, False)], ids=["short", "long"]
)
def test_the_prolog_exports_the_hook_unless_slurm_would_cut_the_line(node, python_path, is_set):
    environment = {"SLURM_TASK_PID": node.start("sleep", "infinity").pid, "PYTHONPATH": python_path}
    lines = succeeds(node, PROLOG, env=environment).stdout.splitlines()
    expected = [f"export PYTHONPATH={PREFIX}/libexec/allot/hook:{python_path}"] if is_set else []
    assert [line for line in lines if "PYTHONPATH" in line] == expected


@pytest.mark.parametrize("environment", [{"SLURM_TASK_PID": "x"}, {}], ids=["bad", "unset"])
def test_the_prolog_never_fails(node, environment):
    (line,) = succeeds(node, PROLOG, env=environment).stdout.splitlines()
    assert line.startswith("print allot: this task gets no budget")
    assert node.members() == []
