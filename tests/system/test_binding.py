"""Ranks found in a job's process tree, and bound to this machine's real CPUs."""

import contextlib
import os
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from support import topology
from support.harness import ALLOT, MEMBER, cpu_list, on_device, wait_until

EVERY_CPU = os.sched_getaffinity(0)
RANKS = "for rank in 0 1; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=2 {} & done; wait"

# Answers each line with the id of a new thread or child.
FAMILY = """
import os, subprocess, sys, threading
for line in sys.stdin:
    if line.startswith("child"):
        started = subprocess.Popen(["sleep", "infinity"]).pid
    else:
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()
        started = thread.native_id
    print(started, flush=True)
"""


@pytest.fixture
def machine(bed):
    """Without lending, placement does not depend on what else this machine is doing."""
    status = bed.start_daemon(config="lending = no\ndevices = 0").call("Status")
    if status["node"]["cores"] < 2 or status["node"]["processors"] != len(EVERY_CPU):
        pytest.skip("binding needs two cores, and all of the machine")
    return bed


def ranks_of(bed, count):
    def found():
        members = bed.call("Status")["members"]
        present = {member.get("rank"): member for member in members if member["mode"] != "reserved"}
        return len(members) == count and present.keys() == set(range(count)) and present

    ranks = wait_until(found)
    return [ranks[rank] for rank in range(count)]


def home_of(bed, pid):
    return cpu_list(wait_until(lambda: bed.member(pid))["home"])


def wait_for_masks(cpus, *threads):
    wait_until(lambda: all(os.sched_getaffinity(thread) == cpus for thread in threads), timeout=10)


def family(bed, *prefix):
    job = bed.drive(*prefix, sys.executable, "-c", FAMILY)
    return job, [job.ask("thread"), job.ask("child")]


@pytest.mark.parametrize(
    ("flags", "script"),
    [
        (["--ranks", 2], RANKS.format("sleep infinity")),
        ([], RANKS.format("sleep infinity")),
        (["--ranks", 2], RANKS.format("sh -c 'sleep infinity; :'")),
        (["--ranks", 2], RANKS.format("allot run -- sleep infinity")),
        ([], f"allot run --ranks 2 -- sh -c '{RANKS.format('sleep infinity')}'; :"),
    ],
    ids=["declared", "undeclared", "wrapper scripts", "a run for each rank", "a run in a run"],
)
def test_ranks_are_bound_apart_and_their_launcher_stays_wide(machine, flags, script):
    job = machine.start(ALLOT, "run", *flags, "--", "sh", "-c", script)
    ranks = ranks_of(machine, 2)
    first, second = (cpu_list(rank["home"]) for rank in ranks)
    assert first | second == EVERY_CPU and not first & second
    wait_for_masks(first, ranks[0]["pid"])
    wait_for_masks(second, ranks[1]["pid"])
    wait_for_masks(EVERY_CPU, job.pid)


def test_members_that_join_by_themselves_are_bound_at_any_depth(machine):
    """Nothing in the tree shows the helper that this one is a member: it has no variable of its own."""
    neighbour = machine.join()
    member = machine.drive(ALLOT, "run", "--", "sh", "-c", f"sh -c '\"{MEMBER}\"; :'; :")
    member.ask("join")
    (pid,) = {entry["pid"] for entry in machine.members()} - {neighbour.pid}
    wait_for_masks(home_of(machine, pid), pid)
    member.ask("leave")
    wait_until(lambda: machine.member(member.pid))


def test_a_script_that_hands_out_devices_starts_ranks(node):
    script = "for device in 2 5; do CUDA_VISIBLE_DEVICES=$device sleep infinity & done; wait"
    node.start(ALLOT, "run", "--", "sh", "-c", script)
    expected = [[topology.address(2)], [topology.address(5)]]
    wait_until(lambda: sorted(member["devices"] for member in node.members()) == expected)


@pytest.mark.parametrize("inherited", [None, 0])
def test_the_program_in_a_pipeline_is_the_rank_of_the_device_that_its_script_exports(node, inherited):
    script = (
        "exec > >(tee /dev/null); export CUDA_VISIBLE_DEVICES=1; tee /dev/null | md5sum /dev/zero | grep x"
    )
    node.start(ALLOT, "run", "--", "bash", "-c", script, env=on_device(inherited), stdin=PIPE)
    wait_until(lambda: [member["command"] for member in node.members()] == ["md5sum /dev/zero"])
    assert [(member["devices"], member["budget"]) for member in node.members()] == [
        ([topology.address(1)], 6)
    ]


def test_a_script_that_picks_a_device_and_execs_holds_it(node):
    script = "read go; export CUDA_VISIBLE_DEVICES=5; exec sleep infinity"
    job = node.start(ALLOT, "run", "--name", "kept", "--", "sh", "-c", script, stdin=PIPE)
    assert not wait_until(lambda: node.member(job.pid))["devices"]
    job.stdin.close()
    wait_until(lambda: node.member(job.pid)["devices"] == [topology.address(5)])
    assert [(member["job"], member["threads"]) for member in node.members()] == [("kept", 6)]


