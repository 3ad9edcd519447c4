"""Lets the hook see calls of another library's function."""

import os
import sys

from _allot.imports import call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SKIP = object()


def hide_own_frame(error: BaseException) -> None:
    """Call this before a bare `raise`, and the traceback is the one that it would be without the hook."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    if sys.version_info < (3, 11):  # There, `raise` takes the traceback from sys.exc_info().
        import ctypes

        parts = [ctypes.py_object(part) for part in (type(error), error, error.__traceback__)]
        for part in parts:
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*parts)


def observe(owner: object, name: str, before: str = "", after: str = "") -> bool:
    """Wraps a function of a module or class, and returns whether there is one.

    The wrapper calls before(frame, args), which may return other arguments, or SKIP. Once the function has
    returned, it calls after(frame, result, args). `frame` is the caller's. `args` are the positional ones.
    """
    function = getattr(owner, name, None)
    if not function:
        return False

    def observed(*args: "Any", **kwargs: "Any") -> "Any":
        frame = sys._getframe().f_back
        verdict = before and call(before, frame, args)
        if verdict is SKIP:
            return None
        try:
            result = function(*(verdict or args), **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        if after:
            call(after, frame, result, args)
        return result

    # pickle finds a function by these names, and inspect follows __wrapped__.
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(observed, attribute, getattr(function, attribute, name))
    if isinstance(owner, type(sys)):
        observed.__module__, observed.__qualname__ = owner.__name__, name
    observed.__dict__.update(getattr(function, "__dict__", {}), __wrapped__=function)
    setattr(owner, name, observed)
    return True


def watch_os() -> None:
    takes_descriptor = os.execve in os.supports_fd
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        observe(os, name, "children.spawning")
    if takes_descriptor:
        os.supports_fd.add(os.execve)


def watch_subprocess(_: object) -> None:
    """It is here so that a program which only imports subprocess has nothing else to load."""
    subprocess = sys.modules["subprocess"]
    observe(subprocess, "_fork_exec", "children.executing")
    observe(sys.modules["_posixsubprocess"], "fork_exec", "children.executing")
