"""Decides what this process is, from what it does.

It is nothing until it loads a runtime. Then it joins, and the daemon makes it a member or the guest of one,
unless it is a worker of a pool. A worker runs its part of the budget and starts no thread for allot. It joins
only when it is given a device or enters a process group.
"""

import atexit
import os
import sys

from _allot import imports, native, startup, variables
from _allot.native import follower

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

has_runtime = False
joined = False
# A worker's count, or 0 for a process that is no worker.
worker_threads = 0
_own_place: "set[str]" = set()
_loading: "set[str]" = set()
# The variables as of the last decision. A program that saves and restores os.environ has changed none.
_decided_on: "dict[bytes, bytes]" = {}

follower.follower_start(startup.FURTHER_COUNTS.encode(), os.environ.get("ALLOT_ELASTIC") == "1")
atexit.register(native.stop)


def state_limits() -> None:
    if not joined:
        follower.follower_limit(*variables.limits(), False)


def before_runtime(spec: "ModuleSpec") -> None:
    """Runs just before a runtime loads, so that it starts with the right count."""
    global has_runtime
    if not has_runtime:
        if "ALLOT_WORKER" in os.environ:
            variable_written(b"ALLOT_WORKER")
        has_runtime = True
        state_limits()
        decide()
        imports.when_imported("threadpoolctl", "guards.watch_threadpoolctl")
        for module in ("jax", "onnxruntime", "tensorflow"):
            imports.when_imported(module, "guards.name_other_runtime")
    _loading.add(spec.name)
    follower.follower_load(True)
    if spec.name == "torch":
        follower.follower_load_torch(os.fsencode(os.path.dirname(spec.origin or "") + "/lib"))


def after_runtime(spec: "ModuleSpec") -> None:
    if spec.name not in _loading:  # It was imported before the hook started.
        before_runtime(spec)
    _loading.remove(spec.name)
    if spec.name == "torch":
        follower.follower_load_torch(None)
    if spec.name != "numpy" and spec.name in sys.modules:
        imports.call(f"guards.watch_{spec.name}")
    follower.follower_load(False)


def _has_new_place() -> bool:
    # After exec, the place that was taken is the process's own.
    taken = os.environ.get(variables.TAKEN_PLACE, "").split()
    is_own = variables.number("ALLOT_PYTHON_PID") == os.getpid() and not variables.set_default_itself
    return bool(variables.place().difference(() if is_own else taken))


def decide() -> None:
    """Joins, or settles down as a worker."""
    _decided_on.update(variables.shown)
    users, launchers = variables.limits()
    # One that another Python has started, and that chooses a default for itself, runs tasks, as Ray's do.
    runs_tasks = variables.set_default_itself and variables.number("ALLOT_PYTHON_PID") != os.getpid()
    threads = worker_threads or (launchers if runs_tasks else 0)
    if not threads or _has_new_place():
        join()
        return
    follower.follower_work(min(filter(None, (threads, users, launchers))))
    imports.before[""] = ["process.watch_for_device"]


def watch_for_device() -> None:
    follower.follower_watch_for_device()


def join(rank: int = -1) -> None:
    """Joins, or tells the daemon what has changed."""
    global joined, _own_place
    place = variables.place()
    if _has_new_place():
        _own_place = place
    kind = native.PLACE_OWN if place & _own_place else native.PLACE_NONE
    if place and not kind and not variables.set_default_itself:
        kind = native.PLACE_INHERITED
    first, joined = not joined, True
    imports.before.pop("", None)
    budget = follower.follower_join(kind, rank)
    os.environ[variables.TAKEN_PLACE] = " ".join(place)
    if budget:
        os.environ["ALLOT_PYTHON_PID"] = str(os.getpid())
    users = variables.limits()[0]
    if first and 0 < budget < users == variables.number("OMP_NUM_THREADS") != variables.exported():
        message = (
            f"allot: OMP_NUM_THREADS={users} does not fit this process's CPUs, so it runs {budget} threads"
        )
        os.write(2, f"{message}; allot run --threads N pins a count\n".encode())


def variable_written(name: bytes) -> None:
    global worker_threads
    if name == b"ALLOT_WORKER":
        worker_threads = int(os.environ.pop("ALLOT_WORKER"))
        os.environ[variables.TAKEN_PLACE] = " ".join(variables.place())
    if not has_runtime:
        return
    is_new = name in variables.shown and variables.shown[name] != _decided_on.get(name)
    if name == startup.COUNT:
        follower.follower_limit(*variables.limits(), is_new)
    elif joined and is_new:
        _decided_on.update({name: variables.shown[name]})
        join()
    elif not joined and (name == b"ALLOT_WORKER" or _has_new_place()):
        follower.follower_discover()
        decide()
    if name != startup.COUNT:
        follower.follower_step()


def become_forked_child(threads: int) -> None:
    """`threads` is its count as a worker, or 0 if it is none."""
    global joined, worker_threads, _own_place
    joined, worker_threads, _own_place = False, threads, set()
    if threads:
        os.environ[variables.TAKEN_PLACE] = " ".join(variables.place())
    if has_runtime:
        decide()
        follower.follower_step()
