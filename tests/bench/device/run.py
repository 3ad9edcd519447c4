"""How busy a job keeps a modelled device (see job.py), on the two CPUs that this process may use."""

from dataclasses import replace
from functools import partial

from cases import never_worse, side_work, workers
from model import Work
from support.rounds import need_two_cpus, run_cases

LOADER_BOUND = Work(issuing=0.2, loading=1.7, workers=1)
ISSUE_BOUND = Work(issuing=0.8, loading=0.7, workers=2)
AWAITING = replace(ISSUE_BOUND, awaited_children=4, seconds=4, timed_seconds=4)
# Its children work beside the loop, long enough for allot to hold them back, and are waited for afterwards.
AWAITING_LATER = replace(AWAITING, awaited_every=20, awaited_seconds=0.8, awaited_later=True)

CASES = {
    "workers": partial(workers, LOADER_BOUND, (0, 1, 2, 3, 4, 16)),
    "side-work": partial(side_work, ISSUE_BOUND),
    "healthy": never_worse(ISSUE_BOUND),
    "loader-bound": never_worse(replace(LOADER_BOUND, workers=4)),
    "loader-bound-beside-strangers": never_worse(replace(LOADER_BOUND, workers=4), strangers=2),
    "awaited": never_worse(AWAITING),
    "awaited-beside-strangers": never_worse(AWAITING, strangers=2),
    "awaited-later": never_worse(AWAITING_LATER),
    "awaited-later-beside-strangers": never_worse(AWAITING_LATER, strangers=2),
}


if __name__ == "__main__":
    need_two_cpus()
    run_cases(CASES, __doc__)
