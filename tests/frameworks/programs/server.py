"""A server spawns an engine, which forks two ranks that change their titles at once, as vLLM does."""

import multiprocessing

import probe
import regression
import torch
from setproctitle import setproctitle


def rank(index):
    setproctitle(f"server::worker{index}")
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=index, world_size=2)
    probe.hold(f"rank {index}", regression.train_alone())
    torch.distributed.destroy_process_group()


def run_all(processes):
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def engine():
    setproctitle("server::engine")
    run_all([multiprocessing.get_context("fork").Process(target=rank, args=[index]) for index in range(2)])


if __name__ == "__main__":
    run_all([multiprocessing.get_context("spawn").Process(target=engine)])
