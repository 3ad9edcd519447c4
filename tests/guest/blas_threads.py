"""Prints how many threads NumPy's OpenBLAS runs, at first and whenever that changes."""

import ctypes
import os
import time

import numpy  # noqa: F401

openblas = ctypes.CDLL("libopenblas.so.0")
shown = None
while True:
    if (threads := openblas.openblas_get_num_threads()) != shown:
        os.write(1, b"%d\n" % (shown := threads))
    time.sleep(0.5)
