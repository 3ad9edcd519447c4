"""The measurement of the wait for data, which is on in every job."""

import multiprocessing
import threading
import time

import pytest
from _allot.loaders import meter
from loaders.samples import Samples, tuned
from support.harness import wait_until
from torch.utils.data import DataLoader

meter.install()


@pytest.mark.parametrize("own", [0, 2])
@pytest.mark.parametrize("make", [lambda data, own: DataLoader(data, 4, num_workers=own), tuned])
def test_it_counts_the_time_in_the_loader_and_no_other(counts, make, own):
    counts(own)
    before, inside = meter.read(), 0.0
    start = time.monotonic()
    for _ in make(Samples(40, 0.02), own):
        inside += time.monotonic() - start
        time.sleep(0.01)
        during, children = meter.read(), sorted(child.pid for child in multiprocessing.active_children())
        start = time.monotonic()
    assert 0.5 * inside < during.waited - before.waited <= inside
    assert during.batches - before.batches == 10
    assert list(during.pids) == children and len(children) == own
    assert meter.read().pids == ()


def test_it_names_the_loader_that_is_waited_for():
    for _ in zip(DataLoader(Samples(30, 0.15), num_workers=3), DataLoader(range(30))):
        reading = meter.read()
    assert (reading.workers, reading.tuned) == (3, False)


def test_a_wait_counts_while_it_lasts_and_not_after_an_exception():
    class Stuck(Samples):
        def make(self, index):
            release.wait()
            raise OSError

    def watch():
        try:
            wait_until(lambda: meter.read().waited > before + 0.1)
            seen.append(True)
        finally:
            release.set()

    release, before, seen = threading.Event(), meter.read().waited, []
    threading.Thread(target=watch).start()
    with pytest.raises(OSError):
        next(iter(DataLoader(Stuck())))
    after = meter.read().waited
    time.sleep(0.01)
    assert seen and meter.read().waited == after


def test_a_background_threads_waits_are_not_the_loops():
    before = meter.read()
    thread = threading.Thread(target=lambda: list(DataLoader(Samples(8))))
    thread.start()
    thread.join()
    assert meter.read()[1:3] == before[1:3]
