"""Runs Python programs under allot, with the interpreter that runs the tests."""

import ast
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from support import topology
from support.harness import PREFIX, wait_until

RUN = ("allot", "run", "--")
ELASTIC = ("allot", "run", "--elastic", "--")
PACKAGE = {"PYTHONPATH": PREFIX / "libexec/allot/python"}
TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node",
)
RESIZED = Path(__file__).parents[1] / "torch/programs/resized.py"

# What a test's program can call.
PROBES = """
import ctypes, os, sys, time
def blas():
    import numpy, threadpoolctl
    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
def native(name="OMP_NUM_THREADS"):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return int(getenv(name.encode()) or 0)
def threads():
    return len(os.listdir("/proc/self/task"))
def has_allots_threads():
    return "allot" in os.popen(f"cat /proc/{os.getpid()}/task/*/comm").read()
def say(*values):
    os.write(1, f"{values!r}\\n".encode())
def until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
def stay():
    while os.path.exists(__file__):
        time.sleep(0.1)
    os._exit(0)
"""

_READ_EVAL_PRINT = """
import sys
for line in sys.stdin:
    source = eval(line)
    try:
        code = compile(source, "<test>", "eval")
    except SyntaxError:
        code = compile(source, "<test>", "exec")
    print(repr(eval(code)), flush=True)
"""


class Python:
    """An interpreter that runs what it is called with on its main thread, and returns the value."""

    def __init__(self, bed, *launcher, env=None, stderr=None):
        self.bed = bed
        env = {"ALLOT_DEBUG": 1, **(env or {})}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        self.process = bed.start(*launcher, sys.executable, "-c", _READ_EVAL_PRINT, env=env, **pipes)

    def send(self, source):
        print(repr(source), file=self.process.stdin, flush=True)

    def __call__(self, source):
        self.send(source)
        return ast.literal_eval(self.process.stdout.readline())

    def entry(self, **fields):
        """Its entry in the ledger, once that has these values."""

        def matching():
            entry = self.bed.member(self.process.pid)
            return entry if entry and fields.items() <= entry.items() else None

        return wait_until(matching)

    def cap(self, threads):
        self.bed.call("SetCap", job=str(self.process.pid), threads=threads)

    def fixed_because(self, reason, threads):
        wait_until(lambda: reason in (self.entry(mode="fixed").get("note") or ""))
        self.entry(mode="fixed", threads=threads)

    def finish(self):
        """Ends it, and returns what it wrote to stderr if that is a pipe."""
        errors = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0, errors
        return errors


class Program:
    """A file with PROBES and `source`, run in a job. Its processes answer with say()."""

    def __init__(self, bed, source, *launcher, env=None):
        self.path = bed.directory / f"program{len(bed.processes)}.py"
        self.path.write_text(PROBES + source)
        env = {"ALLOT_DEBUG": 1, **(env or {})}
        self.process = bed.start(
            *(launcher or (*RUN, sys.executable)), self.path, env=env, stdout=subprocess.PIPE
        )

    def said(self, count=1):
        """The next `count` answers, sorted."""
        return sorted(ast.literal_eval(self.process.stdout.readline()) for _ in range(count))


def ledger(bed):
    """Each member's pid, with the numbers of its devices and its budget."""
    numbers = {topology.address(device): device for device in range(16)}
    return {
        member["pid"]: ([numbers[address] for address in member["devices"]], member["budget"])
        for member in bed.members()
    }


def build_library(path, source, *flags):
    subprocess.run(
        ["cc", "-shared", "-fPIC", *flags, "-xc", "-", "-o", path], input=source.encode(), check=True
    )
    return str(path)


def resize_until_done(bed, process, ranks=1, timeout=600):
    """Gives each rank 1 to 4 threads, anew every millisecond or so, until the process ends."""
    chance, threads = random.Random(0), 1
    deadline = time.monotonic() + timeout
    with bed.connect() as connection:
        while process.poll() is None:
            assert time.monotonic() < deadline, "the program hangs"
            # Mostly 1 and 2, because OpenBLAS crawls when it has more threads than CPUs.
            threads = chance.choice([other for other in [1, 2] * 25 + [3, 4] if other != threads])
            connection.call("SetCap", uid=os.getuid(), threads=threads * ranks)
            time.sleep(chance.uniform(0, 0.002))


def survive_resizes(bed, scenario, resizes, launcher=(sys.executable,), ranks=1):
    """Runs a scenario of resized.py, which checks its own results, from one thread a rank upwards."""
    bed.call("SetCap", uid=os.getuid(), threads=ranks)
    process = bed.start(*ELASTIC, *launcher, RESIZED, scenario, resizes, stdout=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    resize_until_done(bed, process, ranks, timeout=120 + resizes / 10)
    assert process.returncode == 0
    assert process.stdout.read().count(f"exact after {resizes} resizes") == ranks
