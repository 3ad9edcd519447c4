"""Keeps the descriptors that a forked worker inherits from disturbing the program.

A fork shares the position in a file, so two processes that seek and read would get each other's bytes. It
also keeps a pipe open, so the command that reads it would wait for ever after the program has closed it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator, Mapping


def _descriptors() -> Iterator[int]:
    return map(int, os.listdir("/proc/self/fd"))


def is_read_only_file(descriptor: int) -> bool:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return flags & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode)


def positions() -> dict[int, int]:
    """By descriptor. They are taken before the fork, since the parent reads on after it."""
    found = {}
    for descriptor in _descriptors():
        with contextlib.suppress(OSError):  # It has been closed meanwhile.
            if descriptor > 2 and is_read_only_file(descriptor):
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def reopen(positions: Mapping[int, int]) -> None:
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


def outgoing_pipes() -> dict[int, int]:
    """The inode of each pipe that only another process reads, by descriptor. Standard output is not one."""
    pipes, needed = {}, set()
    for descriptor in _descriptors():
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO((status := os.fstat(descriptor)).st_mode):
                pipes[descriptor] = status.st_ino
                if descriptor <= 2 or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
                    needed.add(status.st_ino)
    return {descriptor: inode for descriptor, inode in pipes.items() if inode not in needed}


def let_go(pipes: Mapping[int, int]) -> None:
    """Their numbers stay taken, since objects of the program's still have them."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor, inode in pipes.items():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    os.dup2(nowhere.fileno(), descriptor, inheritable=False)
