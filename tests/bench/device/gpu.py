"""How fast a job trains on a real NVIDIA card (see gpu_job.py), on all the CPUs of this process."""

from dataclasses import dataclass
from functools import partial

from cases import never_worse, side_work, workers
from support.rounds import run_cases


@dataclass(frozen=True)
class Training:
    """The fields mean what they do in model.py."""

    script = "gpu_job.py"

    workers: int
    side_children: int = 0
    awaited_children: int = 0
    strangers: int = 0
    seconds: float = 4
    timed_seconds: float = 2.4


CASES = {
    "workers": partial(workers, Training(workers=1), (0, 1, 4, 8, 12, 16)),
    "side-work": partial(side_work, Training(workers=8)),
    "healthy": never_worse(Training(workers=12)),
    "loader-bound": never_worse(Training(workers=2)),
}

if __name__ == "__main__":
    run_cases(CASES, __doc__)
