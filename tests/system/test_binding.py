"""Ranks found in a job's process tree, and bound to this machine's real CPUs."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from support import topology
from support.binding import guard_of, helper_of, threads_of, wait_for_masks
from support.harness import ALLOT, MEMBER, cpu_list, is_running, on_device, wait_until

EVERY_CPU = os.sched_getaffinity(0)
RANKS = "for rank in 0 1; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=2 {} & done; wait"

HIDING_PYTHON = "import numpy, os; os.system(os.environ['HIDDEN'])"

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


def allowed(status):
    """The CPUs in what `grep Cpus_allowed_list` has printed."""
    return cpu_list(status.split()[-1])


def test_a_native_program_starts_on_its_home(machine):
    machine.join()
    for _ in range(10):
        result = machine.run(ALLOT, "run", "--", "grep", "Cpus_allowed_list", "/proc/self/status")
        assert allowed(result.stdout) < EVERY_CPU


def test_a_member_is_on_its_home_when_it_has_joined(machine):
    """Its helper is stopped, so it has to move itself."""
    script = machine.drive(ALLOT, "run", "--ranks", 2, "--", "sh", "-c", f'echo $$; "{MEMBER}"; :')
    helper = helper_of(int(script.process.stdout.readline()))
    os.kill(helper, signal.SIGSTOP)
    try:
        script.ask("rank", 1)
        (member,) = machine.members()
        assert all(
            os.sched_getaffinity(thread) == cpu_list(member["home"]) for thread in threads_of(member["pid"])
        )
        assert cpu_list(member["home"]) < EVERY_CPU
    finally:
        os.kill(helper, signal.SIGCONT)


def test_a_member_outside_any_job_keeps_its_mask(machine):
    machine.join()
    assert os.sched_getaffinity(machine.library_member().pid) == EVERY_CPU


@pytest.mark.parametrize("start", ["sleep infinity", "setsid env -i /bin/sleep infinity"])
@pytest.mark.parametrize("script_ends", [True, False])
def test_a_process_that_is_left_behind_gets_every_cpu_back(machine, start, script_ends):
    machine.join()
    script = f"grep Cpus_allowed_list /proc/self/status; ({start} & echo $!); read go"
    job = machine.start(ALLOT, "run", "--", "sh", "-c", script, stdin=PIPE, stdout=PIPE)
    assert allowed(job.stdout.readline()) < EVERY_CPU
    stray = int(job.stdout.readline())
    try:
        helper = helper_of(stray)
        if script_ends:
            job.stdin.close()
        wait_for_masks(EVERY_CPU, stray)
    finally:
        os.kill(stray, signal.SIGKILL)
    guard = guard_of(helper)
    job.stdin.close()
    wait_until(lambda: not is_running(helper) and not is_running(guard))


def test_a_process_that_is_left_behind_stays_within_its_users_affinity(machine):
    cpu = max(EVERY_CPU)
    script = "sleep infinity & echo $!"
    job = machine.start("taskset", "-c", cpu, ALLOT, "run", "--", "sh", "-c", script, stdout=PIPE)
    stray = int(job.stdout.readline())
    os.kill(helper_of(stray), signal.SIGKILL)
    wait_until(lambda: helper_of(stray) == 0)
    assert os.sched_getaffinity(stray) == {cpu}


def test_a_server_that_joins_after_its_launch_has_ended_is_bound(machine):
    """As Ray's actors do, after `ray start` has returned."""
    neighbour = machine.join()
    server = machine.drive(ALLOT, "run", "--", "sh", "-c", f'exec 3<&0; "{MEMBER}" <&3 & echo $!')
    pid = int(server.process.stdout.readline())
    try:
        server.process.wait()
        wait_for_masks(EVERY_CPU, pid)
        server.ask("join")
        wait_for_masks(home_of(machine, pid), pid)
        assert home_of(machine, pid) < EVERY_CPU
        neighbour.kill()
        wait_for_masks(EVERY_CPU, pid)
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_whose_helper_is_killed_gets_every_cpu_back(machine, ending):
    machine.join()
    job, started = family(machine, ALLOT, "run", "--")
    wait_for_masks(home_of(machine, job.pid), job.pid, *started)
    helper = helper_of(job.pid)
    first_guard = guard_of(helper)
    os.kill(first_guard, signal.SIGKILL)
    guard = wait_until(lambda: (guard := guard_of(helper)) != first_guard and guard)
    os.kill(guard, signal.SIGTERM)
    os.kill(helper, ending)
    wait_for_masks(EVERY_CPU, job.pid, *started)
    wait_until(lambda: not is_running(guard))


