"""Unmodified programs under `allot run`, with and without --tune-loaders."""

import json
import socket
import sys

import pytest

RUN = ("allot", "run", "--")
TUNED = ("allot", "run", "--tune-loaders", "--")

# It goes on until it has had two workers for a while, or for as many batches as it is told.
STARVED = """
import json, multiprocessing, random, sys, time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.03)
        return index, random.random() + torch.rand(()).item()

multiprocessing.set_start_method("fork")
torch.manual_seed(0)
seen, with_workers = [], 0
for batch in torch.utils.data.DataLoader(Slow(), shuffle=True, num_workers=int(sys.argv[1])):
    seen.append([part.item() for part in batch])
    with_workers += len(multiprocessing.active_children()) >= 2
    if with_workers == 20 or len(seen) == int(sys.argv[2]):
        break
print(json.dumps([with_workers, seen]))
"""


def output(bed, *command):
    result = bed.run(*command, timeout=180)
    assert result.returncode == 0 and "allot:" not in result.stderr, result.stderr
    return json.loads(result.stdout)


def test_a_starved_loop_gets_workers_and_the_same_batches(live):
    runs = [output(live, *TUNED, sys.executable, "-c", STARVED, own, 3000) for own in (0, 1)]
    assert [with_workers for with_workers, _ in runs] == [20, 20]
    assert all(first == second for first, second in zip(runs[0][1], runs[1][1]))


FAILING = """
import pickle, torch, traceback, warnings
torch.multiprocessing.set_start_method("fork")

class Failing(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(()).item() / (6 - index)

torch.manual_seed(0)
for workers in (0, 1):
    loader = torch.utils.data.DataLoader(Failing(), num_workers=workers)
    try:
        for batch in loader:
            print(batch.item())
    except ZeroDivisionError:
        print(traceback.format_exc(), pickle.dumps(loader))
"""


def test_without_the_flag_the_wait_is_measured_and_nothing_else_changes(live):
    batches = "from _allot.loaders import meter; print(meter.read().batches)"
    measured = live.run(*RUN, sys.executable, "-c", FAILING + batches, check=True)
    plain = live.run(sys.executable, "-c", FAILING + "print(12)", check=True)
    assert (measured.stdout, measured.stderr) == (plain.stdout, plain.stderr)


RANK = """
import json, multiprocessing, sys, time, torch, torch.distributed as dist

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.02)
        return index

dist.init_process_group("gloo")
sampler = torch.utils.data.DistributedSampler(Slow())
loader = torch.utils.data.DataLoader(sampler.dataset, 2, sampler=sampler)
epochs, workers = [], 0
for epoch in range(2):
    sampler.set_epoch(epoch)
    epochs.append([])
    for batch in loader:
        dist.all_gather(batches := [batch.clone(), batch.clone()], batch)
        epochs[-1] += torch.cat(batches).tolist()
        workers = max(workers, len(multiprocessing.active_children()))
if dist.get_rank() == 0:
    print(json.dumps([workers, epochs]))
dist.destroy_process_group()
"""


def test_two_ranks_lose_and_repeat_no_sample(live, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    live.environment["GLOO_SOCKET_IFNAME"] = "lo"
    # The oldest torchrun lacks --local-addr.
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ("--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}")
    torchrun = (sys.executable, "-m", "torch.distributed.run", *address, "--nproc_per_node=2")
    workers, epochs = output(live, *TUNED, *torchrun, tmp_path / "rank.py")
    assert workers and epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(400))


def test_the_flag_is_exported_and_not_inherited_by_another_job(live):
    show = ("sh", "-c", "echo ${ALLOT_TUNE_LOADERS-unset}")
    assert live.run(*TUNED, *show).stdout == "1\n"
    assert live.run(*TUNED, *RUN, *show).stdout == "unset\n"
    assert "export ALLOT_TUNE_LOADERS=1\n" in live.run("allot", "env", "--tune-loaders").stdout


def test_it_cannot_go_with_static(bed):
    result = bed.run("allot", "run", "--static", "--tune-loaders", "--", "true")
    assert result.returncode == 2 and "--static keeps out the code that --tune-loaders needs" in result.stderr


SPAWNING = """
import json, numpy, os, threadpoolctl, torch

class Threads(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        pools = threadpoolctl.threadpool_info()
        return max(torch.get_num_threads(), *(pool["num_threads"] for pool in pools))

if __name__ == "__main__":
    loaders = [torch.utils.data.DataLoader(Threads(), num_workers=1, multiprocessing_context=method)
               for method in ("fork", "spawn", "forkserver")]
    print(json.dumps([batch.item() for loader in loaders for batch in loader]))
"""


def test_workers_run_one_thread_however_they_start(node, tmp_path):
    pytest.importorskip("threadpoolctl")
    (tmp_path / "spawning.py").write_text(SPAWNING)
    assert output(node, *TUNED, sys.executable, tmp_path / "spawning.py") == [1] * 12


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_whose_program_does_not_import_pytorch_starts_in_silence(live, method):
    loader = f"torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context='{method}')"
    source = f"import torch; print([batch.item() for batch in {loader}])"
    assert output(live, *TUNED, sys.executable, "-c", source) == [0, 1, 2, 3]
