"""A member's count follows its grant, here with NumPy. tests/torch has the rest."""

import signal
import subprocess
import sys

import pytest
from support.harness import on_device, wait_until
from support.python import ELASTIC, PROBES, RUN, Python, build_library, resize_until_done, survive_resizes
from support.waiting import eventually

LOAD = """
import numpy, os, threadpoolctl, threading
count = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers[0].get_num_threads
"""


@pytest.fixture
def python(node):
    started = Python(node, *RUN, env=on_device(0))
    started(LOAD)
    started.entry(mode="following")
    return started


def test_blas_follows_the_grant_both_ways(python):
    for threads in (2, 5, 1, 3):
        python.cap(threads)
        wait_until(lambda threads=threads: python("count()") == threads)
        python.entry(threads=threads)


def test_the_watcher_is_no_thread_of_the_programs(python):
    assert python("threading.active_count(), len(sys._current_frames())") == (1, 1)


@pytest.mark.parametrize("scenario", ["numpy", "numpy-threads", "numpy-fork"])
def test_results_stay_exact(node, scenario):
    survive_resizes(node, scenario, 200)


def test_exits_in_mid_resize_are_clean(node):
    for _ in range(8):
        process = node.start(*ELASTIC, sys.executable, "-c", "import numpy", stderr=subprocess.PIPE)
        resize_until_done(node, process, timeout=60)
        assert process.returncode == 0 and "Error" not in process.stderr.read()


def test_no_signal_handlers_exception_is_lost_in_a_resize(node):
    program = """
import numpy, signal, time
def interrupt(*_): raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        for _ in range(100_000): time.sleep(0.0001)
        raise SystemExit("an interrupt was lost")
    except KeyboardInterrupt:
        pass
"""
    process = node.start(*ELASTIC, sys.executable, "-c", program)
    resize_until_done(node, process, timeout=60)
    assert process.returncode == 0


def test_signals_that_the_program_blocks_wait_for_it(node):
    python = Python(node, *ELASTIC, env={"OMP_NUM_THREADS": 1})  # so that BLAS starts no thread
    python("import numpy, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])")
    python.process.send_signal(signal.SIGUSR1)
    assert python("int(signal.sigwait([signal.SIGUSR1]))") == signal.SIGUSR1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="os.fork() warns from Python 3.12 on")
@pytest.mark.parametrize("own_threads", [0, 1])
def test_fork_warns_only_about_the_programs_own_threads(python, own_threads):
    python(f"""
import warnings
for _ in range({own_threads}): threading.Thread(target=threading.Event().wait, daemon=True).start()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    filters = warnings.filters[:]
    os.fork() or os._exit(0)
    unchanged = warnings.filters == filters
""")
    assert python("len(caught), unchanged") == (own_threads, True)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="os.fork() warns from Python 3.12 on")
def test_a_child_that_forks_at_once_gets_no_warning(python):
    python("""
import warnings
def fork(child):
    return os.waitpid(os.fork() or os._exit(child()), 0)[1]
def count_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fork(int)
    return len(caught)
""")
    assert python("sum(fork(count_warnings) for _ in range(100))") == 0


def test_a_blocked_main_thread_does_not_keep_openblas_large(python):
    if python("count.__self__.internal_api") != "openblas":
        pytest.skip("this NumPy has a count for each thread")
    python.cap(4)
    wait_until(lambda: python("count()") == 4)
    python("exec('def until_shed():\\n while count() != 2: pass')")
    python.send("(thread := threading.Thread(target=until_shed)).start() or thread.join()")
    python.cap(2)
    assert python.process.stdout.readline() == "None\n"


def test_a_blocked_main_thread_does_not_keep_openblas_small(python):
    if python("count.__self__.internal_api") != "openblas":
        pytest.skip("this NumPy has a count for each thread")
    python.cap(2)
    wait_until(lambda: python("count()") == 2)
    python("exec('def until_grown():\\n while count() != 5: pass')")
    python.send("(thread := threading.Thread(target=until_grown)).start() or thread.join()")
    python.cap(5)
    assert python.process.stdout.readline() == "None\n"


def test_it_gives_way_to_a_neighbour_and_grows_when_that_leaves(python, node):
    neighbour = node.join(on_device(0))
    eventually(lambda: python("count()"), 3)
    python.entry(applied=3)
    node.kill(neighbour)
    eventually(lambda: python("count()"), 6)
    python.entry(applied=6)


def test_a_job_that_starts_beside_a_neighbour_does_not_keep_that_count(node):
    neighbour = node.join(on_device(0))
    python = Python(node, *RUN, env=on_device(0))
    python(LOAD)
    assert python("count()") == 3
    node.kill(neighbour)
    eventually(lambda: python("count()"), 6)


def test_three_trials_that_start_together_split_their_device(node):
    trials = [Python(node, *RUN, env=on_device(0)) for _ in range(3)]
    for trial in trials:
        trial(LOAD)
    eventually(lambda: [trial("count()") for trial in trials], [2, 2, 2])


def test_a_runtime_that_is_loaded_later_starts_at_the_present_count(python):
    python.cap(2)
    python(PROBES)
    eventually(lambda: python("native(), native('RAYON_NUM_THREADS')"), (2, 2))


