"""The processes that a Python starts: workers of a pool, guests, and ranks."""

import os
import sys

import pytest
from support import topology
from support.harness import on_device
from support.python import ELASTIC, RUN, Program, ledger
from support.waiting import eventually

METHODS = ["fork", "spawn", "forkserver"]

# It does what torchrun does.
LAUNCHER = """
import numpy, os, subprocess, sys
def main(ranks, *command):
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
    places = [{"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": ranks} for rank in range(int(ranks))]
    started = [subprocess.Popen([sys.executable, *command], env=os.environ | place) for place in places]
    for rank in started:
        rank.wait()
main(*sys.argv[1:])
"""


def launcher(ranks, run=RUN):
    return (*run, sys.executable, "-c", LAUNCHER, ranks)


def test_a_launchers_default_of_one_does_not_bind_its_ranks_but_stays_for_their_children(node):
    program = Program(
        node, "say(os.environ['LOCAL_RANK'], os.getpid(), blas(), native()); stay()", *launcher(3)
    )
    ranks = program.said(3)
    assert [rank[2:] for rank in ranks] == [(6, 1)] * 3
    eventually(lambda: ledger(node), {pid: ([int(rank)], 6) for rank, pid, *_ in ranks})


def test_without_devices_a_python_commands_ranks_split_the_cores(bed):
    topology.serve(bed, devices=0)
    program = Program(bed, "until(lambda: blas() == 6); say(blas()); stay()", *launcher(8))
    assert program.said(8) == [(6,)] * 8
    eventually(lambda: list(ledger(bed).values()), [([], 6)] * 8)


def test_without_devices_a_python_commands_native_ranks_split_the_cores_too(bed):
    topology.serve(bed, devices=0)
    starter = LAUNCHER.replace("sys.executable, *command", "'printenv', 'OMP_NUM_THREADS'")
    assert bed.run(*RUN, sys.executable, "-c", starter, 8).stdout == "6\n" * 8


@pytest.mark.parametrize(
    "starter",
    [
        'exec allot run -- sh -c \'"$@"; exit\' sh "$@"',
        'exec allot run -- "$@"',
        'export SLURM_TASK_PID=$$; eval "$(allot env --pid $$)"; exec "$@"',
    ],
    ids=["script", "python", "prolog"],
)
@pytest.mark.parametrize("devices", [8, 0])
def test_eight_unforeseen_ranks_keep_within_a_quota_of_eight_cpus(bed, cgroup, starter, devices):
    topology.serve(bed, devices=devices)
    entering = f"echo $$ > {cgroup('cpu', cfs_quota_us=800_000)}/cgroup.procs; {starter}"
    source = "until(lambda: blas() == 1); say(blas()); stay()"
    program = Program(bed, source, *launcher(8, ("sh", "-c", entering, "sh")))
    assert program.said(8) == [(1,)] * 8
    eventually(lambda: [budget for _, budget in ledger(bed).values()], [1] * 8)


def test_a_launcher_that_is_the_only_task_of_srun_starts_a_member_on_each_home(node):
    task = {"SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0, "SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": 1}
    task |= {"SLURM_CPUS_ON_NODE": 96, "SLURM_GPUS_ON_NODE": 8, "SLURM_STEP_GPUS": "0,1,2,3,4,5,6,7"}
    source = "say(int(os.environ['LOCAL_RANK']), os.getpid(), blas()); stay()"
    ranks = Program(node, source, *launcher(8), env=task).said(8)
    assert [threads for *_, threads in ranks] == [6] * 8
    eventually(lambda: ledger(node), {pid: ([rank], 6) for rank, pid, _ in ranks})
    assert len({member["home"] for member in node.members()}) == 8


def test_idle_notebooks_that_see_every_device_take_nothing_from_a_job(node):
    for notebook in [Program(node, "say(blas()); stay()") for _ in range(3)]:
        notebook.said()
    assert Program(node, "say(blas()); stay()", *launcher(8)).said(8) == [(6,)] * 8


def test_unrelated_processes_with_one_device_each_get_a_share(node):
    programs = [Program(node, "say(blas()); stay()", env=on_device(device)) for device in range(4)]
    assert [program.said() for program in programs] == [[(6,)]] * 4


def test_the_users_count_of_one_binds_the_ranks(node):
    assert Program(node, "say(blas())", *launcher(2), env={"OMP_NUM_THREADS": 1}).said(2) == [(1,), (1,)]


def test_a_rank_that_sets_one_thread_itself_runs_one(node):
    assert Program(node, "os.environ['OMP_NUM_THREADS'] = '1'; say(blas())", *launcher(1)).said() == [(1,)]


def test_a_rank_that_saves_and_restores_its_environment_stays_as_it_was(node):
    source = """
import copy, numpy
copy.deepcopy(os.environ)
saved = dict(reversed(os.environ.copy().items()))
os.environ.clear()
os.environ.update(saved)
say(os.getpid(), os.environ == saved, blas())
stay()
"""
    ((pid, *rest),) = Program(node, source, *launcher(1)).said()
    assert (rest, ledger(node)) == ([True, 6], {pid: ([0], 6)})


def test_a_default_that_a_library_only_hands_down_is_no_wish_either(node):
    (node.directory / "starter.py").write_text("""
import os, subprocess, sys
def main():
    count = os.environ.get("OMP_NUM_THREADS", "1")
    subprocess.run([sys.executable, sys.argv[1]], env={**os.environ, "OMP_NUM_THREADS": count})
""")
    command = (*RUN, sys.executable, "-c", "import starter; starter.main()")
    env = {"PYTHONPATH": node.directory, **on_device(0)}
    assert Program(node, "say(blas())", *command, env=env).said() == [(6,)]


@pytest.mark.parametrize("run", [RUN, ELASTIC], ids=["following", "elastic"])
def test_a_ranks_pool_workers_run_one_thread_and_have_no_other(node, run):
    source = """
import multiprocessing, numpy
def work(_):
    numpy.ones((200, 200)) @ numpy.ones((200, 200))
    return int(os.environ.get("OMP_NUM_THREADS", 1)), blas(), threads()
say(set(multiprocessing.get_context("fork").Pool(20).map(work, range(40), 1)))
stay()
"""
    assert Program(node, source, *launcher(1, run)).said() == [({(1, 1, 1)},)]
    assert len(ledger(node)) == 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "pool", ["context.Pool(2)", "ProcessPoolExecutor(2, context)"], ids=["pool", "executor"]
)
def test_pool_workers_split_their_members_budget(node, method, pool):
    source = f"""
import multiprocessing, numpy
from concurrent.futures import ProcessPoolExecutor
def work(_):
    return native(), blas(), has_allots_threads()
if __name__ == "__main__":
    context = multiprocessing.get_context("{method}")
    say(blas(), *set({pool}.map(work, range(4))))
    stay()
"""
    ((member, (exported, blas, has_allots_threads)),) = Program(node, source, env=on_device(0)).said()
    assert (member, exported, has_allots_threads) == (6, 3, False)
    # A BLAS that is loaded afresh stays within this machine's CPUs.
    assert min(3, len(os.sched_getaffinity(0))) <= blas <= 3
    assert len(ledger(node)) == 1


