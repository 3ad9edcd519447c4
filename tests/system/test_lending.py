"""Borrowers and daemons that misbehave. Load on this machine takes few of the generated 48 cores."""

import signal

import pytest
from support.harness import cpu_list, on_device, wait_until


def borrower_on(bed):
    borrower = bed.library_member(on_device(0))
    assert borrower.ask("work") == 0
    wait_until(lambda: borrower.ask("threads") > 12)
    assert borrower.ask("budget") == 6
    return borrower


@pytest.mark.parametrize("fate", ["stopped", "stuck", "dead"])
def test_no_borrower_reduces_an_owners_grant(node, fate):
    borrower = borrower_on(node)
    if fate == "stuck":
        borrower.ask("stick", 1)
    else:
        borrower.process.send_signal(signal.SIGSTOP if fate == "stopped" else signal.SIGKILL)
    owners = [node.library_member(on_device(device)) for device in range(1, 8)]
    for owner in owners:
        owner.wait_for(6)
        entry = node.member(owner.pid)
        assert len(cpu_list(entry["home"])) == 12
        assert cpu_list(entry["home"]) <= cpu_list(entry["cpus"])


def test_a_dead_borrowers_loan_goes_to_the_next(node):
    first = borrower_on(node)
    second = node.library_member(on_device(1))
    second.ask("work")
    wait_until(lambda: 6 < second.ask("threads") <= 24)
    first.process.kill()
    wait_until(lambda: second.ask("threads") > 24)


def test_a_loan_ends_when_its_pool_becomes_another_busy_program(node):
    borrower = borrower_on(node)
    borrower.ask("become")
    wait_until(lambda: node.member(borrower.pid)["loan"] == 0)


def test_a_loan_outlasts_its_renewals(node):
    borrower = borrower_on(node)
    with pytest.raises(TimeoutError):
        wait_until(lambda: borrower.ask("threads") == 6, timeout=2.5)


@pytest.mark.parametrize("fate", ["stopped", "dead"])
def test_a_loan_expires_without_the_daemon_and_returns_with_it(node, fate):
    borrower = borrower_on(node)
    node.pause_daemon() if fate == "stopped" else node.kill(node.daemon)
    assert borrower.ask("wait", borrower.ask("threads")) == 6
    node.resume_daemon() if fate == "stopped" else node.start_node()
    wait_until(lambda: borrower.ask("threads") > 12)


def test_turning_lending_off_recalls_loans(node):
    borrower = borrower_on(node)
    node.config.write_text("lending = no")
    node.daemon.send_signal(signal.SIGHUP)
    borrower.wait_for(6)
    with pytest.raises(TimeoutError):
        wait_until(lambda: borrower.ask("threads") != 6, timeout=0.3)


def test_a_loan_that_is_not_shed_bars_new_ones_until_it_is(node):
    borrower = borrower_on(node)
    borrower.ask("stick", 1)
    wait_until(lambda: borrower.ask("stuck") > 12)
    node.call("SetCap", job=str(borrower.pid), threads=6)
    assert "loan" in wait_until(lambda: node.member(borrower.pid).get("note"))
    node.call("SetCap", job=str(borrower.pid))
    assert (node.member(borrower.pid)["loan"], borrower.ask("threads")) == (0, 6)
    borrower.ask("stick", 0)
    wait_until(lambda: borrower.ask("threads") > 12)