def test_only_elastic_borrows(node):
    python = Python(node, *ELASTIC, env=on_device(0))
    python(LOAD)
    python.entry(mode="elastic")


def test_a_pinned_count_stays_beside_a_neighbour(node):
    python = Python(node, "allot", "run", "--threads", 5, "--", env=on_device(0))
    python(LOAD)
    node.join(on_device(0))
    python.entry(mode="pinned", threads=5)
    assert python("count()") == 5


def test_python_below_a_shell_script_follows(node):
    python = Python(node, *RUN, "sh", "-c", '"$@"; exit', "sh")
    python(LOAD)
    python.cap(3)
    wait_until(lambda: python("count()") == 3)
    assert [member["mode"] for member in node.members()] == ["following"]


def test_it_runs_on_when_the_daemon_dies(python, node):
    node.kill(node.daemon)
    assert python("int((numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum())") == 300**3
    assert python("count()") == 6


@pytest.mark.parametrize("command", [("sleep", "infinity"), (sys.executable, "-Ic", "import numpy; input()")])
def test_what_loads_no_hook_is_fixed(node, command):
    process = node.start(*RUN, *command, stdin=subprocess.PIPE, env=on_device(0))
    member = wait_until(lambda: node.member(process.pid))
    assert (member["mode"], member["threads"]) == ("fixed", 6)


@pytest.mark.parametrize(
    ("statement", "threads", "lowered"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '1'", 1, False),
        ("os.environ.setdefault('OMP_NUM_THREADS', '1')", 1, False),
        ("os.environ['OMP_NUM_THREADS'] = '4,3,2'", 4, False),
        ("os.environ['OMP_NUM_THREADS'] = '12'", 12, False),
        ("os.environ['OMP_NUM_THREADS'] = '96'", 6, True),
        ("os.environ['OMP_NUM_THREADS'] = 'many'", 6, False),
    ],
)
def test_a_count_set_before_the_import_stands_if_it_fits_the_home(node, statement, threads, lowered):
    python = Python(node, *RUN, env=on_device(0), stderr=subprocess.PIPE)
    python(f"import os; {statement}\n{LOAD}")
    assert python("count()") == threads
    python.entry(budget=threads, applied=threads)
    assert ("OMP_NUM_THREADS=96 does not fit" in python.finish()) == lowered


def test_a_count_set_after_the_import_is_for_children_only(python):
    python(f"{PROBES}\nos.environ['OMP_NUM_THREADS'] = '1'")
    python.cap(4)
    eventually(lambda: python("count(), native()"), (4, 1))


def test_rewriting_the_environment_changes_nothing(python):
    python("saved = os.environ.copy(); os.environ.clear(); os.environ.update(saved)")
    python.cap(4)
    eventually(lambda: python("count()"), 4)
    python.entry(mode="following")


@pytest.mark.parametrize("name", ["OPENBLAS", "OPENBLAS_DEFAULT", "GOTO"])
def test_a_librarys_own_variable_stands_and_is_named(node, name):
    python = Python(node, *RUN, env={f"{name}_NUM_THREADS": 1, "MKL_NUM_THREADS": 1})
    python(LOAD)
    python.fixed_because("_NUM_THREADS sets", 1)


def test_a_threadpoolctl_limit_stands_until_it_is_lifted(python):
    python("\nlimit = threadpoolctl.threadpool_limits(2)")
    python.fixed_because("threadpoolctl at <test>:2", 2)
    assert python("count()") == 2
    python("limit.restore_original_limits()")
    python.entry(mode="following")
    python.cap(3)
    eventually(lambda: python("count()"), 3)


@pytest.mark.parametrize(("run", "lines"), [(RUN, 0), (ELASTIC, 1)])
def test_a_program_that_turns_fixed_is_told_once_under_elastic(node, run, lines):
    python = Python(node, *run, env=on_device(0), stderr=subprocess.PIPE)
    python(LOAD)
    for threads in (2, 3):
        python(f"threadpoolctl.threadpool_limits({threads}) and None")
        python.fixed_because("threadpoolctl", threads)
    assert python.finish().count("threadpoolctl at <test>:1") == lines


def test_a_count_set_from_native_code_stands(python):
    python("count.__self__.set_num_threads(5) and None")
    wait_until(lambda: python("count()") and python.entry()["mode"] == "fixed")
    python.fixed_because("from native code", 5)


def test_a_runtime_that_cannot_be_resized_is_named_and_freezes_no_other(python, tmp_path):
    source = "void work(int *x) {\n#pragma omp parallel\n*x = 1; }"
    python(
        f"import ctypes; ctypes.CDLL({build_library(tmp_path / 'libown.so', source, '-fopenmp')!r}) and None"
    )
    wait_until(lambda: python("count()") and "libown.so cannot be resized" in python.entry().get("note", ""))
    python.cap(2)
    eventually(lambda: python("count()"), 2)
    python.entry(mode="following", applied=6)
    assert "it keeps 6 threads on a budget of 2" in python.bed.run("allot", "status").stdout


def test_an_unrelated_library_changes_nothing(python, tmp_path):
    python(f"import ctypes; ctypes.CDLL({build_library(tmp_path / 'libplain.so', 'int x;')!r}) and None")
    python.cap(2)
    eventually(lambda: python("count()"), 2)
    assert not python.entry(applied=2).get("note")
