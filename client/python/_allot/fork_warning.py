"""From Python 3.12 on, os.fork() warns if the process has other threads. allot's own must not cause that."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings

_OWN_THREADS = (b"allot-keeper\n", b"allot-parked\n", b"allot-trial\n", b"allot-watcher\n")

_programs_filters: list[object] | None = None


class _OnlyOwnThreads:
    """A filter's pattern. It decides when the warning comes, since OpenBLAS ends its threads at a fork."""

    def match(self, text: str) -> bool:
        restore_filters()
        return "is multi-threaded" in text and _count_programs_threads() == 1


_FILTER = ("ignore", _OnlyOwnThreads(), DeprecationWarning, None, 0)


def _count_programs_threads() -> int:
    names = []
    with contextlib.suppress(OSError):
        for task in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm", "rb") as name:
                names.append(name.read())
    return sum(name not in _OWN_THREADS for name in names)


def hide_own_threads() -> None:
    """Python walks the list while the filter runs, so the filter goes into a copy that it can drop."""
    global _programs_filters
    restore_filters()
    if sys.version_info >= (3, 12) and sys.modules["_allot.native"].follower.follower_has_joined():
        _programs_filters = warnings.filters  # type: ignore[assignment]
        warnings.filters = [_FILTER, *warnings.filters]  # type: ignore[list-item]


def restore_filters() -> None:
    global _programs_filters
    filters, _programs_filters = _programs_filters, None
    if filters is not None and _FILTER in warnings.filters:  # type: ignore[comparison-overlap]
        filters[:] = [each for each in warnings.filters if each is not _FILTER]  # type: ignore[comparison-overlap]
        warnings.filters = filters  # type: ignore[assignment]
