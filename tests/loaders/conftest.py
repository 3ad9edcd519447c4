"""These tests run in an interpreter that has PyTorch, against the installed Python package."""

import itertools
import multiprocessing
import sys

import pytest
from support.python import PACKAGE

sys.path.insert(0, str(PACKAGE["PYTHONPATH"]))

from _allot.loaders import own_workers, policy, spare_workers, tuner  # noqa: E402


def pytest_configure(config):
    # The tests' datasets are local. From Python 3.14 on, the default would have to pickle them.
    multiprocessing.set_start_method("fork")
    config.addinivalue_line("filterwarnings", "ignore:This DataLoader will create")
    config.addinivalue_line("filterwarnings", "ignore:This process .* is multi-threaded")


@pytest.fixture(autouse=True)
def nothing_left_over():
    tuner._said.clear()
    yield
    assert not multiprocessing.active_children()


@pytest.fixture
def counts(monkeypatch):
    """counts(1, 3, ...) has later loaders go round those numbers of workers, one for each settled batch."""

    def script(*numbers):
        class Scripted(policy.Policy):
            def __init__(self, own):
                super().__init__(own)
                self.script = itertools.cycle(max(number, min(own, 1)) for number in numbers)
                self.decide()

            def start(self, *_):
                pass

            def observe(self, batch):
                return True

            def decide(self, *_):
                self.count = next(self.script)

        monkeypatch.setattr(tuner, "Policy", Scripted)
        monkeypatch.setattr(spare_workers, "_WORTH_WORKERS_SECONDS", -1)
        monkeypatch.setattr(own_workers, "_WORTH_STARTS", -1)

    return script
