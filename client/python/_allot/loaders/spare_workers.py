"""An epoch of a loader for which the script asks for no workers.

A batch that is loaded in the loop's process is the reference, and workers are only a way to have it sooner.
So whenever a worker fails, dies or hangs, or the dataset changes, the batch is loaded here after all. A
dataset's exception is thus raised by the dataset itself.
"""

from __future__ import annotations

import math
import multiprocessing
import time
from typing import Any

from torch.utils.data import Subset, TensorDataset, default_collate

from _allot.loaders import batches, seeds, stock
from _allot.loaders.epoch import Epoch, Task
from _allot.loaders.pool import Pool, Worker, WorkerError
from _allot.loaders.tuner import Tuner

_WORTH_WORKERS_SECONDS = 0.3  # of loading, still to be done in the epoch
_LEAST_PATIENCE_SECONDS = 10
_PATIENCE_IN_BATCHES = 50
_MOST_SETBACKS = 3  # with fewer than _FORGIVEN_AFTER batches between them
_FORGIVEN_AFTER = 100


class _Setbacks:
    def __init__(self) -> None:
        self._count = self._last = 0

    def too_many(self, batch: int) -> bool:
        """Counts one more."""
        self._count = 1 if batch - self._last >= _FORGIVEN_AFTER else self._count + 1
        self._last = batch
        return self._count > _MOST_SETBACKS


class SpareWorkersEpoch(Epoch):
    def __init__(self, loader: Any, tuner: Tuner) -> None:
        super().__init__(loader, tuner)
        self._inventory = tuner.inventory(loader)
        self._watching = True
        self._changes, self._failures = _Setbacks(), _Setbacks()
        self._loaded_here = 0
        self._seconds_here = self._longest = 0.0
        self._trial: tuple[Task, bytes, float] | None = None  # with the digest that it must have, and when
        try:
            self._length: float = len(self)
        except (TypeError, NotImplementedError):
            self._length = math.inf

    def _adjust(self) -> None:
        # Whether this goes on must not depend on timing, since it decides which generators are seeded.
        if self._watching and self._inventory.changed():
            self._leave_pool()
            self._inventory = self._tuner.inventory(self._loader)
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
        # A program that left the last epoch early may do so again. Once it is past that, anything goes.
        last = self._tuner.last_length
        expected = last if last >= self._delivered else min(self._length, 2 * self._delivered)
        return (expected - self._delivered) * self._seconds_here / self._loaded_here > _WORTH_WORKERS_SECONDS

    def _resize(self, count: int) -> None:
        if not self._pool:
            # Any other start method would run the script again, which need not be written to allow that.
            recipe = self._tuner.recipe(self._loader, self._inventory)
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
        loader = self._loader
        streams = [] if _only_copies(loader.dataset, loader.collate_fn) else self._inventory.streams
        batched = loader.batch_sampler is not None
        programs = seeds.save(streams)
        try:
            seeds.seed_all(streams, task.seed)
            with batches.one_thread():
                start = time.monotonic()
                batch = loader.collate_fn(stock.fetch(loader.dataset, batched, task.draw.indices))
                seconds = time.monotonic() - start
        finally:
            seeds.restore(streams, programs)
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
        self._leave_pool(patience=1)
        if not self._tuner.verified or self._failures.too_many(self._delivered):
            self._keep(f"it cannot be loaded in a worker ({cause})")

    def _keep(self, reason: str) -> None:
        self._leave_pool()
        self._tuner.keep(self._loader, reason)

    def _leave_pool(self, **patience: float) -> None:
        pool, self._pool, self._trial = self._pool, None, None
        self._ordered.clear()
        self._held = 0
        for task in self._tasks:
            task.worker = task.reply = task.pinned = None
        if pool:
            pool.close(**patience)


def _only_copies(dataset: Any, collate: Any) -> bool:
    """A short cut for the cheapest batches, beside which seeding would take long."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return collate is default_collate and type(dataset) in (TensorDataset, list)
