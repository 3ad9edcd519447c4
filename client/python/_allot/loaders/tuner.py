"""What is known about one tuned loader, from epoch to epoch."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import weakref
from typing import Any

import torch

from _allot.loaders import room
from _allot.loaders.inventory import Inventory
from _allot.loaders.policy import WORKERS_PER_CPU, Policy, Times
from _allot.loaders.pool import Pool
from _allot.loaders.worker import Recipe, Reply

_USUAL_DEPTH = 2
_LEAST_WORKER_BYTES = 32 << 20
_MOST_RANKS = 16  # on a node, where only the size of the whole process group is known

_said: set[str] = set()


def say_kept(loader: Any, reason: str) -> None:
    dataset = type(loader.dataset).__name__
    message = f"allot: the loader of {dataset} keeps num_workers={loader.num_workers}: {reason}"
    if message not in _said:
        _said.add(message)
        with contextlib.suppress(AttributeError, OSError, ValueError):  # There is no stderr, or it is closed.
            sys.stderr.write(f"{message}\n")


class Tuner:
    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.own: int = loader.num_workers
        self.depth: int = loader.prefetch_factor or _USUAL_DEPTH  # batches that a worker is ahead
        self.policy = Policy(self.own)
        self.kept = False  # It stays at its own number.
        self.unfit = False  # It is left to PyTorch.
        self.verified = False  # A worker has been seen to repeat a batch exactly.
        self.most = max(self.own, WORKERS_PER_CPU * (os.cpu_count() or 1))
        self.last_length = 0  # batches that the program took in the last epoch
        self.batch_bytes = 0
        self.batch_seconds = self.start_seconds = 0.0  # what a worker has lately taken for each
        self.persistent: tuple[Pool, Inventory] | None = None
        self.last_epoch: Any = None  # a weak reference
        self._worker_bytes = _LEAST_WORKER_BYTES
        self._inventory: Inventory | None = None
        self._collate: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Its loader holds it. A copy of that holds None instead, and can be unpickled without allot."""
        return type(None), ()

    @property
    def count(self) -> int:
        return self.own if self.kept else self.policy.count

    def keep(self, loader: Any, reason: str) -> None:
        if not self.kept:
            self.kept = True
            say_kept(loader, reason)

    def inventory(self, dataset: Any, collate: Any) -> Inventory:
        """Of both as they are now."""
        if not self._inventory or self._collate is not collate or self._inventory.changed():
            self._inventory, self._collate = Inventory(dataset, collate), collate
        return self._inventory

    def recipe(self, loader: Any, inventory: Inventory | None) -> Recipe:
        batched = loader.batch_sampler is not None
        return Recipe(loader.dataset, batched, loader.collate_fn, loader.worker_init_fn, self.most, inventory)

    def weigh(self, reply: Reply) -> None:
        self.batch_seconds += (reply.loading - self.batch_seconds) * (0.1 if self.batch_seconds else 1)
        self.batch_bytes = max(self.batch_bytes, reply.batch_bytes)
        self._worker_bytes = max(_LEAST_WORKER_BYTES, reply.worker_bytes + self.depth * len(reply.packed))

    def start(self, first: Times, workers: int) -> None:
        self.policy.start(first, *self._limits(workers, 0))

    def limit(self, workers: int) -> None:
        """Lowers the count at once to what there is memory for."""
        self.policy.count = max(0, min(self.policy.count, self._limits(workers, 0)[1]))

    def observe(self, batch: Times, workers: int, held: int) -> None:
        """`held` batches are in shared memory now, and `workers` run."""
        if not self.kept and self.policy.observe(batch):
            self.policy.decide(*self._limits(workers, held))

    def _limits(self, workers: int, held: int) -> tuple[float, int]:
        free = room.measure(_ranks_on_node())
        # Beside its queue, a worker keeps alive the batch that the loop held when it was forked.
        queue_bytes = (self.depth + 1) * self.batch_bytes
        fitting = [float(self.most)]
        if queue_bytes:
            fitting.append((free.shared_memory + (held - 1) * self.batch_bytes) / queue_bytes)
        # Half of what is free, because a forked worker grows as it touches its parent's objects.
        fitting.append(workers + free.memory / 2 / (self._worker_bytes + queue_bytes))
        return free.cpus, math.floor(min(fitting))


def _ranks_on_node() -> int:
    if (size := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return max(int(size), 1)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return min(int(torch.distributed.get_world_size()), _MOST_RANKS)
    return 1
