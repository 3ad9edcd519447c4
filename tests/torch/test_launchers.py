"""Real training jobs under `allot run`, with real launchers."""

import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from support import topology
from support.harness import cpu_list, on_device, wait_until
from support.python import ELASTIC, RUN, TORCHRUN, Program, Python, ledger
from support.waiting import eventually

long = pytest.mark.long
needs_paddle = pytest.mark.skipif(
    not importlib.util.find_spec("paddle"), reason="paddlepaddle is not installed"
)

TRAIN = Path(__file__).parent / "programs/train.py"
BOTH_MODES = ("--context=fork", "--context=spawn")
OPEN_MPI = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo")


def train(bed, *command, ranks=2, options=BOTH_MODES, env=None):
    """Trains to the end. Returns each rank's report, with its entry in the ledger."""
    process = bed.start(
        *command, TRAIN, bed.directory, *options, env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    )
    paths = [bed.directory / f"{rank}.json" for rank in range(ranks)]
    wait_until(lambda: process.poll() is not None or all(path.exists() for path in paths), timeout=300)
    reports = [json.loads(path.read_text()) for path in paths]
    wait_until(
        lambda: sorted(m["pid"] for m in bed.call("Status")["members"]) == sorted(r["pid"] for r in reports)
    )
    for report in reports:
        report["member"] = bed.member(report["pid"])
        assert report["losses"][-1] < report["losses"][0] / 4
        assert report["weights"] == reports[0]["weights"]
        if report["member"]["bound"]:
            wait_until(lambda report=report: runs_on_its_cpus(bed, report))
    listed = json.loads(bed.run("allot", "status", "--json").stdout)["members"]
    assert {member["pid"] for member in listed} == {report["pid"] for report in reports}

    (bed.directory / "finish").touch()
    assert process.wait(60) == 0
    wait_until(lambda: not bed.call("Status")["members"])
    return reports


def runs_on_its_cpus(bed, report):
    cpus = cpu_list(bed.member(report["pid"])["cpus"])
    return all(os.sched_getaffinity(pid) == cpus for pid in (report["pid"], *report["loaders"]))


def assert_each_has_a_device(reports):
    assert [(report["threads"], report["member"]["budget"]) for report in reports] == [(6, 6)] * len(reports)
    assert [report["member"]["devices"] for report in reports] == [
        [topology.address(0)],
        [topology.address(1)],
    ]


def test_torchrun_on_this_machine(live):
    torchrun = Path(sys.executable).with_name("torchrun")
    for report in train(live, *RUN, torchrun, *TORCHRUN[3:], 2, options=["--context=fork"]):
        assert report["threads"] == report["member"]["budget"]


def test_torchrun_on_a_large_node(node):
    assert_each_has_a_device(train(node, *RUN, *TORCHRUN, 2))


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param((*OPEN_MPI, "--bind-to", "none", "-n", 2), id="openmpi"),
        pytest.param(("mpirun.mpich", "-n", 2), id="mpich", marks=long),
    ],
)
def test_mpirun(node, launcher):
    assert_each_has_a_device(train(node, *RUN, *launcher, sys.executable))


@long
def test_mpirun_that_binds_each_rank_itself(live):
    for report in train(live, *RUN, *OPEN_MPI, "-n", 2, sys.executable):
        assert report["threads"] == report["member"]["budget"] == 1


@long
@needs_paddle
def test_paddles_launcher(node):
    launcher = ("-m", "paddle.distributed.launch", "--ips=127.0.0.1", "--nproc_per_node=2")
    assert_each_has_a_device(train(node, *RUN, sys.executable, *launcher, f"--log_dir={node.directory}/log"))


def test_mp_spawn(node):
    assert_each_has_a_device(train(node, *RUN, sys.executable, options=["--spawn=2", *BOTH_MODES]))


GROUP = """
import multiprocessing, torch
def rank(number):
    store = f"file://{os.path.dirname(__file__)}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=number, world_size=3)
    torch.ones(512, 512).exp().sum()
    say(number, os.getpid(), torch.get_num_threads())
    stay()
torch.ones(512, 512).exp().sum()
"""


