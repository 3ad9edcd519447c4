"""The speed of ordinary jobs under `allot run`, each against the same job without allot."""

import argparse
import functools
import statistics
import sys
from pathlib import Path

from support import rounds
from support.harness import BUILD
from support.python import ELASTIC, TORCHRUN

TARGET = 0.97
TURN_SECONDS = 0.25
TRAIN = Path(__file__).parents[1] / "torch/job.py"
JOBS = (sys.executable, Path(__file__).with_name("jobs.py"))
# As LLaMA-Factory, axolotl and torchtune do, it loads PyTorch before it starts the launcher.
STARTER = (sys.executable, "-c", "import subprocess, sys, torch; subprocess.run(sys.argv[1:], check=True)")

# A row is a command, and how many of its processes take orders as support/rounds.py describes.
ROWS = {
    "pytorch": ((sys.executable, TRAIN, "plain", 256), 1),
    "pytorch-small-steps": ((sys.executable, TRAIN, "plain", 8), 1),
    "numpy": ((*JOBS, "numpy"), 1),
    "loaders-1-rank": ((*TORCHRUN, 1, TRAIN, "loaders", 256), 1),
    "loaders-2-ranks": ((*TORCHRUN, 2, TRAIN, "loaders", 256), 2),
    "joblib": ((*JOBS, "joblib"), 1),
    "pool-one-task": ((*JOBS, "pool"), 1),
    "ray": ((*JOBS, "ray"), 1),
    "starts-torchrun": ((*STARTER, *TORCHRUN, 2, TRAIN, "ddp", 256), 2),
    "openmp": ((BUILD / "tests/bench/never_worse/openmp",), 1),
}


def steps_in_a_turn(setting):
    steps = 1
    while (seconds := setting.time([steps] * len(setting.jobs))) < TURN_SECONDS / 2:
        steps *= 2
    return max(1, round(steps * TURN_SECONDS / seconds))


def measure(settings, count):
    plain = settings["plain"]
    return rounds.take_turns(settings, [steps_in_a_turn(plain)] * len(plain.jobs), count)


def run_row(name, options):
    """Prints the row, and returns whether it meets the target."""
    command, jobs = ROWS[name]
    plain = functools.partial(rounds.Setting, [command], jobs)
    allot = functools.partial(plain, ELASTIC if options.elastic else rounds.RUN)
    rows = []
    # Two copies of one program can differ by several percent for as long as they live.
    for _ in range(options.launches):
        with rounds.started({"plain": plain, "control": plain, "allot": allot}) as settings:
            rows += measure(settings, options.rounds)
    low, speed, high = statistics.quantiles(row["plain"] / row["allot"] for row in rows)
    print(
        f"{name:20} {speed:.3f} (quartiles {low:.2f} to {high:.2f}, "
        f"control {rounds.ratio(rows, 'plain', 'control'):.3f}) "
        f"[target {TARGET}: {'met' if speed >= TARGET else 'MISSED'}]",
        flush=True,
    )
    return speed >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", action="append", choices=ROWS, help="default: all")
    parser.add_argument("--launches", type=int, default=3, help="times that each job is started")
    parser.add_argument("--rounds", type=int, default=7, help="rounds in each launch")
    parser.add_argument("--elastic", action="store_true", help="time `allot run --elastic` instead")
    options = parser.parse_args()
    met = [run_row(name, options) for name in options.row or ROWS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
