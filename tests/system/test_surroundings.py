"""A missing mount, a daemon of another version or a missing kernel file costs one line, and the job runs."""

import contextlib
import json
import socket
import sys
import threading

import pytest
from support.harness import on_device
from support.old_kernel import OWN_PIDS

JOB = ("allot", "run", "--", "printenv", "OMP_NUM_THREADS")


def only_warning(result):
    assert result.returncode == 0 and int(result.stdout) >= 1, result.stderr
    [line] = result.stderr.splitlines()
    return line


def in_a_container_without_the_mount(bed, script):
    empty = "mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm"
    return bed.run(*OWN_PIDS, "sh", "-ec", f"{empty}; {script}", env={"ALLOT_SOCKET": None}, timeout=20)


def test_a_missing_mount(bed):
    result = in_a_container_without_the_mount(bed, f"exec {' '.join(JOB)}")
    assert "mount the node's /run/allot" in only_warning(result)


def test_a_daemon_that_runs_in_the_container_needs_no_mount(bed):
    start = "allotd 2>/dev/null & until allot status >/dev/null 2>&1; do sleep 0.01; done"
    result = in_a_container_without_the_mount(bed, f"{start}; {' '.join(JOB)}")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_first_process_of_a_container_has_no_child_of_allot_to_wait_for(bed):
    result = in_a_container_without_the_mount(
        bed, f"exec allot run {sys.executable} -c 'import os; os.wait()'"
    )
    assert "No child processes" in result.stderr


@pytest.mark.parametrize(
    ("present", "remedy"), [("schedstat", "CONFIG_PROC_CHILDREN"), ("children", "CONFIG_SCHED_INFO")]
)
def test_a_kernel_without_a_file(node, tmp_path, present, remedy):
    (tmp_path / present).touch()
    script = f"mount --bind {tmp_path} /proc/1/task/1; exec {' '.join(JOB)}"
    result = node.run(*OWN_PIDS, "sh", "-ec", script, env=on_device(0))
    assert remedy in only_warning(result) and result.stdout == "6\n"


def relay_one_join(listener, daemon, change):
    """Passes a call to the real daemon, and its reply back as another version would have made it."""
    with listener.accept()[0] as client, daemon.connect() as upstream:
        listener.close()
        upstream.socket.sendall(client.recv(1 << 16))
        data, descriptors, *_ = socket.recv_fds(upstream.socket, 1 << 16, 2)
        reply = json.dumps(change(json.loads(data.rstrip(b"\0"))["parameters"]))
        with contextlib.suppress(BrokenPipeError):
            socket.send_fds(client, [reply.encode() + b"\0"], descriptors)
        for descriptor in descriptors:
            socket.close(descriptor)


def run_against(node, change):
    path = node.directory / "other.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        relay = threading.Thread(target=relay_one_join, args=(listener, node, change))
        relay.start()
        result = node.run(*JOB, env={"ALLOT_SOCKET": path, **on_device(0)})
        relay.join()
    return result


def unless_late(node, change):
    """A client waits only 100 ms, which a loaded machine may not give the relay."""
    results = (run_against(node, change) for _ in range(20))
    return next(result for result in results if "does not answer" not in result.stderr)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda reply: {"parameters": {**reply, "version": "7.0.0"}}, "version 7.0.0"),
        (lambda reply: {"parameters": {**reply, "version": None}}, "version 0.1.0"),
        (lambda reply: {"error": "org.varlink.service.MethodNotFound", "parameters": {}}, "another version"),
    ],
    ids=["newer", "first release", "other methods"],
)
def test_a_daemon_of_another_version(node, change, named):
    warning = only_warning(unless_late(node, change))
    assert named in warning and "upgrade the older" in warning


def test_a_daemon_that_differs_by_a_fix_is_not_worth_a_line(node):
    result = unless_late(node, lambda reply: {"parameters": {**reply, "version": reply["version"] + "7"}})
    assert (result.stdout, result.stderr) == ("6\n", "")
