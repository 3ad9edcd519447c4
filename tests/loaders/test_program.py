"""Workers come and go without disturbing the program around the loop."""

import gc
import itertools
import multiprocessing.connection
import os
import subprocess
import sys
import time
import weakref

import pytest
import torch
from _allot.loaders import own_workers
from loaders.samples import Samples, from_workers, indices_of, tuned, until_workers_deliver, workers_now
from support.harness import is_running, wait_until
from support.python import PACKAGE


@pytest.mark.parametrize("floats, most_shared", [(4, 0), (300_000, 32)])
def test_a_program_without_workers_may_keep_every_batch(counts, capsys, floats, most_shared):
    class Views(Samples):
        def make(self, index):
            values = torch.full((floats,), float(index))
            return values, values[1::2]

    counts(2)
    descriptors = len(os.listdir("/proc/self/fd"))
    batches = [batch for _, batch in until_workers_deliver(iter(tuned(Views(5000), 0, None)), 60)]
    assert capsys.readouterr().err == ""
    assert sum(values.is_shared() for values, _ in batches) == most_shared
    assert len(os.listdir("/proc/self/fd")) <= descriptors + most_shared
    for index, (values, view) in enumerate(batches):
        values[1] = -1
        assert values[0] == view[-1] == index and view[0] == -1


def test_a_command_sees_the_end_of_its_input_while_workers_run(counts):
    counts(2)
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as command:
        iterator = iter(tuned(Samples(5000), 0))
        until_workers_deliver(iterator)
        command.stdin.close()
        try:
            assert command.wait(30) == 0 and workers_now()
        finally:
            iterator.close()


def test_a_worker_does_not_finalize_the_programs_garbage(counts, tmp_path):
    class Collects(Samples):
        def make(self, index):
            if multiprocessing.parent_process():
                gc.collect()
            return super().make(index)

    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    counts(1)
    gc.disable()
    try:
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        until_workers_deliver(iter(tuned(Collects(5000), 0, 1)))
    finally:
        gc.enable()
    gc.collect()
    assert os.listdir(tmp_path) == [str(os.getpid())]


@pytest.mark.parametrize("own", [0, 2])
def test_a_loader_that_its_collate_fn_refers_to_is_freed(counts, capsys, own):
    class Experiment:
        def __init__(self):
            self.loader = tuned(Samples(), own, collate_fn=self.collate, persistent_workers=own > 0)

        def collate(self, samples):
            return len(samples)

    counts(2)
    experiment = Experiment()
    assert sum(experiment.loader) == 160 and capsys.readouterr().err == ""
    reference = weakref.ref(experiment)
    del experiment
    gc.collect()
    assert not reference() and not multiprocessing.active_children()


def test_a_forked_child_can_go_on_with_an_epoch_that_has_no_workers_of_its_own(counts):
    counts(2)
    iterator = iter(tuned(Samples(800), 0))
    rest = list(range(4 * len(until_workers_deliver(iterator)), 800))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(indices_of(iterator) != rest))
    child.start()
    child.join()
    assert child.exitcode == 0
    # The child has taken nothing from the parent's workers, which would then seem to hang.
    before = from_workers(iterator)
    assert indices_of(iterator) == rest and from_workers(iterator) - before == len(rest) // 4


@pytest.mark.parametrize("own", [0, 1])
def test_ctrl_c_in_the_middle_of_a_reply_loses_nothing(counts, own):
    def interrupted(connection):
        del connection.recv_bytes
        os.read(connection.fileno(), 6)
        raise KeyboardInterrupt

    counts(1)
    loader = tuned(Samples(400), own, persistent_workers=own > 0, timeout=30 * own)
    batches = until_workers_deliver(iterator := iter(loader))
    connection = iterator._pool.workers[0].connection
    connection.recv_bytes = lambda: interrupted(connection)
    with pytest.raises(KeyboardInterrupt):
        batches.extend(iterator)
    assert indices_of([*batches, *iterator]) == indices_of(loader) == list(range(400))


def test_ctrl_c_as_shared_memory_is_handed_over_leaves_the_worker_silent(counts, capfd, monkeypatch):
    def interrupted(connection, _):
        connection.recv_bytes()
        connection.send_bytes(b"half an answer")
        connection.recv_bytes()  # The worker has now met the error.
        raise KeyboardInterrupt

    counts(1)
    until_workers_deliver(iterator := iter(tuned(Samples(100_000), 0)))
    monkeypatch.setattr(multiprocessing.connection, "answer_challenge", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    assert capfd.readouterr().err == ""


def run_with_fork_handler(bed, handler, **options):
    program = f"""if True:
        import allot, os, signal, time, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        parent = os.getpid()
        def in_child():
            {handler}
        os.register_at_fork(after_in_child=in_child)
        print(len(list(allot.tune_loader(torch.utils.data.DataLoader(range(8), num_workers=1)))))"""
    return bed.start(sys.executable, "-c", program, env=PACKAGE, stdout=subprocess.PIPE, **options)


def test_a_worker_ignores_ctrl_c_from_its_first_moment(bed):
    process = run_with_fork_handler(
        bed, "os.kill(os.getpid(), signal.SIGINT); time.sleep(0.01)", stderr=subprocess.STDOUT
    )
    assert process.communicate(timeout=120)[0].split() == ["8"]


def test_a_worker_ends_if_the_program_is_killed_as_it_starts(bed):
    handler = "print(os.getpid(), flush=True); os.kill(parent, signal.SIGKILL); "
    handler += "list(iter(lambda: os.getppid() == parent, False))"
    pid = run_with_fork_handler(bed, handler).stdout.readline().strip()
    assert pid
    wait_until(lambda: not is_running(pid))


def test_a_large_order_does_not_wait_for_a_busy_worker():
    class Stalls(Samples):
        def __getitems__(self, indices):
            return [indices[0] == 200_000 and release.wait(60)]

    release = multiprocessing.Event()
    iterator = iter(tuned(Stalls(1_000_000), 1, 200_000, prefetch_factor=3))
    assert not next(iterator)
    release.set()
    assert next(iterator)  # It has not given up waiting.


def test_no_worker_is_added_that_would_start_too_late(counts, monkeypatch):
    worth = own_workers._WORTH_STARTS
    counts(3)
    monkeypatch.setattr(own_workers, "_WORTH_STARTS", worth)
    slow = tuned(Samples(16, 0), 1, worker_init_fn=lambda _: time.sleep(1))
    assert max(len(workers_now()) for _ in range(2) for _ in slow) <= 2  # The trial takes two.
    assert any(len(workers_now()) == 3 for _ in tuned(Samples(100_000), 1))


def test_a_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        list(itertools.islice(tuned(Samples(), 0), 3))
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events) == 3
