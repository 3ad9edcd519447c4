"""A real Slurm with two nodes that confines CPUs and devices, and one daemon for each node.

Node n1 runs the packaged prolog from allot's SPANK plugin, and n2 as its TaskProlog.
"""

import contextlib
import json
import os
from pathlib import Path

import pytest
from guest.system import DEVICES, HOMES, SOCKET, USER1, USER2, install_packages, sh
from support.harness import Connection, cpu_list, wait_until
from support.waiting import eventually

SOCKETS = {"n1": SOCKET, "n2": Path("/run/allot-n2/allot.sock")}
PROLOG = Path("/usr/share/allot/slurm/task-prolog")
TORCH_DISK = Path("/dev/disk/by-id/virtio-torch")
STOP_TRAINING = Path("/run/stop-training")
HERE = Path(__file__).parent
CPUS, RANKS = os.cpu_count(), len(DEVICES)

ONE_TASK_WITH_EVERYTHING = (f"--gres=gpu:{RANKS}", "--ntasks=1", f"--cpus-per-task={CPUS}")
SHOW_COUNT = ("sh", "-c", "echo $SLURMD_NODENAME ${OMP_NUM_THREADS:-unset}; exec cat")
WHOLE_NODES = ("--nodes=2", "--gres=gpu:4")
TASK_PER_DEVICE = (*WHOLE_NODES, "--ntasks-per-node=4", "--cpus-per-task=4", "--distribution=block:block")
TASK_PER_NODE = (*WHOLE_NODES, "--ntasks-per-node=1", "--cpus-per-task=16")


