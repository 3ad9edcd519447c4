"""Notices what a program does in Python that bears on its counts, where possible just before it does it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

from _allot import native, startup
from _allot.imports import call, when_imported
from _allot.native import follower
from _allot.wrappers import SKIP, observe

OLDEST_TORCH = (1, 13)

# These pass a program's calls on, so a reason names the line that called them.
_MESSENGERS = ("_allot", "contextlib", "threadpoolctl", "torch")
_LONGEST_PATH = 150

_watched: set[str] = set()
_torch_count_before: int | None = None
# A limit that is never lifted stays here, so its id is never reused.
_open_limits: dict[int, object] = {}


def _hold(hold: int, action: str, frame: FrameType, own_torch_count: int = 0) -> None:
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _MESSENGERS:
        frame = frame.f_back
    reason = f"{action} at {frame.f_code.co_filename[-_LONGEST_PATH:]}:{frame.f_lineno}"
    follower.follower_hold(hold, os.fsencode(reason), own_torch_count)


def _is_first_import(name: str) -> bool:
    first = name in sys.modules and name not in _watched
    if first:
        _watched.add(name)
    return first


def watch_for_package() -> None:
    """Sets up the guards for the `allot` package, in a process where the hook has not."""
    if not startup.armed and _is_first_import("allot"):
        when_imported("torch", "guards.watch_torch")
        when_imported("threadpoolctl", "guards.watch_threadpoolctl")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Runs the calling thread's runtimes on one thread, with no resize meanwhile. It must not be nested."""
    follower.follower_use_one_thread(True)
    try:
        yield
    finally:
        follower.follower_use_one_thread(False)


def name_other_runtime(spec: ModuleSpec) -> None:
    if spec.name in sys.modules:
        follower.follower_name_other_runtime(spec.name.encode())


def watch_paddle() -> None:
    """Paddle starts on one thread whatever the variables say, and keeps the count that it is then given."""
    if "FLAGS_paddle_num_threads" not in os.environ and (threads := follower.follower_budget()):
        sys.modules["paddle.base.core"].set_num_threads(threads)


def watch_torch(_: ModuleSpec | None = None) -> None:
    if not _is_first_import("torch"):
        return
    torch = sys.modules["torch"]
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        return
    _watch_torch_count()
    for name in ("use_deterministic_algorithms", "set_deterministic_debug_mode"):
        observe(torch, name, after="guards.chose_algorithms")
    for backend in (torch.backends.cudnn, torch.backends.mkldnn):
        observe(vars(type(backend)).get("deterministic"), "setter", after="guards.set_backend_flag")
    when_imported("torch._dynamo.convert_frame", "guards.watch_compiler")
    if startup.armed:
        when_imported("torch.distributed.distributed_c10d", "guards.watch_process_groups")
        when_imported("torch.utils.data.dataloader", "worker_warning.watch")
        torch.cuda._lazy_call(lambda: call("process.watch_for_device"))
    follower.follower_allow_torch()


def _watch_torch_count() -> None:
    torch = sys.modules["torch"]
    if not hasattr(torch.set_num_threads, "__wrapped__"):
        observe(torch, "set_num_threads", "guards.setting_torch_count", "guards.torch_count_was_set")


def _in_loader(frame: FrameType) -> bool:
    """A loader's workers and its pin-memory thread mean their count of 1 for themselves alone."""
    return str(frame.f_globals.get("__name__")).startswith(
        ("torch.utils.data.", "torchdata.", "_allot.loaders.")
    )


def _sets_default(frame: FrameType) -> bool:
    return startup.armed and bool(call("variables.sets_default", frame))


def setting_torch_count(frame: FrameType, args: tuple[Any, ...]) -> object:
    global _torch_count_before
    if _in_loader(frame):
        return SKIP if args == (1,) and follower.follower_torch_setter_would_add_threads() else None
    if (
        len(args) != 1
        or not hasattr(args[0], "__index__")
        or not 0 < args[0] < 1 << 31
        or _sets_default(frame)
    ):
        return None
    threads, now = int(args[0]), sys.modules["torch"].get_num_threads()
    if threads == _torch_count_before != now:  # The program puts back the count that it found.
        _torch_count_before = None
    else:
        # A program that asks for the count it already has means it, so no later call puts allot's back.
        _torch_count_before = _torch_count_before or (now if threads != now else -1)
        _hold(native.HOLD_TORCH_COUNT, "sets its own thread count with torch.set_num_threads", frame, threads)
    return None


