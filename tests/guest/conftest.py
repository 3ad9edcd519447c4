"""These tests rearrange the machine they run on, so they are collected only in the guest that ./run boots."""

import os
import signal

import pytest
from guest import system

collect_ignore_glob = [] if os.environ.get("ALLOT_GUEST") else ["test_*.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "in_both_guests: the test runs in the large guest too")


def pytest_collection_modifyitems(items):
    """test_homes.py is for the large guest, and the others are for the usual one."""
    if os.environ.get("ALLOT_GUEST"):
        items[:] = [
            item
            for item in items
            if (item.path.name == "test_homes.py") == system.IS_LARGE
            or item.get_closest_marker("in_both_guests")
        ]


@pytest.fixture(autouse=True)
def ends_in_time(fails_instead_of_hanging, request):
    """A test that hangs must not keep the rest from running. Emulation makes PyTorch slow to load."""
    signal.alarm(900 if "torch" in request.fixturenames else 240)


@pytest.fixture(scope="session")
def installed():
    system.brand_accelerators()
    system.install_packages()


@pytest.fixture
def guest(installed):
    """The system daemon with default settings. No member may outlive the test's processes."""
    with system.Guest() as made:
        yield made
    made.reset()


def pytest_runtest_logreport(report):
    """Shows a failure at once, since a run is long."""
    if report.when == "call":
        print(f" {report.duration:.0f} s", end="", flush=True)
    if report.failed:
        evidence = system.sh("journalctl --lines 20 --output short-monotonic; allot status 2>&1 || true")
        print(f"\n{report.longreprtext}\n{report.capstderr}\n{evidence}", flush=True)


def pytest_collectreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
