"""`import allot`."""

import pytest
from support.harness import wait_until
from support.python import ELASTIC, PACKAGE, RUN, Python

BLAS = "__import__('threadpoolctl').ThreadpoolController().select(user_api='blas')"
BLAS_COUNT = f"{BLAS}.info()[0]['num_threads']"
TASKS = """
import threading
running, gate = [], threading.Semaphore(0)
def task(number):
    running.append(number)
    gate.acquire()
    running.remove(number)
    return number
"""


@pytest.fixture
def python(node):
    started = Python(node, env={**PACKAGE, "CUDA_VISIBLE_DEVICES": 0})
    started("""
import allot
def error(source):
    try:
        eval(source)
    except Exception as caught:
        return f"{type(caught).__name__}: {caught}"
""")
    return started


def test_a_member_lasts_as_long_as_its_block(python, node):
    python("member = allot.join(name='größe')")
    assert python("member.threads, member.budget") == (6, 6)
    python.entry(job="größe", budget=6)
    python("with member: member.sync()")
    wait_until(lambda: not node.members())
    assert python("error('member.threads')").startswith("ValueError: the member has left")
    python("member.leave()")


def test_a_member_that_the_program_does_not_keep_stays(python):
    python("allot.join() and None")
    python.entry(budget=6)


def test_two_joins_are_one_member(python, node):
    python("first, second = allot.join(threads=3), allot.join(); first.leave()")
    assert python("second.threads") == 3
    assert [member["mode"] for member in node.members()] == ["pinned"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("threads=0", "ValueError: threads must be"),
        ("threads=2**32 + 1", "ValueError: threads must be"),
        ("threads=1.5", "TypeError"),
        ("name='a' + chr(0)", "ValueError: name must not"),
    ],
)
def test_bad_arguments_are_refused(python, node, arguments, error):
    assert python(f'error("allot.join({arguments})")').startswith(error)
    assert not node.members()


def test_it_works_without_a_daemon(bed):
    python = Python(bed, env={**PACKAGE, "OMP_NUM_THREADS": 3})
    assert python("__import__('allot').join().sync()") == 3


def test_counts_change_only_in_sync(python):
    python("import numpy; member = allot.join()")
    assert python(f"member.sync(), {BLAS_COUNT}") == (6, 6)
    python.cap(4)
    wait_until(lambda: python("member.threads") == 4)
    assert python(f"{BLAS_COUNT}, member.sync(), {BLAS_COUNT}") == (6, 4, 4)


def test_sync_finds_a_runtime_that_was_imported_later(python):
    python("member = allot.join(); member.sync(); import numpy")
    assert python(f"member.sync(), {BLAS_COUNT}") == (6, 6)


def test_a_forked_child_has_one_thread_and_cannot_leave(python):
    python(f"""
import numpy, os
member = allot.join()
member.sync()
if not (child := os.fork()):
    counts = member.threads, member.sync(), {BLAS_COUNT}
    member.leave()
    os._exit(counts != (1, 1, 1))
""")
    assert python("os.waitpid(child, 0)[1], member.sync()") == (0, 6)
    python.entry(budget=6)


def test_the_package_and_elastic_share_one_follower(node):
    python = Python(node, *ELASTIC, env=PACKAGE)
    python("import numpy, allot\nwith allot.join() as member: member.sync()")
    python.cap(2)
    wait_until(lambda: python(BLAS_COUNT) == 2)
    assert [member["mode"] for member in node.members()] == ["elastic"]


def test_under_the_hook_a_join_still_pins(node):
    python = Python(node, *RUN, env=PACKAGE)
    python("import numpy, allot; member = allot.join(threads=4)")
    assert python(f"member.threads, {BLAS_COUNT}") == (4, 4)
    python.entry(mode="pinned")


def test_under_the_hook_sync_still_picks_the_moment(node):
    python = Python(node, *RUN, env={**PACKAGE, "CUDA_VISIBLE_DEVICES": 0, "OMP_NUM_THREADS": 6})  # no loan
    python("import numpy, allot; member = allot.join(); member.sync()")
    python.cap(3)
    python.entry(mode="elastic", budget=3)
    assert python(f"__import__('time').sleep(0.3) or {BLAS_COUNT}, member.sync(), {BLAS_COUNT}") == (6, 3, 3)
    python("member.leave()")
    python.entry(mode="following")
    python.cap(2)
    wait_until(lambda: python(BLAS_COUNT) == 2)


def test_the_executor_runs_as_many_tasks_as_are_granted(python):
    python(f"member = allot.join(); executor = member.executor()\n{TASKS}")
    python.cap(2)
    wait_until(lambda: python("member.threads") == 2)
    python("futures = [executor.submit(task, number) for number in range(12)]")
    wait_until(lambda: python("sorted(running)") == [0, 1])
    python.cap(4)
    wait_until(lambda: python("sorted(running)") == [0, 1, 2, 3])
    python.cap(1)
    wait_until(lambda: python("member.threads") == 1)
    python("gate.release(4)")
    wait_until(lambda: python("running") == [4])
    assert python("sum(future.running() for future in futures)") == 1
    assert python("gate.release(8) or [future.result() for future in futures]") == list(range(12))


def test_the_executor_behaves_like_the_standard_one(python, node):
    python(f"member = allot.join(threads=1); executor = member.executor()\n{TASKS}")
    assert python("list(executor.map(pow, [2, 3], [3, 2]))") == [8, 9]
    assert python("error('executor.submit(divmod, 1, 0).result()')").startswith("ZeroDivisionError")
    python("first, second = executor.submit(task, 1), executor.submit(task, 2)")
    wait_until(lambda: python("running") == [1])
    python("executor.shutdown(wait=False, cancel_futures=True); gate.release(); member.leave()")
    assert python("first.done(), second.cancelled()") == (True, True)
    assert python("error('executor.submit(int)')").startswith("RuntimeError")
    wait_until(lambda: not node.members())


def test_a_forked_child_has_a_working_executor_without_the_parents_tasks(python):
    python(f"member = allot.join(threads=1); executor = member.executor()\n{TASKS}")
    python("first, second = executor.submit(task, 1), executor.submit(task, 2)")
    wait_until(lambda: python("running") == [1])
    python("""
import os, signal
if not (child := os.fork()):
    signal.alarm(20)
    result = executor.submit(abs, -7).result()
    member.leave()
    os._exit(result)
""")
    assert python("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 7
    assert python("gate.release(2) or (first.result(), second.result())") == (1, 2)


def test_a_task_cannot_wait_for_its_own_end(python):
    python("member = allot.join(); executor = member.executor()")
    assert python("error('executor.submit(member.leave).result(20)')").startswith("RuntimeError: a task")
    assert python("executor.submit(abs, -1).result(), member.threads") == (1, 6)


def test_tasks_that_are_left_at_exit_still_run(python):
    python("import os, time; executor = allot.join(threads=1).executor()")
    python("for _ in range(5): executor.submit(time.sleep, 0.02); executor.submit(os.write, 1, b'x')")
    python.process.stdin.close()
    assert (python.process.stdout.read(), python.process.wait()) == ("xxxxx", 0)
