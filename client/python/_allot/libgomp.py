"""libgomp counts its CPUs once, as it loads, and all but stops spinning whenever it has more threads.

A member may be bound to its home by then, so any larger count that it gets later would run on passive waits.
With small operations that is slower than the smaller count.
"""

import _thread
import contextlib
import ctypes
import glob
import os

# With these, libgomp would also place threads on the CPUs that it counts.
_PLACEMENT_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def load_unthrottled(directory: str) -> None:
    """Loads a wheel's own libgomp on a throwaway thread that is not bound."""
    paths = glob.glob(os.path.join(glob.escape(directory), "libgomp*.so*"))
    if not paths or any(map(os.getenv, _PLACEMENT_VARIABLES)):
        return
    loading = _thread.allocate_lock()

    def load() -> None:
        try:
            # If either call is refused, PyTorch loads the library as usual.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
                ctypes.CDLL(paths[0])
        finally:
            loading.release()

    loading.acquire()
    _thread.start_new_thread(load, ())
    loading.acquire()
