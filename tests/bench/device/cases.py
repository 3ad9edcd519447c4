"""Compares how busy a job keeps its device, with and without allot.

Every row builds a new loader, in a job that was started once, so imports are left out.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

from support.harness import Bed
from support.rounds import RUN, start_daemon_on_own_cpus

PLAIN = ()
TUNED = ("allot", "run", "--tune-loaders", "--")
# allot lowers side work's priority only where it could raise it again. Root can measure both ways.
MAY_RAISE_PRIORITIES = os.geteuid() == 0
UNPRIVILEGED_RUN = (
    ("setpriv", "--bounding-set=-sys_nice", "prlimit", "--nice=0", *RUN) if MAY_RAISE_PRIORITIES else RUN
)


class Job(contextlib.AbstractContextManager):
    """A job script, started in one way. Under allot it has its own daemon, on a node with one device."""

    def __init__(self, launcher, script):
        self.bed = Bed()
        if launcher:
            start_daemon_on_own_cpus(self.bed, devices=1)
        command = (*launcher, sys.executable, Path(__file__).with_name(script))
        self.process = self.bed.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __exit__(self, *details):
        self.bed.__exit__(*details)

    def ask(self, order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


class Results:
    """For each row and round: the part of the time that the device was busy, and the workers at the end."""

    def __init__(self, names):
        self.busy = {name: [] for name in names}
        self.workers = {name: [] for name in names}

    def add(self, name, work, report):
        ends = [end for end in report["ends"] if end >= work.seconds - work.timed_seconds]
        self.busy[name].append((len(ends) - 1) * report["step_seconds"] / (ends[-1] - ends[0]))
        self.workers[name].append(report["workers"])

    def median(self, name):
        return statistics.median(self.busy[name])

    def ratio(self, above, below):
        return statistics.median(a / b for a, b in zip(self.busy[above], self.busy[below]))


def compare(title, rounds, rows):
    """Runs every row, a launcher and a Work, once a round in random order, and prints its medians."""
    print(title, flush=True)
    results = Results(rows)
    with contextlib.ExitStack() as stack:
        jobs = {
            launcher: stack.enter_context(Job(launcher, work.script))
            for launcher, work in dict(rows.values()).items()
        }
        # Every job has started by the last answer. All use that one, so that they do the same work.
        costs = [job.ask(None) for job in jobs.values()][-1]
        for _ in range(rounds):
            for name in random.sample(list(rows), len(rows)):
                launcher, work = rows[name]
                results.add(name, work, jobs[launcher].ask({"work": asdict(work), "costs": costs}))
    for name in rows:
        print(f"  {name:44} busy {results.median(name):.2f}, workers {max(results.workers[name])}")
    return results


def figure(name, value, target=""):
    print(f"  {name:44} {value:.3g}   {target and f'target: {target}'}", flush=True)


def workers(work, counts, rounds):
    by_hand = {count: f"{count} by hand" for count in counts}
    tuned = {count: f"{count} tuned, seconds 7 to 10" for count in (0, 1, 16)}
    rows = {name: (PLAIN, replace(work, workers=count)) for count, name in by_hand.items()}
    repeated = by_hand[counts[-2]]
    rows["control"] = rows[repeated]
    for count, name in tuned.items():
        rows[name] = (TUNED, replace(work, workers=count, seconds=10, timed_seconds=3))
    results = compare("A loader-bound job", rounds, rows)
    figure("control", results.ratio("control", repeated))
    fastest = max(by_hand.values(), key=results.median)
    # Spare workers cost no speed, so noise alone decides which of the larger counts is fastest.
    best = next(count for count, name in by_hand.items() if results.ratio(name, fastest) >= 0.97)
    for count, name in tuned.items():
        figure(f"{count} tuned / {fastest}", results.ratio(name, fastest), "at least 0.95")
        figure(f"{count} tuned: most workers at the end", max(results.workers[name]), f"at most {best + 1}")
    figure("0 tuned / 0 by hand", results.ratio(tuned[0], by_hand[0]), "at least 2")


def side_work(work, rounds):
    # allot takes up to a second to act, which is left out.
    children = 2 * len(os.sched_getaffinity(0))
    disturbed = replace(work, side_children=children, seconds=work.seconds + 0.5)
    rows = {
        "alone, without allot": (PLAIN, work),
        "the same again": (PLAIN, work),
        "alone, allot run": (UNPRIVILEGED_RUN, work),
        "side work, without allot": (PLAIN, disturbed),
        "side work, allot run": (UNPRIVILEGED_RUN, disturbed),
    }
    if MAY_RAISE_PRIORITIES:
        rows["side work, with priorities"] = (RUN, disturbed)
    results = compare(f"A job that is busy issuing, and {children} busy children", rounds, rows)
    figure("control", results.ratio("the same again", "alone, without allot"))
    for name in list(rows)[4:]:
        figure(f"{name} / alone", results.ratio(name, "alone, allot run"), "at least 0.95")
        figure(f"{name} / without allot", results.ratio(name, "side work, without allot"), "at least 2")


def never_worse(work, strangers=0):
    """A case that compares one job with and without allot, beside that many busy processes."""
    work = replace(work, strangers=strangers)

    def case(rounds):
        rows = {"without allot": (PLAIN, work), "the same again": (PLAIN, work)}
        rows["allot run"] = (UNPRIVILEGED_RUN, work)
        if MAY_RAISE_PRIORITIES and work.awaited_children:
            rows["with priorities"] = (RUN, work)
        results = compare(str(work), rounds, rows)
        figure("control", results.ratio("the same again", "without allot"))
        for name in list(rows)[2:]:
            figure(f"{name} / without allot", results.ratio(name, "without allot"), "at least 0.97")

    return case
