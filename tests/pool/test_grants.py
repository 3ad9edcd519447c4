"""The pool under a real daemon: it follows its grant, borrows, and lends."""

import json
import os
from pathlib import Path
from subprocess import PIPE

import pytest
from support import topology
from support.harness import cpu_list, wait_until

from pool.rig import PROGRAMS, run_under_changing_grants


class Pool:
    def __init__(self, bed, **env):
        self.bed = bed
        self.process = bed.start(
            PROGRAMS / "obey", env=env, stdin=PIPE, stdout=PIPE, errors="surrogateescape"
        )
        self.tell("running")

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def status(self):
        return self.bed.member(self.process.pid)

    def wait_for_running(self, threads):
        wait_until(lambda: self.tell("running") == threads)

    def turn_until_running(self, threads):
        def settles():
            self.tell("turn")
            return all(self.tell("running") <= threads for _ in range(20)) and self.tell("running") == threads

        wait_until(settles)

    def threads(self, name):
        """Those of that name, in which {} stands for the thread's id."""
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        return [task for task in tasks if (task / "comm").read_text().strip() == name.format(task.name)]

    def finish(self):
        self.process.communicate(timeout=20)
        assert self.process.returncode == 0


@pytest.fixture
def pair(bed):
    """Two pools with a budget of 2 each, on a node of 8 cores."""
    bed.start_daemon(topology.write(bed.directory / "node.xml", packages=1, cores=8, threads=1, devices=2))
    return [Pool(bed, CUDA_VISIBLE_DEVICES=device) for device in range(2)]


def test_every_item_runs_once_under_random_grants_nesting_stalls_and_forks(bed):
    run_under_changing_grants(bed, PROGRAMS / "stress")


@pytest.mark.parametrize("work", ["start 60000", "tasks 5000"])
def test_running_work_follows_a_cap_down_and_up(pair, work):
    pool = pair[0]
    pool.bed.call("SetCap", job=str(pool.process.pid), threads=2)
    pool.tell(work)
    pool.wait_for_running(2)
    pool.bed.call("SetCap", job=str(pool.process.pid), threads=1)
    pool.turn_until_running(1)
    pool.bed.call("SetCap", job=str(pool.process.pid), threads=2)
    pool.wait_for_running(2)
    pool.tell("stop")


@pytest.mark.parametrize("work", ["start 60000", "tasks 5000"])
def test_running_work_takes_a_loan_and_sheds_it_when_the_owner_wakes(pair, work):
    borrower, owner = pair
    borrower.tell(work)
    borrower.wait_for_running(8)
    owner.tell("start 60000")
    wait_until(lambda: owner.tell("running") >= 2 and borrower.status()["threads"] == 4)
    borrower.turn_until_running(4)
    owner.tell("stop")
    borrower.wait_for_running(8)
    borrower.tell("stop")
    wait_until(lambda: borrower.status()["loan"] == 0)


def test_a_narrow_loop_borrows_no_more_than_it_can_use(pair):
    pair[0].tell("start 3")
    pair[0].wait_for_running(3)
    assert pair[0].status()["threads"] == 3
    pair[0].tell("stop")


def test_an_idle_pool_stops_waking(pair):
    pool = pair[0]
    pool.tell("start 8")
    pool.wait_for_running(8)
    pool.tell("stop")

    def switches():
        threads = pool.threads("allot-w:{}") + pool.threads("allot-demand")
        assert len(threads) == 8
        return [(thread / "schedstat").read_text() for thread in threads]

    def stays_asleep():
        before = switches()
        return pool.status()["loan"] == 0 and all(switches() == before for _ in range(200))

    wait_until(stays_asleep)


def test_a_gang_keeps_its_threads_while_the_grant_shrinks(pair):
    pool = pair[0]
    pool.tell("gang 6")
    pool.wait_for_running(6)
    pool.bed.call("SetCap", uid=os.getuid(), threads=2)
    wait_until(lambda: pool.status()["threads"] == 1)
    pool.turn_until_running(6)
    assert pool.tell("stop") == 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a CPU outside the grant")
