"""Unmodified PyTorch follows its grant."""

import os
import subprocess
import sys

import pytest
from support import topology
from support.harness import on_device, wait_until
from support.python import (
    ELASTIC,
    PACKAGE,
    RUN,
    TORCHRUN,
    Python,
    build_library,
    resize_until_done,
    survive_resizes,
)
from support.waiting import eventually

long = pytest.mark.long

LOAD = """
import threading, threadpoolctl, time, torch
def counts():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return {torch.get_num_threads(), *(library["num_threads"] for library in blas)}
def on_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]
def compute_until(threads):
    deadline = time.monotonic() + 60
    while torch.get_num_threads() < threads:
        assert time.monotonic() < deadline, "no loan came"
        torch.ones(256, 256) @ torch.ones(256, 256)
"""


def borrower(bed, *launcher):
    """A Python with a budget of 1, on a node too large for this machine's load to fill."""
    node = topology.write(bed.directory / "node.xml", packages=1, cores=64, threads=1, devices=0)
    python = Python(bed.start_daemon(node, "divisor = 64\n"), *launcher)
    python(LOAD)
    return python


@pytest.mark.parametrize(
    "scenario",
    [
        *("threads", "fork", "compile"),
        *(
            pytest.param(name, marks=long)
            for name in ("torch", "loaders", "numpy", "numpy-threads", "numpy-fork")
        ),
    ],
)
def test_results_stay_exact(node, scenario, resizes):
    survive_resizes(node, scenario, resizes)


def test_results_stay_exact_in_data_parallel_training(node, resizes):
    survive_resizes(node, "ddp", resizes, launcher=(*TORCHRUN, 2), ranks=2)


@long
def test_exits_in_mid_resize_are_clean(node):
    program = "import torch\nfor _ in range(200): torch.ones(128, 128) @ torch.ones(128, 128)"
    for _ in range(20):
        process = node.start(*ELASTIC, sys.executable, "-c", program, stderr=subprocess.PIPE)
        resize_until_done(node, process, timeout=120)
        assert process.returncode == 0 and "Error" not in process.stderr.read()


def test_every_runtime_follows_and_ordinary_training_stays_resizable(node):
    python = Python(node, *RUN, env=on_device(0))
    python(f"""{LOAD}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(8, 4), num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
torch.use_deterministic_algorithms(False)
torch.backends.cudnn.deterministic = False
never_called = torch.compile(model)
found = torch.get_num_threads()
torch.set_num_threads(1)
torch.set_num_threads(found)
with threadpoolctl.threadpool_limits(1):
    pass
""")
    for threads in (2, 5, 1):
        python.cap(threads)
        wait_until(lambda threads=threads: python("counts()") == {threads})
        python.entry(mode="following", threads=threads, applied=threads)


def test_a_count_that_the_program_chose_survives_being_saved_and_restored(node):
    python = Python(node, *RUN, env=on_device(0))
    python(LOAD)
    python.cap(1)
    wait_until(lambda: python("counts()") == {1})
    python("for threads in 1, 2, 1: torch.set_num_threads(threads)")
    python.fixed_because("sets its own", 1)


def test_a_busy_job_borrows_but_its_new_threads_do_not_inherit_the_loan(bed):
    python = borrower(bed, *ELASTIC)
    assert python("compute_until(2) or on_new_thread(torch.get_num_threads)") == 1


def test_a_borrower_that_blocks_returns_its_loan(bed):
    python = borrower(bed, *ELASTIC)
    python("compute_until(2)")
    python.entry(threads=1, loan=0)
    assert python("counts()") == {1}


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ("torch.set_num_threads(1)", "sets its own"),
        ("torch.use_deterministic_algorithms(True)", "deterministic"),
        ("torch.compile(lambda x: x * 0, backend='eager')(torch.ones(1)).item()", "torch.compile"),
        pytest.param("setattr(torch.backends.cudnn, 'deterministic', True)", "deterministic", marks=long),
        pytest.param("torch.set_deterministic_debug_mode('warn')", "deterministic", marks=long),
        pytest.param("on_new_thread(lambda: torch.set_num_threads(1))", "sets its own", marks=long),
        pytest.param("threadpoolctl.threadpool_limits(1) and None", "sets its own", marks=long),
    ],
)
def test_an_unsafe_program_gives_back_its_loan_at_once_and_says_why(bed, action, reason):
    python = borrower(bed, *ELASTIC)
    assert python(f"compute_until(2) or {action} or counts()") == {1}
    python.fixed_because(reason, 1)
    assert python.entry()["note"].endswith(" at <test>:1")


def test_a_program_that_turns_fixed_in_a_low_moment_keeps_its_usual_budget(node):
    python = Python(node, *RUN, env=on_device(0))
    python(f"{LOAD}\ntime.sleep(1.1)")
    node.join(on_device(0))
    eventually(lambda: python("counts()"), {3})
    assert python("torch.use_deterministic_algorithms(True) or counts()") == {6}
    python.fixed_because("deterministic", 6)


def test_a_deterministic_program_takes_the_budget_of_the_device_that_it_picks_later(node):
    python = Python(node, *RUN)
    python(f"{LOAD}\ntorch.use_deterministic_algorithms(True)")
    assert python("__import__('os').environ.update(CUDA_VISIBLE_DEVICES='1') or counts()") == {6}
    python.fixed_because("deterministic", 6)


