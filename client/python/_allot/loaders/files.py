"""Gives a forked worker its own position in each file that is open for reading.

A fork shares that position, so two processes that seek and read would get each other's bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat


def is_read_only_file(descriptor: int) -> bool:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return flags & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode)


def positions() -> dict[int, int]:
    """By descriptor. They are taken before the fork, since the parent reads on after it."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # It has been closed meanwhile.
            if descriptor > 2 and is_read_only_file(descriptor):
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def reopen(positions: dict[int, int]) -> None:
    for descriptor, position in positions.items():
        try:
            if not is_read_only_file(descriptor):
                continue
        except OSError:  # Another thread closed it before the fork.
            continue
        copy = os.open(f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
        os.lseek(copy, position, os.SEEK_SET)
        os.dup2(copy, descriptor, os.get_inheritable(descriptor))
        os.close(copy)