@pytest.mark.parametrize(("devices", "threads"), [(8, 6), (0, 16)])
def test_forked_ranks_and_their_parent_are_members_after_a_parallel_loop(bed, devices, threads):
    topology.serve(bed, devices=devices)
    source = f"{GROUP}\nrank(1 if not os.fork() else 2 if not os.fork() else 0)"
    ranks = Program(bed, source, env={"GLOO_SOCKET_IFNAME": "lo"}).said(3)
    assert [rank[2] for rank in ranks] == [threads] * 3
    assert ledger(bed) == {pid: ([number] if devices else [], threads) for number, pid, _ in ranks}


def test_a_lone_script_gets_every_core_as_it_would_without_allot(bed):
    topology.serve(bed, packages=1, cores=32, threads=1, devices=0)
    assert Program(bed, "import torch; say(torch.get_num_threads())").said() == [(32,)]


@pytest.mark.parametrize(
    "starter",
    [
        (sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"),
        pytest.param(("sh", "-c", '"$@"; exit', "sh"), marks=long),
    ],
    ids=["python", "shell"],
)
def test_without_devices_eight_ranks_of_a_hidden_torchrun_split_the_cores(bed, starter):
    topology.serve(bed, devices=0)
    program = Program(bed, "until(lambda: blas() == 6); say(blas()); stay()", *RUN, *starter, *TORCHRUN, 8)
    assert program.said(8) == [(6,)] * 8
    eventually(lambda: list(ledger(bed).values()), [([], 6)] * 8)


def test_a_lone_mpi_rank_is_found(node):
    command = (*RUN, *OPEN_MPI, "--bind-to", "none", "-n", 1, sys.executable)
    ((pid, threads),) = Program(node, "say(os.getpid(), blas()); stay()", *command, env=on_device(2)).said()
    assert threads == 6
    eventually(lambda: ledger(node), {pid: ([2], 6)})


@pytest.mark.parametrize("run", [RUN, pytest.param(ELASTIC, marks=long)], ids=["following", "elastic"])
def test_loader_workers_run_one_thread_everywhere_and_have_no_idle_one(node, run):
    source = """
import numpy, torch
class Counts:
    def __len__(self):
        return 2
    def __getitem__(self, _):
        numpy.ones((200, 200)) @ numpy.ones((200, 200))
        return torch.get_num_threads(), blas(), threads()
if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    for method in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(Counts(), None, num_workers=1, multiprocessing_context=method)
        say(torch.get_num_threads(), *next(iter(loader)))
"""
    assert Program(node, source, *run, sys.executable).said(2) == [(6, 1, 1, 1)] * 2


@long
def test_elastic_ranks_join_but_their_launcher_and_loaders_do_not(node):
    node.call("SetCap", uid=os.getuid(), threads=4)
    for report in train(node, *ELASTIC, *TORCHRUN, 2):
        assert (report["threads"], report["member"]["mode"]) == (2, "elastic")


@long
def test_a_script_that_reads_nproc(node):
    script = f'{shlex.join(TORCHRUN)}=${{NPROC:-8}} "$@"'
    reports = train(
        node, *RUN, "sh", "-c", script, "sh", ranks=8, options=["--context=fork"], env={"NPROC": None}
    )
    assert [(report["threads"], report["member"]["budget"]) for report in reports] == [(6, 6)] * 8


def test_twelve_loaders_are_part_of_their_rank(live):
    (report,) = train(live, *RUN, sys.executable, ranks=1, options=["--context=fork", "--loaders=12"])
    assert len(report["loaders"]) == 12


def test_a_script_that_sets_one_thread_itself_gets_one_everywhere(node):
    python = Python(node, *RUN)
    python("import os; os.environ['OMP_NUM_THREADS'] = '1'; import numpy, threadpoolctl, torch")
    assert python(
        "{torch.get_num_threads(), *(pool['num_threads'] for pool in threadpoolctl.threadpool_info())}"
    ) == {1}
    assert python("'mkl_get_max_threads() : 1' in torch.__config__.parallel_info()")
