"""Runs PyTorch's operations on the calling thread alone, for a moment, as they run in a worker."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

import torch

# A lookup in this library searches those that it needs, so it finds PyTorch's own copies of the runtimes.
_library = ctypes.PyDLL(torch._C.__file__)
_set_openmp = getattr(_library, "omp_set_num_threads", lambda _: 0)
_swap_mkl = getattr(_library, "MKL_Set_Num_Threads_Local", lambda _: 0)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """torch.set_num_threads() would change other threads' default too, and drop the plans of convolutions."""
    threads = torch.get_num_threads()
    mkl_threads = _swap_mkl(1)
    try:
        _set_openmp(1)
        yield
    finally:
        _set_openmp(threads)
        _swap_mkl(mkl_threads)
