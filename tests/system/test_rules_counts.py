"""The budget rules, and what `allot run` exports. The node has 96 CPUs and 8 devices unless a test says."""

import os
import subprocess
import sys

import pytest
from support import topology
from support.harness import cpu_list, wait_until

# What torchrun does to its ranks' variables, without the seconds that importing PyTorch takes.
TORCHRUN = f"""#!{sys.executable}
import os, subprocess, sys
ranks = sys.argv[1].partition("=")[2]
shared = {{"OMP_NUM_THREADS": "1", **os.environ, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "none"}}
for rank in range(int(ranks)):
    last = subprocess.Popen(sys.argv[2:], env={{**shared, "LOCAL_RANK": str(rank)}})
last.wait()
"""
RANK = "sh -c 'echo $OMP_NUM_THREADS; exec sleep infinity'"
SPIN = "while :; do :; done"
WHOLE_NODE_TASK = {
    "SLURM_JOB_ID": 7,
    "SLURM_STEP_ID": 0,
    "SLURM_LOCALID": 0,
    "SLURM_STEP_TASKS_PER_NODE": 1,
    "SLURM_CPUS_ON_NODE": 96,
    "SLURM_STEP_GPUS": "0,1,2,3,4,5,6,7",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
}

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can start another user's process")


def budgets(bed, processes=None):
    by_pid = {member["pid"]: member["budget"] for member in bed.members()}
    return [by_pid[process.pid] for process in processes] if processes else list(by_pid.values())


def on_device(bed, device, **request):
    return bed.join({"CUDA_VISIBLE_DEVICES": device}, **request)


def rank_of(bed, rank, ranks, launcher=None, environment=None, **request):
    variables = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "none"}
    return bed.join({**variables, **(environment or {})}, launcher={"pid": 1, **(launcher or {})}, **request)


def exported(bed, *options, env=None):
    """The variables of a command under `allot run`, and the lines on stderr."""
    result = bed.run("allot", "run", *options, "--", "env", "-0", env=env, check=True)
    return dict(entry.split("=", 1) for entry in result.stdout.split("\0")[:-1]), result.stderr.splitlines()


@pytest.mark.parametrize(
    ("shape", "ranks", "budget"),
    [({}, 8, 6), ({"cores": 96, "devices": 0}, 4, 48), ({"cores": 2, "threads": 1, "devices": 16}, 16, 1)],
)
def test_a_rank_has_its_final_budget_from_the_moment_it_arrives(bed, shape, ranks, budget):
    topology.serve(bed, **shape)
    for rank in range(ranks):
        rank_of(bed, rank, ranks)
        assert budgets(bed) == [budget] * (rank + 1)


def test_unrelated_processes_get_their_devices_share(node):
    assert budgets(node, [on_device(node, device) for device in range(4)]) == [6] * 4


def test_a_process_that_sees_every_device_gets_one_share_and_no_home(node):
    member = node.member(node.join().pid)
    assert (member["budget"], member["devices"], member["home"]) == (6, [], "")
    assert "several devices" in member["note"]


def test_two_jobs_split_a_devices_share_and_home_until_one_ends(node):
    first, second = on_device(node, 1), on_device(node, 1)
    assert budgets(node) == [3, 3]
    assert {member["home"] for member in node.members()} == {"6-8,54-56", "9-11,57-59"}
    node.kill(second)
    wait_until(lambda: budgets(node) == [6])
    assert node.member(first.pid)["home"] == "6-11,54-59"


def test_a_share_is_split_by_job_before_member(node):
    alone = on_device(node, 0)
    visible = {"CUDA_VISIBLE_DEVICES": "0"}
    ranks = [rank_of(node, rank, 3, {"environment": visible}, visible) for rank in range(3)]
    assert budgets(node, [alone, *ranks]) == [3, 1, 1, 1]


@needs_root
def test_a_user_who_joins_many_times_dilutes_only_themselves(node):
    victim = on_device(node, 0)
    crowd = [on_device(node, 0, user=65534) for _ in range(12)]
    assert budgets(node, [victim, *crowd]) == [3] + [1] * 12
    home = cpu_list(node.member(victim.pid)["home"])
    assert len(home) == 6
    assert not any(home & cpu_list(node.member(process.pid)["home"]) for process in crowd)


def test_rounding_happens_once(bed):
    topology.serve(bed, cores=15)
    # Eight shares of 3.75 threads: rounding each would give 24.
    assert budgets(bed, [on_device(bed, "")]) == [30]


