"""Where pidfd_open is missing or denied, for the daemon, for its clients or for both."""

import errno
import json
import os
import sys
from pathlib import Path

import pytest
from support.harness import MEMBER, on_device, wait_until
from support.old_kernel import OWN_PIDS, start_node, without_pidfd
from support.waiting import eventually

OLD_KERNEL, OLD_ENGINE = without_pidfd(errno.ENOSYS), without_pidfd(errno.EPERM)
each_mix = pytest.mark.parametrize(
    ("daemon", "client"),
    [(OLD_KERNEL, OLD_KERNEL), ((), OLD_ENGINE), (OLD_ENGINE, ())],
    ids=["old kernel", "client denied", "daemon denied"],
)


def budgets(bed):
    return {member["pid"]: member["budget"] for member in bed.members()}


def test_the_filter_is_real(bed):
    result = bed.run(*OLD_ENGINE, sys.executable, "-c", "import os; os.pidfd_open(os.getpid())")
    assert "PermissionError" in result.stderr


@each_mix
def test_a_budget_returns_although_nobody_reaps_the_process(bed, daemon, client):
    start_node(bed, *daemon)
    job = bed.start(*client, "allot", "run", "--", "sleep", "infinity", env=on_device(0))
    member = bed.drive(*client, MEMBER, env=on_device(0))
    assert member.ask("join") == 0
    eventually(lambda: budgets(bed), {job.pid: 3, member.pid: 3})
    explained = bed.run(*client, "allot", "explain", "--json", job.pid)
    assert json.loads(explained.stdout)["member"]["pid"] == job.pid
    job.kill()
    eventually(lambda: budgets(bed), {member.pid: 6})


@each_mix
def test_ranks_are_named_across_a_pid_namespace(bed, daemon, client):
    start_node(bed, *daemon)
    launcher = "for rank in 0 1; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=2 sleep infinity & done; wait"
    bed.start(*OWN_PIDS, *client, "allot", "run", "--ranks", 2, "--", "sh", "-c", launcher)

    def ranks():
        return {
            member.get("rank"): Path(f"/proc/{member['pid']}/comm").read_text() for member in bed.members()
        }

    eventually(ranks, {0: "sleep\n", 1: "sleep\n"})


def test_a_restarted_daemon_follows_its_members(bed):
    process = start_node(bed, *OLD_KERNEL).join(on_device(0))
    bed.kill(bed.daemon)
    assert budgets(start_node(bed, *OLD_KERNEL)) == {process.pid: 6}
    process.kill()
    eventually(bed.members, [])


def test_a_member_outlives_its_first_thread(bed):
    program = (
        "import ctypes, threading; threading.Thread(target=input).start(); ctypes.CDLL(None).pthread_exit(0)"
    )
    process = start_node(bed, *OLD_KERNEL).drive(sys.executable, "-c", program)
    wait_until(lambda: "\tZ " in Path(f"/proc/{process.pid}/status").read_text())
    bed.call("Join", pid=process.pid)
    # Once the daemon has noticed another's end, it has looked at this one too.
    bed.kill(bed.join())
    eventually(lambda: list(budgets(bed)), [process.pid])


def test_the_helper_holds_none_of_the_descriptors_of_its_job_and_ends_with_it(bed):
    def helpers():
        found = bed.run("pgrep", "--runstates=R,S,D", "--exact", "allot-helper").stdout.split()
        ours = bed.run("grep", "-ls", bed.socket, *(f"/proc/{pid}/environ" for pid in found), input="")
        return [Path(path).parent for path in ours.stdout.split()]

    start_node(bed, *OLD_KERNEL)
    with bed.log.open() as file:
        held = os.dup2(file.fileno(), 100)
    job = bed.start(*OLD_KERNEL, "allot", "run", "--", "sleep", "infinity", pass_fds=[held])
    os.close(held)
    [helper] = wait_until(helpers)
    assert Path(f"/proc/{job.pid}/fd/100").exists() and not (helper / "fd/100").exists()
    job.kill()
    eventually(helpers, [])


def test_a_reused_pid_is_not_taken_for_a_member(bed):
    """The daemon is stopped while one process ends and another gets its pid."""
    script = f"""
        {" ".join(OLD_KERNEL)} allotd 2>/dev/null & daemon=$!
        until allot status >/dev/null 2>&1; do sleep 0.01; done
        sleep infinity & first=$!
        allot env --pid $first >/dev/null
        allot status --json | grep -q "\\"pid\\": *$first\\b"
        kill -STOP $daemon; kill -KILL $first; wait $first || :
        echo $((first - 1)) >/proc/sys/kernel/ns_last_pid
        sleep infinity & [ $! = $first ]
        kill -CONT $daemon
        while allot status --json | grep -q "\\"pid\\": *$first\\b"; do sleep 0.01; done
        kill -0 $first
    """
    result = bed.run(*OWN_PIDS, "bash", "-ec", script, timeout=20)
    assert result.returncode == 0, result.stderr
