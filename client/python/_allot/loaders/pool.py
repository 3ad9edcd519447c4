"""A tuned loader's workers, as the loop's process sees them. Nothing here runs unless the loop calls it."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from _allot.loaders import batches, files, meter, worker
from _allot.loaders.worker import Birth, Order, Recipe, Reply

_PATIENCE_AT_END_SECONDS = 5
SHORT_PATIENCE_SECONDS = 1


class WorkerError(RuntimeError):
    """A worker could not be started, has died or hangs."""


class Worker:
    def __init__(self, number: int, process: Any, connection: Any) -> None:
        self.number, self.process, self.connection = number, process, connection
        self.start: Reply | None = None  # its first reply, once that has come
        self.owed = 0  # batches that were ordered and have not been released


# Without this, the collector could close a worker's connection before the pool in the same cycle has used it.
_running: set[Worker] = set()


class Pool:
    def __init__(self, recipe: Recipe, context: Any, seed: int) -> None:
        self.count = 0  # Workers with this number or a higher one are on their way out.
        self.workers: dict[int, Worker] = {}
        self._recipe, self._context, self._seed = recipe, context, seed
        self._ending: dict[int, Any] = {}
        self._tickets = itertools.count()
        self._poller = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._pid = os.getpid()

    def __del__(self) -> None:
        if not sys.is_finalizing():  # By then multiprocessing has ended them.
            self.close()

    def is_ours(self) -> bool:
        """False in a forked child of the process that made it."""
        return os.getpid() == self._pid

    def resize(self, count: int) -> None:
        """A worker that is no longer wanted ends once its batches have been released."""
        self.count = count
        for number in range(count):
            if number not in self.workers:
                try:
                    self._start(number)
                except Exception as error:  # Under spawn it is whatever pickling the dataset raises.
                    raise WorkerError(f"a worker could not be started: {error}") from error
        for surplus in [each for each in self.workers.values() if each.number >= count and not each.owed]:
            self._stop(surplus)

    def order(self, target: Worker, indices: Any, seed: int, **options: bool) -> int:
        """Returns the ticket, which must be released once its reply has been unpacked."""
        ticket = next(self._tickets)
        try:
            packed = batches.pack(indices)[0]
        except Exception as error:  # It is the batch that fails, when its turn comes.
            packed = pickle.dumps(pickle.PicklingError(f"the sampler's indices cannot be sent: {error}"))
        with contextlib.suppress(ConnectionError):  # replies() reports its death.
            target.connection.send(Order(ticket, packed, seed, **options))
        target.owed += 1
        return ticket

    def release(self, source: Worker) -> None:
        source.owed -= 1
        if source.number >= self.count and not source.owed:
            self._stop(source)

    def replies(self, seconds: float) -> Iterator[tuple[Worker, Reply]]:
        """Those that have come, or that come first within that time. Raises WorkerError."""
        if self._ending:
            self._ending = {number: process for number, process in self._ending.items() if process.is_alive()}
        events = self._poller.poll(1000 * seconds)
        if seconds and not events:
            # A child of the worker's may keep its end of the connection open.
            for each in self.workers.values():
                if not each.process.is_alive():
                    raise _died(each)
        for descriptor, _ in events:
            if not (source := self._by_descriptor.get(descriptor)):
                continue
            try:
                reply: Reply = pickle.loads(source.connection.recv_bytes())
            except (EOFError, ConnectionError):
                raise _died(source) from None
            if reply.ticket == worker.STARTED:
                source.start = reply
            yield source, reply

    def close(self, patience: float = _PATIENCE_AT_END_SECONDS) -> None:
        """Workers get that long to finish the batch in hand."""
        if not self.is_ours():
            return
        self.count = 0
        for each in list(self.workers.values()):
            self._stop(each)
        deadline = time.monotonic() + patience
        while self._ending:
            _end(self._ending.popitem()[1], deadline - time.monotonic())

    def _start(self, number: int) -> None:
        # Two workers never have one number at once, since a dataset may name a file or a port after it.
        if previous := self._ending.pop(number, None):
            _end(previous, _PATIENCE_AT_END_SECONDS)
        forked = self._context.get_start_method() == "fork"
        birth = Birth(number, self._seed, time.monotonic())
        if forked:
            pipes = files.outgoing_pipes() if self._recipe.inventory else {}
            birth = birth._replace(parent=self._pid, positions=files.positions(), pipes=pipes)
        ours, theirs = self._context.Pipe()
        with theirs, _signals_held(worker.HELD_SIGNALS if forked else ()):
            process = self._context.Process(
                target=worker.run, args=(self._recipe, birth, theirs), daemon=True
            )
            process.start()
            self.workers[number] = self._by_descriptor[ours.fileno()] = Worker(number, process, ours)
            _running.add(self.workers[number])
            self._poller.register(ours, select.POLLIN)
            self._list()

    def _stop(self, target: Worker) -> None:
        del self.workers[target.number], self._by_descriptor[target.connection.fileno()]
        _running.discard(target)
        self._poller.unregister(target.connection)
        # Closing is not enough, because workers that were forked later have this end too.
        with target.connection, contextlib.suppress(OSError):
            os.set_blocking(target.connection.fileno(), False)
            target.connection.send(None)
        self._ending[target.number] = target.process
        self._list()

    def _list(self) -> None:
        meter.list_workers(self, tuple(each.process.pid for each in self.workers.values()))


@contextlib.contextmanager
def unpacking_from(source: Worker) -> Iterator[None]:
    """A batch's shared memory is fetched from its worker, which may have died since it replied."""
    try:
        yield
    except (EOFError, ConnectionError, FileNotFoundError):
        source.process.join(1)
        if source.process.is_alive():
            raise
        raise _died(source) from None


@contextlib.contextmanager
def _signals_held(signals: Iterable[int]) -> Iterator[None]:
    """Python drops an exception that a signal raises in a fork's handlers, and a child has ours at first."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end(process: Any, patience: float) -> None:
    process.join(max(patience, 0))
    if process.is_alive():
        process.kill()
        process.join(_PATIENCE_AT_END_SECONDS)


def _died(source: Worker) -> WorkerError:
    source.process.join(1)
    status = source.process.exitcode or 0
    cause = f"killed by signal: {signal.strsignal(-status)}" if status < 0 else f"exit code {status}"
    if status == -signal.SIGBUS:
        cause += "; /dev/shm may be full"
    return WorkerError(f"DataLoader worker (pid(s) {source.process.pid}) exited unexpectedly ({cause})")