@pytest.mark.parametrize(("held", "budget"), [(4, 24), (8, 6)])
def test_a_process_without_a_device_gets_the_shares_that_nobody_holds(node, held, budget):
    ranks = [rank_of(node, rank, held) for rank in range(held)]
    assert budgets(node, [*ranks, on_device(node, "")]) == [6] * held + [budget]


@pytest.mark.parametrize(
    ("config", "devices", "budget"), [("", 0, 32), ("", 4, 32), ("divisor = 2", 0, 16), ("divisor = 4", 4, 8)]
)
def test_a_process_without_a_device_gets_a_thread_a_core_unless_the_admin_set_the_divisor(
    bed, config, devices, budget
):
    topology.serve(bed, config, cores=16, threads=1, devices=devices)
    process = on_device(bed, "")
    assert budgets(bed) == [budget]
    steps = {step["name"]: step["value"] for step in bed.call("Explain", pid=process.pid)["steps"]}
    assert ("divisor" in steps, steps["split"]) == (bool(config), str(budget))


def test_a_job_without_a_device_has_the_cores_of_one_that_rests_until_that_wakes(bed):
    topology.serve(bed, devices=0)
    notebook = bed.start("sh", "-c", f"read go; {SPIN}", stdin=subprocess.PIPE)
    job = bed.start("sh", "-c", SPIN)
    for process in (notebook, job):
        bed.call("Join", pid=process.pid, request={})
    assert budgets(bed, [notebook, job]) == [24, 24]
    wait_until(lambda: budgets(bed, [notebook, job]) == [24, 48])
    print(file=notebook.stdin, flush=True)
    wait_until(lambda: budgets(bed, [notebook, job]) == [24, 24])


def test_a_process_without_a_device_gets_cores_of_its_own_when_every_device_is_held(node):
    for rank in range(8):
        rank_of(node, rank, 8)
    on_device(node, "")
    homes = [cpu_list(member["home"]) for member in node.members()]
    assert (budgets(node), len(homes[-1])) == ([6] * 9, 6)
    assert sum(map(len, homes)) == len(set().union(*homes)) == 96


def test_a_member_spreads_while_its_threads_wait_and_then_draws_back(bed):
    topology.serve(bed, packages=2, cores=32, threads=1, devices=64)
    script = f'read go; for i in 1 2 3 4; do {SPIN} & all="$all $!"; done; read stop; kill $all; read end'
    rank = bed.start("sh", "-c", script, stdin=subprocess.PIPE)
    bed.call("Join", pid=rank.pid, request={"environment": {"CUDA_VISIBLE_DEVICES": "40"}})
    assert bed.member(rank.pid)["cpus"] == "40"
    print(file=rank.stdin, flush=True)
    wait_until(lambda: cpu_list(bed.member(rank.pid)["cpus"]) >= {32, 33, 34, 40})
    print(file=rank.stdin, flush=True)
    wait_until(lambda: bed.member(rank.pid)["cpus"] == "40")


def test_idle_notebooks_take_nothing_from_a_job(node):
    for _ in range(3):
        node.join()
    assert budgets(node, [rank_of(node, rank, 8) for rank in range(8)]) == [6] * 8


def test_a_pinned_count_is_shown_and_lowers_nobodys_budget(node):
    pinned, sharer, neighbour = on_device(node, 0, threads=40), on_device(node, 0), on_device(node, 1)
    member = node.member(pinned.pid)
    assert (member["mode"], member["threads"]) == ("pinned", 40)
    assert len(cpu_list(member["cpus"])) >= 40
    assert budgets(node, [sharer, neighbour]) == [3, 6]


