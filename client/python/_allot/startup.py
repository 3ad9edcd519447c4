"""What every Python of a job does as it starts. The rest is loaded only when a program needs it."""

import os
import sys

from _allot import imports
from _allot.imports import call

# `allot run` exports these for runtimes that ignore OMP_NUM_THREADS.
FURTHER_COUNTS = (
    "TF_NUM_INTRAOP_THREADS PJRT_NPROC ORT_INTRA_OP_NUM_THREADS RAYON_NUM_THREADS POLARS_MAX_THREADS "
    "OPENCV_FOR_THREADS_NUM"
)
COUNT = b"OMP_NUM_THREADS"

armed = False
at_start: "dict[bytes, bytes]" = {}
hidden: "dict[bytes, bytes]" = {}


class _Variables(dict):  # type: ignore[type-arg]
    """Takes the place of the dictionary inside os.environ. variables.py says why."""

    def __missing__(self, name: bytes) -> object:
        if (name == COUNT or name in hidden) and (value := call("variables.missed", name, sys._getframe(2))):
            return value
        raise KeyError(name)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        super().__setitem__(name, value)
        if name == COUNT or name == b"ALLOT_WORKER" or b"VISIBLE" in name or b"LOCAL" in name:
            call("variables.written", name, sys._getframe(2))

    def __delitem__(self, name: bytes) -> None:
        super().__delitem__(name)
        if name == COUNT:
            call("variables.written", name, None)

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
    for name in (COUNT, *FURTHER_COUNTS.encode().split()):
        if shown.get(name) == shown.get(b"ALLOT_EXPORTED_THREADS", 0):
            if name == COUNT and b"ALLOT_DEFAULT_THREADS" in shown:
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
    imports.when_imported("subprocess", "wrappers.watch_subprocess")
    for module in ("numpy", "torch", "paddle"):
        imports.before[module] = ["process.before_runtime"]
        imports.when_imported(module, "process.after_runtime")
    imports.when_imported("torch", "loaders.install")
