"""pytest fixtures for every suite."""

import os
import signal

import pytest

from support.harness import Bed

# A run in the background or under nohup ignores these, and the programs under test would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def fails_instead_of_hanging():
    """Tests read their programs' output without a limit. Slow suites run outside CI, and are exempt."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(180 if os.environ.get("CI") else 0)
    yield
    signal.alarm(0)


@pytest.fixture
def bed():
    """A test bed whose daemon has not been started."""
    with Bed() as made:
        yield made


@pytest.fixture
def live(bed):
    """A daemon on this machine."""
    return bed.start_daemon()


@pytest.fixture
def node(bed):
    """A daemon on a generated node of 96 CPUs, 48 cores and 8 devices: a share of 6."""
    return bed.start_node()
