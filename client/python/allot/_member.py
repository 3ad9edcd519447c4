from __future__ import annotations

import operator
import os
import weakref

from _allot import guards, startup
from _allot.imports import call
from _allot.library import MAX_THREADS, Membership
from _allot.native import follower

from allot._executor import Executor

# A membership lasts until leave() or the end of the process, whether or not the program keeps its Member.
_members: set[Member] = set()


class Member:
    """This process's entry in the node's ledger, from join(). As a context manager it leaves on exit."""

    def __init__(self, membership: Membership) -> None:
        self._membership: Membership | None = membership
        self._executors: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._synced = False
        _members.add(self)

    def __enter__(self) -> Member:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    @property
    def threads(self) -> int:
        """The threads that the process may use now: its budget plus any loan."""
        return self._current().threads()

    @property
    def budget(self) -> int:
        """The threads that it keeps when every loan is recalled."""
        return self._current().budget()

    @property
    def fixed_reason(self) -> str | None:
        """Why sync() has stopped resizing, or None."""
        reason = follower.follower_fixed_reason()
        return os.fsdecode(reason) if reason else None

    def sync(self) -> int:
        """Resizes PyTorch, MKL and OpenBLAS to the grant, and returns the count.

        Call it between steps, on the thread that computes. From the first call on, the process is offered
        loans while it keeps its threads busy, and should call this at least once a second.
        """
        self._current()
        first, self._synced = not self._synced, True
        if first:
            guards.watch_for_package()
        return int(follower.follower_sync(first))

    def executor(self) -> Executor:
        """A new executor that runs as many tasks at once as the grant allows."""
        executor = Executor(self._current())
        self._executors.add(executor)
        return executor

    def leave(self) -> None:
        """Waits for the member's executors, sheds any loan and returns the budget. May be called twice."""
        for executor in list(self._executors):
            executor.shutdown()
        membership, self._membership = self._membership, None
        if membership:
            _members.remove(self)
            follower.follower_exit(self._synced)

    def _current(self) -> Membership:
        if self._membership is None:
            raise ValueError("the member has left; call allot.join() again")
        return self._membership


def join(*, name: str | None = None, threads: int | None = None) -> Member:
    """Enters this process in the ledger. Without a daemon it still succeeds, with a count worked out locally.

    `name` is the job's name in `allot status`, and `threads` pins the count. A process is one member: a
    second join shares the first and ignores both.
    """
    if threads is not None and not 1 <= operator.index(threads) <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if name is not None and "\0" in name:
        raise ValueError("name must not contain a NUL character")
    if startup.armed:
        call("process.state_limits")
    return Member(Membership(name, operator.index(threads or 0)))


def _become_child() -> None:
    """Without the hook, a forked child is part of its parent's member and runs one thread."""
    follower.follower_in_forked_child()
    if any(member._synced for member in _members):
        follower.follower_work(1)


if not startup.armed:
    os.register_at_fork(before=follower.follower_before_fork, after_in_child=_become_child)
