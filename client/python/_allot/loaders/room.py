"""What the process has room for: CPUs, memory and /dev/shm."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MOST_RESERVE = 1 << 30


class Room(NamedTuple):
    cpus: float  # the grant's, which are those of the mask, or fewer under a quota
    memory: float  # bytes that it may still take; negative when it should give some back
    shared_memory: float


def measure(ranks: int, root: Path = Path("/")) -> Room:
    """`ranks` processes share what is free, and may all be about to take their part."""
    cpus = min([len(os.sched_getaffinity(0)), *_quotas(root)])
    memory = min((free - min(limit / 20, _MOST_RESERVE) for limit, free in _memories(root)), default=math.inf)
    try:
        shm = os.statvfs(root / "dev/shm")
        shared_memory = (shm.f_bavail - shm.f_blocks / 10) * shm.f_frsize if shm.f_blocks else math.inf
    except OSError:
        shared_memory = 0
    return Room(cpus, memory / ranks, shared_memory / ranks)


def private_bytes() -> int:
    """The memory that would be freed if this process ended."""
    return 1024 * _table(Path("/proc/self/smaps_rollup")).get("Private_Dirty:", 0)


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _table(file: Path) -> dict[str, int]:
    words = _words(file)
    return {name: int(value) for name, value in zip(words, words[1:]) if value.isdigit()}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and those above it, in either version. A container may show only the last."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":/")
        if rest and (not controllers or controller in controllers.split(",")):
            top = root / "sys/fs/cgroup" / (controllers and controller)
            yield from (top / level for level in (Path(path), *Path(path).parents))


def _quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def _memories(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit on the process's memory, and the bytes that are free or can be reclaimed below it."""
    if "MemAvailable:" in (node := _table(root / "proc/meminfo")):
        yield 1024 * node["MemTotal:"], 1024 * node["MemAvailable:"]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = _words(group / limit_file)
            if limit and limit[0].isdigit() and (usage := _words(group / usage_file)):
                stat = _table(group / "memory.stat")
                cached = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield int(limit[0]), int(limit[0]) - int(usage[0]) + cached
