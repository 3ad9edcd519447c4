"""Affinity, quotas, cpusets and Slurm allocations, on a node of 96 CPUs and 8 devices."""

import os

import pytest
from support import topology
from support.harness import cpu_list, wait_until


def join_in(bed, cgroup, device):
    process = bed.start("sleep", "infinity")
    (cgroup / "cgroup.procs").write_text(str(process.pid))
    bed.call("Join", pid=process.pid, request={"environment": {"CUDA_VISIBLE_DEVICES": str(device)}})
    return process


def field(bed, name):
    return [member[name] for member in bed.members()]


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({"cfs_quota_us": 150_000}, 1),
        ({"cfs_quota_us": 50_000}, 1),
        ({"cfs_period_us": 50_000, "cfs_quota_us": 200_000}, 4),
        ({"cfs_quota_us": 2_000_000}, 6),
        ({"cfs_quota_us": -1}, 6),
        ({"shares": 2}, 6),
    ],
    ids=str,
)
def test_a_quota_caps_the_budget_and_is_not_halved(node, cgroup, settings, budget):
    join_in(node, cgroup("cpu", **settings), 0)
    assert field(node, "budget") == [budget]


def test_an_ancestors_quota_caps_the_sum_below_it_and_is_followed(node, cgroup):
    parent = cgroup("cpu", cfs_quota_us=400_000)
    for device in range(2):
        join_in(node, cgroup("cpu", parent), device)
    node.join({"CUDA_VISIBLE_DEVICES": 2})
    assert field(node, "budget") == [2, 2, 6]
    (parent / "cpu.cfs_quota_us").write_text("1000000")
    wait_until(lambda: field(node, "budget") == [5, 5, 6])


def test_a_cpuset_is_followed(node, cgroup):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("a cpuset cannot narrow one CPU")
    cpuset = cgroup("cpuset", mems=0, cpus=cpus[0])
    join_in(node, cpuset, 7)
    assert (field(node, "budget"), field(node, "cpus")) == ([1], [str(cpus[0])])
    (cpuset / "cpuset.cpus").write_text(str(cpus[1]))
    wait_until(lambda: field(node, "cpus") == [str(cpus[1])])