@pytest.mark.parametrize(("launchers_variables", "budget"), [({}, 6), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_torchruns_default_of_one_is_not_the_users(node, launchers_variables, budget):
    rank_of(node, 0, 8, {"environment": launchers_variables}, {"OMP_NUM_THREADS": 1})
    assert budgets(node) == [budget]


@pytest.mark.parametrize(
    ("variables", "count", "remark"),
    [
        ({}, 6, None),
        ({"OMP_NUM_THREADS": 6}, 6, None),
        ({"OMP_NUM_THREADS": 1}, 1, "of the 6 threads available"),
        ({"OMP_NUM_THREADS": 12}, 12, None),
        ({"OMP_NUM_THREADS": 12, "CUDA_VISIBLE_DEVICES": 3}, 12, None),
        ({"OMP_NUM_THREADS": 13, "CUDA_VISIBLE_DEVICES": 3}, 6, "does not fit the home"),
        ({"OMP_NUM_THREADS": 96}, 6, "OMP_NUM_THREADS=96 is above the budget"),
        ({"OMP_NUM_THREADS": "4,3,2"}, 4, "of the 6 threads available"),
        ({"OMP_NUM_THREADS": " 4 "}, 4, "of the 6 threads available"),
        ({"OMP_NUM_THREADS": ""}, 6, None),
        *[
            ({"OMP_NUM_THREADS": value}, 6, f"ignoring OMP_NUM_THREADS={value}")
            for value in ("0", "-1", "many", "2.5", "4x", ",4", "9" * 30)
        ],
        ({"CINN_NUM_THREADS": 2, "OMP_NUM_THREADS": 4}, 2, "CINN_NUM_THREADS=2"),
        ({"ALLOT_NUM_THREADS": 20, "OMP_NUM_THREADS": 2}, 20, None),
        ({"ALLOT_NUM_THREADS": "many"}, 6, "ignoring ALLOT_NUM_THREADS=many"),
    ],
    ids=str,
)
def test_the_users_count_stands_if_it_fits_the_home(node, variables, count, remark):
    environment, lines = exported(node, env=variables)
    assert environment["OMP_NUM_THREADS"] == str(count)
    assert [remark in line for line in lines] == ([True] if remark else [])


def test_a_count_that_allot_exported_is_not_the_users(node):
    outer, _ = exported(node, "--ranks", 16)
    assert outer["OMP_NUM_THREADS"] == "3"
    wait_until(lambda: not node.call("Status")["members"])
    inner, lines = exported(node, env=outer)
    assert (inner["OMP_NUM_THREADS"], inner["RAYON_NUM_THREADS"], lines) == ("6", "6", [])


def test_exports_are_plain_counts_that_outrank_nothing(node):
    environment, _ = exported(node, env={"POLARS_MAX_THREADS": 17})
    added = {name: value for name, value in environment.items() if name not in node.environment}
    assert (added.pop("POLARS_MAX_THREADS"), added.pop("MKL_DYNAMIC")) == ("17", "FALSE")
    assert (added.pop("GOMP_SPINCOUNT"), added.pop("ALLOT_SHORT_SPIN")) == ("1000", "1")
    assert added.pop("ALLOT_JOB") and added.pop("PYTHONPATH")
    assert set(added.values()) == {"6"}
    steering = {"OMP_PROC_BIND", "OMP_PLACES", "OMP_DYNAMIC", "GOMP_CPU_AFFINITY", "LD_PRELOAD"}
    read_as_something_else = {"NPROC", "NUMBA_NUM_THREADS"}
    above_a_scripts_own_count = {"MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"}
    assert not added.keys() & (steering | read_as_something_else | above_a_scripts_own_count)


def test_a_script_of_unknown_ranks_gets_no_count_without_accelerators(bed):
    topology.serve(bed, devices=0)
    result = bed.run("allot", "run", "--static", "--", "sh", "-c", "echo ${OMP_NUM_THREADS-unset}")
    assert result.stdout == "unset\n"
    assert ["--ranks" in line for line in result.stderr.splitlines()] == [True]


@pytest.mark.parametrize(
    ("in_script", "variables"),
    [(True, {}), (False, {}), (False, WHOLE_NODE_TASK)],
    ids=["sh", "bare", "srun"],
)
def test_a_launchers_ranks_become_members_on_their_own_homes(node, in_script, variables):
    torchrun, script = node.directory / "torchrun", node.directory / "train.sh"
    torchrun.write_text(TORCHRUN)
    line = f"{sys.executable} {torchrun} --nproc-per-node=${{NPROC:-8}} {RANK}"
    script.write_text(line)
    command = f"sh {script}" if in_script else line
    job = node.start("sh", "-c", f"exec allot run -- {command}", env=variables, stdout=subprocess.PIPE)
    assert [job.stdout.readline() for _ in range(8)] == ["6\n"] * 8
    wait_until(lambda: sorted(member.get("rank", -1) for member in node.members()) == list(range(8)))
    devices = node.call("Status")["devices"]
    for member in node.call("Status")["members"]:
        device = devices[member["rank"]]
        assert (member["budget"], member["devices"], member["home"]) == (
            6,
            [device["address"]],
            device["home"],
        )


def test_loader_processes_are_part_of_their_rank(node):
    loaders = "for i in $(seq 12); do sleep infinity & echo $!; done; wait"
    variables = {"CUDA_VISIBLE_DEVICES": "2"}
    rank = node.start("sh", "-c", f"read go; {loaders}", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    node.call("Join", pid=rank.pid, request={"environment": variables})
    print(file=rank.stdin, flush=True)
    for _ in range(12):
        assert node.call("Join", pid=int(rank.stdout.readline()), request={"environment": variables})["guest"]
    assert [(member["pid"], member["budget"]) for member in node.members()] == [(rank.pid, 6)]