def test_workers_split_the_count_also_if_only_they_load_a_runtime(node):
    source = """
import multiprocessing
def work(_):
    return blas(), threads()
say(*set(multiprocessing.get_context("fork").Pool(6).map(work, range(12), 1)))
"""
    assert Program(node, source, env=on_device(0)).said() == [((1, 1),)]


@pytest.mark.parametrize("method", METHODS)
def test_such_workers_split_the_budget_and_not_the_exported_count(node, method):
    source = f"""
import multiprocessing
def work(_):
    import numpy
    return native(), has_allots_threads()
if __name__ == "__main__":
    say(*set(multiprocessing.get_context("{method}").Pool(2).map(work, range(4), 1)))
"""
    assert Program(node, source).said() == [((24, False),)]


needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a count rises only onto CPUs")

# Six workers share a budget of six.
HALF_EMPTY_POOL = """
import multiprocessing, numpy, threadpoolctl
from concurrent.futures import ProcessPoolExecutor
def count(_=None):
    return blas()
def wait_for_all(_):
    open(f"{__file__}.{os.getpid()}.busy", "w").close()
    until(lambda: sum(name.endswith(".busy") for name in os.listdir(os.path.dirname(__file__))) == 6)
    return blas()
"""
ALL_CPUS = min(6, len(os.sched_getaffinity(0)))


@needs_two_cpus
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "lone",
    ["apply(count)", "map(count, [0])[0]", "imap_unordered(count, [0]).next()"],
    ids=lambda call: call[:4],
)
def test_a_pools_lone_task_has_the_whole_budget_and_a_full_pool_splits_it(node, method, lone):
    source = f"""{HALF_EMPTY_POOL}
if __name__ == "__main__":
    pool = multiprocessing.get_context("{method}").Pool(6)
    say(pool.{lone}, *set(pool.map(wait_for_all, range(6), 1)))
"""
    assert Program(node, source, env=on_device(0)).said() == [(ALL_CPUS, 1)]


@needs_two_cpus
@pytest.mark.parametrize("method", METHODS)
def test_an_executors_lone_task_has_the_whole_budget_and_its_last_of_six_a_sixth(node, method):
    source = f"""{HALF_EMPTY_POOL}
if __name__ == "__main__":
    pool = ProcessPoolExecutor(6, multiprocessing.get_context("{method}"))
    say(pool.submit(count).result(), list(pool.map(wait_for_all, range(6)))[-1])
"""
    assert Program(node, source, env=on_device(0)).said() == [(ALL_CPUS, 1)]


@needs_two_cpus
@pytest.mark.parametrize("method", METHODS)
def test_a_lone_task_that_imports_the_runtime_itself_has_the_whole_budget(node, method):
    source = f"""
import multiprocessing
def count():
    return blas(), has_allots_threads()
if __name__ == "__main__":
    say(*multiprocessing.get_context("{method}").Pool(6).apply(count))
"""
    assert Program(node, source, env=on_device(0)).said() == [(ALL_CPUS, False)]


