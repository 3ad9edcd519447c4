"""A rank with two loaders. It answers each line of its FIFO, and names itself in every answer."""

import ctypes
import json
import mmap
import os
import signal
import sys
import threading

import numpy  # The tests' stand-in, which notes the mask that it is loaded under.

BUFFER_PAGES = 1024


def say(**facts):
    os.write(1, json.dumps({"pid": os.getpid(), **facts}).encode() + b"\n")


def start_loader(busy):
    if pid := os.fork():
        return pid
    while True:
        busy or signal.pause()


def touch_memory_from(cpus):
    """Returns the line of numa_maps for a buffer that was first written on those CPUs."""
    saved = os.sched_getaffinity(0)
    buffer = mmap.mmap(-1, BUFFER_PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    os.sched_setaffinity(0, cpus)
    buffer.write(bytes(len(buffer)))
    os.sched_setaffinity(0, saved)
    buffer.madvise(mmap.MADV_DONTFORK)  # This keeps the kernel from listing it together with its neighbours.
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    with open("/proc/self/numa_maps") as maps:
        return next(line for line in maps if line.startswith(f"{address:x} "))


def start_proxy(near):
    """As NCCL does."""
    saved = os.sched_getaffinity(0)
    os.sched_setaffinity(0, saved & set(near))
    proxy = threading.Thread(target=threading.Event().wait, daemon=True)
    proxy.start()
    os.sched_setaffinity(0, saved)
    return proxy.native_id


os.mkfifo(fifo := f"{sys.argv[1]}/{os.getpid()}")
say(rank=int(os.environ.get("LOCAL_RANK", -1)), mask=numpy.MASK, loaders=[start_loader(False) for _ in "ab"])
with open(os.open(fifo, os.O_RDWR)) as commands:
    for command in commands:
        say(answer=eval(command))
