"""An epoch of a loader for which the script asks for workers. Every batch comes from one of them."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from _allot.loaders import stock
from _allot.loaders.epoch import Epoch, Task
from _allot.loaders.policy import Times
from _allot.loaders.pool import SHORT_PATIENCE_SECONDS, Pool, Worker, WorkerError
from _allot.loaders.tuner import Tuner

_WORTH_STARTS = 2  # The epoch must last this many times as long as new workers take to start.


def iterate(loader: Any, tuner: Tuner) -> Any:
    generator = torch.Generator()
    generator.set_state((loader.generator or torch.default_generator).get_state())
    epoch = OwnWorkersEpoch(loader, tuner)
    if reason := epoch.start():
        tuner.keep(loader, reason)
        tuner.unfit = True
        return epoch.hand_back(generator)
    return epoch


class OwnWorkersEpoch(Epoch):
    def start(self) -> str | None:
        """Starts loading, or returns why the loader must be left to PyTorch."""
        loader, tuner = self._loader, self._tuner
        # As with PyTorch's persistent workers, a new epoch ends the last.
        if loader.persistent_workers and (last := tuner.last_epoch and tuner.last_epoch()):
            last.close()
        tuner.last_epoch = weakref.ref(self)
        if tuner.persistent and tuner.persistent[0].is_ours():
            (self._pool, self._inventory), tuner.persistent = tuner.persistent, None
        else:
            context = loader.multiprocessing_context or multiprocessing.get_context()
            self._pool = Pool(tuner.recipe(loader, None), context, self._seed)
            self._inventory = tuner.inventory(loader.dataset, loader.collate_fn)
        self._founders = 0  # Workers below this number take orders before they have said that they run.
        if not (first := self._draw()):
            return None
        if not tuner.verified and not first.draw.error and (reason := self._verify(first)):
            return reason
        self._founders = min(tuner.own, tuner.count)
        self._resize(self._count_that_pays())
        self._settled_at = tuner.count
        self._order_ahead()
        self._left_at = time.monotonic()
        return None

    def hand_back(self, generator: Any) -> Any:
        """PyTorch's iterator for this epoch. It draws from `generator` the seed that it would have had."""
        first = self._tasks[0].draw.indices
        self._abandon()
        self.close()
        return stock.resume(self._loader, first, self._sampling.rest, generator)

    def _verify(self, first: Task) -> str | None:
        """A second worker loads the first batch twice, to show whether a worker or its past matters."""
        pool = self._pool
        assert pool
        repeats = [Task(first.draw, first.seed) for _ in range(2)]
        try:
            pool.resize(2)
            self._order(first, pool.workers[0], digest=True)
            for repeat in repeats:
                self._order(repeat, pool.workers[1], digest=True, deliver=False)
            replies = [self._wait(task, self._loader.timeout or math.inf) for task in (first, *repeats)]
        except WorkerError as error:
            return f"a trial of its first batch failed ({error})"
        digests = set()
        for reply in replies:
            if not reply:
                return "a trial of its first batch timed out"
            if reply.failure:
                return f"a trial of its first batch failed ({stock.describe(reply.failure)})"
            digests.add(reply.digest)
        if len(digests) > 1:
            return "a batch depends on which worker loads it, or on what that has loaded before"
        for _ in repeats:
            self._held -= 1
            pool.release(pool.workers[1])
        assert reply
        self._tuner.verified = True
        self._tuner.start(Times(loading=reply.loading, computing=reply.computing), workers=2)
        return None

    def _order_ahead(self) -> None:
        if self._founders:  # Not during the trial, after which the sampler may go back to PyTorch.
            super()._order_ahead()

    def _adjust(self) -> None:
        if not self._pool:
            raise RuntimeError("a DataLoader worker has exited unexpectedly, so the epoch cannot go on")
        with self._ending_on_error():
            self._receive(0)
        if (count := self._count_that_pays()) != self._pool.count:
            self._resize(count)
        for each in self._pool.workers.values():
            if each.number >= self._tuner.own and each.start and each.start.failure:
                reason = f"worker {each.number} could not start ({stock.describe(each.start.failure)})"
                self._tuner.keep(self._loader, reason)
        self._order_ahead()

    def _count_that_pays(self) -> int:
        """The policy's count, without workers that would come too late. A spawned one takes seconds."""
        pool, tuner = self._pool, self._tuner
        assert pool
        present = max(pool.count, min(tuner.own, tuner.count))
        if tuner.count <= present or self._loader.persistent_workers:
            return tuner.count
        seconds_left = self._batches_left() * tuner.batch_seconds / present
        cost = (tuner.count - present) * tuner.start_seconds
        return tuner.count if seconds_left > _WORTH_STARTS * cost else present

    def _resize(self, count: int) -> None:
        pool = self._pool
        assert pool
        # A new worker would see the change, which the others do not. So none that is shed could come back.
        if pool.count and self._inventory.changed():
            self._tuner.keep(
                self._loader, "its dataset has changed, so the present workers stay until they end"
            )
            return
        try:
            pool.resize(count)
        except WorkerError as error:
            if len(pool.workers) < self._tuner.own:
                raise
            self._tuner.keep(self._loader, str(error))

    def _takes_orders(self, worker: Worker) -> bool:
        if worker.number < self._tuner.own:
            return worker.number < self._founders or bool(worker.start)
        return bool(worker.start and not worker.start.failure)

    def _deliver(self, task: Task) -> Any:
        if task.draw.error:
            self._finish()
        timeout = self._loader.timeout
        with self._ending_on_error():
            if not (reply := self._wait(task, timeout or math.inf)):
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
            try:
                if reply.failure:
                    reply.failure.reraise()
                return self._unpack(task)
            finally:
                self._finish()

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self._abandon()
            raise RuntimeError(*error.args) from None

    def _dismiss_workers(self) -> None:
        self._forget_orders()
        if self._pool:
            self._pool.close(SHORT_PATIENCE_SECONDS)
            self._inventory = self._tuner.inventory(self._loader.dataset, self._loader.collate_fn)

    def _abandon(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _leave_pool(self) -> None:
        pool = self._pool
        if pool and pool.is_ours() and self._loader.persistent_workers:
            # The next epoch discards the replies that are still to come.
            with contextlib.suppress(
                Exception
            ):  # If a batch cannot be unpacked, it starts new workers instead.
                for task in self._tasks:
                    if task.worker and task.reply:
                        if task.reply.packed:
                            self._unpack(task)
                        pool.release(task.worker)
                self._tuner.persistent, pool = (pool, self._inventory), None
        self._pool = None
        self._tasks.clear()
        if pool:
            pool.close()
