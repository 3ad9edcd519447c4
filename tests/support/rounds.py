"""Times the same work under several settings, which start once and then take turns.

A job connects to BENCH_SOCKET once it is ready. For each line "STEPS SECONDS" it does that many steps, or as
many as fit in that time, and answers with a line of JSON that holds "steps". It ends when the socket closes.
"""

import argparse
import contextlib
import json
import math
import os
import random
import socket
import statistics
import sys
import time

from support.harness import Bed

RUN = ("allot", "run", "--")
# Long enough for the last turn's threads to stop spinning, and for its loaders to fill their queues.
SETTLE_SECONDS = 0.15
NO_LIMIT = 3600


def start_daemon_on_own_cpus(bed, devices):
    """The node is then only the CPUs that this process may use."""
    spare = ",".join(map(str, sorted(set(range(os.cpu_count())) - os.sched_getaffinity(0))))
    bed.start_daemon(config=f"devices = {devices}\n" + (f"reserved = {spare}\n" if spare else ""))


class Setting(contextlib.AbstractContextManager):
    """Commands with `jobs` timed processes among them. Behind a launcher they have a daemon of their own."""

    def __init__(self, commands, jobs=1, launcher=(), env=None, limit=NO_LIMIT):
        self.bed, self.launcher, self.limit = Bed(), launcher, limit
        if launcher:
            start_daemon_on_own_cpus(self.bed, devices=0)
        self.listener = socket.create_server(str(self.bed.directory / "jobs"), family=socket.AF_UNIX)
        self.listener.settimeout(300)
        for command in commands:
            self.start(command, env)
        self.jobs = [self.accept() for _ in range(jobs)]
        for job in range(jobs):
            self.order(job, 3, NO_LIMIT)
        for job in range(jobs):
            self.report(job)

    def __exit__(self, *details):
        for job in self.jobs:
            job.close()
        self.listener.close()
        for process in self.bed.processes:
            if process is not self.bed.daemon:
                process.wait(60)
        self.bed.__exit__(*details)

    def start(self, command, env):
        variables = {
            "BENCH_SOCKET": self.listener.getsockname(),
            "HOME": self.bed.directory,
            "TMPDIR": self.bed.directory,
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        return self.bed.start(*self.launcher, *command, env={**variables, **(env or {})})

    def accept(self):
        with self.listener.accept()[0] as connection:
            return connection.makefile("rw")

    def order(self, job, steps, limit=None):
        print(steps, limit or self.limit, file=self.jobs[job], flush=True)

    def report(self, job):
        return json.loads(self.jobs[job].readline())

    def finish(self, job, steps):
        """Waits for a job's answer. False if it was cut off."""
        return self.report(job)["steps"] == steps

    def time(self, steps):
        """Seconds until each job has done its number of steps. Infinite if one was cut off."""
        start = time.monotonic()
        for job, count in enumerate(steps):
            self.order(job, count)
        complete = [self.finish(job, count) for job, count in enumerate(steps)]
        return time.monotonic() - start if all(complete) else math.inf


@contextlib.contextmanager
def started(makers):
    """Calls each maker, in a random order, and gives the settings under the same names."""
    with contextlib.ExitStack() as stack:
        settings = {name: stack.enter_context(makers[name]()) for name in shuffled(makers)}
        yield {name: settings[name] for name in makers}


def shuffled(names):
    return random.sample(list(names), len(names))


def take_turns(settings, steps, rounds):
    """Returns a row for each round, with each setting's seconds."""

    def turn(setting):
        time.sleep(SETTLE_SECONDS)
        return setting.time(steps)

    return [{name: turn(settings[name]) for name in shuffled(settings)} for _ in range(rounds)]


def ratio(rows, above, below):
    """The median, over the rounds, of one setting's time divided by another's."""
    return statistics.median(row[above] / row[below] for row in rows)


def need_two_cpus():
    if len(os.sched_getaffinity(0)) != 2:
        sys.exit("this needs exactly two CPUs, on two cores: run it under `taskset -c A,B`")


def run_cases(cases, description):
    """The command line of a benchmark. Each case is a function of the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--case", action="append", choices=cases, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.case or cases:
        cases[name](options.rounds)
