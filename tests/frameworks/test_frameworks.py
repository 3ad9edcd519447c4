"""Real frameworks under `allot run` and `allot run --elastic`, each against its own run without allot."""

import functools
import os

import pytest
from frameworks.cases import CASES
from frameworks.job import Job
from support import topology
from support.harness import Bed
from support.waiting import eventually

LAUNCHERS = {"following": ("allot", "run", "--"), "elastic": ("allot", "run", "--elastic", "--")}


@functools.cache
def without_allot(case):
    """The finished job's probes and complaints."""
    with Bed() as bed, Job(bed, case) as job:
        job.finish()
        return job.probes, job.complaints()


def ledger(job):
    """Every entry, under the name of its process if that has reported, and otherwise under its command."""
    names = {probe.pid: name for name, probe in job.probes.items()}
    return {
        names.get(entry["pid"], f"{entry['pid']} {entry['command']}"): entry
        for entry in job.bed.call("Status")["members"]
    }


def check_members(job, mode):
    expected = {
        name: ([] if device is None else [topology.address(device)], budget, mode)
        for name, (device, budget) in job.case.members.items()
    }
    eventually(
        lambda: {name: (e["devices"], e["budget"], e["mode"]) for name, e in ledger(job).items()}, expected
    )


def check_counts(job, budgets):
    """Every runtime of every member runs its grant, and the ledger knows it."""

    def mismatches():
        found = {}
        for name, entry in ledger(job).items():
            counts = job.probes[name].counts_now()
            wanted = dict.fromkeys(counts, budgets[name] + entry["loan"])
            wanted.update(dict.fromkeys(job.case.unresized, job.case.members[name][1]))
            counts["ledger"], wanted["ledger"] = entry["applied"], wanted.get("torch", max(wanted.values()))
            if counts != wanted:
                found[name] = {"runs": counts, "should run": wanted}
        return found

    eventually(mismatches, {})


def check_workers(job, plain):
    for name in job.case.workers:
        worker = job.probes[name]
        assert worker.counts.keys() == plain[name].counts.keys()
        for runtime, count in plain[name].counts.items():
            assert worker.counts[runtime] <= count, (name, runtime)
        assert len(worker.threads) <= len(plain[name].threads), name


@pytest.mark.parametrize("mode", LAUNCHERS)
@pytest.mark.parametrize("name", CASES)
def test_framework(bed, name, mode):
    case = CASES[name]
    plain, complaints = without_allot(case)
    budgets = {member: budget for member, (_, budget) in case.members.items()}

    with Job(topology.serve(bed, **case.node), case, LAUNCHERS[mode]) as job:
        check_members(job, mode)
        check_counts(job, budgets)
        check_workers(job, plain)

        bed.call("SetCap", uid=os.getuid(), threads=2 * len(budgets))
        check_counts(job, {member: min(2, budget) for member, budget in budgets.items()})
        bed.call("SetCap", uid=os.getuid())
        check_counts(job, budgets)

        job.finish()
        new_complaints = job.complaints() - complaints
    # Another count adds floating-point numbers in another order.
    for process, probe in job.probes.items():
        assert probe.result == pytest.approx(plain[process].result, rel=1e-4), process
    eventually(lambda: ledger(job), {})
    assert not new_complaints
