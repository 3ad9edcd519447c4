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
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import CodeType, FrameType
    from typing import Any

_last_stated: tuple[object, int] | None = None
_is_watching_messages = False
# In a worker: the function that takes tasks from the pool, and the descriptor that it reads.
_loop: CodeType | None = None
_pipe = -1


def watch_owner(spec: ModuleSpec) -> None:
    """A pool makes one of these objects for each piece of work, before it queues the tasks."""
    module = sys.modules[spec.name]
    if spec.name == "concurrent.futures.process":
        observe(module._WorkItem, "__init__", after="tasks.state_executors_backlog")
    else:
        for result in (module.ApplyResult, module.MapResult, module.IMapIterator):
            observe(result, "__init__", after="tasks.state_pools_backlog")


def _state(pool: Any, queue: Any, count_tasks: Callable[[Any], int], tasks: int) -> None:
    """Another thread may submit work meanwhile, so after each statement it counts again."""
    global _last_stated
    while (stated := (ref(queue), tasks)) != _last_stated:
        from _allot.native import follower

        follower.follower_state_backlog(queue._reader.fileno(), tasks)
        _last_stated = stated
        tasks = max(tasks, count_tasks(pool))


def _count_in_executor(executor: Any, new: int = 0) -> int:
    return int(min(len(executor._pending_work_items) + new, executor._max_workers))


def state_executors_backlog(frame: FrameType, *_: object) -> None:
    executor = frame.f_locals["self"]
    _state(executor, executor._call_queue, _count_in_executor, _count_in_executor(executor, 1))


def _tasks_left(job: Any, size: int) -> int:
    if not hasattr(job, "_index"):
        return int(getattr(job, "_number_left", 1))
    length = job._length or getattr(job, "_allot_length", None)
    return size if length is None else int(length - job._index)


def _count_in_pool(pool: Any) -> int:
    size: int = pool._processes
    if len(pool._cache) >= size:
        return size
    return max(1, min(size, sum([_tasks_left(job, size) for job in list(pool._cache.values())])))


def state_pools_backlog(frame: FrameType, _: None, args: tuple[Any, ...]) -> None:
    job, pool = args[:2]
    caller = frame.f_code.co_name
    if caller == "__init__" or not hasattr(pool._inqueue, "_reader"):  # A ThreadPool has none.
        return
    # The result of imap() learns its length only when the last task has been queued.
    if caller.startswith("imap") and type((given := frame.f_locals)["iterable"]) in (list, tuple, range):
        job._allot_length = -(-len(given["iterable"]) // given["chunksize"])
    is_alone = caller == "apply_async" and len(pool._cache) == 1
    _state(pool, pool._inqueue, _count_in_pool, 1 if is_alone else _count_in_pool(pool))


def follow(budget: int) -> None:
    """Has this worker share `budget` with the others, from its next task on."""
    global _is_watching_messages, _loop
    sys.modules["_allot.native"].follower.follower_share(budget)
    _loop = None
    if not _is_watching_messages:
        _is_watching_messages = True
        when_imported("multiprocessing.reduction", "tasks.watch_messages")


def watch_messages(spec: ModuleSpec) -> None:
    """This runs for each task, however short, so it does without observe()."""
    pickler = sys.modules[spec.name].ForkingPickler
    load, begin_task = pickler.loads, sys.modules["_allot.native"].follower.follower_begin_task

    def loads(*args: Any, **kwargs: Any) -> Any:
        try:
            message = load(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        if not _loop:
            call("tasks.find_loop")
        reader = sys._getframe().f_back
        if reader and reader.f_back and reader.f_back.f_code is _loop:
            begin_task(_pipe)
        return message

    pickler.loads = staticmethod(loads)


def find_loop() -> None:
    """A worker has its pool's loop and queue only once it is running."""
    global _loop, _pipe
    process = sys.modules["multiprocessing.process"].current_process()
    if (arguments := getattr(process, "_args", ())) and hasattr(arguments[0], "_reader"):
        _loop, _pipe = process._target.__code__, arguments[0]._reader.fileno()


def after_runtime() -> None:
    """A task may import the runtime itself."""
    threading = sys.modules["threading"]
    if _is_watching_messages and threading.current_thread() is threading.main_thread():
        find_loop()
        if _loop:
            sys.modules["_allot.native"].follower.follower_begin_task(_pipe)