@needs_two_cpus
def test_a_worker_that_rises_gains_no_thread_timer_or_signal_handler(node):
    source = f"""{HALF_EMPTY_POOL}
def caught():
    return [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
def look():
    return blas(), threads(), open("/proc/self/timers").read(), caught() == parents
parents = caught()
say(*multiprocessing.get_context("fork").Pool(6).apply(look))
"""
    assert Program(node, source, env=on_device(0)).said() == [(ALL_CPUS, 1, "", True)]


@needs_two_cpus
def test_a_task_keeps_its_count_past_a_limit_and_a_message_of_its_own(node):
    source = f"""{HALF_EMPTY_POOL}
context = multiprocessing.get_context("fork")
started, queue = context.Event(), context.Queue()
def work():
    with threadpoolctl.threadpool_limits(1):
        started.set()
    queue.get()
    return blas()
pool = context.Pool(6)
lone = pool.apply_async(work)
started.wait()
pool.map(count, range(60), 1)
queue.put(0)
say(lone.get(), *set(pool.map(wait_for_all, range(6), 1)))
"""
    assert Program(node, source, env=on_device(0)).said() == [(ALL_CPUS, 1)]


LIMIT = "threadpoolctl.threadpool_limits(1)"
UNSEEN_LIMIT = "threadpoolctl.ThreadpoolController().lib_controllers[0].set_num_threads(1)"


@pytest.mark.parametrize(
    ("run", "in_owner", "in_task"),
    [
        (("allot", "run", "--threads", 6, "--", sys.executable), "", "0"),
        (launcher(1), "", "0"),
        ((*RUN, sys.executable), "", LIMIT),
        ((*RUN, sys.executable), LIMIT, "0"),
        ((*RUN, sys.executable), LIMIT, f"{LIMIT}.restore_original_limits()"),
        ((*RUN, sys.executable), UNSEEN_LIMIT, "0"),
    ],
    ids=[
        "pinned",
        "launchers-default",
        "tasks-count",
        "owners-count",
        "nested-counts",
        "owners-native-count",
    ],
)
def test_other_workers_keep_their_count(node, run, in_owner, in_task):
    source = f"""{HALF_EMPTY_POOL}
{in_owner}
def work():
    {in_task}
    return blas()
say(multiprocessing.get_context("fork").Pool(6).apply(work))
"""
    assert Program(node, source, *run, env=on_device(0)).said() == [(1,)]


def test_a_task_runner_that_sets_its_own_default_keeps_it_and_does_not_join(node):
    """As Ray's workers do."""
    source = """
import subprocess
def task(cpus):
    if os.environ.get("OMP_NUM_THREADS") is None:
        os.environ["OMP_NUM_THREADS"] = cpus
    blas()
    say(native(), native("RAYON_NUM_THREADS"), has_allots_threads())
if sys.argv[1:]:
    task(sys.argv[1])
else:
    for cpus in ("1", "10"):
        subprocess.run([sys.executable, __file__, cpus], env=dict(os.environ))
"""
    assert Program(node, source, env=on_device(0)).said(2) == [(1, 1, False), (10, 10, False)]


CHILD = {
    "subprocess": "subprocess.Popen([sys.executable, __file__, 'child'])",
    "spawn": "multiprocessing.get_context('spawn').Process(target=child).start()",
    "fork": "os.fork() or child()",
}


def children(how, count, child):
    return f"""
import multiprocessing, numpy, subprocess
def child():
    {child}
    stay()
if sys.argv[1:]:
    child()
elif __name__ == "__main__":
    for _ in range({count}):
        {CHILD[how]}
    stay()
"""


@pytest.mark.parametrize("how", CHILD)
def test_a_single_child_has_the_whole_budget_and_follows_it(node, how):
    program = Program(
        node, children(how, 1, "say(blas()); until(lambda: blas() == 4); say(blas())"), env=on_device(0)
    )
    assert program.said() == [(6,)]
    assert list(ledger(node)) == [program.process.pid]
    node.call("SetCap", job=str(program.process.pid), threads=4)
    assert program.said() == [(4,)]


def test_a_ranks_single_child_has_the_whole_budget_too(node):
    assert Program(node, children("subprocess", 1, "say(blas())"), *launcher(1)).said() == [(6,)]


@pytest.mark.parametrize("how", CHILD)
def test_children_that_are_no_pool_split_the_budget_too(node, how):
    program = Program(node, children(how, 3, "until(lambda: blas() == 2); say(blas())"), env=on_device(0))
    assert program.said(3) == [(2,)] * 3


def test_an_idle_child_takes_nothing_from_a_busy_one(node):
    source = """
import multiprocessing, numpy
manager = multiprocessing.get_context("fork").Manager()
if not os.fork():
    until(lambda: sum(range(200_000)) and blas() == 6)
    say(blas())
stay()
"""
    assert Program(node, source, env=on_device(0)).said() == [(6,)]


def test_a_child_that_outlives_its_member_joins_for_itself(node):
    program = Program(node, children("fork", 1, "say(os.getpid())"), env=on_device(0))
    ((child,),) = program.said()
    program.process.kill()
    eventually(lambda: ledger(node), {child: ([0], 6)})
