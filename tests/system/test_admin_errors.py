"""Bad input: one line with the remedy, and the documented exit status."""

import os
import shutil
import signal
import subprocess

import pytest
from support.admin import NOBODY, join_device, refusal
from support.harness import ALLOT

USAGE, NO_DAEMON, NOT_FOUND, DENIED = 2, 3, 4, 5


def test_wrong_input(node):
    for _ in range(2):
        join_device(node, 0, name="twin")
    (node.directory / "bad.xml").write_text("not XML")
    for arguments, status, cause in (
        (["stauts"], USAGE, "stauts"),
        (["status", "--jsno"], USAGE, "--jsno"),
        (["status", "train"], USAGE, "train"),
        (["status", "--job"], USAGE, "--job"),
        (["status", "--job", "absent"], NOT_FOUND, "absent"),
        (["status", "--user", "no-such-user"], NOT_FOUND, "no-such-user"),
        (["status", "--device", "8"], NOT_FOUND, "'8'"),
        (["plan", "--ranks", "0"], USAGE, "--ranks"),
        (["plan", "--topology", node.directory / "absent.xml"], USAGE, "absent.xml"),
        (["plan", "--topology", node.directory / "bad.xml"], USAGE, "bad.xml"),
        (["explain"], USAGE, "PID"),
        (["explain", "python"], NOT_FOUND, "python"),
        (["explain", "0"], USAGE, "PID"),
        (["explain", "1", "2"], USAGE, "'2'"),
        (["explain", "2147483647"], NOT_FOUND, "2147483647"),
        (["watch", "all"], USAGE, "all"),
        (["top"], USAGE, "terminal"),
        (["top", "--interval", "0"], USAGE, "--interval"),
        (["set", "--threads", "2"], USAGE, "--job"),
        (["set", "--job", "twin"], USAGE, "--threads"),
        (["set", "--job", "twin", "--threads", "2", "--lift"], USAGE, "--lift"),
        (["set", "--job", "twin", "--threads", "0"], USAGE, "--threads"),
        (["set", "--job", "twin", "--threads", "2"], USAGE, "twin"),
        (["set", "--job", "absent", "--threads", "2"], NOT_FOUND, "absent"),
        (["set", "--user", "no-such-user", "--lift"], NOT_FOUND, "no-such-user"),
        (["metrics", "--output", node.directory], USAGE, "regular file"),
        (["metrics", "--output", node.directory / "absent/allot.prom"], USAGE, "absent"),
    ):
        found, message = refusal(node, *arguments)
        assert found == status and cause in message, (arguments, message)


@pytest.mark.parametrize("command", ["status", "metrics", "watch", "explain 1", "set --user 0 --lift"])
def test_no_daemon(bed, command):
    status, message = refusal(bed, *command.split())
    assert status == NO_DAEMON and str(bed.socket) in message


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_missing_permission(node):
    join_device(node, 0, name="train")
    copy = shutil.copy(ALLOT, node.directory)  # the checkout may be closed to other users
    for arguments in (
        ["set", "--job", "train", "--threads", 1],
        ["explain", node.start("sleep", "infinity").pid],
        ["metrics", "--output", node.directory / "allot.prom"],
    ):
        assert refusal(node, *arguments, executable=copy, user=NOBODY)[0] == DENIED, arguments
    assert node.call("Status")["caps"] == []


@pytest.mark.parametrize("command", ["status", "status --json", "metrics", "watch", "plan"])
def test_a_closed_pipe_ends_quietly(node, command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        # Python ignores SIGPIPE, as systemd does, and this passes that on.
        options = {"stdout": closed, "stderr": subprocess.PIPE, "restore_signals": False}
        result = node.run(ALLOT, *command.split(), capture_output=False, **options)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")