def test_ranks_under_one_taskset_share_it(node):
    launcher = {"pid": 1, "affinity": "8-15"}
    for rank in range(2):
        node.join({"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2}, affinity="8-15", launcher=launcher)
        assert field(node, "budget") == [4] * (rank + 1)
    assert sorted(field(node, "home")) == ["12-15", "8-11"]
    assert all(cpu_list(cpus) <= cpu_list("8-15") for cpus in field(node, "cpus"))


def test_ranks_that_their_launcher_bound_apart_share_nothing(node):
    for rank, cpus in enumerate(["8-11", "12-15"]):
        variables = {"OMPI_COMM_WORLD_LOCAL_RANK": rank, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
        node.join(variables, affinity=cpus, launcher={"pid": 1, "affinity": "0-95"})
    assert (field(node, "budget"), field(node, "cpus")) == ([4, 4], ["8-11", "12-15"])


def test_a_home_is_the_nearest_part_of_what_is_allowed(node):
    node.join({"CUDA_VISIBLE_DEVICES": 7}, affinity="18-29")
    node.join({"CUDA_VISIBLE_DEVICES": 0}, affinity="18-29")
    assert (field(node, "budget"), field(node, "home")) == ([6, 6], ["24-29", "18-23"])


def test_a_job_that_is_allowed_only_far_cpus_runs_on_those(node):
    node.join({"CUDA_VISIBLE_DEVICES": 0}, affinity="40-47")
    assert (field(node, "budget"), field(node, "cpus")) == ([6], ["40-47"])


def test_cpus_above_1023(bed):
    topology.serve(bed, packages=8, cores=128)
    bed.join({"CUDA_VISIBLE_DEVICES": 7}, affinity="1024-1030")
    assert (field(bed, "budget"), field(bed, "cpus")) == ([7], ["1024-1030"])


def test_a_slurm_job_is_a_node_of_its_own(node):
    affinity = "8-23,56-71"
    job = {"SLURM_JOB_ID": 5, "SLURM_CPUS_ON_NODE": 32, "SLURM_JOB_GPUS": 3, "CUDA_VISIBLE_DEVICES": 0}
    node.join(job, affinity=affinity, device_nodes=["nvidia3"])
    assert (field(node, "budget"), field(node, "devices")) == ([16], [[topology.address(3)]])
    assert field(node, "home") == [affinity]
    node.join(job, affinity=affinity, device_nodes=["nvidia3"])
    assert field(node, "budget") == [8, 8]


def test_slurms_variables_alone_make_an_ordinary_job(node):
    node.join({"CUDA_VISIBLE_DEVICES": 0})
    node.join({"SLURM_JOB_ID": 5, "SLURM_CPUS_ON_NODE": 96, "SLURM_JOB_GPUS": 3, "CUDA_VISIBLE_DEVICES": 3})
    assert (field(node, "budget"), field(node, "home")) == ([6, 6], ["0-5,48-53", "18-23,66-71"])


def whole_node_job(number, device):
    """The test stands for its task, since that is an ancestor of whatever joins."""
    job = {"SLURM_JOB_ID": number, "SLURM_TASK_PID": os.getpid(), "SLURM_CPUS_ON_NODE": 96}
    return job | {"SLURM_JOB_GPUS": device, "CUDA_VISIBLE_DEVICES": device}


def test_a_slurm_job_that_has_every_cpu_is_a_node_of_its_own_unless_another_has_them_too(node):
    node.join(whole_node_job(5, device=0))
    assert (field(node, "budget"), field(node, "home")) == ([48], ["0-95"])
    node.join(whole_node_job(6, device=3))
    assert (field(node, "budget"), field(node, "home")) == ([6, 6], ["0-5,48-53", "18-23,66-71"])


@pytest.mark.parametrize("change", [{"SLURM_TASK_PID": 2}, {"SLURM_CPUS_ON_NODE": 32}])
def test_an_unconfined_process_outside_its_task_or_with_part_of_the_node_is_an_ordinary_job(node, change):
    node.join(whole_node_job(5, device=0) | change)
    assert field(node, "budget") == [6]


def test_homes_keep_off_a_slurm_jobs_cpus(node):
    job = {"SLURM_JOB_ID": 5, "SLURM_CPUS_ON_NODE": 32, "SLURM_JOB_GPUS": 3, "CUDA_VISIBLE_DEVICES": 0}
    node.join({"CUDA_VISIBLE_DEVICES": 2})
    node.join(job, affinity="8-23,56-71", device_nodes=["nvidia3"])
    assert (field(node, "budget"), field(node, "home")) == ([6, 16], ["0-5,48-53", "8-23,56-71"])


@pytest.mark.parametrize(("variables", "budget"), [({}, 6), ({"OMP_NUM_THREADS": 12}, 12)])
def test_slurm_tasks_with_a_device_each_have_their_final_budget_on_arrival(node, variables, budget):
    job = {"SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0, "SLURM_STEP_TASKS_PER_NODE": 8, **variables}
    job |= {"SLURM_CPUS_ON_NODE": 96, "SLURM_GPUS_ON_NODE": 8, "CUDA_VISIBLE_DEVICES": 0}
    for task in range(8):
        own = {
            "affinity": f"{task * 6}-{task * 6 + 5},{task * 6 + 48}-{task * 6 + 53}",
            "device_nodes": [f"nvidia{task}"],
        }
        node.join({**job, "SLURM_LOCALID": task, "SLURM_STEP_GPUS": task}, launcher={"pid": 1}, **own)
        assert field(node, "budget") == [budget] * (task + 1)


def test_slurm_jobs_do_not_dilute_each_other(node):
    node.join({"SLURM_JOB_ID": 5, "SLURM_CPUS_ON_NODE": 16, "CUDA_VISIBLE_DEVICES": ""}, affinity="8-23")
    for rank in range(4):
        job = {"SLURM_JOB_ID": 6, "SLURM_CPUS_ON_NODE": 48, "SLURM_JOB_GPUS": "4,5", "LOCAL_RANK": rank}
        node.join(job, affinity="24-47,72-95", device_nodes=["nvidia4", "nvidia5"])
    assert field(node, "budget") == [16, 6, 6, 6, 6]
    homes = [cpu_list(home) for home in field(node, "home")]
    assert sum(map(len, homes)) == len(set().union(*homes)) == 64
