"""liballot's membership calls. <allot/member.h> has their contracts."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_int, c_uint, c_void_p

from _allot.native import follower, liballot

MAX_THREADS = 4096

_join = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p))(("allot_join", liballot))
_leave = ctypes.CFUNCTYPE(None, c_void_p)(("allot_leave", liballot))
_wait = ctypes.CFUNCTYPE(c_uint, c_void_p, c_uint, c_int)(("allot_wait", liballot))
# These do not block, so they keep the GIL: taking it back can cost a switch interval.
_threads = ctypes.PYFUNCTYPE(c_uint, c_void_p)(("allot_threads", liballot))
_budget = ctypes.PYFUNCTYPE(c_uint, c_void_p)(("allot_budget", liballot))


class Membership:
    """One join, which follower_exit() ends.

    It also keeps the member until the last reference goes, so that no thread is left waiting on freed memory.
    """

    def __init__(self, name: str | None = None, threads: int = 0) -> None:
        self._handle = c_void_p()
        self._leave = _leave  # globals may be gone by the time __del__ runs
        error = follower.follower_enter(None if name is None else os.fsencode(name), threads)
        if error := error or _join(None, self._handle):
            raise OSError(-error, f"cannot join allot: {os.strerror(-error)}")

    def __del__(self) -> None:
        self._leave(self._handle)

    def threads(self) -> int:
        return int(_threads(self._handle))

    def budget(self) -> int:
        return int(_budget(self._handle))

    def wait(self, seen: int, seconds: float) -> int:
        return int(_wait(self._handle, seen, round(seconds * 1000)))
