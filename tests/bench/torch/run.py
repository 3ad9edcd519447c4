"""PyTorch jobs that share the cores that this process may use, under allot and without it.

Jobs start once and are then timed in interleaved rounds, so their imports are left out, and a job that has
finished stays in the ledger, idle. Only the job that arrives in the `arrival` cases is started each time.
"""

import math
import os
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from support.harness import Bed
from support.python import ELASTIC, TORCHRUN
from support.rounds import RUN, Setting, ratio, run_cases, started, take_turns

JOB = Path(__file__).with_name("job.py")
STATIC = ("allot", "run", "--static", "--")
SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings"
CPUS = os.sched_getaffinity(0)
CORES = len({Path(SIBLINGS.format(cpu)).read_text() for cpu in CPUS})
HALF, ALL = {"OMP_NUM_THREADS": CORES // 2}, {"OMP_NUM_THREADS": CORES}
LIMIT_SECONDS = 15
ARRIVAL_SECONDS = 0.5
# With half of the cores each, the two jobs end at about the same time, the best case for fixed counts.
ARRIVAL_STEPS = [900, 450]


def job(width, kind="plain"):
    return (sys.executable, JOB, kind, width)


def pair(width, **options):
    return Setting([job(width)] * 2, 2, limit=LIMIT_SECONDS, **options)


class Ideal(Setting):
    """Two jobs on half of the cores each. The second is told to take all when the first has finished."""

    def __init__(self, width):
        super().__init__([job(width, "ideal")] * 2, 2, env=HALF, limit=LIMIT_SECONDS)

    def finish(self, job, steps):
        complete = super().finish(job, steps)
        if job == 0:
            print(file=self.jobs[1], flush=True)
        return complete


class Arrival(Setting):
    """One job is training when a second is launched, which imports PyTorch, trains and exits."""

    def __init__(self, first=None, second=None, launcher=()):
        super().__init__([job(256)], launcher=launcher, env=first, limit=30)
        self.second = second

    def time(self, steps):
        start = time.monotonic()
        self.order(0, steps[0])
        time.sleep(ARRIVAL_SECONDS)
        process = self.start(job(256), self.second)
        self.jobs.append(self.accept())
        self.order(1, steps[1])
        complete = self.finish(1, steps[1])
        self.jobs.pop().close()
        complete &= self.finish(0, steps[0])
        process.wait()
        return time.monotonic() - start if complete else math.inf


def compare(title, steps, rounds, makers):
    """Prints each setting's median time, and returns ratio(a, b): the median of a's time over b's."""
    print(title, flush=True)
    with started(makers) as settings:
        rows = take_turns(settings, steps, rounds)
    for name in makers:
        median = statistics.median(row[name] for row in rows)
        print(f"  {name:34} {f'{median:.2f} s' if median < math.inf else 'cut off'}")
    return partial(ratio, rows)


def figure(name, value, target=""):
    print(f"  {name:34} {value:.3f}   {target and f'target: {target}'}", flush=True)


def arrival(rounds):
    by_hand = partial(Arrival, HALF, HALF)
    makers = {
        "half each": by_hand,
        "the same again": by_hand,
        "allot run": partial(Arrival, launcher=RUN),
    }
    ratio = compare("A second job arrives, against the best fixed counts", ARRIVAL_STEPS, rounds, makers)
    figure("control", ratio("the same again", "half each"))
    figure("half each / allot run", ratio("half each", "allot run"), "at least 0.95")


def arrival_crowded(rounds):
    makers = {
        "without allot": Arrival,
        "all, then half": partial(Arrival, ALL, HALF),
        "half, then all": partial(Arrival, HALF, ALL),
        "allot run": partial(Arrival, launcher=RUN),
    }
    ratio = compare("A second job arrives, against more threads than CPUs", ARRIVAL_STEPS, rounds, makers)
    figure("without allot / allot run", ratio("without allot", "allot run"), "at least 2")
    for name in ("all, then half", "half, then all"):
        figure(f"{name} / allot run", ratio(name, "allot run"), "at least 0.95")


def two_jobs(title, width, steps, rounds, ideal):
    makers = {
        "half each": partial(pair, width, env=HALF),
        "the same again": partial(pair, width, env=HALF),
        "--elastic": partial(pair, width, launcher=ELASTIC),
    }
    if ideal:
        makers["ideal"] = partial(Ideal, width)
    ratio = compare(title, steps, rounds, makers)
    figure("control", ratio("the same again", "half each"))
    return ratio


def skewed(width, steps, rounds, speedup_target=""):
    ratio = two_jobs(f"Two jobs, work 1:6, width {width}", width, [steps, 6 * steps], rounds, ideal=True)
    figure("--elastic / ideal", ratio("--elastic", "ideal"), "at most 1.10")
    figure("half each / --elastic", ratio("half each", "--elastic"), speedup_target)
    figure("half each / ideal", ratio("half each", "ideal"))


def equal(rounds):
    ratio = two_jobs("Two equal jobs, width 256", 256, [250, 250], 2 * rounds, ideal=False)
    figure("--elastic / half each", ratio("--elastic", "half each"), "at most 1, within the control")


def full_pools(title, width, steps, rounds):
    variables = {
        "half each": HALF,
        "all each": ALL,
        "all, passive": {**ALL, "OMP_WAIT_POLICY": "passive"},
        "all, short spin": {**ALL, "GOMP_SPINCOUNT": 1000, "KMP_BLOCKTIME": "20us"},
    }
    makers = {name: partial(pair, width, env=env) for name, env in variables.items()}
    compare(f"Without allot: {title}", steps, rounds, makers)


def equal_ranks(rounds):
    ranks = partial(Setting, [(*TORCHRUN, 2, JOB, "ddp", 256)], 2)
    makers = {
        "half each": partial(ranks, env=HALF),
        "the same again": partial(ranks, env=HALF),
        "all each": partial(ranks, env={**ALL, "OMP_WAIT_POLICY": "passive"}),
        "allot run": partial(ranks, launcher=RUN),
    }
    ratio = compare("Two equal ranks under torchrun", [100, 100], 2 * rounds, makers)
    figure("control", ratio("the same again", "half each"))
    worst = max(ratio("allot run", "half each"), ratio("allot run", "all each"))
    figure("allot run / best by hand", worst, "at most 1.03")


def wake(rounds):
    """The borrower looks at its count and CPUs once a step, so each figure includes up to one step."""
    print("An idle owner wakes: milliseconds until the borrower is back on its half")
    delays, half = [], (CORES // 2, len(CPUS) // 2)
    with pair(256, launcher=ELASTIC) as setting:
        for _ in range(4 * rounds):
            setting.order(1, steps=10**6, limit=1.5)
            time.sleep(random.uniform(0.9, 1))
            setting.order(0, steps=10**6, limit=0.5)
            woke, changes = setting.report(0)["start"], setting.report(1)["changes"]
            assert [change for change in changes if change[0] < woke][-1][1] > CORES // 2, "there was no loan"
            back = (when for when, threads, cpus in changes if when > woke and (threads, cpus) == half)
            delays.append(1000 * (next(back, float("inf")) - woke))
    figure("median", statistics.median(delays))
    figure("worst", max(delays), "at most 100")


def start_up(rounds):
    print("Milliseconds that the hook adds to `allot run --static -- python -c CODE`")
    with Bed().start_daemon() as bed:

        def milliseconds(*command):
            start = time.monotonic()
            bed.run(*command, env={"PYTHONDONTWRITEBYTECODE": None}, timeout=None, check=True)
            return 1000 * (time.monotonic() - start)

        for code, target in (("pass", 1), ("import numpy", 5)):
            python = (sys.executable, "-c", code)
            rows = [
                [milliseconds(*launcher, *python) for launcher in (RUN, STATIC, STATIC)]
                for _ in range(10 * rounds)
            ]
            figure(code, statistics.median(hook - static for hook, static, _ in rows), f"at most {target}")
            figure("control", statistics.median(again - static for _, static, again in rows))


CASES = {
    "arrival": arrival,
    "arrival-crowded": arrival_crowded,
    "skewed-768": lambda rounds: skewed(768, 24, rounds, "at least 1.4"),
    "skewed-256": lambda rounds: skewed(256, 120, rounds),
    "equal": equal,
    "pools-skewed-768": lambda rounds: full_pools("work 1:6, width 768", 768, [24, 144], rounds),
    "pools-skewed-256": lambda rounds: full_pools("work 1:6, width 256", 256, [120, 720], rounds),
    "pools-equal": lambda rounds: full_pools("equal work, width 256", 256, [250, 250], rounds),
    "ranks": equal_ranks,
    "wake": wake,
    "start-up": start_up,
}


if __name__ == "__main__":
    run_cases(CASES, __doc__)
