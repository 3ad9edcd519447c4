"""Decides what this process is, from what it does.

It is nothing until it loads a runtime or starts a pool. Then it joins, and the daemon makes it a member or
the guest of one, unless it is a worker of a pool. A worker runs its part of the budget and starts no thread
for allot. It joins only when it is given a device or enters a process group.
"""

import atexit
import os
import sys

from _allot import imports, native, startup, variables, wrappers
from _allot.native import follower

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

has_runtime = False
_has_decided = False
joined = False
# A worker's count, or 0 for a process that is no worker.
worker_threads = 0
# What it shares with the other workers of its pool, or 0 if it is to keep its count.
_pool_threads = 0
_own_place: "set[str]" = set()
_loading: "set[str]" = set()
# The variables as of the last decision. A program that saves and restores os.environ has changed none.
_decided_on: "dict[bytes, bytes | None]" = {}
# The place variables that the program has written since it joined, and may take back.
_written_later: "set[bytes]" = set()
# Between os.environ.clear() and update(), the environment is not fit to show to the daemon.
_is_cleared = False

follower.follower_start(startup.FURTHER_COUNTS.encode(), os.environ.get("ALLOT_ELASTIC") == "1")
atexit.register(native.stop)


def state_limits() -> None:
    if not joined:
        follower.follower_limit(*variables.limits(), False)


def decide_once() -> None:
    global _has_decided
    if not _has_decided:
        _take_worker_count()
        _has_decided = True
        state_limits()
        decide()


def before_runtime(spec: "ModuleSpec") -> None:
    """Runs just before a runtime loads, so that it starts with the right count."""
    global has_runtime
    first, has_runtime = not has_runtime, True
    decide_once()
    _loading.add(spec.name)
    follower.follower_load(True)
    if first:
        imports.when_imported("threadpoolctl", "guards.watch_threadpoolctl")
        for module in ("jax", "onnxruntime", "tensorflow"):
            imports.when_imported(module, "guards.name_other_runtime")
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
    if _pool_threads and not _loading:
        imports.call("tasks.after_runtime")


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
    shared = min(_pool_threads, users or sys.maxsize, launchers or sys.maxsize)
    if has_runtime and shared > threads:
        imports.call("tasks.follow", shared)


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


def _take_worker_count() -> bool:
    global worker_threads, _pool_threads
    if threads := variables.number("ALLOT_WORKER"):
        worker_threads, _pool_threads = threads, variables.number("ALLOT_WORKER", 1)
        os.environ[variables.TAKEN_PLACE] = " ".join(variables.place())
    if os.environ.get("ALLOT_WORKER"):
        os.environ["ALLOT_WORKER"] = ""
    return bool(threads)


def variable_written(name: bytes, function: str) -> None:
    """`function` names the one that has set or deleted it."""
    if name == startup.WORKER and not variables.shown.get(name):
        return
    is_worker = name == startup.WORKER and _take_worker_count()
    if name == startup.WORKER and has_runtime and not _has_decided:  # It is a fork server's child.
        decide_once()
        follower.follower_step()
        return
    if not _has_decided or not (is_worker or name == startup.COUNT or startup.may_name_place(name)):
        return
    is_new = name in variables.shown and variables.shown[name] != _decided_on.get(name)
    if name == startup.COUNT:
        follower.follower_limit(*variables.limits(), is_new)
    elif joined and not is_worker:
        if is_new:
            _written_later.add(name)
        _place_written(function)
    elif not joined and (is_worker or _has_new_place()):
        follower.follower_discover()
        decide()
        follower.follower_step()


def _place_written(function: str) -> None:
    global _is_cleared
    if function in ("clear", "popitem") and _written_later:  # Up to Python 3.14, clear() calls popitem().
        _is_cleared = True
        if not hasattr(os._Environ.update, "__wrapped__"):
            wrappers.observe(os._Environ, "update", after="process.follow_place")
    elif not (_is_cleared and function == "update"):
        follow_place()


def follow_place(*_: object) -> None:
    """Tells the daemon if the program has changed its place, or changed it back."""
    global _is_cleared
    _is_cleared = startup.JOB not in variables.shown
    now = {name: variables.shown.get(name) for name in _written_later}
    if joined and not _is_cleared and not now.items() <= _decided_on.items():
        _decided_on.update(now)
        join()
        follower.follower_step()


def become_forked_child(threads: int, shared: int, awaits_message: bool) -> None:
    """`threads` is its count as a worker, or 0 if it is none. `shared` is what its whole pool has.

    A fork server does not know what its child is for. The child finds out from its first message.
    """
    global joined, worker_threads, _pool_threads, _own_place, _has_decided
    joined, worker_threads, _pool_threads, _own_place = False, threads, shared, set()
    _written_later.clear()
    if threads:
        os.environ[variables.TAKEN_PLACE] = " ".join(variables.place())
    if not awaits_message and (has_runtime or (_has_decided and threads)):
        decide()
        follower.follower_step()
    _has_decided = has_runtime and not awaits_message