@pytest.fixture(scope="module")
def cluster(installed):
    # Most jobs bring a Python of their own, which finds the hook only through PYTHONPATH.
    sh("dpkg --remove python3-allot")
    settings = (HERE / "slurm.conf").read_text().format(cores=CPUS // 4, devices=RANKS)
    Path("/etc/slurm/slurm.conf").write_text(settings)
    Path("/etc/slurm/gres.conf").write_text(f"Name=gpu File=/dev/nvidia[0-{RANKS - 1}]\n")
    Path("/etc/slurm/cgroup.conf").write_text("ConstrainCores=yes\nConstrainDevices=yes\n")
    Path("/etc/slurm/plugstack.conf").write_text("required /opt/container_plugin.so\n")
    sh(f"cp -r /etc/slurm /etc/slurm-n2 && echo TaskProlog={PROLOG} >>/etc/slurm-n2/slurm.conf")
    sh("sed -i '1i optional /opt/spank.so' /etc/slurm/plugstack.conf")
    # Slurm's name lookups fail on a machine whose only address is 127.0.0.1.
    sh("ip address add 127.0.0.2/8 dev lo")
    sh("mkdir /var/spool/slurmctld /var/spool/slurmd-n1 /var/spool/slurmd-n2 && systemctl start munge")
    for unit, command in {
        "allotd": f"-p Type=notify --uid allot -p RuntimeDirectory=allot-n2 allotd --socket {SOCKETS['n2']}",
        "controller": "slurmctld -D",
        "n1": "-p Delegate=yes slurmd -D -N n1",
        "n2": "-p Delegate=yes -p BindPaths='/run/allot-n2:/run/allot /etc/slurm-n2:/etc/slurm'"
        " slurmd -D -N n2",
    }.items():
        sh(f"systemd-run --unit cluster-{unit} {command}")
    eventually(lambda: sh("sinfo --noheader --format '%D %t'"), "2 idle", 120)
    yield
    sh("systemctl stop 'cluster-*' munge")
    install_packages()


@pytest.fixture
def slurm(cluster, guest):
    yield guest
    sh("scancel --partition all")
    for client in guest.processes:
        client.wait(60)
    assert_nothing_is_left()


@contextlib.contextmanager
def covered(path, script):
    """Replaces an installed program with a shell script."""
    stand_in = Path("/opt", path.name)
    stand_in.write_text(f"#!/bin/sh\n{script}\n")
    stand_in.chmod(0o755)
    sh(f"mount --bind {stand_in} {path}")
    try:
        yield
    finally:
        sh(f"umount --lazy {path}")


def members(node):
    with Connection(SOCKETS[node]) as connection:
        return connection.call("Status")["members"]


def ranks(node):
    found = [member for member in members(node) if member["mode"] != "reserved"]
    return sorted((member["uid"], member["devices"], member["budget"]) for member in found)


def wait_for_ranks_on_both_nodes(expected):
    eventually(lambda: [ranks(node) for node in SOCKETS], [expected, expected])


def counts(job, tasks):
    return sorted(job.stdout.readline().strip() for _ in range(tasks))


def assert_nothing_is_left():
    eventually(lambda: (sh("squeue --noheader"), members("n1"), members("n2")), ("", [], []), 60)
    eventually(lambda: sh(f"pgrep --list-full --uid {USER1},{USER2} || true"), "")


def assert_a_task_per_device(job):
    assert counts(job, 8) == ["n1 2"] * 4 + ["n2 2"] * 4
    wait_for_ranks_on_both_nodes([(USER1, [device], 2) for device in DEVICES])
    for node in SOCKETS:
        assert len(members(node)) == 4 and len({member["job_id"] for member in members(node)}) == 1


def test_the_prolog_gives_each_task_its_budget_until_it_ends(slurm):
    job = slurm.start("srun", *TASK_PER_DEVICE, *SHOW_COUNT, user=USER1)
    assert_a_task_per_device(job)
    job.stdin.close()
    assert job.wait(60) == 0
    assert_nothing_is_left()


@pytest.mark.parametrize("prolog", ["with", "without"])
def test_srun_allot_run_counts_each_task_once(slurm, prolog):
    with covered(PROLOG, "") if prolog == "without" else contextlib.nullcontext():
        assert_a_task_per_device(
            slurm.start("srun", *TASK_PER_DEVICE, "allot", "run", *SHOW_COUNT, user=USER1)
        )


def test_scancel_returns_every_budget(slurm):
    job = slurm.start("srun", "--job-name=doomed", *TASK_PER_DEVICE, *SHOW_COUNT, user=USER1)
    assert_a_task_per_device(job)
    assert {member["job"] for member in members("n2")} == {"doomed"}
    slurm.run("scancel", "--name=doomed", user=USER1, check=True)
    assert job.wait(60) != 0
    assert_nothing_is_left()


def test_two_users_jobs_share_a_node(slurm):
    for user, cpus in (USER1, 8), (USER2, 4):
        job = slurm.start(
            "srun", "-w", "n1", "--gres=gpu:1", f"--cpus-per-task={cpus}", *SHOW_COUNT, user=user
        )
        assert counts(job, 1) == [f"n1 {cpus // 2}"]
    eventually(lambda: ranks("n1"), [(USER1, [DEVICES[0]], 4), (USER2, [DEVICES[1]], 2)])
    first, second = (os.sched_getaffinity(member["pid"]) for member in members("n1"))
    assert not first & second and members("n2") == []


def test_a_user_can_look_at_a_running_job_without_changing_it(slurm):
    job = slurm.start(
        "srun", "-w", "n1", "--job-name=watched", "--gres=gpu:1", "-c8", *SHOW_COUNT, user=USER1
    )
    assert counts(job, 1) == ["n1 4"]
    step = ("--jobid", sh("squeue --noheader --format %i"), "--overlap", "--export=ALL,ALLOT_DISABLE=1")
    shown = slurm.run("srun", *step, "allot", "status", "--json", input="", user=USER1, check=True)
    assert [(member["job"], member["budget"]) for member in json.loads(shown.stdout)["members"]] == [
        ("watched", 4)
    ]


def submit(slurm, allocation, preamble="true", step=""):
    """Submits a batch script that starts one step. Returns a function that reads its tasks' counts."""
    task = "sh -c 'echo $OMP_NUM_THREADS >count-$SLURM_PROCID; sleep infinity'"
    directory = slurm.directory / "batch"
    directory.mkdir()
    os.chown(directory, USER1, USER1)
    script = f"--wrap={preamble}; srun {step} {task}; true"
    slurm.run("sbatch", *allocation, script, user=USER1, cwd=directory, check=True)
    return lambda: [path.read_text().strip() for path in directory.glob("count-*")]


def test_a_batch_script_does_not_take_from_its_tasks(slurm):
    eventually(submit(slurm, TASK_PER_DEVICE, step="-c4"), ["2"] * 8, 120)
    wait_for_ranks_on_both_nodes([(USER1, [device], 2) for device in DEVICES])


def test_a_batch_script_does_not_split_its_one_device_with_its_task(slurm):
    eventually(submit(slurm, ("-w", "n1", "--gres=gpu:1", "-n1", "-c8"), step="-c8"), ["4"], 120)


def test_without_devices_a_batch_scripts_tasks_have_all_of_its_cores(slurm):
    eventually(submit(slurm, ("-w", "n1", "-n4", "-c4"), step="-c4"), ["2"] * 4, 120)
    homes = [cpu_list(member["home"]) for member in members("n1")]
    assert sorted(map(len, homes)) == [4] * 4 and len(set().union(*homes)) == 16


@pytest.mark.in_both_guests
def test_tasks_that_are_each_confined_to_a_device_get_equal_counts(slurm):
    # A device that the cgroup permits has no driver here, and so fails differently.
    permitted = "$(for node in /dev/nvidia?; do head -c0 $node; done 2>&1 | grep -vc 'not permitted')"
    show = f"echo $OMP_NUM_THREADS threads, {permitted} device; exec cat"
    allocation = ("--nodes=2", f"--ntasks-per-node={RANKS}", "--gpus-per-task=1", "-c4")
    job = slurm.start("srun", *allocation, "sh", "-c", show, user=USER1)
    assert counts(job, 2 * RANKS) == ["2 threads, 1 device"] * 2 * RANKS
    wait_for_ranks_on_both_nodes([(USER1, [device], 2) for device in DEVICES])


@pytest.mark.parametrize(
    ("allocation", "tasks", "cpus"),
    [
        pytest.param(("-n4", "--gpus-per-task=1"), 4, 4, id="a device each"),
        pytest.param(("-n1", "--gres=gpu:4"), 1, 16, id="four devices"),
        pytest.param(("-n2", "--gres=gpu:1"), 2, 4, id="equal to the script's own count"),
        pytest.param(("-n2",), 2, 8, id="no device"),
    ],
)
def test_a_count_of_the_cpus_per_task_stands(slurm, allocation, tasks, cpus):
    preamble = "export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK"
    read_counts = submit(slurm, ("-w", "n1", *allocation, f"-c{cpus}"), preamble, f"-c{cpus}")
    eventually(read_counts, [str(cpus)] * tasks, 120)


@pytest.fixture(scope="module")
def image():
    """The root of a container that has a shell, cat and nothing of allot's."""
    sh("mkdir /opt/image && cp --parents -L /bin/sh /bin/cat $(ldd /bin/cat | grep -o '/[^ ]*') /opt/image")
    return {"CONTAINER_ROOT": "/opt/image"}


def test_a_task_that_a_plugin_moves_into_a_container_runs_on_its_budget(slurm, image):
    show = f"[ -e {PROLOG} ] || echo contained $OMP_NUM_THREADS; exec /bin/cat"
    job = slurm.start("srun", "-w", "n1", "--gres=gpu:1", "-c8", "/bin/sh", "-c", show, env=image, user=USER1)
    assert counts(job, 1) == ["contained 4"]
    assert ranks("n1") == [(USER1, [DEVICES[0]], 4)]
    job.stdin.close()
    assert job.wait(60) == 0


def test_slurms_own_task_prolog_fails_in_that_container(slurm, image):
    """This is why the plugin exists, and it shows that the container here is as hard on a task as pyxis's."""
    done = slurm.run("srun", "-w", "n2", "/bin/sh", "-c", "echo ran", env=image, input="", user=USER1)
    assert done.returncode != 0 and "prolog" in done.stderr.lower() and not done.stdout


def test_slurms_variables_alone_make_an_ordinary_job(slurm):
    shown = slurm.run("srun", "-w", "n1", "--gres=gpu:1", "-c16", "env", input="", user=USER1, check=True)
    variables = dict(line.split("=", 1) for line in shown.stdout.splitlines() if "=" in line)
    assert variables["OMP_NUM_THREADS"] == "8"
    left_over = {name: value for name, value in variables.items() if name.startswith(("SLURM_", "CUDA_"))}
    job = slurm.start("allot", "run", *SHOW_COUNT, env=left_over, user=USER1)
    assert counts(job, 1) == ["2"]
    assert [member["home"] for member in members("n1")] == [HOMES[0]]
    job.stdin.close()


@contextlib.contextmanager
def quota(cpus):
    sh(f"systemctl set-property --runtime system.slice CPUQuota={cpus * 100}%")
    try:
        yield
    finally:
        sh("systemctl set-property --runtime system.slice CPUQuota=")


@pytest.mark.in_both_guests
@pytest.mark.parametrize("node", SOCKETS)
@pytest.mark.parametrize(
    "rank", ["printenv OMP_NUM_THREADS", f"python3 {HERE}/blas_threads.py"], ids=["native", "Python"]
)
def test_the_prolog_in_front_of_a_rank_for_each_device_under_a_quota(slurm, node, rank):
    """The Python ranks also show that the hook works under the plugin and under TaskProlog."""
    start = f"LOCAL_RANK=$rank LOCAL_WORLD_SIZE={RANKS} {rank}"
    launcher = f"for rank in $(seq 0 {RANKS - 1}); do {start} & done; wait"
    for limit, budget in (contextlib.nullcontext(), 2), (quota(RANKS), 1):
        with limit:
            job = slurm.start("srun", "-w", node, *ONE_TASK_WITH_EVERYTHING, "sh", "-c", launcher, user=USER1)
            assert counts(job, RANKS) == [str(budget)] * RANKS
            if rank.startswith("python"):
                assert_ranks_follow_on_their_own_homes(node, budget)
                job.terminate()
            job.wait(60)
            assert_nothing_is_left()


def assert_ranks_follow_on_their_own_homes(node, budget):
    def placements():
        return {
            member["rank"]: (
                member["mode"],
                member["budget"],
                member["home"],
                os.sched_getaffinity(member["pid"]),
            )
            for member in members(node)
        }

    eventually(
        placements, {rank: ("following", budget, home, cpu_list(home)) for rank, home in enumerate(HOMES)}
    )


def test_a_python_tasks_runtime_follows_its_budget(slurm):
    allocation = ("-w", "n1", "--gres=gpu:1", "-c8")
    job = slurm.start("srun", *allocation, "python3", HERE / "blas_threads.py", user=USER1)
    assert counts(job, 1) == ["4"]
    with quota(3):
        assert counts(job, 1) == ["3"]
    assert counts(job, 1) == ["4"]


def test_a_warning_reaches_the_user_once_from_each_node(slurm):
    done = slurm.run("srun", *TASK_PER_DEVICE, "true", env={"OMP_NUM_THREADS": 96}, input="", user=USER1)
    # The plugin writes to stderr. A TaskProlog can reach only stdout.
    for stream in done.stderr, done.stdout:
        assert stream.count("allot: OMP_NUM_THREADS=96 is above the budget") == 1, done


@pytest.mark.parametrize("node", SOCKETS)
def test_a_warning_reaches_a_batch_jobs_log(slurm, node):
    log = Path(f"/home/user1/{node}.log")
    command = ("sbatch", "-w", node, "--gres=gpu:1", "-c8", f"--output={log}", "--wrap=echo started")
    slurm.run(*command, env={"OMP_NUM_THREADS": 1}, user=USER1, cwd=log.parent, check=True)
    wait_until(lambda: log.exists() and "started" in log.read_text(), 60)
    assert log.read_text().startswith("allot: OMP_NUM_THREADS=1 holds each rank to 1 of the 4 threads")


@pytest.mark.parametrize(
    ("variables", "hooked"),
    [
        pytest.param({"PYTHONPATH": "/my code"}, True, id="default"),
        pytest.param({"PYTHONPATH": "/my code", "ALLOT_STATIC": 1}, False, id="static"),
        pytest.param({"PYTHONPATH": "/long" * 1000 + ":/my code"}, False, id="too long for Slurm"),
    ],
)
def test_python_gets_the_hook_and_keeps_its_path(slurm, variables, hooked):
    show = "import sys; print('_allot.startup' in sys.modules, '/my code' in sys.path)"
    done = slurm.run("srun", *TASK_PER_NODE, "python3", "-c", show, env=variables, input="", user=USER1)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{hooked} True\n" * 2, "")


def test_the_prologs_helper_binds_a_launchers_ranks(slurm):
    launcher = "for rank in 0 1 2 3; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=4 yes >/dev/null & done; wait"
    slurm.start("srun", "-w", "n1", "--gres=gpu:4", "--cpus-per-task=16", "sh", "-c", launcher, user=USER1)
    eventually(lambda: ranks("n1"), [(USER1, [device], 2) for device in DEVICES], 60)
    wait_until(
        lambda: all(
            os.sched_getaffinity(member["pid"]) == cpu_list(member["home"]) for member in members("n1")
        )
    )


def test_allot_disable_is_honoured(slurm):
    job = slurm.start("srun", *TASK_PER_NODE, *SHOW_COUNT, env={"ALLOT_DISABLE": 1}, user=USER1)
    assert counts(job, 2) == ["n1 unset", "n2 unset"]
    assert members("n1") == members("n2") == []


@pytest.mark.parametrize(
    "fault", ["echo export OMP_NUM_THREADS=9; kill -SEGV $$", "sleep infinity"], ids=["crash", "hang"]
)
def test_a_broken_allot_does_not_fail_the_job(slurm, fault):
    with covered(Path("/usr/bin/allot"), fault):
        done = slurm.run("srun", "-w", "n1", *SHOW_COUNT, input="", user=USER1)
    assert (done.returncode, done.stdout) == (0, "n1 unset\n")
    assert "this task gets no budget" in done.stderr


def test_a_job_gets_a_daemon_of_its_own_while_the_nodes_is_down(slurm):
    sh("systemctl stop allotd.socket allotd.service")
    try:
        done = slurm.run(
            "srun", "-w", "n1", "--gres=gpu:1", "--cpus-per-task=8", *SHOW_COUNT, input="", user=USER1
        )
    finally:
        sh("systemctl start allotd.service")
    assert (done.returncode, done.stdout) == (0, "n1 4\n")
    eventually(lambda: sh(f"pgrep --list-full --uid {USER1} || true"), "", 120)


@pytest.fixture
def torch():
    """The torchrun command. The ranks of train.py wait until the test stops them."""
    if not TORCH_DISK.exists():
        pytest.skip("needs ALLOT_TORCH_ENV")
    sh(f"mountpoint -q /opt/torch || mount --mkdir -o ro {TORCH_DISK} /opt/torch")
    STOP_TRAINING.unlink(missing_ok=True)
    return "/opt/torch/bin/python /opt/torch/bin/torchrun"


@pytest.mark.in_both_guests
def test_torchrun_in_one_task_that_has_the_whole_node(slurm, torch):
    torchrun = (*torch.split(), "--nproc-per-node", RANKS, HERE / "train.py")
    job = slurm.start(
        "srun", "-w", "n1", *ONE_TASK_WITH_EVERYTHING, "allot", "run", "--", *torchrun, user=USER1
    )
    assert counts(job, RANKS) == [f"rank {rank}: 2 threads, {2 * RANKS} in all" for rank in range(RANKS)]
    assert_ranks_follow_on_their_own_homes("n1", budget=2)
    STOP_TRAINING.touch()
    assert job.wait(300) == 0


def test_torchrun_on_two_nodes(slurm, torch):
    layout = "--nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1"
    allocation = ("--nodes=2", "--ntasks-per-node=1", "--gres=gpu:2", "--cpus-per-task=12")
    job = slurm.start("srun", *allocation, "sh", "-c", f"exec {torch} {layout} {HERE}/train.py", user=USER1)
    # 12 CPUs and 2 devices give 3 threads a rank, where torchrun alone gives 1.
    assert counts(job, 4) == [f"rank {rank}: 3 threads, 12 in all" for rank in range(4)]
    wait_for_ranks_on_both_nodes([(USER1, [device], 3) for device in DEVICES[:2]])
    STOP_TRAINING.touch()
    assert job.wait(300) == 0
