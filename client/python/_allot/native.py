"""Loads liballot and the private library beside it. native/follower.c has the contracts of its calls."""

import ctypes
import os

# enum place in native/record.h
PLACE_NONE, PLACE_INHERITED, PLACE_OWN = range(3)
# enum hold in native/counts.h
HOLD_TORCH_COUNT, HOLD_LIMITS, HOLD_COMPILED, HOLD_DETERMINISTIC = range(4)

_directory = os.path.dirname(__file__)
try:
    # A process is one member, so share the copy that an extension module has loaded.
    liballot = ctypes.CDLL("liballot.so.0", os.RTLD_NOLOAD)
except OSError:
    liballot = ctypes.CDLL(os.path.join(_directory, "liballot.so.0"))

# Calls through this handle start with the GIL, and most keep it.
follower = ctypes.PyDLL(os.path.join(_directory, "libfollower.so"))
follower.follower_has_joined.restype = ctypes.c_bool
follower.follower_torch_setter_would_add_threads.restype = ctypes.c_bool
follower.follower_fixed_reason.restype = ctypes.c_char_p
follower.follower_counts_are_programs.restype = ctypes.c_bool


def stop() -> None:
    ctypes.CDLL(follower._name).follower_stop()
