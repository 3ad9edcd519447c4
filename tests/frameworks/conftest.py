"""The frameworks look for other hosts by themselves, so this suite runs only where there are none."""

import socket

import pytest


def pytest_configure():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError(
            "run this suite with ./dev test frameworks, or under tests/support/loopback-only"
        )
