"""Real programs on a real NVIDIA card. The other suites use a double of the driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.admin import allot_json
from support.harness import cpu_list, on_device, wait_until
from support.python import PROBES, RUN, TORCHRUN, Python
from support.waiting import eventually

TRAIN = Path(__file__).with_name("train.py")
# The driver then numbers the cards as nvidia-smi does.
IN_BUS_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
NOT_INITIALISED = 3
USES = {
    "torch": "import torch; kept = torch.ones(1, device='cuda')",
    "jax": "import jax; kept = jax.device_put(1.0, jax.devices('gpu')[0])",
    "cupy": "import cupy; kept = cupy.ones(1)",
}


def cards(field):
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).split()


def addresses():
    return [address[-12:].lower() for address in cards("pci.bus_id")]


def share(bed):
    return bed.call("Status")["devices"][0]["share"]


def test_the_daemon_finds_the_cards_that_the_driver_has(live):
    found = live.call("Status")["devices"]
    assert [card["address"] for card in found if card["vendor"] == "NVIDIA"] == addresses()


def test_a_card_is_found_by_its_uuid(live):
    python = Python(live, *RUN, env=on_device(cards("uuid")[-1]))
    python("import numpy")
    assert python.entry()["devices"] == addresses()[-1:]


def test_a_program_that_uses_no_card_keeps_its_threads(live):
    code = (sys.executable, "-c", "import torch; print(torch.get_num_threads())")
    assert live.run(*RUN, *code, check=True).stdout == live.run(*code, check=True).stdout


@pytest.mark.parametrize("library", USES)
def test_a_program_that_uses_a_card_gets_its_share(live, library):
    pytest.importorskip(library)
    python = Python(live, *RUN, env={**IN_BUS_ORDER, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    python(PROBES + USES[library])
    eventually(lambda: python("blas()"), share(live))
    assert set(python.entry(budget=share(live))["devices"]) <= set(addresses())
    assert python.entry()["home"]


def test_asking_never_initialises_the_driver(live):
    python = Python(live, *RUN, env=on_device(0))
    python(f"{PROBES}\nimport torch\ndriver = ctypes.CDLL('libcuda.so.1')")
    wait_until(lambda: python("0") == 0 and python.entry()["seconds"] > 5)
    assert python("driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))") == NOT_INITIALISED
    python("if not (child := os.fork()): os._exit(int(torch.full([1], 7, device='cuda').item()))")
    assert python("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 7


def test_a_rank_and_nccls_threads_make_way_for_a_neighbour(bed):
    bed.start_daemon(config="lending = no")
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "RANK": 0, "WORLD_SIZE": 1}
    python = Python(bed, *RUN, env={**IN_BUS_ORDER, **on_device(0), **variables, "NCCL_SOCKET_IFNAME": "lo"})
    python("import torch; torch.distributed.init_process_group('nccl')")
    python("torch.distributed.all_reduce(torch.ones(8, device='cuda')); torch.cuda.synchronize()")
    assert python("torch.get_num_threads()") == share(bed)

    neighbour = bed.start(*RUN, "sh", "-c", "while :; do :; done", env={**IN_BUS_ORDER, **on_device(0)})
    eventually(lambda: python("torch.get_num_threads()"), share(bed) // 2)
    threads = Path(f"/proc/{python.process.pid}/task")

    def masks():
        return {frozenset(os.sched_getaffinity(int(thread.name))) for thread in threads.iterdir()}

    eventually(masks, {frozenset(cpu_list(python.entry()["home"]))})
    bed.kill(neighbour)
    eventually(lambda: python("torch.get_num_threads()"), share(bed))


def train(bed, launcher, workers):
    result = bed.run(*launcher, *TORCHRUN, 1, TRAIN, workers, 40, timeout=300)
    assert result.returncode == 0 and "allot:" not in result.stderr, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_training_gives_the_same_losses_as_without_allot(live):
    plain, budgeted = train(live, (), 2), train(live, RUN, 2)
    assert budgeted["losses"] == plain["losses"]
    assert budgeted["threads"] == share(live)


def test_a_tuned_loader_gives_the_same_pinned_batches_from_any_start(live):
    few, many = (train(live, ("allot", "run", "--tune-loaders", "--"), workers) for workers in (0, 4))
    assert few["losses"] == many["losses"]
    assert few["pinned"] and many["pinned"]
    assert few["most_workers"] > 0


def test_a_starved_job_is_told_to_add_workers(live):
    command = ("allot", "run", "--name", "train", "--", *TORCHRUN, 1, TRAIN, 1, 1_000_000)
    assert live.start(*command, stdout=subprocess.PIPE).stdout.readline()
    eventually(lambda: allot_json(live, "explain", "train")["diagnosis"]["cause"], "few_workers")