def kill_helper_and_guard(pid):
    helper = helper_of(pid)
    guard = guard_of(helper)
    for process, number in (helper, signal.SIGSTOP), (guard, signal.SIGKILL), (helper, signal.SIGKILL):
        os.kill(process, number)


def test_a_member_takes_every_cpu_back_when_its_helpers_guard_is_killed_too(machine):
    machine.join()
    member = machine.drive(ALLOT, "run", "--", MEMBER)
    member.ask("join")
    child = member.ask("linger")
    wait_for_masks(home_of(machine, member.pid), member.pid, child)
    kill_helper_and_guard(member.pid)
    wait_for_masks(EVERY_CPU, *threads_of(member.pid), child)


def test_an_inherited_mask_is_not_taken_for_the_users(machine):
    """Nothing of the job that bound it is left in the ledger, or anywhere else."""
    neighbour = machine.join()
    job = machine.drive(ALLOT, "run", "--", "sh", "-c", f'read go; exec 3<&0; "{MEMBER}" <&3 & echo $!')
    wait_for_masks(home_of(machine, job.pid), job.pid)
    kill_helper_and_guard(job.pid)
    pid = job.ask("go")
    try:
        neighbour.kill()
        wait_until(lambda: not machine.members())
        assert os.sched_getaffinity(pid) < EVERY_CPU
        job.ask("join")
        assert home_of(machine, pid) == EVERY_CPU
    finally:
        os.kill(pid, signal.SIGKILL)


def test_taskset_inside_a_job_confines_a_member(machine):
    cpu = max(EVERY_CPU)
    job = machine.drive(ALLOT, "run", "--", "sh", "-c", f'taskset -c {cpu} "{MEMBER}"; :')
    for command in "join", "load":
        job.ask(command)
        (member,) = machine.members()
        assert cpu_list(member["cpus"]) == os.sched_getaffinity(member["pid"]) == {cpu}


@pytest.mark.parametrize("offset", [-5, 10**6])
@pytest.mark.parametrize("shifted", ["job", "daemon"])
def test_leases_hold_across_time_namespaces(bed, shifted, offset):
    unshare = ("unshare", "--time", f"--monotonic={offset}")
    if "monotonic" not in bed.run(*unshare, "cat", "/proc/self/timens_offsets").stdout:
        pytest.skip("needs time namespaces")
    bed.start_node(wrapper=unshare if shifted == "daemon" else ())
    member = bed.drive(*(unshare if shifted == "job" else ()), MEMBER, env=on_device(0))
    member.ask("join")
    member.ask("work")
    wait_until(lambda: member.ask("threads") > 6)
    bed.pause_daemon()
    wait_until(lambda: member.ask("threads") == 6, timeout=4)


def test_a_thread_that_restores_a_saved_mask_follows_again(machine):
    """NCCL narrows its caller for a while, and the member's CPUs may change meanwhile."""
    job, (thread, child) = family(machine, ALLOT, "run", "--")
    for narrowed in job.pid, thread:
        os.sched_setaffinity(narrowed, {max(EVERY_CPU)})
    neighbour = machine.join()
    home = home_of(machine, job.pid)
    wait_for_masks(home, child)
    for narrowed in job.pid, thread:
        os.sched_setaffinity(narrowed, EVERY_CPU)
    wait_for_masks(home, job.pid, thread)
    neighbour.kill()
    wait_for_masks(EVERY_CPU, job.pid, thread, child)
    os.sched_setaffinity(thread, home)
    wait_for_masks(EVERY_CPU, thread)


def test_a_thread_that_a_pool_task_started_follows(machine):
    member = machine.drive(ALLOT, "run", "--", MEMBER)
    member.ask("join")
    thread = member.ask("offspring")
    assert Path(f"/proc/{member.pid}/task/{thread}/comm").read_text().startswith("allot-w:")
    neighbour = machine.join()
    wait_for_masks(home_of(machine, member.pid), thread)
    neighbour.kill()
    wait_for_masks(EVERY_CPU, thread)


# Loads libgomp, which pins this thread if its variables say so. With arguments, it then starts that command.
OPENMP = """
import ctypes, subprocess, sys
ctypes.CDLL("libgomp.so.1")
print(0, flush=True)
subprocess.run(sys.argv[1:]) if sys.argv[1:] else sys.stdin.read()
"""


