"""Loaders that cannot be tuned, datasets that fail, and workers that die."""

import multiprocessing
import os
import pickle
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback

import allot
import pytest
import torch
from _allot.loaders import spare_workers
from loaders.samples import Samples, indices_of, train, tuned, until_workers_deliver, workers_now
from support.harness import is_running, wait_until
from support.python import PACKAGE
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info


def said_once(capsys, own, reason):
    (line,) = capsys.readouterr().err.splitlines()
    assert (
        line.startswith("allot: the loader of ") and f"keeps num_workers={own}: " in line and reason in line
    )


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return ((index, torch.rand(())) for index in range(info.id, 16, info.num_workers))


class ById(Samples):
    def make(self, index):
        return torch.rand(()) + get_worker_info().id


class Counting(Samples):
    calls = 0

    def make(self, index):
        self.calls += 1
        return self.calls


class Database(Samples):
    def __init__(self):
        super().__init__(16)
        self.connection = sqlite3.connect(":memory:")


@pytest.mark.parametrize(
    "dataset, reason",
    [
        (Stream, "iterable"),
        (ById, "which worker"),
        (Counting, "loaded before"),
        (Database, "open Connection"),
    ],
)
def test_a_loader_that_cannot_be_tuned_is_left_to_pytorch(counts, capsys, dataset, reason):
    counts(3)
    options = {} if dataset is Stream else {"shuffle": True}
    seen, workers = train(tuned(dataset(), 2, **options))
    assert seen == train(DataLoader(dataset(), 4, num_workers=2, **options))[0]
    said_once(capsys, 2, reason)


def test_a_subclass_that_builds_its_iterator_itself_is_told_once(capsys):
    class Stateful(DataLoader):
        def __iter__(self):
            return self._get_iterator()

    assert len(list(Stateful(Samples(16), 4))) == 4 and capsys.readouterr().err == ""
    seen, _ = train(allot.tune_loader(Stateful(Samples(16), 4, num_workers=1)))
    assert seen == train(DataLoader(Samples(16), 4, num_workers=1))[0]
    said_once(capsys, 1, "Stateful has an iterator of its own")


def test_a_sampler_that_can_be_read_once_loses_nothing_in_the_trial(capsys):
    assert [batch[0].item() for batch in tuned(ById(), 1, 1, sampler=iter(range(5)))] == list(range(5))
    said_once(capsys, 1, "which worker")


class Homebound(Samples):
    """As a dataset that uses CUDA, it cannot run in a forked child."""

    def __init__(self, trouble):
        super().__init__(600)
        self.pid, self.trouble = os.getpid(), trouble

    def make(self, index):
        if os.getpid() != self.pid:
            self.trouble()
        return super().make(index)


def refuse():
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


@pytest.mark.parametrize(
    "trouble, reason",
    [
        (refuse, "RuntimeError: Cannot re-initialize CUDA"),
        (lambda: os._exit(3), "exit code 3"),
        (lambda: time.sleep(600), "hangs"),
        (lambda: torch.rand(()), "comes out differently"),
    ],
)
def test_a_dataset_that_cannot_run_in_a_worker_stays_here(counts, capsys, monkeypatch, trouble, reason):
    if reason == "hangs":
        monkeypatch.setattr(spare_workers.SpareWorkersEpoch, "_patience", lambda _: 0.1)
    counts(2)
    seen, workers = train(tuned(Homebound(trouble), 0), 1)
    said_once(capsys, 0, reason)
    counts(0)
    assert seen == train(tuned(Samples(600, 0), 0), 1)[0]
    assert workers[-1] == 0


class Caching(Samples):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def make(self, index):
        return self.cache.setdefault(index, index)


def test_a_dataset_that_fills_a_cache_keeps_it(counts, capsys):
    counts(2)
    train(tuned(dataset := Caching(), 0))
    assert len(dataset.cache) == 160
    said_once(capsys, 0, "")


