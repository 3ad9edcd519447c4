"""A one-thread job beside each kind of neighbour that runs 8 busy processes, both unmodified, on two CPUs."""

import os
import time
from subprocess import DEVNULL, Popen

from support.harness import ALLOT, Bed

from common import PROGRAMS, TWO_CPUS, paired, show

RUN = (ALLOT, "run", "--")
ON_OTHER_DEVICE = ("env", "CUDA_VISIBLE_DEVICES=1")
STALE_SLURM = ("SLURM_JOB_ID=1", "SLURM_CPUS_ON_NODE=2", "SLURM_JOB_GPUS=1")
# Each starts first, so one that sees no device keeps the count of an empty node.
NEIGHBOURS = {
    "on another device": (*ON_OTHER_DEVICE, *RUN),
    "with --threads 2": (*ON_OTHER_DEVICE, ALLOT, "run", "--threads", "2", "--"),
    "that names no device": RUN,
    "that keeps a count from an emptier time": ("env", "CUDA_VISIBLE_DEVICES=", *RUN),
    "with stale SLURM variables": (*ON_OTHER_DEVICE, *STALE_SLURM, *RUN),
}


def speed(bed, prefix, neighbours_prefix=None):
    # One session for both, as under a batch system: the kernel's autogroups would otherwise shield the job.
    neighbour = neighbours_prefix is not None and Popen(
        [*neighbours_prefix, PROGRAMS / "spin", "8", "60"],
        env=bed.environment,
        stdout=DEVNULL,
        preexec_fn=os.setpgrp,
    )
    time.sleep(0.2)
    result = bed.run(*prefix, PROGRAMS / "spin", 1, 0.6, env={"CUDA_VISIBLE_DEVICES": 0}, check=True)
    if neighbour:
        bed.kill(neighbour)
    return float(result.stdout)


os.sched_setaffinity(0, {0, 1})
with Bed() as bed:
    bed.start_daemon(config=TWO_CPUS + "devices = 2\n")
    cases = [((),), ((),), ((), ()), *((RUN, prefix) for prefix in NEIGHBOURS.values())]
    rows = [[speed(bed, *case) for case in cases] for _ in range(5)]
    print(f"control: {paired(rows, 1, 0):.0%}; without allot: {paired(rows, 2, 0):.0%}")
    for column, name in enumerate(NEIGHBOURS, 3):
        solo = paired(rows, column, 0)
        show(f"beside a neighbour {name}", f"{solo:.0%} of its solo speed", "95%", solo >= 0.95)