def torch_count_was_set(frame: FrameType, _: None, args: tuple[Any, ...]) -> None:
    if _in_loader(frame):
        return
    if _sets_default(frame):
        follower.follower_limit_torch(int(args[0]))
    elif _torch_count_before is None:
        follower.follower_release(native.HOLD_TORCH_COUNT)
    else:
        follower.follower_step()  # Only this thread can read its new count, and it may block next.


def chose_algorithms(frame: FrameType, *_: object) -> None:
    if sys.modules["torch"].are_deterministic_algorithms_enabled():
        _hold(native.HOLD_DETERMINISTIC, "asks for deterministic algorithms", frame)


def set_backend_flag(frame: FrameType, _: None, args: tuple[object, ...]) -> None:
    if args[0]:
        _hold(native.HOLD_DETERMINISTIC, "asks for deterministic algorithms", frame)


def watch_compiler(spec: ModuleSpec) -> None:
    """GlobalStateGuard records the count before a frame is traced. Wrapping a function traces none."""
    if _is_first_import(spec.name):
        module = sys.modules[spec.name]
        name = "GlobalStateGuard" if hasattr(module, "GlobalStateGuard") else "_compile"
        if not observe(module, name, "guards.compiling"):
            _hold(native.HOLD_COMPILED, "imports an unknown version of torch.compile", sys._getframe())


def compiling(frame: FrameType, _: object) -> None:
    _hold(native.HOLD_COMPILED, "runs torch.compile, which recompiles for each count,", frame)
    # The compiler would try to trace the wrapper, and warn. Only a loader's workers still have a use for it.
    torch = vars(sys.modules["torch"])
    if hasattr(torch["set_num_threads"], "__wrapped__"):
        torch["set_num_threads"] = torch["set_num_threads"].__wrapped__
        os.register_at_fork(after_in_child=_watch_torch_count)


class _Announced:
    """Stands for a function, and reports each call before it is made. It is on no stack during the call."""

    def __init__(self, function: object, target: str) -> None:
        self.__wrapped__, self._target = function, target

    @property
    def __call__(self) -> object:
        call(self._target, sys._getframe(1))
        return self.__wrapped__


def watch_process_groups(spec: ModuleSpec) -> None:
    """A rank joins before the ranks meet, so that afterwards each finds the budget that counts them all."""
    if _is_first_import(spec.name):
        module = vars(sys.modules[spec.name])
        observe(sys.modules[spec.name], "_update_default_pg", after="guards.entered_group")
        module["_new_process_group_helper"] = _Announced(
            module["_new_process_group_helper"], "guards.entering_group"
        )


def entering_group(frame: FrameType) -> None:
    if frame.f_code.co_name == "init_process_group" and frame.f_locals["rank"] >= 0:
        call("process.join", int(frame.f_locals["rank"]))


def entered_group(_frame: FrameType, _: None, args: tuple[Any, ...]) -> None:
    if args[0] is not None:
        call("process.join", args[0].rank())
        follower.follower_step()


def watch_threadpoolctl(spec: ModuleSpec) -> None:
    if _is_first_import(spec.name):
        limiter = getattr(sys.modules[spec.name], "_ThreadpoolLimiter", None)
        observe(limiter, "__init__", "guards.limiting", after="guards.limit_was_set")
        for name in ("restore_original_limits", "unregister"):
            observe(limiter, name, after="guards.limit_was_lifted")


def limiting(frame: FrameType, args: tuple[object, ...]) -> None:
    _open_limits[id(args[0])] = args[0]
    _hold(native.HOLD_LIMITS, "sets its own thread count with threadpoolctl", frame)


def limit_was_set(*_: object) -> None:
    """Only this thread can read the counts that are kept for each thread, and it may block next."""
    follower.follower_step()


def limit_was_lifted(_frame: FrameType, _: None, args: tuple[object, ...]) -> None:
    if _open_limits.pop(id(args[0]), None) and not _open_limits:
        follower.follower_release(native.HOLD_LIMITS)