@pytest.mark.parametrize(
    ("env", "action", "reason"),
    [
        ({"MKL_NUM_THREADS": 32}, "None", "MKL_NUM_THREADS"),
        ({}, "torch.set_num_threads(32)", "set_num_threads"),
    ],
)
def test_the_ledger_shows_a_count_that_the_program_has_chosen(node, env, action, reason):
    python = Python(node, *RUN, env={**on_device(0), **env})
    python(LOAD)
    assert python(f"{action} or torch.get_num_threads()") == 32
    python.fixed_because(reason, 32)
    python.entry(budget=6)


def test_only_a_library_that_may_size_buffers_by_the_count_holds_pytorch(node, tmp_path):
    python = Python(node, *RUN, env=on_device(0))
    python(f"{LOAD}\nimport ctypes")

    def load(name, value):
        source = f"#include <omp.h>\nvoid work(int *x) {{\n#pragma omp parallel\n*x = {value}; }}"
        python(f"ctypes.CDLL({build_library(tmp_path / name, source, '-fopenmp')!r}) and None")

    load("libloop.so", "1")
    python.cap(4)
    eventually(lambda: python("counts()"), {4})
    load("libsized.so", "omp_get_max_threads()")
    wait_until(lambda: python("1") and "libsized.so runs on PyTorch's" in python.entry().get("note", ""))
    python.entry(mode="fixed")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def on_libgomp(node, *launcher):
    """Returns a Python with PyTorch, and a function that counts its parked threads."""
    python = Python(node, *launcher)
    python(f"{LOAD}\nimport ctypes, os, threading; cpus = os.sched_getaffinity(0)")
    if python("hasattr(ctypes.CDLL(torch._C.__file__), '__kmpc_fork_call')"):
        pytest.skip("this PyTorch runs on libomp, which yields as it spins")
    names = f"cat /proc/{python.process.pid}/task/*/comm"
    return python, lambda: node.run("sh", "-c", names).stdout.count("allot-parked")


def test_libgomp_is_throttled_for_a_thread_that_cannot_follow_a_lower_budget(node):
    node.call("SetCap", uid=os.getuid(), threads=2)
    python, parked = on_libgomp(node, *RUN)
    python("""
computes, ends = threading.Event(), threading.Event()
def compute():
    while not ends.is_set():
        torch.ones(512, 512).sin().sum()
        computes.set()
threading.Thread(target=compute, daemon=True).start()
computes.wait()
""")
    python.cap(1)
    eventually(lambda: python("counts()"), {1})
    node.run("taskset", "--all-tasks", "-pc", min(os.sched_getaffinity(0)), python.process.pid, check=True)
    eventually(parked, os.cpu_count())
    python("ends.set()")
    eventually(parked, 0)


def test_a_squeezed_libgomp_is_throttled_for_as_long_as_that_lasts(node):
    python, parked = on_libgomp(node, "allot", "run", "--threads", 2, "--")
    python("os.sched_setaffinity(0, [min(cpus)])")
    eventually(parked, os.cpu_count())
    assert python("(torch.ones(256, 256) @ torch.ones(256, 256)).sum().item(), counts()") == (256**3, {2})
    python("os.sched_setaffinity(0, cpus)")
    eventually(parked, 0)


def test_the_guards_change_no_pickle_or_traceback(node):
    program = """
import inspect, os, pickle, torch
print(pickle.loads(pickle.dumps(torch.set_num_threads)) is torch.set_num_threads)
print(pickle.dumps(torch.use_deterministic_algorithms), inspect.signature(torch.use_deterministic_algorithms))
def step(x):
    torch.use_deterministic_algorithms(False)
    y = x + 1
    torch.set_num_threads(1)
    return y * 2
print(torch.compile(step, backend="eager")(torch.ones(1)))
def configured(x):
    return x + len(os.environ.get("NO_SUCH_VARIABLE", "ab") + os.getenv("PATH")[0]) + ("HOME" in os.environ)
print(torch.compile(configured, backend="eager", fullgraph=True)(torch.ones(1)))
torch.use_deterministic_algorithms("wrong")
"""
    plain, hooked = (node.run(*run, sys.executable, "-c", program, timeout=300) for run in ((), RUN))
    assert (hooked.stdout, hooked.stderr) == (plain.stdout, plain.stderr) and "tensor([4.])" in plain.stdout


@long
def test_the_ledger_follows_a_count_that_the_program_keeps_changing(node):
    python = Python(node, *RUN, env=on_device(0))
    python(LOAD)
    for threads in (9, 2):
        assert python(f"torch.set_num_threads({threads}) or torch.get_num_threads()") == threads
        python.fixed_because("sets its own", max(python("counts()")))
    assert python("on_new_thread(torch.get_num_threads)") == 2


def test_sync_resizes_pytorch_and_executor_tasks_run_on_one_thread(node):
    python = Python(node, env={**PACKAGE, "CUDA_VISIBLE_DEVICES": 0})
    python(f"{LOAD}\nimport allot; member = allot.join()")
    assert python("member.sync(), counts()") == (6, {6})
    assert python("member.executor().submit(torch.get_num_threads).result(), counts()") == (1, {6})
    python.cap(3)
    wait_until(lambda: python("member.sync(), counts()") == (3, {3}))
    python("torch.use_deterministic_algorithms(True)")
    assert "deterministic" in python("member.fixed_reason")