def openmp_job(bed, *command, **variables):
    job = bed.drive(ALLOT, "run", "--", sys.executable, "-c", OPENMP, *command, env=variables, stderr=PIPE)
    job.process.stdout.readline()
    return job


def test_jobs_that_inherit_omp_proc_bind_do_not_stick_on_one_cpu(machine):
    jobs = [openmp_job(machine, OMP_PROC_BIND="true") for _ in range(2)]
    wait_until(lambda: all(os.sched_getaffinity(job.pid) <= home_of(machine, job.pid) for job in jobs))
    assert not home_of(machine, jobs[0].pid) & home_of(machine, jobs[1].pid)


def test_a_rank_is_not_confined_by_its_launchers_omp_proc_bind(machine):
    job = openmp_job(machine, MEMBER, OMP_PROC_BIND="true")
    assert len(os.sched_getaffinity(job.pid)) < len(EVERY_CPU)
    job.ask("join")
    (member,) = machine.members()
    assert cpu_list(member["home"]) == os.sched_getaffinity(member["pid"]) == EVERY_CPU


@pytest.mark.parametrize("cpu", sorted(EVERY_CPU)[:2])
def test_cpus_that_the_user_lists_for_openmp_stand(machine, cpu):
    machine.join()
    job = openmp_job(machine, OMP_PLACES=f"{{{cpu}}}")
    assert os.sched_getaffinity(job.pid) == {cpu} and not machine.member(job.pid)["bound"]
    job.process.stdin.close()
    assert job.process.stderr.read() == ""


def test_a_script_that_runs_numactl_keeps_every_cpu(machine):
    machine.join()
    script = machine.directory / "train.sh"
    script.write_text(": numactl -C 0-1 train; grep Cpus_allowed_list /proc/self/status")
    assert allowed(machine.run(ALLOT, "run", "--", "sh", script).stdout) == EVERY_CPU


@pytest.mark.parametrize("cpu", sorted(EVERY_CPU)[:2])
@pytest.mark.parametrize("starter", [["sh", "-c", 'eval "$HIDDEN"'], [sys.executable, "-c", HIDING_PYTHON]])
def test_numactl_can_pick_any_cpu_wherever_it_is_run(machine, starter, cpu):
    machine.join()
    show = "grep Cpus_allowed_list /proc/self/status"
    script = f"set -e; {show}; for _ in $(seq 100); do numactl -C {cpu} {show}; done"
    done = machine.run(ALLOT, "run", "--", *starter, env={"HIDDEN": script})
    assert (done.returncode, done.stderr) == (0, "")
    home, *chosen = map(allowed, done.stdout.splitlines())
    assert home < EVERY_CPU and chosen == [{cpu}] * 100


def test_numactl_works_while_its_job_is_moved(machine):
    calls = " ".join(f"numactl -C {cpu} true;" for cpu in sorted(EVERY_CPU)[:2])
    script = f"set -e; for _ in $(seq 500); do {calls} done"
    job = machine.start(ALLOT, "run", "--", "sh", "-c", 'eval "$HIDDEN"', env={"HIDDEN": script})
    while job.poll() is None:
        neighbour = machine.join()
        wait_until(lambda: job.poll() is not None or os.sched_getaffinity(job.pid) != EVERY_CPU)
        machine.kill(neighbour)
        wait_until(lambda: job.poll() is not None or os.sched_getaffinity(job.pid) == EVERY_CPU)
    assert job.returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_child_that_becomes_another_user_moves_with_its_member(machine):
    neighbour = machine.join()
    script = "read go; setpriv --reuid 65534 sh -c 'echo $$; exec sleep infinity'; :"
    job = machine.drive("setpriv", "--bounding-set=-sys_resource", ALLOT, "run", "--", "sh", "-c", script)
    child = job.ask("go")
    assert os.sched_getaffinity(child) < EVERY_CPU
    machine.kill(neighbour)
    wait_for_masks(EVERY_CPU, child)


def test_a_program_whose_numactl_picks_no_cpus_goes_back_to_its_home(machine):
    machine.join()
    script = "numactl --localalloc sh -c 'echo $$; exec sleep infinity'; :"
    job = machine.drive(ALLOT, "run", "--", "sh", "-c", 'read go; eval "$HIDDEN"', env={"HIDDEN": script})
    wait_for_masks(home_of(machine, job.pid), job.ask("go"))


