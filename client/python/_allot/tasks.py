"""Gives the tasks of a half-empty pool the threads of its idle workers. native/backlog.h says how.

The standard library has no interface for this. If its pools change, a worker keeps the count that it began
with.
"""

from __future__ import annotations

import sys
from _weakref import ref

from _allot.imports import call, when_imported
from _allot.wrappers import hide_own_frame, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

_last_stated: tuple[object, int] | None = None
_is_watching_messages = False


def watch_owner(spec: ModuleSpec) -> None:
    """A pool makes one of these objects for each piece of work, before it queues the tasks."""
    module = sys.modules[spec.name]
    if spec.name == "concurrent.futures.process":
        observe(module._WorkItem, "__init__", after="tasks.state_executors_backlog")
    else:
        for result in (module.ApplyResult, module.MapResult, module.IMapIterator):
            observe(result, "__init__", after="tasks.state_pools_backlog")


def _state(queue: Any, tasks: int) -> None:
    global _last_stated
    if (stated := (ref(queue), tasks)) != _last_stated:
        from _allot.native import follower

        _last_stated = stated
        follower.follower_state_backlog(queue._reader.fileno(), tasks)


def state_executors_backlog(frame: FrameType, *_: object) -> None:
    executor = frame.f_locals["self"]
    _state(executor._call_queue, min(len(executor._pending_work_items) + 1, executor._max_workers))


def _tasks_left(job: Any, if_unknown: int) -> int:
    if not hasattr(job, "_index"):
        return int(getattr(job, "_number_left", 1))
    return if_unknown if job._length is None else int(job._length - job._index)


def state_pools_backlog(frame: FrameType, _: None, args: tuple[Any, ...]) -> None:
    job, pool = args[:2]
    if frame.f_code.co_name == "__init__" or not hasattr(pool._inqueue, "_reader"):  # A ThreadPool has none.
        return
    size = tasks = pool._processes
    if len(pool._cache) == 1 and frame.f_code.co_name == "apply_async":
        tasks = 1
    elif len(pool._cache) < size:
        # The result of imap() learns its length only when the last task has been queued.
        given = frame.f_locals if hasattr(job, "_index") else {}
        has_length = type(given.get("iterable")) in (list, tuple, range)
        new = -(-len(given["iterable"]) // given["chunksize"]) if has_length else size
        tasks = sum(_tasks_left(other, new if other is job else size) for other in list(pool._cache.values()))
    _state(pool._inqueue, max(1, min(tasks, size)))


def follow(budget: int) -> None:
    """Has this worker share `budget` with the others, from its next task on."""
    global _is_watching_messages
    sys.modules["_allot.native"].follower.follower_share(budget)
    if not _is_watching_messages:
        _is_watching_messages = True
        when_imported("multiprocessing.reduction", "tasks.watch_messages")


def watch_messages(spec: ModuleSpec) -> None:
    """This runs for each task, however short, so it does without observe() and calls only C where it can."""
    pickler = sys.modules[spec.name].ForkingPickler
    load, begin_task = pickler.loads, sys.modules["_allot.native"].follower.follower_begin_task

    def loads(*args: Any, **kwargs: Any) -> Any:
        try:
            message = load(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        if begin_task() < 0:
            call("tasks.find_pipe")
        return message

    pickler.loads = staticmethod(loads)


def find_pipe() -> None:
    """A worker has its pool's queue only once it is running. It may be in a task by now."""
    process = sys.modules["multiprocessing.process"].current_process()
    if queue := getattr(process, "_args", ()):
        sys.modules["_allot.native"].follower.follower_take_tasks_from(queue[0]._reader.fileno())
