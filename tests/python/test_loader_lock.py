"""A program may hold the loader's lock while it waits for the GIL, as threadpoolctl 3.6 does."""

import sys

import pytest
from support.harness import on_device
from support.python import ELASTIC, PACKAGE, resize_until_done

PRELUDE = """
import allot, ctypes, numpy, os, threading, time

@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
def callback(*_):
    inside()
    time.sleep(0.002)
    return 1

def inside():
    pass

def walk(libc=ctypes.CDLL(None), end=time.monotonic() + 1):
    while time.monotonic() < end:
        libc.dl_iterate_phdr(callback, None)
        time.sleep(0.0005)

def beside_walk(action):
    (thread := threading.Thread(target=walk)).start()
    while thread.is_alive():
        action()

def fork(child=int):
    assert os.waitpid(os.fork() or (child(), os._exit(0)), 0)[1] == 0

def fork_inside_walk(child, libc=ctypes.CDLL(None)):
    global inside
    forking, walking, forked = threading.Event(), threading.Event(), threading.Event()
    inside = lambda: (walking.set(), forked.wait())
    threading.Thread(target=lambda: (forking.wait(), libc.dl_iterate_phdr(callback, None))).start()
    # C's fork handlers run after Python's, so the walk begins at the last moment.
    @ctypes.CFUNCTYPE(None)
    def start_walk():
        forking.set()
        walking.wait()
    libc.__register_atfork(start_walk, None, None, None)
    fork(child)
    forked.set()

member = allot.join()
"""


@pytest.mark.parametrize(
    "program",
    [
        "walk()",
        "beside_walk(int)",
        "beside_walk(member.sync)",
        "beside_walk(fork)",
        "fork_inside_walk(lambda: allot.join().sync())",
        "inside = member.sync; walk()",
    ],
)
def test_a_program_that_walks_its_libraries_does_not_hang(node, program):
    command = (*ELASTIC, sys.executable, "-Wignore", "-c", PRELUDE + program)
    process = node.start(*command, env=on_device(0) | PACKAGE)
    resize_until_done(node, process, timeout=60)
    assert process.returncode == 0
