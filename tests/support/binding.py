"""Real CPU masks, and the processes that look after them."""

import os
import resource
from pathlib import Path

from support.harness import wait_until

RLIMIT_LOCKS = 10


def threads_of(pid):
    return [int(thread) for thread in os.listdir(f"/proc/{pid}/task")]


def wait_for_masks(cpus, *threads, timeout=15):
    def masks():
        return {thread: os.sched_getaffinity(thread) for thread in threads}

    try:
        wait_until(lambda: all(mask == cpus for mask in masks().values()), timeout)
    except TimeoutError:
        raise AssertionError(f"saw {masks()}, expected {cpus}") from None


def helper_of(pid):
    """The pid in a process's mark, as common/sys/mark.c lays it out. 0 once its helper has died."""
    return resource.prlimit(pid, RLIMIT_LOCKS)[0] >> 34 & (1 << 22) - 1


def guard_of(helper):
    """0 while it has none."""
    return int(Path(f"/proc/{helper}/task/{helper}/children").read_text() or 0)
