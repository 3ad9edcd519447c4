"""One pass over a tuned loader: what is common to loaders with and without workers of their own.

Batches are numbered in the sampler's order and delivered in that order. Each has a seed of its own, so it
does not matter which process loads it, or whether it is loaded twice.
"""

from __future__ import annotations

import collections
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from _allot.loaders import meter, seeds, stock
from _allot.loaders.policy import Times
from _allot.loaders.pool import Pool, Worker, unpacking_from
from _allot.loaders.sampling import Draw, Sampling
from _allot.loaders.tuner import Tuner
from _allot.loaders.worker import STARTED, Reply


class Task:
    """A batch that has been drawn from the sampler and not yet delivered."""

    def __init__(self, draw: Draw, seed: int) -> None:
        self.draw, self.seed = draw, seed
        self.worker: Worker | None = None
        self.reply: Reply | None = None
        self.pinned: Future[Any] | None = None


class Epoch(Iterator[Any]):
    _unpickle: Callable[[bytes], Any] = staticmethod(pickle.loads)

    def __init__(self, loader: Any, tuner: Tuner) -> None:
        self._pool: Pool | None = None
        self._pinner = stock.Pinner(loader) if loader.pin_memory else None
        self._loader, self._tuner = loader, tuner
        self._sampling = Sampling(loader)
        self._seed = stock.draw_epoch_seed(loader.generator)
        self._tasks: collections.deque[Task] = collections.deque()
        self._ordered: dict[int, Task] = {}  # by ticket, until the reply comes
        self._drawn = self._delivered = 0
        self._held = 0  # replies that have come and not been delivered
        self._settled_at = 0  # the first batch whose times say something about the present count
        self._times = Times()
        self._left_at = time.monotonic()
        self._closed = False

    def __len__(self) -> int:
        return len(self._sampling.sampler)

    def __getstate__(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        entered = time.monotonic()
        self._times = times = Times(batches=1, working=entered - self._left_at)
        wait = meter.begin(sys._getframe().f_code)
        try:
            with stock.profiler_label():
                batch = self._next()
        except KeyboardInterrupt:
            # It may have cut a message in two, and a notebook goes on with the same loader.
            self._dismiss_workers()
            raise
        self._left_at = time.monotonic()
        times.receiving = self._left_at - entered - times.blocked
        workers = self._pool.count if self._pool else 0
        if not self._is_settled():
            self._settled_at = self._delivered + workers
        elif self._delivered > self._settled_at:
            self._tuner.observe(times, workers, self._held)
        meter.end(wait, 1, workers, not self._tuner.kept)
        return batch

    def _next(self) -> Any:
        if self._sampling.changed():
            self._tuner.keep(self._loader, "its sampler changes during the epoch")
        self._adjust()
        if not self._tasks and not self._draw():
            self.close()
            raise StopIteration
        batch = self._deliver(self._tasks[0])
        self._order_ahead()
        return batch

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._tuner.last_length = self._delivered
            self._leave_pool()
            if self._pinner:
                self._pinner.close()

    def __del__(self) -> None:
        if hasattr(self, "_closed") and not sys.is_finalizing():
            self.close()

    def _adjust(self) -> None:
        """Starts and stops workers. It is called before each batch."""
        raise NotImplementedError

    def _deliver(self, task: Task) -> Any:
        """Returns the first task's batch or raises its exception, and calls _finish() either way."""
        raise NotImplementedError

    def _takes_orders(self, worker: Worker) -> bool:
        raise NotImplementedError

    def _leave_pool(self) -> None:
        raise NotImplementedError

    def _dismiss_workers(self) -> None:
        """Ends them soon, and forgets what they were asked. The epoch can go on."""
        raise NotImplementedError

    def _forget_orders(self) -> None:
        self._ordered.clear()
        self._held = 0
        for task in self._tasks:
            task.worker = task.reply = task.pinned = None

    def _batches_left(self) -> float:
        """A program that left the last epoch early may do so again. Once it is past that, anything goes."""
        last = self._tuner.last_length
        expected = last if last >= self._delivered else min(self._sampling.length, 2 * self._delivered)
        return expected - self._delivered

    def _is_settled(self) -> bool:
        """Whether just the workers that the policy wants are at work."""
        if not self._pool:
            return not self._tuner.count
        workers = self._pool.workers.values()
        return len(workers) == self._tuner.count and all(each.start for each in workers)

    def _draw(self) -> Task | None:
        if not (draw := self._sampling.draw()):
            return None
        self._tasks.append(Task(draw, seeds.batch_seed(self._seed, self._drawn, draw.indices)))
        self._drawn += 1
        return self._tasks[-1]

    def _order_ahead(self) -> None:
        if not (pool := self._pool):
            return
        workers = [
            each for each in pool.workers.values() if each.number < pool.count and self._takes_orders(each)
        ]
        unordered = [task for task in reversed(self._tasks) if not task.worker and not task.draw.error]
        while workers and (target := min(workers, key=_load_of)).owed < self._tuner.depth:
            task = unordered.pop() if unordered else self._draw()
            if not task or task.draw.error:
                return
            self._order(task, target)

    def _order(self, task: Task, target: Worker, **options: bool) -> None:
        assert self._pool
        self._ordered[self._pool.order(target, task.draw.indices, task.seed, **options)] = task
        task.worker = target

    def _receive(self, seconds: float) -> None:
        assert self._pool
        for source, reply in self._pool.replies(seconds):
            if reply.ticket == STARTED:
                self._tuner.start_seconds = reply.loading
                continue
            if not (task := self._ordered.pop(reply.ticket, None)):
                self._discard(source, reply)
                continue
            task.reply = reply
            self._held += 1
            if not reply.failure:
                self._tuner.weigh(reply)
            if self._pinner and reply.packed:
                task.pinned = self._pinner.unpack_and_pin(self._unpickle, reply.packed)

    def _discard(self, source: Worker, reply: Reply) -> None:
        """Its worker keeps a batch's shared memory until the batch has been unpacked."""
        assert self._pool
        if reply.packed:
            with unpacking_from(source):
                pickle.loads(reply.packed)
        self._pool.release(source)

    def _wait(self, task: Task, seconds: float) -> Reply | None:
        """None if the time runs out."""
        start = time.monotonic()
        while not task.reply and (left := start + seconds - time.monotonic()) > 0:
            self._receive(min(left, 1))
            self._order_ahead()  # A worker may have started meanwhile.
        self._times.blocked += time.monotonic() - start
        return task.reply

    def _unpack(self, task: Task) -> Any:
        assert task.reply and task.worker
        times, reply = self._times, task.reply
        times.loading, times.computing, times.queued = reply.loading, reply.computing, reply.queued
        with unpacking_from(task.worker):
            return task.pinned.result() if task.pinned else self._unpickle(reply.packed)

    def _finish(self) -> None:
        """The first task is done with."""
        task = self._tasks.popleft()
        self._delivered += 1
        self._held -= bool(task.reply)
        if task.worker and self._pool:
            self._pool.release(task.worker)
        for stream in task.draw.stale_streams:
            stream.jump()
        if task.draw.error:
            raise task.draw.error


def _load_of(worker: Worker) -> tuple[int, int]:
    return worker.owed, worker.number
