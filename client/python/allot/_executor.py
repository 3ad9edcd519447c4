from __future__ import annotations

import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from _allot.library import MAX_THREADS, Membership
from _allot.native import follower

_Result = TypeVar("_Result")
_LOOK_AGAIN_SECONDS = 0.05


class Executor(concurrent.futures.Executor):
    """Runs as many tasks at once as the grant allows. Get one from Member.executor().

    When the grant shrinks, running tasks finish first. Inside a task PyTorch and MKL run on one thread.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership: Membership | None = membership  # None once shut down
        self._own_thread = threading.local()
        self._start_afresh()
        _executors.add(self)

    def _start_afresh(self) -> None:
        """Also in a forked child, which has neither the parent's threads nor any business with its tasks."""
        self._tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._runners = int(self._in_task())
        self._watching = False
        self._reported = 0
        # Keeps threads for reuse. Each of its jobs is a runner, which takes tasks while the grant lets it.
        self._threads = concurrent.futures.ThreadPoolExecutor(
            MAX_THREADS, "allot", follower.follower_confine_new_thread
        )

    def _in_task(self) -> bool:
        return hasattr(self._own_thread, "runs_tasks")

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._changed:
            if self._membership is None:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._tasks.append((future, partial(fn, *args, **kwargs)))
            self._staff(self._membership)
            if self._tasks and not self._watching and self._runners >= self._membership.threads():
                threading.Thread(target=self._watch, args=[self._membership], daemon=True).start()
                self._watching = True
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if wait and self._in_task():
            raise RuntimeError("a task cannot wait for its own executor to shut down")
        with self._changed:
            self._membership = None
            cancelled = [self._tasks.popleft()[0] for _ in range(len(self._tasks) if cancel_futures else 0)]
        for future in cancelled:
            future.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not wait or not self._runners)
            finished = not self._runners
        if finished:
            self._threads.shutdown(wait)

    def _staff(self, membership: Membership) -> None:
        for _ in range(min(len(self._tasks), membership.threads() - self._runners)):
            self._threads.submit(self._run, membership)
            self._runners += 1
        self._report(membership)

    def _report(self, membership: Membership) -> None:
        # Within the budget the count does not matter, so short tasks do not wake the daemon.
        threads = max(self._runners, membership.budget())
        if threads != self._reported:
            self._reported = threads
            borrowing = [executor._reported for executor in list(_executors) if executor._runners]
            follower.follower_report_executors(max(threads, *borrowing, 1))

    def _run(self, membership: Membership) -> None:
        self._own_thread.runs_tasks = True
        while task := self._take(membership):
            future, call = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del task, future, call

    def _take(self, membership: Membership) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._changed:
            if self._tasks and self._runners <= membership.threads():
                return self._tasks.popleft()
            self._runners -= 1
            self._report(membership)
            self._changed.notify_all()
            return None

    def _watch(self, membership: Membership) -> None:
        """Puts a larger grant to work while every runner is inside a task."""
        while True:
            granted = membership.threads()
            with self._changed:
                self._watching = bool(self._tasks)
                if not self._watching:
                    return
                # At exit no thread may start. The runners that exist finish the tasks.
                with contextlib.suppress(RuntimeError):
                    self._staff(membership)
            membership.wait(granted, _LOOK_AGAIN_SECONDS)


_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _become_child() -> None:
    for executor in _executors:
        executor._start_afresh()


os.register_at_fork(after_in_child=_become_child)