def test_ranks_are_found_through_a_relative_socket_path(node):
    command = [ALLOT, "run", "--ranks", 2, "--", "sh", "-c", RANKS.format("sleep infinity")]
    node.start(*command, env={"ALLOT_SOCKET": node.socket.name}, cwd=node.directory)
    assert len(ranks_of(node, 2)) == 2


def test_threads_and_children_follow_as_jobs_come_and_go(machine):
    job, started = family(machine, ALLOT, "run", "--")
    for _ in range(2):
        neighbour = machine.join()
        home = home_of(machine, job.pid)
        assert home < EVERY_CPU
        started += [job.ask("thread"), job.ask("child")]
        wait_for_masks(home, job.pid, *started)
        neighbour.kill()
        wait_for_masks(EVERY_CPU, job.pid, *started)


def test_a_job_started_from_a_bound_script_is_bound_and_widens_again(machine):
    neighbour = machine.join()
    script = machine.start(
        ALLOT,
        "run",
        "--",
        "sh",
        "-c",
        "read go; allot run -- sleep infinity & echo $!; wait",
        stdin=PIPE,
        stdout=PIPE,
    )
    wait_for_masks(home_of(machine, script.pid), script.pid)
    script.stdin.close()
    inner = int(script.stdout.readline())
    home = home_of(machine, inner)
    wait_for_masks(EVERY_CPU, script.pid)
    wait_for_masks(home, inner)
    neighbour.kill()
    wait_for_masks(EVERY_CPU, inner)


def test_a_job_that_an_enclosing_helper_widens_late_is_bound_again(machine):
    machine.join()
    job = machine.start(ALLOT, "run", "--", "sleep", "infinity")
    home = home_of(machine, job.pid)
    wait_for_masks(home, job.pid)
    os.sched_setaffinity(job.pid, EVERY_CPU)
    wait_for_masks(home, job.pid)


def test_a_job_that_adopts_its_own_helper_widens_again(machine):
    """As the first process of a container does."""
    as_reaper = (
        "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    )
    job, started = family(machine, sys.executable, "-c", as_reaper, ALLOT, "run", "--")
    neighbour = machine.join()
    wait_for_masks(home_of(machine, job.pid), job.pid, *started)
    neighbour.kill()
    wait_for_masks(EVERY_CPU, job.pid, *started)


def test_a_thread_that_the_program_pinned_is_left_alone(machine):
    job, (pinned, child) = family(machine, ALLOT, "run", "--")
    cpu = {max(EVERY_CPU)}
    os.sched_setaffinity(pinned, cpu)
    neighbour = machine.join()
    wait_for_masks(home_of(machine, job.pid), job.pid, child)
    assert os.sched_getaffinity(pinned) == cpu
    neighbour.kill()
    wait_for_masks(EVERY_CPU, job.pid, child)
    assert os.sched_getaffinity(pinned) == cpu


def test_no_bind_and_taskset_are_respected(machine):
    cpu = max(EVERY_CPU)
    unbound, free = family(machine, ALLOT, "run", "--no-bind", "--")
    confined, kept = family(machine, "taskset", "-c", cpu, ALLOT, "run", "--")
    witness, _ = family(machine, ALLOT, "run", "--")
    wait_until(lambda: os.sched_getaffinity(witness.pid) != EVERY_CPU)
    assert not machine.member(unbound.pid)["bound"]
    assert all(os.sched_getaffinity(thread) == EVERY_CPU for thread in [unbound.pid, *free])
    assert all(os.sched_getaffinity(thread) == {cpu} for thread in [confined.pid, *kept])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")
def test_a_child_that_cannot_be_bound_does_not_hold_up_the_rest(machine):
    # Without CAP_SYS_NICE, the helper may not bind another user's process.
    script = "setpriv --reuid 60001 sh -c 'echo $$; exec sleep infinity' & exec sleep infinity"
    job = machine.start(
        "setpriv", "--bounding-set=-sys_nice", ALLOT, "run", "--", "sh", "-c", script, stdout=PIPE
    )
    foreign = int(job.stdout.readline())
    neighbour = machine.join()
    wait_for_masks(home_of(machine, job.pid), job.pid)
    assert os.sched_getaffinity(foreign) == EVERY_CPU
    neighbour.kill()
    wait_for_masks(EVERY_CPU, job.pid)


@pytest.fixture
def cpu_cgroup():
    """A new cgroup v1 below this process's own. The guest suite covers v2."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, controllers, path in lines if "cpu" in controllers.split(",")), None)
    if own is None or not os.access(f"/sys/fs/cgroup/cpu{own}", os.W_OK):
        pytest.skip("needs a writable cgroup v1 cpu controller")
    group = Path(f"/sys/fs/cgroup/cpu{own}/allot-test-{os.getpid()}")
    group.mkdir()
    yield group

    def removed():
        with contextlib.suppress(OSError):
            group.rmdir()
        return not group.exists()

    wait_until(removed)


def test_a_quota_is_followed_while_a_job_runs(cpu_cgroup, node):
    member = node.library_member(on_device(0))
    (cpu_cgroup / "cgroup.procs").write_text(str(member.pid))
    (cpu_cgroup / "cpu.cfs_quota_us").write_text("150000")
    member.wait_for(1)
    (cpu_cgroup / "cpu.cfs_quota_us").write_text("-1")
    member.wait_for(6)
