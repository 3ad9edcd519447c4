"""pytest fixtures for every suite."""

import os
import signal
from pathlib import Path

import pytest

from support.harness import Bed, wait_until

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


@pytest.fixture
def cgroup(bed):
    """Makes cgroups below the test's own. They are v1: v2 lets no cgroup with processes have controllers."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
    made = []

    def make(controller, parent=None, **settings):
        if controller not in own:
            pytest.skip(f"the {controller} controller is not mounted as cgroup v1")
        parent = parent or Path(f"/sys/fs/cgroup/{controller}{own[controller]}")
        directory = parent / f"{bed.directory.name}-{len(made)}"
        try:
            directory.mkdir()
        except OSError as error:
            pytest.skip(f"cannot make a cgroup: {error}")
        made.append(directory)
        for name, value in settings.items():
            (directory / f"{controller}.{name}").write_text(str(value))
        return directory

    def removed(directory):
        try:
            directory.rmdir()
        except OSError:
            return False
        return True

    yield make
    for process in bed.processes:
        if process is not bed.daemon:
            bed.kill(process)
    for directory in reversed(made):
        wait_until(lambda directory=directory: removed(directory))
