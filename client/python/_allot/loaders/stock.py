"""What tuning borrows from PyTorch's own loader. The private names that it needs are all in this file."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.autograd.profiler import record_function
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _BaseDataLoaderIter, _SingleProcessDataLoaderIter

from _allot.loaders import meter
from _allot.native import follower

OLDEST_RELEASE = (1, 13)

iterate: Callable[[Any], Any] = DataLoader.__iter__
_next_unmeasured = _SingleProcessDataLoaderIter._next_data
_is_profiling = torch.autograd._profiler_enabled
_NO_LABEL = contextlib.nullcontext()


def profiler_label() -> Any:
    """Profilers know a loader by how this begins. Without one it is left out, since it is slow."""
    return record_function("enumerate(DataLoader)#TunedIter.__next__") if _is_profiling() else _NO_LABEL


def has_own_iterator(loader: Any) -> bool:
    return any(
        getattr(type(loader), name) is not getattr(DataLoader, name)
        for name in ("_get_iterator", "_index_sampler", "_auto_collation")
    )


def watch_for_bypass(report: Callable[[Any], None]) -> None:
    """Reports each loader for which one of PyTorch's iterators is built other than by DataLoader.__iter__."""

    class Dataset:
        """An iterator's constructor sets this. A wrapper around that would show in PyTorch's warnings."""

        def __set__(self, iterator: Any, dataset: Any) -> None:
            vars(iterator)["_dataset"] = dataset
            caller = sys._getframe(1)
            if isinstance(loader := caller.f_locals.get("loader"), DataLoader) and not any(
                frame.f_code is iterate.__code__ for frame, _ in traceback.walk_stack(caller)
            ):
                report(loader)

    _BaseDataLoaderIter._dataset = Dataset()


def fetch(dataset: Any, batched: bool, indices: Any) -> Any:
    """What collate_fn is given."""
    if not batched:
        return dataset[indices]
    if fetch_all := getattr(dataset, "__getitems__", None):
        return fetch_all(indices)
    return [dataset[index] for index in indices]


def draw_epoch_seed(generator: Any) -> int:
    """The same draw as PyTorch's, so that the samples come in the order that they would without tuning."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())


def enter_worker() -> None:
    torch.set_num_threads(1)
    meter.name_as_worker()


def set_worker_info(**fields: Any) -> None:
    """What get_worker_info() returns from now on. Without fields, that is None."""
    worker._worker_info = worker.WorkerInfo(**fields) if fields else None


def wrap_exception(worker_id: int) -> Any:
    """The exception that is being handled. Its reraise() raises it as PyTorch does for a worker."""
    return ExceptionWrapper(where=f"in DataLoader worker process {worker_id}")


def describe(failure: Any) -> str:
    """The type and message of an exception from wrap_exception(), on one line."""
    lines = failure.exc_msg.strip().splitlines()
    name = failure.exc_type.__name__
    return str(next((line for line in reversed(lines) if line.partition(":")[0].endswith(name)), name))


def storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()


def storage_bytes(tensor: Any) -> int:
    """A worker moves a tensor's whole storage to shared memory, however little of it the tensor shows."""
    if tensor.layout != torch.strided:
        return 0  # Its parts are pickled, and so weighed, one by one.
    return int(storage_of(tensor).nbytes())


def resume(loader: Any, first: Any, rest: Iterator[Any], generator: Any) -> Any:
    """PyTorch's own iterator, for an epoch whose first indices have already been taken from the sampler."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)

    class Resumed:
        def __iter__(self) -> Iterator[Any]:
            return itertools.chain([first], rest)

        def __len__(self) -> int:
            return len(sampler)

    copy = object.__new__(DataLoader)
    vars(copy).update(vars(loader), generator=generator, persistent_workers=False, **{name: Resumed()})
    return iterate(copy)


class Pinner:
    """Pins batches by passing each through a loader that has no workers."""

    def __init__(self, loader: Any) -> None:
        self._batch: list[Any] = [None]
        self._lock = threading.Lock()
        self._loader = iterate(
            DataLoader(
                self._batch,
                batch_size=None,
                sampler=itertools.repeat(0),
                collate_fn=lambda batch: batch,
                pin_memory=True,
                pin_memory_device=getattr(loader, "pin_memory_device", ""),
                generator=torch.Generator(),
            )
        )
        self._thread = ThreadPoolExecutor(1, "pt_data_pin", _enter_pinning_thread, (_use_present_device(),))

    def pin(self, batch: Any) -> Any:
        with self._lock:
            self._batch[0] = batch
            try:
                return _next_unmeasured(self._loader)
            finally:
                self._batch[0] = None

    def unpack_and_pin(self, unpack: Callable[[bytes], Any], packed: bytes) -> Future[Any]:
        """Does both on a thread of its own."""
        return self._thread.submit(lambda: self.pin(unpack(packed)))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _enter_pinning_thread(use_device: Callable[[], object]) -> None:
    torch.get_num_threads()  # A thread's first call overwrites its count with the default.
    follower.follower_confine_new_thread()
    use_device()


def _use_present_device() -> Callable[[], object]:
    """A function that gives a new thread the caller's device. Pinning would otherwise wake the first one."""
    accelerator: Any = getattr(torch, "accelerator", None)
    if accelerator and accelerator.is_available():
        index = accelerator.current_device_index()
        return lambda: accelerator.set_device_index(index)
    if torch.cuda.is_available():
        index = torch.cuda.current_device()
        return lambda: torch.cuda.set_device(index)
    return lambda: None
