"""Keeps a batch the same in every process, packs it for the way to the loop's, and compares it."""

from __future__ import annotations

import ctypes
import hashlib
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

# Importing this teaches ForkingPickler to send tensors through shared memory.
from torch.multiprocessing.reductions import StorageWeakRef

from _allot import guards
from _allot.loaders import stock

_SMALL_BYTES = 1 << 20  # Copying this much takes no longer than receiving it.
_MOST_SHARED = 32

_shared: list[Any] = []  # weak references to the storages that unpack_private() has left in shared memory
_on_one_thread = False


def on_one_thread(load: Callable[..., Any], *arguments: Any) -> Any:
    """The thread count decides the order in which numbers are added. A dataset may read another loader."""
    global _on_one_thread
    if _on_one_thread:
        return load(*arguments)
    try:
        _on_one_thread = True
        with guards.one_thread():
            return load(*arguments)
    finally:
        _on_one_thread = False


class _Packer(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Any] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
        return NotImplemented


def pack(batch: Any) -> tuple[bytes, int]:
    """Returns what pickle.loads() turns back into the batch, once, and the shared memory that it takes."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(batch)
    packer.dump(packer.tensors)  # A second pickle follows, which only refers to the tensors of the first.
    return file.getvalue(), sum(map(stock.storage_bytes, packer.tensors))


def unpack_private(packed: bytes) -> Any:
    """For a program that may keep any number of batches, as it can when it has no workers.

    A shared tensor holds a descriptor and a part of /dev/shm. So only a few large ones stay shared.
    """
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    batch, tensors = unpickler.load(), unpickler.load()
    _shared[:] = [each for each in _shared if not each.expired()]
    copies: dict[tuple[int, Any], Any] = {}  # Views of one storage stay views of one.
    for tensor in filter(_is_dense, tensors):
        storage = stock.storage_of(tensor)
        if (key := (storage.data_ptr(), tensor.dtype)) not in copies:
            copies[key] = storage if _may_stay_shared(storage) else storage.clone()
        tensor.set_(copies[key], tensor.storage_offset(), tensor.size(), tensor.stride())
    return batch


def _may_stay_shared(storage: Any) -> bool:
    if storage.nbytes() <= _SMALL_BYTES:
        return False
    reference = StorageWeakRef(storage)
    if any(each.cdata == reference.cdata for each in _shared):
        return True  # Many batches may be views of one tensor of the dataset's.
    if room := len(_shared) < _MOST_SHARED:
        _shared.append(reference)
    return room


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested)


class _Digester(pickle.Pickler):
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.shared_bytes = 0
        super().__init__(self, protocol=4)
        self.fast = True  # Equal values must look alike, whether or not they are one object.

    def write(self, data: Any) -> None:
        self.hash.update(data)

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, torch.Tensor) or not _is_dense(thing):
            return NotImplemented
        if thing.device.type != "cpu" or thing.requires_grad:
            raise ValueError("the batch holds a tensor that is on a device or needs gradients")
        dense = thing.contiguous()
        self.hash.update(
            (ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr())
        )
        self.shared_bytes += stock.storage_bytes(thing)
        return str, (f"{thing.dtype} {thing.shape}",)


def digest(batch: Any) -> tuple[bytes, int]:
    """Returns a hash of it, and the shared memory that it would take. Raises if it cannot be sent."""
    digester = _Digester()
    digester.dump(batch)
    return digester.hash.digest(), digester.shared_bytes
