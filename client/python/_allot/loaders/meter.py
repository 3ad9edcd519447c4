"""Measures how long the main thread waits for DataLoaders, and lists their workers.

A wrapper around __next__ would show in every traceback. So the meter watches three attributes that PyTorch's
iterators touch as a wait begins and ends, and none of its code is on the stack in between. A release that
lacks them runs as before, unmeasured. This module does not import PyTorch.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident, main_thread
from time import monotonic
from types import CodeType, FrameType
from typing import Any, NamedTuple


class Reading(NamedTuple):
    """Totals since the process began. The difference of two readings describes the time between them."""

    seconds: float  # time.monotonic()
    waited: float  # seconds that the main thread has waited for batches, the present wait included
    batches: int  # that it has received; 0 means that nothing is known
    workers: int  # of the loader for which it has lately waited longest
    tuned: bool  # whether allot chooses that number
    pids: tuple[int, ...]  # of every loader's workers, in ascending order


# When it began, the total before it, and code that stays on the main thread's stack for as long as it lasts.
Wait = tuple[float, float, CodeType]


class _Meter:
    """Only the main thread writes the times and counts, so reading needs no lock."""

    def __init__(self) -> None:
        self.main = main_thread().ident or 0
        self.waited = 0.0
        self.has_waited = False
        self.batches = 0
        self.present: Wait | None = None
        self.pids: dict[int, tuple[int, ...]] = {}  # by the id of the workers' owner
        # A loader's setting takes over once it has been waited for longer than the present one, as in a
        # running majority vote. The lead is capped, so that an old loader does not stand for long.
        self.setting = (0, False)
        self.lead = 0.0
        self.last_read = 0.0


_LONGEST_LEAD = 1.0
_meter = _Meter()
# Called as a process first waits for a loader.
on_first_wait: list[Callable[[], None]] = []


def _in_forked_child() -> None:
    # PyTorch names its workers only from 2.5 on, and that name is how allot tells them from other children.
    if _meter.present and _meter.present[2].co_name == "__init__" and _main_thread_runs(_meter.present[2]):
        name_as_worker()
    _Meter.__init__(_meter)


os.register_at_fork(after_in_child=_in_forked_child)


def name_as_worker() -> None:
    with suppress(OSError), open("/proc/thread-self/comm", "w") as name:
        name.write("pt_data_worker")


def read() -> Reading:
    """May be called from any thread."""
    waited, present, now = _meter.waited, _meter.present, monotonic()
    # An exception ends a wait unannounced, so an open one is checked against the stack.
    if present and _main_thread_runs(present[2]):
        waited = present[1] + now - present[0]
    # A wait that was read and then ended in that way is missing from the total, which must not fall.
    _meter.last_read = waited = max(_meter.last_read, waited)
    pids = sorted(pid for group in list(_meter.pids.values()) for pid in group)
    return Reading(now, waited, _meter.batches, *_meter.setting, tuple(pids))


def begin(code: CodeType) -> Wait | None:
    """The caller, whose code that is, starts to wait. Only the main thread's waits count."""
    if get_ident() != _meter.main:
        return None
    if not _meter.has_waited:
        _meter.has_waited = True
        for call in on_first_wait:
            call()
    _meter.present = wait = (monotonic(), _meter.waited, code)
    return wait


def end(wait: Wait | None, batches: int, workers: int, tuned: bool) -> None:
    if not wait:
        return
    seconds = monotonic() - wait[0]
    _meter.present = None
    # Not an addition, because a loader may be read from within another's dataset.
    _meter.waited = wait[1] + seconds
    _meter.batches += batches
    if _meter.setting == (workers, tuned):
        if _meter.lead < _LONGEST_LEAD:
            _meter.lead = min(_meter.lead + seconds, _LONGEST_LEAD)
    elif seconds < _meter.lead:
        _meter.lead -= seconds
    else:
        _meter.setting, _meter.lead = (workers, tuned), min(seconds - _meter.lead, _LONGEST_LEAD)


def list_workers(owner: object, pids: tuple[int, ...]) -> None:
    if pids:
        _meter.pids[id(owner)] = pids
    else:
        _meter.pids.pop(id(owner), None)


def _main_thread_runs(code: CodeType) -> bool:
    frame: FrameType | None = sys._current_frames().get(_meter.main)
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


class _ProfileName:
    """__next__ reads this first."""

    def __init__(self, code: CodeType) -> None:
        self._code = code

    def __get__(self, iterator: Any, _: type | None = None) -> Any:
        try:
            state = iterator.__dict__
            state["_allot_wait"] = begin(self._code)
            return state["_profile_name"]
        except KeyError:
            raise AttributeError("_profile_name") from None

    def __set__(self, iterator: Any, name: str) -> None:
        iterator.__dict__["_profile_name"] = name


class _NumYielded:
    """__next__ raises this once it has the batch. Without a __get__, reads go straight to the instance."""

    def __set__(self, iterator: Any, count: int) -> None:
        state = iterator.__dict__
        state["_num_yielded"] = count
        wait = state.pop("_allot_wait", None)
        if count:
            end(wait, 1, state.get("_num_workers", 0), False)


class _WorkerPidsSet:
    """False before the workers are started, true once they run, and false again when they have ended."""

    def __set__(self, iterator: Any, running: bool) -> None:
        state = iterator.__dict__
        if "_worker_pids_set" not in state:
            state["_allot_wait"] = begin(sys._getframe(1).f_code)
        state["_worker_pids_set"] = running
        pids = tuple(worker.pid for worker in state.get("_workers", ())) if running else ()
        list_workers(iterator, pids)
        if running:
            end(state.pop("_allot_wait", None), 0, len(pids), False)


def install() -> None:
    base: Any = getattr(sys.modules["torch.utils.data.dataloader"], "_BaseDataLoaderIter", None)
    if code := getattr(getattr(base, "__next__", None), "__code__", None):
        base._profile_name = _ProfileName(code)
        base._num_yielded = _NumYielded()
        base._worker_pids_set = _WorkerPidsSet()
