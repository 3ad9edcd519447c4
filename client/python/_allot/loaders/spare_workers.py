"""An epoch of a loader for which the script asks for no workers.

A batch that is loaded in the loop's process is the reference, and workers are only a way to have it sooner.
So whenever a worker fails, dies or hangs, or the dataset changes, the batch is loaded here after all. A
dataset's exception is thus raised by the dataset itself.
"""

from __future__ import annotations

import multiprocessing
import time
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from _allot.loaders import batches, seeds, stock
from _allot.loaders.epoch import Epoch, Task
from _allot.loaders.pool import SHORT_PATIENCE_SECONDS, Pool, Worker, WorkerError
from _allot.loaders.tuner import Tuner

_WORTH_WORKERS_SECONDS = 0.3  # of loading, still to be done in the epoch
_LEAST_PATIENCE_SECONDS = 10
_PATIENCE_IN_BATCHES = 50
_MOST_SETBACKS = 3  # with fewer than _FORGIVEN_AFTER batches between them
_FORGIVEN_AFTER = 100

SHARED_GENERATORS = "it is read on a thread that shares its random generators with the main one"


class _Setbacks:
    def __init__(self) -> None:
        self._count = self._last = 0

    def too_many(self, batch: int) -> bool:
        """Counts one more."""
        self._count = 1 if batch - self._last >= _FORGIVEN_AFTER else self._count + 1
        self._last = batch
        return self._count > _MOST_SETBACKS


