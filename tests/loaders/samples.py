"""Datasets and helpers for the tests of loaders."""

import random
import time

import allot
import numpy as np
import torch
from _allot.loaders import meter
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    """A sample is its index and what make() returns. Loading sleeps, so that workers have time to start."""

    def __init__(self, length=160, seconds=0.001):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index, self.make(index)

    def make(self, index):
        return torch.tensor([random.random(), np.random.rand(), np.random.randn(), torch.rand(()).item()])


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def tuned(dataset, workers, batch_size=4, **options):
    return allot.tune_loader(DataLoader(dataset, batch_size, num_workers=workers, **options))


def workers_now():
    return meter.read().pids


def train(loader, epochs=2, stop_after=None, seed=0, each_step=lambda step: None):
    """Returns everything that a loop sees, its own random numbers included, and the workers at each step."""
    seed_everything(seed)
    seen, workers = [], []
    for _ in range(epochs):
        for step, (indices, values) in enumerate(loader):
            own = (random.random(), np.random.randn(), torch.rand(()).item())
            seen.append((indices.tolist(), values.tolist(), own))
            workers.append(len(workers_now()))
            each_step(step)
            if step == stop_after:
                break
    return seen, workers


def from_workers(iterator):
    """How many of its batches have come from workers."""
    return iterator._delivered - getattr(iterator, "_loaded_here", 0)


def until_workers_deliver(iterator, count=1):
    """Takes batches until that many have come from workers, and returns them."""
    taken = []
    while from_workers(iterator) < count:
        taken.append(next(iterator))
    return taken


def indices_of(batches):
    return [index for batch in batches for index in batch[0].tolist()]
