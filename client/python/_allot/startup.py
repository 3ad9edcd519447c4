"""What every Python of a job does as it starts. The rest is loaded only when a program needs it."""

import os
import sys

from _allot import imports, wrappers
from _allot.imports import call

# `allot run` exports these for runtimes that ignore OMP_NUM_THREADS.
FURTHER_COUNTS = (
    "TF_NUM_INTRAOP_THREADS PJRT_NPROC ORT_INTRA_OP_NUM_THREADS RAYON_NUM_THREADS POLARS_MAX_THREADS "
    "OPENCV_FOR_THREADS_NUM"
)
COUNT = b"OMP_NUM_THREADS"
COUNTS = (COUNT, *FURTHER_COUNTS.encode().split())
JOB, EXPORTED, WORKER = b"ALLOT_JOB", b"ALLOT_EXPORTED_THREADS", b"ALLOT_WORKER"
_WATCHED = {*COUNTS, JOB, EXPORTED, WORKER}

armed = False
at_start: "dict[bytes, bytes]" = {}
hidden: "dict[bytes, bytes]" = {}


def may_name_place(name: bytes) -> bool:
    return b"VISIBLE" in name or b"LOCAL" in name


class _Variables(dict):  # type: ignore[type-arg]
    """Takes the place of the dictionary inside os.environ. variables.py says why."""

    def __missing__(self, name: bytes) -> object:
        if (name == COUNT or name in hidden) and (value := call("variables.missed", name, sys._getframe(2))):
            return value
        raise KeyError(name)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        super().__setitem__(name, value)
        if name in _WATCHED or may_name_place(name):
            call("variables.written", name, sys._getframe(2))

    def __delitem__(self, name: bytes) -> None:
        if name in self or name not in hidden:  # What can be read can be deleted.
            super().__delitem__(name)
        if name in _WATCHED or may_name_place(name):
            call("variables.written", name, sys._getframe(2))

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def __reduce__(self) -> "tuple[type, tuple[dict[bytes, bytes]]]":
        return dict, (self.copy(),)


def arm() -> None:
    global armed, at_start
    setting = os.environ.get
    off = any(setting(name, "") not in ("", "0") for name in ("ALLOT_STATIC", "ALLOT_DISABLE"))
    if armed or off or not setting("ALLOT_JOB") or sys.implementation.name != "cpython":
        return
    armed = True
    os.environ.setdefault("ALLOT_PYTHON_PID", str(os.getpid()))
    at_start = os.environb._data  # type: ignore[attr-defined]
    shown = _Variables(at_start)
    for name in COUNTS:
        if shown.get(name) == shown.get(EXPORTED, 0):
            if name == COUNT and shown.get(b"ALLOT_DEFAULT_THREADS"):
                shown.update({name: shown[b"ALLOT_DEFAULT_THREADS"]})
            elif name != COUNT or b"ALLOT_USER_THREADS" not in shown:
                hidden[name] = shown.pop(name)
    os.environ._data = os.environb._data = shown  # type: ignore[attr-defined]

    os.register_at_fork(
        before=lambda: call("children.before_fork", sys._getframe().f_back),
        after_in_child=lambda: call("children.in_forked_child"),
    )
    for module in ("multiprocessing", "multiprocess", "loky.backend", "joblib.externals.loky.backend"):
        imports.when_imported(f"{module}.spawn", "children.watch_spawning")
    for module in ("multiprocessing.pool", "concurrent.futures.process"):
        imports.when_imported(module, "tasks.watch_owner")
    wrappers.watch_os()
    imports.when_imported("subprocess", "wrappers.watch_subprocess")
    for module in ("numpy", "torch", "paddle"):
        imports.before[module] = ["process.before_runtime"]
        imports.when_imported(module, "process.after_runtime")
    imports.when_imported("torch", "loaders.install")
