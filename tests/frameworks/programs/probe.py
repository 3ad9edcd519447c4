"""Lets the test see a process's real thread counts and its result. It knows nothing of allot."""

import contextlib
import ctypes
import json
import os
import socket
import sys
from pathlib import Path

import threadpoolctl


def thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text().strip())
    return names


def counts():
    """What each loaded runtime itself says that it runs."""
    found = {}
    for pool in threadpoolctl.threadpool_info():
        # The package that carries the library, as in "numpy.libs/libscipy_openblas64_.so".
        package = pool["filepath"].partition("site-packages/")[2].split("/")[0].removesuffix(".libs")
        found[f"{package or 'system'} {pool['internal_api']}"] = pool["num_threads"]
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_num_threads()
    if paddle := sys.modules.get("paddle"):
        found["paddle mkl"] = ctypes.CDLL(
            f"{paddle.__path__[0]}/libs/libmklml_intel.so"
        ).MKL_Get_Max_Threads()
    if "jax" in sys.modules:
        found["jax"] = thread_names().count("tf_XLAEigen")
    return found


def _connect():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["PROBE_SOCKET"])
        return connection.makefile("rw")


def _describe(channel, name, result):
    state = {
        "name": name,
        "pid": os.getpid(),
        "result": result,
        "counts": counts(),
        "threads": thread_names(),
    }
    print(json.dumps(state), file=channel, flush=True)


def report(name, result=0):
    """Describes this process once, and goes on."""
    with _connect() as channel:
        _describe(channel, name, result)


def hold(name, result):
    """Describes this process each time that the test asks, until the test lets it go."""
    with _connect() as channel:
        _describe(channel, name, result)
        for _ in channel:
            _describe(channel, name, result)
