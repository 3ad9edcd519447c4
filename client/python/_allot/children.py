"""Tells the processes that this one starts whether they are workers, and how many threads they get."""

from __future__ import annotations

import os
import sys

from _allot import startup, variables
from _allot.imports import call
from _allot.wrappers import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

_NO_WORKER = (0, 0)
# The counts of the child that is being forked, or None if it is about to exec.
_forked_counts: tuple[int, int] | None = _NO_WORKER
_is_fork_server = False


def _pool_size(frame: FrameType | None) -> int:
    """How many workers the pool has that is starting a process, or 0 if no pool is."""
    for _ in range(8):
        if not frame or frame.f_code.co_name == "start":
            break
        frame = frame.f_back
    starter = frame.f_back if frame and frame.f_code.co_name == "start" else None
    if not starter:
        return 0
    if starter.f_code.co_name == "_repopulate_pool_static":  # multiprocessing.Pool and its offshoots
        return int(starter.f_locals["processes"])
    # A loader's workers run beside the training loop, and PyTorch means them to have one thread.
    module = starter.f_globals
    if "_index_queues" in starter.f_code.co_names or module.get("__name__") == "_allot.loaders.pool":
        return sys.maxsize
    # ProcessPoolExecutor and joblib's loky start workers from several functions of their module.
    while starter and starter.f_globals is module and "_process_worker" in module:
        for name in ("self", "executor"):
            if workers := getattr(starter.f_locals.get(name), "_max_workers", 0):
                return int(workers)
        starter = starter.f_back
    return 0


def _budget() -> int:
    process = sys.modules.get("_allot.process")
    known = process and (process.follower.follower_budget() or process.worker_threads)
    return known or variables.limits()[0] or variables.exported() or len(os.sched_getaffinity(0))


def _has_own_count() -> bool:
    native = sys.modules.get("_allot.native")
    return bool(native and native.follower.follower_counts_are_programs())


def _worker_counts(frame: FrameType | None) -> tuple[int, int]:
    """For a child that multiprocessing or os.fork() starts: its count, and the most that it may rise to."""
    workers, default = _pool_size(frame), variables.limits()[1]
    if workers:
        call("process.decide_once")  # Only the daemon knows the budget that the workers are to split.
        budget = _budget()
        stays = default or workers == sys.maxsize or variables.number("ALLOT_NUM_THREADS") or _has_own_count()
        return max(1, min(budget // workers, default or sys.maxsize)), 0 if stays else budget
    # A launcher's default holds for them as it would without allot, and so does a worker's own count.
    process = sys.modules.get("_allot.process")
    return int(default or (process.worker_threads if process and not process.joined else 0)), 0


def _is_about_fork_server(frame: FrameType | None) -> bool:
    """Whether the code is a fork server's, or asks one for a child."""
    return bool(frame and str(frame.f_globals.get("__name__")).endswith("forkserver"))


def before_fork(frame: FrameType | None) -> None:
    global _forked_counts, _is_fork_server
    _forked_counts, _is_fork_server = None, _is_about_fork_server(frame)
    if frame and frame.f_globals.get("__name__") in ("subprocess", "_allot.wrappers"):
        if native := sys.modules.get("_allot.native"):
            native.follower.follower_expect_fork()
        return
    _forked_counts = _worker_counts(frame)
    if _forked_counts != _NO_WORKER:
        __import__("_allot.process")  # The child needs it, and may be unable to load a library.
    if native := sys.modules.get("_allot.native"):
        native.follower.follower_before_fork()
        call("fork_warning.hide_own_threads")


def in_forked_child() -> None:
    if native := sys.modules.get("_allot.native"):
        native.follower.follower_in_forked_child()
    if "_allot.fork_warning" in sys.modules:
        call("fork_warning.restore_filters")
    if _forked_counts and (_forked_counts != _NO_WORKER or "_allot.process" in sys.modules):
        call("process.become_forked_child", *_forked_counts, _is_fork_server)


class _Message:
    """Reaches a spawned child before it imports the program, and does no harm to one that has no hook."""

    def __init__(self, threads: int, shared: int) -> None:
        self._counts = f"{threads},{shared}"

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (f"__import__('os').environ.update(ALLOT_WORKER='{self._counts}')",)


def watch_spawning(spec: ModuleSpec) -> None:
    observe(sys.modules[spec.name], "get_preparation_data", after="children.add_message")


def add_message(frame: FrameType, preparation: dict[str, object], *_: object) -> None:
    if (counts := _worker_counts(frame)) != _NO_WORKER or _is_about_fork_server(frame):
        preparation["allot"] = _Message(*counts)


def _rank_count(environment: dict[bytes, bytes]) -> int:
    """The count for a rank that cannot ask for its own, or 0 if the program is no rank or none is safe."""
    if not variables.place(environment) - variables.place():
        return 0
    size = environment.get(b"LOCAL_WORLD_SIZE") or environment.get(b"LOCAL_SIZE") or b""
    # Not the launcher's budget, which shrinks as its ranks arrive.
    part = max(1, variables.exported() // int(size)) if size.isdigit() and int(size) else 0
    return variables.number("ALLOT_RANK_THREADS") or part


def _completed(frame: FrameType, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A copy of os.environ lacks the counts that it hides. The program that gets it needs them."""
    if startup.JOB not in environment:
        return environment
    count, default = environment.get(startup.COUNT), variables.DEFAULT.encode()
    as_torchrun_does = count == b"1" and b"TORCHELASTIC_RUN_ID" in environment
    if (
        count
        and startup.COUNT not in variables.shown
        and (as_torchrun_does or variables.hands_down_default(frame))
    ):
        environment[default] = count
    # A native rank gets its share, as a Python one does. A Python rank's hook shows the default again.
    threads = _rank_count(environment) if not count or count == environment.get(default) == b"1" else 0
    if not threads and not count and startup.EXPORTED in environment:
        threads = _budget()
    if threads:
        environment[startup.COUNT] = environment[startup.EXPORTED] = b"%d" % threads
    if exported := environment.get(startup.EXPORTED):
        return dict.fromkeys(startup.hidden, exported) | environment
    return environment


def executing(frame: FrameType, args: tuple[Any, ...]) -> None:
    """Comes before _posixsubprocess.fork_exec(), whose sixth argument lists the variables."""
    if assignments := args[5]:
        environment = _completed(frame, dict(assignment.split(b"=", 1) for assignment in assignments))
        # joblib's workers import NumPy before they read their first message.
        if _pool_size(frame):
            environment[startup.WORKER] = b"%d,%d" % _worker_counts(frame)
        assignments[:] = map(b"=".join, environment.items())


def spawning(frame: FrameType, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Comes before os.execve() and os.posix_spawn(), whose third argument holds the variables."""
    if len(args) < 3 or not hasattr(args[2], "items"):
        return None
    environment = {os.fsencode(name): os.fsencode(value) for name, value in args[2].items()}
    return (*args[:2], _completed(frame, environment), *args[3:])
