"""A PyTorch job with one made-up trouble, which its flags choose. It says when it has started to train."""

import argparse
import hashlib
import multiprocessing
import os
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
for flag in ("issuing", "sleeping", "decoding", "reading", "opening"):
    parser.add_argument(
        f"--{flag}", type=float, default=0, help="milliseconds for each step, batch or worker"
    )
for flag in ("workers", "threads", "children", "awaited", "matrix"):
    parser.add_argument(f"--{flag}", type=int, default=0)
parser.add_argument("--batches", type=int, default=100_000, help="in an epoch")
options = parser.parse_args()


def burn(milliseconds):
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        pass


class Batches(Dataset):
    def __len__(self):
        return options.batches

    def __getitem__(self, index):
        burn(options.decoding)
        time.sleep(options.reading / 1000)
        return index


def start_children(count, milliseconds):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=burn, args=(milliseconds,), daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    return children


def open_files(_):
    time.sleep(options.opening / 1000)


def step(number):
    burn(options.issuing)
    time.sleep(options.sleeping / 1000)
    if options.matrix:
        torch.ones(options.matrix, options.matrix).matrix_power(3)
    if number % 10 == 0:
        for child in start_children(options.awaited, 300):
            child.join()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


if __name__ == "__main__":
    if "RENDEZVOUS" in os.environ:
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=2)
    start_children(options.children, 1e9)
    for _ in range(options.threads):  # hashlib lets go of the interpreter's lock
        threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2**31 - 1)).start()
    loader = DataLoader(Batches(), None, num_workers=options.workers, worker_init_fn=open_files)
    print("training", flush=True)
    while True:
        for number in loader:
            step(number)
