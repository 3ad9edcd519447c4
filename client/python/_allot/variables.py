"""What the environment says about this process: whose count OMP_NUM_THREADS is, and which place it has.

torchrun, Ray, joblib, Lightning and others choose a safe count only if the variable is unset. So os.environ
does not list the counts that allot exported, while runtimes and native children still read them from the C
environment. A count that code sets just after it has found the variable unset is that code's default.

The hook blanks its own variables and never deletes them, since the program may have listed them.
"""

import os
import sys

from _allot import startup
from _allot.imports import call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

DEFAULT = "ALLOT_DEFAULT_THREADS"
# The rank and device variables that belong to an ancestor, and so do not make this process a rank.
TAKEN_PLACE = "ALLOT_TAKEN_PLACE"

shown: "dict[bytes, bytes]" = os.environb._data  # type: ignore[attr-defined]
set_default_itself = False
_last_default = shown.get(DEFAULT.encode())
_found_unset: "list[tuple[int, object]]" = []
_packages_that_asked: "set[str]" = set()


def _outside_mapping(frame: "FrameType") -> "FrameType":
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    return frame


def missed(name: bytes, frame: "FrameType") -> "bytes | None":
    """Returns the hidden count to os.environ[name], and to the user's own os.getenv(name)."""
    asker = _outside_mapping(frame)
    if name == startup.COUNT:
        # A library may ask in a helper function of its own.
        caller = asker.f_back
        helped = caller and _package(caller) == _package(asker) != "__main__"
        _packages_that_asked.add(_package(asker))
        _found_unset[:] = [(id(each), each.f_code) for each in (asker, helped and caller) if each]
    reads = asker is frame or (frame.f_code.co_name == "get" and _is_users_program(asker))
    return startup.hidden.get(name) if reads else None


def _is_users_program(frame: "FrameType") -> bool:
    """Libraries and child processes ask in order to choose a default. The main program does not."""
    is_first_python = shown.get(b"ALLOT_PYTHON_PID") == b"%d" % os.getpid()
    return is_first_python and "-packages/" not in frame.f_code.co_filename


def _package(frame: "FrameType") -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def sets_default(frame: "FrameType") -> bool:
    """Whether the code has found the variable unset. At the top of the user's own file, it is their wish."""
    code = frame.f_code
    users = code.co_name == "<module>" and "-packages/" not in code.co_filename
    return (id(frame), code) in _found_unset and not users


def hands_down_default(frame: "FrameType | None") -> bool:
    """Whether the code that is starting a program belongs to a library that has found the variable unset."""
    while frame and _package(frame) in ("subprocess", "asyncio", "os"):
        frame = frame.f_back
    return bool(frame and _package(frame) in _packages_that_asked - {"__main__"})


def written(name: bytes, frame: "FrameType") -> None:
    """The program has set or deleted a variable."""
    if name == startup.COUNT:
        _note_whose_count(frame)
    if name == startup.WORKER or "_allot.process" in sys.modules:
        call("process.variable_written", name, frame.f_code.co_name)
    if name in (startup.JOB, startup.EXPORTED) or (name in startup.COUNTS and name not in shown):
        _renew_exports()


def _note_whose_count(frame: "FrameType") -> None:
    global set_default_itself, _last_default
    count = shown.get(startup.COUNT)
    if count and sets_default(_outside_mapping(frame)):
        set_default_itself, _last_default = True, count
        os.environ[DEFAULT] = os.fsdecode(count)
        taken = place(startup.at_start).union(os.environ.get(TAKEN_PLACE, "").split())
        os.environ[TAKEN_PLACE] = " ".join(taken)
    elif count and frame.f_code.co_name == "update" and count == _last_default:
        os.environ[DEFAULT] = os.fsdecode(count)  # The program restores what it had saved.
    elif DEFAULT in os.environ:
        os.environ[DEFAULT] = ""


def _renew_exports() -> None:
    """Keeps the counts that os.environ lacks in the C environment for as long as that names the job."""
    count = shown.get(startup.EXPORTED) if startup.JOB in shown else None
    native = sys.modules.get("_allot.native")
    if count and native and (budget := native.follower.follower_budget()):
        count = b"%d" % budget
    if count:
        os.putenv(startup.EXPORTED, count)
    for name in startup.COUNTS:
        if name in shown:
            continue
        if count:
            os.putenv(name, count)
        else:
            os.unsetenv(name)


def number(name: str, index: int = 0) -> int:
    """One count of a list such as 4,3,2, or 0."""
    count = b"".join(shown.get(name.encode(), b"").split(b",")[index : index + 1]).strip()
    return min(int(count), 1 << 20) if count.isdigit() else 0


def limits() -> "tuple[int, int]":
    """The user's own count and a launcher's default, of which at most one is not 0."""
    count = number("OMP_NUM_THREADS")
    if count and count == number(DEFAULT):
        return 0, count
    if shown.get(startup.COUNT) == startup.at_start.get(startup.COUNT) and count == exported():
        return number("ALLOT_USER_THREADS") or count, 0
    return count, 0


def exported() -> int:
    return number("ALLOT_EXPORTED_THREADS")


def place(variables: "dict[bytes, bytes]" = shown) -> "set[str]":
    """The variables that name a local rank or a single device, as NAME=VALUE."""
    endings = (b"LOCAL_RANK", b"LOCALRANKID", b"_LOCALID", b"_VISIBLE_DEVICES", b"_VISIBLE_MODULES")
    return {
        os.fsdecode(name + b"=" + value)
        for name, value in variables.copy().items()
        if name.endswith(endings) and (value.isdigit() or (value[3:4] == b"-" and b"," not in value))
    }
