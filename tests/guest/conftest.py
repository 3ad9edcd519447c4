"""These tests rearrange the machine they run on, so they are collected only in the guest that ./run boots."""

import os

import pytest
from guest import system

collect_ignore_glob = [] if os.environ.get("ALLOT_GUEST") else ["test_*.py"]


def pytest_ignore_collect(collection_path):
    """test_homes.py is for the large guest, and the others are for the usual one."""
    name = collection_path.name
    return (name.startswith("test_") and (name == "test_homes.py") != system.IS_LARGE) or None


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
    if report.failed:
        evidence = system.sh("journalctl --lines 20 --output short-monotonic; allot status 2>&1 || true")
        print(f"\n{report.longreprtext}\n{report.capstderr}\n{evidence}", flush=True)
