"""A worker process of a tuned loader. It says whether it could start, then answers each Order."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from _allot.loaders import batches, files, room, seeds, stock
from _allot.loaders.inventory import Inventory

STARTED = -1  # the ticket of a worker's first reply, which answers no order
HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # blocked from a fork until the worker has its own handlers
_WEIGH_EVERY_SECONDS = 2


class Recipe(NamedTuple):
    """What a worker needs of its loader."""

    dataset: Any
    batched: bool
    collate: Any
    init: Any
    most_workers: int
    # Only for a loader that has no workers of its own. Its dataset must not notice the move, nor change.
    inventory: Inventory | None


class Birth(NamedTuple):
    """What differs from worker to worker."""

    number: int
    seed: int
    time: float
    # The rest is for a forked worker.
    parent: int = 0
    positions: Mapping[int, int] = {}
    pipes: Mapping[int, int] = {}


class Order(NamedTuple):
    ticket: int
    packed_indices: bytes
    seed: int
    deliver: bool = True
    digest: bool = False


class Reply(NamedTuple):
    ticket: int
    failure: Any = None  # from stock.wrap_exception()
    packed: bytes = b""
    digest: bytes = b""
    batch_bytes: int = 0
    worker_bytes: int = 0
    loading: float = 0
    computing: float = 0
    queued: float = 0


def run(recipe: Recipe, birth: Birth, connection: Connection) -> None:
    gc.freeze()  # The program's garbage is not a worker's to finalize: it may be a file, or on a device.
    parent = birth.parent or os.getppid()
    # The program's handlers are meant for the program, and Ctrl-C reaches it without a worker's help.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.set_wakeup_fd(-1)
    # multiprocessing reports through this hook that the loop has stopped fetching a batch's shared memory.
    sys.excepthook = lambda *_: None
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)
    # An order or a reply may be larger than the socket's buffer, and must hold up neither side.
    inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(inbox, connection, parent), daemon=True)
    listener.start()
    threading.Thread(target=_send, args=(outbox, connection), daemon=True).start()

    worker = _Worker(recipe, birth.number)
    outbox.put(_dumps(worker.start(birth)))
    # Once it is told to stop, nobody wants the batches that are still on order.
    while (order := inbox.get()) and listener.is_alive():
        outbox.put(_dumps(worker.serve(order)))


def _listen(inbox: queue.SimpleQueue[Order | None], connection: Connection, parent: int) -> None:
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:
            if connection.poll(1):
                if (order := connection.recv()) is None:
                    break
                inbox.put(order)
    inbox.put(None)


def _send(outbox: queue.SimpleQueue[bytes], connection: Connection) -> None:
    with contextlib.suppress(OSError):
        while True:
            connection.send_bytes(outbox.get())


def _dumps(reply: Reply) -> bytes:
    try:
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
    except Exception:  # The exception's class is a local one.
        reply.failure.exc_type = RuntimeError
        return pickle.dumps(reply)


def _seconds_queued() -> float:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except OSError:
        return 0


class _Worker:
    def __init__(self, recipe: Recipe, number: int) -> None:
        self._recipe, self._number = recipe, number
        self._streams = seeds.GLOBAL_STREAMS
        self._failure: Any = None
        self._bytes, self._weighed_at = 0, -float("inf")

    def start(self, birth: Birth) -> Reply:
        recipe, seed = self._recipe, birth.seed
        try:
            stock.enter_worker()
            files.reopen(birth.positions)
            files.let_go(birth.pipes)
            if not recipe.inventory:
                self._show_info(seed + self._number)
                seeds.seed_all(self._streams, seed + self._number)
                torch.default_generator.manual_seed(seed + self._number)
                if recipe.init:
                    recipe.init(self._number)
            # worker_init_fn may have made generators.
            self._streams = (recipe.inventory or Inventory(recipe.dataset, recipe.collate)).streams
        except Exception:
            self._failure = stock.wrap_exception(self._number)
        return Reply(STARTED, self._failure, loading=time.monotonic() - birth.time)

    def serve(self, order: Order) -> Reply:
        if self._failure:
            return Reply(order.ticket, self._failure)
        start, computed, queued = time.monotonic(), time.process_time(), _seconds_queued()
        packed, digest = b"", b""
        try:
            batch = batches.on_one_thread(self._load, order) if self._recipe.inventory else self._load(order)
            if order.digest:
                digest, size = batches.digest(batch)
            if order.deliver:
                packed, size = batches.pack(batch)
        except Exception:
            return Reply(order.ticket, stock.wrap_exception(self._number))
        del batch
        queued, computed = _seconds_queued() - queued, time.process_time() - computed
        now = time.monotonic()
        if now - self._weighed_at > _WEIGH_EVERY_SECONDS:
            self._bytes, self._weighed_at = room.private_bytes(), now
        loading = max(now - start - queued, 0)
        return Reply(order.ticket, None, packed, digest, size, self._bytes, loading, computed, queued)

    def _load(self, order: Order) -> Any:
        recipe = self._recipe
        if isinstance(indices := pickle.loads(order.packed_indices), pickle.PicklingError):
            raise indices
        seeds.seed_all(self._streams, order.seed)
        self._show_info(None if recipe.inventory else order.seed)
        samples = stock.fetch(recipe.dataset, recipe.batched, indices)
        if recipe.collate is default_collate:
            self._show_info(order.seed)  # It then builds the batch in shared memory, which saves a copy.
        batch = recipe.collate(samples)
        if recipe.inventory and recipe.inventory.changed():
            raise RuntimeError("loading a batch changes the dataset")
        if order.digest and torch.cuda.is_initialized():
            raise RuntimeError("loading a batch uses CUDA")
        return batch

    def _show_info(self, seed: int | None) -> None:
        if seed is None:
            stock.set_worker_info()
        else:
            recipe = self._recipe
            stock.set_worker_info(
                id=self._number, num_workers=recipe.most_workers, seed=seed, dataset=recipe.dataset
            )