@pytest.mark.parametrize("choose", [min, max])
def test_workers_bind_to_the_grant_and_the_caller_is_left_alone(bed, choose):
    everywhere = frozenset(os.sched_getaffinity(0))
    granted = {choose(everywhere)}
    online = cpu_list(Path("/sys/devices/system/cpu/online").read_text())
    bed.start_daemon(config=f"reserved = {','.join(map(str, online - granted))}\n")
    pool = Pool(bed)
    pool.tell("gang 2")
    pool.wait_for_running(2)
    assert cpu_list(pool.status()["cpus"]) == granted
    (worker,) = pool.threads("allot-w:{}")
    assert os.sched_getaffinity(int(worker.name)) == granted
    assert {frozenset(os.sched_getaffinity(int(own.name))) for own in pool.threads("obey")} == {everywhere}
    pool.tell("stop")


def test_the_pool_reads_no_file_that_takes_the_number_of_a_closed_descriptor(pair):
    pool = pair[0]
    pool.tell("start 1")
    (watcher,) = wait_until(lambda: pool.threads("allot-demand"))

    def let_the_watcher_look(times):
        def runs():
            return int((watcher / "schedstat").read_text().split()[2])

        before = runs()
        wait_until(lambda: runs() >= before + times)

    let_the_watcher_look(5)
    pool.tell(f"read {__file__}")
    let_the_watcher_look(2)
    positions = [Path(f"/proc/{pool.process.pid}/fdinfo/{fd}").read_text().split()[1] for fd in range(3, 20)]
    assert set(positions) == {"0"}


def test_the_trace_stays_out_of_a_file_that_takes_its_number(bed):
    trace, data = bed.directory / "trace.json", bed.directory / "data"
    data.write_text("the program's own")
    pool = Pool(bed, ALLOT_TRACE=trace)
    pool.tell(f"edit {data}")
    pool.tell("name step")
    pool.finish()
    assert data.read_text() == "the program's own"
    assert json.loads(trace.read_text())


def test_each_process_writes_a_valid_trace_of_its_own(bed):
    path = bed.directory / "trace.json"
    first, second = (Pool(bed, ALLOT_TRACE=path) for _ in range(2))
    first.tell('name a "quoted" \\ \x1b[0m \udcff é')
    for _ in range(1000):
        second.tell("name step")
    first.finish()
    (event,) = (event for event in json.loads(path.read_text()) if event["ph"] == "X")
    assert event["name"] == 'a "quoted" \\ ?[0m ? é'
    assert (event["pid"], event["args"]["items"]) == (first.process.pid, 3)

    bed.kill(second.process)
    assert len(json.loads(Path(f"{path}.{second.process.pid}").read_text())) > 100


def test_a_trace_that_cannot_be_written_is_an_error(bed):
    result = bed.run(PROGRAMS / "obey", env={"ALLOT_TRACE": bed.directory / "missing/trace.json"}, input="")
    assert (result.returncode, result.stderr) == (1, "obey: No such file or directory\n")


@pytest.mark.parametrize("threads", [1, 6])
def test_the_example_interpreter_uses_all_four_queues(bed, threads):
    path = bed.directory / "trace.json"
    result = bed.run(PROGRAMS / "interpreter", env={"ALLOT_NUM_THREADS": threads, "ALLOT_TRACE": path})
    assert (result.returncode, result.stdout) == (0, "1201 operators, mean 404.5\n")
    spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
    names = [span["name"] for span in spans]
    assert {name: names.count(name) for name in set(names)} == {
        "compile": 1201,
        "execute": 1201,
        "kernel": 801,
        "free": 1200,
        "mean": 1,
    }
    for lane in "compile", "free":
        assert len({span["tid"] for span in spans if span["name"] == lane}) == 1