class SpareWorkersEpoch(Epoch):
    _unpickle = staticmethod(batches.unpack_private)

    def __init__(self, loader: Any, tuner: Tuner) -> None:
        super().__init__(loader, tuner)
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._only_copies = _only_copies(self._dataset, self._collate)
        self._inventory = tuner.inventory(self._dataset, self._collate)
        self._watching = True
        self._changes, self._failures = _Setbacks(), _Setbacks()
        self._loaded_here = 0
        self._seconds_here = self._longest = 0.0
        self._trial: tuple[Task, bytes, float] | None = None  # with the digest that it must have, and when

    def _adjust(self) -> None:
        if self._pool and not self._pool.is_ours():
            self._leave_pool()
        if not seeds.may_borrow():
            self._keep(SHARED_GENERATORS)
        # The watch decides which generators are seeded. So unless none is, it must not depend on timing.
        elif self._watching and (self._pool or not self._only_copies) and self._inventory.changed():
            self._leave_pool()
            self._inventory = self._tuner.inventory(self._dataset, self._collate)
            if self._inventory.handle:
                self._keep(f"its dataset holds an open {self._inventory.handle}")
            if self._changes.too_many(self._delivered):
                self._watching = False
                self._keep("its dataset changes during the epoch")
        try:
            if self._pool:
                self._receive(0)
                self._judge_trial()
            if self._tuner.verified and (self._pool or self._wants_workers()):
                self._resize(self._tuner.count)
            self._order_ahead()
        except WorkerError as error:
            self._set_back(str(error))

    def _wants_workers(self) -> bool:
        if not self._tuner.count or not self._loaded_here:
            return False
        return self._batches_left() * self._seconds_here / self._loaded_here > _WORTH_WORKERS_SECONDS

    def _resize(self, count: int) -> None:
        if not self._pool:
            if self._only_copies:
                self._inventory = self._tuner.inventory(self._dataset, self._collate)
            # Any other start method would run the script again, which need not be written to allow that.
            recipe = self._tuner.recipe(self._loader, self._inventory)._replace(collate=self._collate)
            self._pool = Pool(recipe, multiprocessing.get_context("fork"), self._seed)
        if count != self._pool.count:
            self._pool.resize(count)
        for each in self._pool.workers.values():
            if each.start and each.start.failure:
                raise WorkerError(stock.describe(each.start.failure))
        if not self._pool.workers:
            self._leave_pool()

    def _takes_orders(self, worker: Worker) -> bool:
        return self._tuner.verified and bool(worker.start)

    def _deliver(self, task: Task) -> Any:
        try:
            if task.worker and not self._wait(task, self._patience()):
                raise WorkerError("a worker hangs")
        except WorkerError as error:
            self._set_back(str(error))
        try:
            failure = task.reply and task.reply.failure and stock.describe(task.reply.failure)
            if task.reply and not failure:
                try:
                    return self._unpack(task)
                except Exception as error:
                    failure = f"{type(error).__name__}: {error}"
            if task.draw.error:
                return None
            batch = self._load_here(task)
            if failure:
                self._set_back(failure)
            elif not self._tuner.verified and not self._pool and self._wants_workers():
                self._start_trial(task, batch)
            return self._pinner.pin(batch) if self._pinner else batch
        finally:
            self._finish()

    def _load_here(self, task: Task) -> Any:
        if self._only_copies or not seeds.may_borrow():
            return self._load_and_time(task)
        streams = self._inventory.streams
        programs = seeds.save(streams)
        try:
            seeds.seed_all(streams, task.seed)
            if self._tuner.kept:  # No worker will make up for the threads, or has to get the same sums.
                return self._load_and_time(task)
            return batches.on_one_thread(self._load_and_time, task)
        finally:
            seeds.restore(streams, programs)

    def _load_and_time(self, task: Task) -> Any:
        start = time.monotonic()
        batch = self._collate(stock.fetch(self._dataset, self._batched, task.draw.indices))
        seconds = time.monotonic() - start
        self._times.blocked += seconds
        self._times.loading = self._times.computing = seconds
        self._loaded_here += 1
        self._seconds_here += seconds
        self._longest = max(self._longest, seconds)
        return batch

    def _start_trial(self, task: Task, batch: Any) -> None:
        """The first worker repeats a batch of the loop's, which goes on loading for itself meanwhile."""
        try:
            digest, self._tuner.batch_bytes = batches.digest(batch)
            self._resize(1)
            assert self._pool
            repeat = Task(task.draw, task.seed)
            self._order(repeat, self._pool.workers[0], digest=True, deliver=False)
            self._trial = (repeat, digest, time.monotonic())
        except Exception as error:
            self._set_back(f"{type(error).__name__}: {error}")

    def _judge_trial(self) -> None:
        if not self._trial:
            return
        task, digest, started = self._trial
        if not task.reply:
            if time.monotonic() - started > self._patience():
                raise WorkerError("a worker hangs")
        elif task.reply.failure:
            self._keep(f"it cannot be loaded in a worker ({stock.describe(task.reply.failure)})")
        elif task.reply.digest != digest:
            self._keep("a batch comes out differently in a worker")
        else:
            assert self._pool and task.worker
            self._pool.release(task.worker)
            self._trial, self._held = None, 0
            self._tuner.verified = True
            self._tuner.limit(workers=1)

    def _patience(self) -> float:
        return max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_BATCHES * self._longest)

    def _set_back(self, cause: str) -> None:
        self._dismiss_workers()
        if not self._tuner.verified or self._failures.too_many(self._delivered):
            self._keep(f"it cannot be loaded in a worker ({cause})")

    def _keep(self, reason: str) -> None:
        self._leave_pool()
        self._tuner.keep(self._loader, reason)

    def _dismiss_workers(self) -> None:
        self._leave_pool(patience=SHORT_PATIENCE_SECONDS)

    def _leave_pool(self, **patience: float) -> None:
        pool, self._pool, self._trial = self._pool, None, None
        self._forget_orders()
        if pool:
            pool.close(**patience)


def _only_copies(dataset: Any, collate: Any) -> bool:
    """Whether loading runs none of the program's code, so that neither seeds nor threads can matter."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    plain = type(dataset) in (TensorDataset, list, torch.Tensor, seeds.numpy and seeds.numpy.ndarray)
    return plain and collate is default_collate
