"""Run at start-up by every Python of a job, so it must parse in any version."""

import os
import sys

directory = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != directory]

if sys.version_info[:2] >= (3, 9):  # noqa: UP036
    sys.path.insert(0, os.path.join(os.path.dirname(directory), "python"))
    try:
        __import__("_allot.startup").startup.arm()
    except Exception:
        pass  # A damaged installation must not stop the program.
    finally:
        del sys.path[0]

# Hand over to the sitecustomize that this one hides.
this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", this)