def test_a_users_pin_outlives_the_helper(machine):
    cpu = max(EVERY_CPU)
    ranks = "for rank in 0 1; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=2 sleep infinity & done"
    script = f"{ranks}; read go; taskset -c {cpu} sh -c 'echo $$; exec sleep infinity' & wait"
    job = machine.drive(ALLOT, "run", "--ranks", 2, "--", "sh", "-c", script)
    for rank in ranks_of(machine, 2):
        wait_for_masks(cpu_list(rank["home"]), rank["pid"])
    pinned = job.ask("go")
    os.kill(helper_of(pinned), signal.SIGKILL)
    wait_until(lambda: helper_of(pinned) == 0)
    assert os.sched_getaffinity(pinned) == {cpu}


def test_a_busy_rank_leaves_the_home_of_an_owner_that_wakes(bed):
    if bed.start_daemon(config="devices = 2").call("Status")["node"]["cores"] < 2:
        pytest.skip("binding needs two cores")
    script = f"read go; for i in $(seq {2 * len(EVERY_CPU)}); do md5sum /dev/zero & done; wait"
    borrower, owner = (
        bed.start(ALLOT, "run", "--", "sh", "-c", script, env=on_device(device), stdin=PIPE)
        for device in (0, 1)
    )
    owners = home_of(bed, owner.pid)
    borrower.stdin.close()
    wait_until(lambda: os.sched_getaffinity(borrower.pid) & owners)
    owner.stdin.close()
    children = Path(f"/proc/{borrower.pid}/task/{borrower.pid}/children").read_text().split()
    wait_for_masks(home_of(bed, borrower.pid), borrower.pid, *map(int, children))


def shown(bed, pid):
    status = json.loads(bed.run(ALLOT, "status", "--json", check=True).stdout)
    return next(member for member in status["members"] if member["pid"] == pid)


def test_status_and_explain_show_real_masks_and_flag_an_intruder(machine):
    owner, unbound = (
        machine.start(ALLOT, "run", *flags, "--", "md5sum", "/dev/zero") for flags in ([], ["--no-bind"])
    )
    wait_until(lambda: {member["pid"] for member in machine.members()} == {owner.pid, unbound.pid})
    cpu = min(home_of(machine, owner.pid))
    os.sched_setaffinity(unbound.pid, {cpu})
    member = wait_until(lambda: "intruding" in (member := shown(machine, unbound.pid))["flags"] and member)
    assert member["mask"] == member["intrudes"] == str(cpu) and cpu not in cpu_list(member["cpus"])
    wait_until(lambda: "intruding" not in shown(machine, owner.pid)["flags"])
    assert re.search(rf"(?m)^ *{unbound.pid} .* {cpu}$", machine.run(ALLOT, "status").stdout)
    explained = machine.run(ALLOT, "explain", unbound.pid).stdout
    assert re.search(rf"(?m)^CPUs +{cpu}$", explained) and "busy member's home" in explained


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a PID namespace")
def test_the_mask_of_a_containers_first_process_leaves_out_the_helper_below_it(machine):
    neighbour = machine.join()
    machine.start("unshare", "--pid", "--fork", "--mount-proc", ALLOT, "run", "--", "sleep", "infinity")
    (pid,) = wait_until(lambda: {member["pid"] for member in machine.members()} - {neighbour.pid})
    wait_for_masks(home_of(machine, pid), pid)
    # By then the daemon has surveyed its tree.
    member = wait_until(lambda: (member := machine.member(pid))["seconds"] > 2.5 and member)
    assert cpu_list(member["mask"]) == os.sched_getaffinity(pid) != EVERY_CPU


@pytest.mark.parametrize("with_guard", [False, True])
def test_status_flags_a_member_whose_helper_is_gone(machine, with_guard):
    kept, lost = (machine.start(ALLOT, "run", "--", "sleep", "infinity") for _ in range(2))
    wait_until(lambda: Path(f"/proc/{lost.pid}/comm").read_text() == "sleep\n" and machine.member(kept.pid))
    kill_helper_and_guard(lost.pid) if with_guard else os.kill(helper_of(lost.pid), signal.SIGKILL)
    wait_until(lambda: "helper_gone" in shown(machine, lost.pid)["flags"])
    assert "helper_gone" not in shown(machine, kept.pid)["flags"]


def test_a_quota_is_followed_while_a_job_runs(node, cgroup):
    cpu_cgroup = cgroup("cpu")
    member = node.library_member(on_device(0))
    (cpu_cgroup / "cgroup.procs").write_text(str(member.pid))
    (cpu_cgroup / "cpu.cfs_quota_us").write_text("150000")
    member.wait_for(1)
    (cpu_cgroup / "cpu.cfs_quota_us").write_text("-1")
    member.wait_for(6)
