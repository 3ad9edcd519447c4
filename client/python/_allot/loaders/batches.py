"""Keeps a batch the same in every process, packs it for the way to the loop's, and compares it."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import pickle
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # It teaches ForkingPickler to send tensors through shared memory.

from _allot import guards
from _allot.loaders import stock

_on_one_thread = False


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The thread count decides the order in which numbers are added. A dataset may read another loader."""
    global _on_one_thread
    outer, _on_one_thread = _on_one_thread, True
    try:
        with contextlib.nullcontext() if outer else guards.one_thread():
            yield
    finally:
        _on_one_thread = outer


class _Packer(ForkingPickler):
    shared_bytes = 0

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            self.shared_bytes += stock.storage_bytes(thing)
        return NotImplemented


def pack(batch: Any) -> tuple[bytes, int]:
    """Returns what pickle.loads() turns back into the batch, once, and the shared memory that it takes."""
    file = io.BytesIO()
    packer = _Packer(file, pickle.HIGHEST_PROTOCOL)
    packer.dump(batch)
    return file.getvalue(), packer.shared_bytes


class _Digester(pickle.Pickler):
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.shared_bytes = 0
        super().__init__(self, protocol=4)
        self.fast = True  # Equal values must look alike, whether or not they are one object.

    def write(self, data: Any) -> None:
        self.hash.update(data)

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, torch.Tensor) or thing.layout != torch.strided or thing.is_nested:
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