def test_a_loader_that_gets_no_workers_has_the_loops_threads(counts, capsys):
    class Threads(Caching):
        def make(self, index):
            super().make(index)
            return torch.get_num_threads()

    counts(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        seen, _ = train(tuned(Threads(), 0), 1)
    finally:
        torch.set_num_threads(threads)
    assert (seen[0][1], seen[-1][1]) == ([1] * 4, [2] * 4)
    said_once(capsys, 0, "changes")


@pytest.mark.parametrize(
    "collate, reason",
    [
        (lambda samples: (*default_collate(samples), lambda: None), "local object"),
        (lambda samples: (*default_collate(samples), torch.ones(1, requires_grad=True)), "gradients"),
    ],
)
def test_a_batch_that_cannot_be_sent_is_loaded_here(counts, capsys, collate, reason):
    counts(2)
    assert len(list(tuned(Samples(), 0, collate_fn=collate))) == 40
    assert "keeps num_workers=0" in capsys.readouterr().err


class Resumable:
    position = 0

    def __iter__(self):
        while self.position < 160:
            self.position += 1
            yield self.position - 1


def test_a_sampler_that_records_its_position_is_not_read_ahead(counts, capsys):
    counts(2)
    for step, _ in enumerate(tuned(Samples(), 0, sampler=(sampler := Resumable())), 1):
        assert sampler.position == 4 * step
    said_once(capsys, 0, "sampler changes")


def test_a_loader_on_a_background_thread(capsys):
    batches = []
    thread = threading.Thread(target=lambda: batches.extend(tuned(Samples(16), 0)))
    thread.start()
    thread.join()
    assert len(batches) == 4
    said_once(capsys, 0, "thread")


def test_an_epoch_that_moves_to_a_background_thread_leaves_the_main_ones_generators_alone(counts, capsys):
    class Draws:
        def __iter__(self):
            return (random.randrange(16) for _ in range(16))

    class Reseeds(Samples):
        """It stands in for a main thread that sets a seed just while a batch is loaded."""

        def make(self, index):
            torch.manual_seed(index)
            return index

    counts(2)
    iterator, batches = iter(tuned(Reseeds(), 0, sampler=Draws())), []
    random.seed(0)
    thread = threading.Thread(target=lambda: batches.extend(iterator))
    thread.start()
    thread.join()
    unshared = random.Random(0)
    assert indices_of(batches) == [unshared.randrange(16) for _ in range(16)]
    assert random.getstate() == unshared.getstate()
    assert torch.initial_seed() == indices_of(batches)[-1]
    said_once(capsys, 0, "thread")


def test_a_generator_on_a_device(capsys):
    class Pretended(torch.Generator):
        device = torch.device("cuda")

    assert len(list(tuned(Samples(16), 0, generator=Pretended()))) == 4
    said_once(capsys, 0, "generator is on a device")


def test_a_worker_beyond_the_scripts_own_that_cannot_start(counts, capsys):
    counts(4)
    seen, workers = train(tuned(Samples(600), 2, worker_init_fn=lambda number: ["a", "b"][number]), 1)
    assert len(seen) == 150 and workers[-1] == 2
    said_once(capsys, 2, "IndexError")


def test_a_dataset_that_cannot_be_pickled_for_spawn_fails_as_now(capsys):
    with pytest.raises(Exception) as stock:
        iter(DataLoader(Samples(), num_workers=1, collate_fn=lambda _: 0, multiprocessing_context="spawn"))
    with pytest.raises(stock.type, match="lambda"):
        iter(tuned(Samples(), 1, collate_fn=lambda _: 0, multiprocessing_context="spawn"))


class Corrupt(Samples):
    def __init__(self, bad):
        super().__init__(400)
        self.bad = bad

    def make(self, index):
        if index == self.bad:
            raise KeyError("no such label")
        return index


@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize("bad", [0, 300])
def test_a_datasets_exception_arrives_as_now_and_the_epoch_goes_on(counts, own, bad):
    def outcomes(loader):
        iterator, found = iter(loader), []
        for _ in range(100):
            try:
                found.append(next(iterator)[0].tolist())
            except KeyError as error:
                lines, frame = str(error).splitlines(), traceback.extract_tb(error.__traceback__)[-1]
                found.append((lines[0], lines[-1], frame.name))
        assert next(iterator, None) is None
        return found

    counts(1)
    assert outcomes(tuned(Corrupt(bad), own)) == outcomes(DataLoader(Corrupt(bad), 4, num_workers=own))


def test_a_killed_worker_costs_a_loader_without_workers_nothing(counts):
    counts(2)
    iterator = iter(tuned(Samples(800), 0))
    batches = until_workers_deliver(iterator)
    os.kill(workers_now()[0], signal.SIGKILL)
    assert indices_of([*batches, *iterator]) == list(range(800))


def test_a_killed_worker_is_an_error_as_now(counts):
    counts(2)
    iterator = iter(tuned(Samples(), 2))
    os.kill(pid := workers_now()[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match=rf"DataLoader worker \(pid\(s\) {pid}\) exited unexpectedly"):
        list(iterator)


def test_timeout():
    class Stalls(Samples):
        def make(self, index):
            return index == 8 and release.wait()

    release = multiprocessing.Event()
    iterator = iter(tuned(Stalls(), 1, timeout=2))
    with pytest.raises(RuntimeError, match="DataLoader timed out after 2 seconds"):
        list(iterator)
    release.set()
    assert [batch[0][0].item() for batch in iterator] == list(range(8, 160, 4))


def test_workers_end_with_a_break_and_persistent_ones_with_their_loader(counts):
    counts(2)
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in tuned(Samples(), 2):
        assert len(workers_now()) == 2
        break
    assert not multiprocessing.active_children() and not workers_now()

    loader = tuned(Samples(), 2, persistent_workers=True)
    next(iter(loader))
    pids = workers_now()
    assert len(list(loader)) == 40
    assert workers_now() == pids
    del loader, _
    assert not multiprocessing.active_children()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_workers_end_when_the_program_is_killed(bed):
    program = """if True:
        import allot, multiprocessing, time, torch
        batches = iter(allot.tune_loader(torch.utils.data.DataLoader(range(100), num_workers=2)))
        print(*[child.pid for child in multiprocessing.active_children()], flush=True)
        time.sleep(600)"""
    process = bed.start(sys.executable, "-c", program, env=PACKAGE, stdout=subprocess.PIPE)
    pids = process.stdout.readline().split()
    process.kill()
    assert pids
    wait_until(lambda: not any(map(is_running, pids)))


class Pinnable:
    def __init__(self, samples):
        self.indices, self.pinned_on = [sample[0] for sample in samples], None

    def pin_memory(self):
        self.pinned_on = threading.current_thread().name
        return self


@pytest.mark.parametrize("own", [0, 2])
def test_batches_from_workers_are_pinned_off_the_main_thread(counts, monkeypatch, own):
    """The device is pretended: this shows that each batch's pin_memory() is called, and where."""
    chosen = []
    device = getattr(torch, "accelerator", torch.cuda)
    for name, function in {
        "is_available": lambda: True,
        "current_accelerator": lambda *_, **__: torch.device("cuda"),
        "current_device": lambda: 3,
        "current_device_index": lambda: 3,
        "set_device": chosen.append,
        "set_device_index": chosen.append,
    }.items():
        monkeypatch.setattr(device, name, function, raising=False)
    counts(1, 2)
    iterator = iter(tuned(Samples(100_000), own, collate_fn=Pinnable, pin_memory=True))
    batches = until_workers_deliver(iterator, 20)
    assert [index for batch in batches for index in batch.indices] == list(range(4 * len(batches)))
    threads = [batch.pinned_on for batch in batches]
    assert (threads.count("pt_data_pin_0"), threads.count("MainThread")) == (20, len(batches) - 20)
    assert chosen == [3]


def test_only_the_chosen_loader_is_touched():
    chosen = DataLoader(dataset := Samples())
    assert allot.tune_loader(chosen) is chosen
    assert type(iter(chosen)) is not type(iter(DataLoader(dataset))) is type(iter(DataLoader([1])))
    assert b"_allot." not in pickle.dumps(chosen)
    assert type(iter(pickle.loads(pickle.dumps(chosen)))) is type(iter(DataLoader(dataset)))
    with pytest.raises(TypeError, match="must be a torch.utils.data.DataLoader, not list"):
        allot.tune_loader([])
