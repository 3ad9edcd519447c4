"""Tells the daemon what the meter reads, a few times a second, from the hook's watcher thread."""

import ctypes

from _allot.loaders import meter
from _allot.native import follower


def _report() -> None:
    reading = meter.read()
    follower.follower_report_loading(ctypes.c_double(reading.waited), reading.workers, reading.tuned)


_callback = ctypes.PYFUNCTYPE(None)(_report)


def start() -> None:
    follower.follower_watch_loading(_callback)
