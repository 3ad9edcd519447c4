"""A one-thread job beside a neighbour that runs 8 busy processes, both unmodified, on two CPUs."""

import os
import time
from subprocess import DEVNULL, Popen

from support.harness import ALLOT, Bed

from common import PROGRAMS, TWO_CPUS, paired, show

RUN = (ALLOT, "run", "--")


def speed(bed, prefix, with_neighbour):
    # One session for both, as under a batch system: the kernel's autogroups would otherwise shield the job.
    neighbour = with_neighbour and Popen(
        [*prefix, PROGRAMS / "spin", "8", "60"], env=bed.environment, stdout=DEVNULL, preexec_fn=os.setpgrp
    )
    time.sleep(0.2)
    rate = float(bed.run(*prefix, PROGRAMS / "spin", 1, 0.8, check=True).stdout)
    if neighbour:
        bed.kill(neighbour)
    return rate


os.sched_setaffinity(0, {0, 1})
with Bed() as bed:
    bed.start_daemon(config=TWO_CPUS)
    rows = [
        [speed(bed, *case) for case in ((RUN, True), ((), True), ((), False), ((), False))] for _ in range(5)
    ]
    solo, crowded = paired(rows, 0, 2), paired(rows, 0, 1)
    show("of its solo speed", f"{solo:.0%} (control {paired(rows, 3, 2):.0%})", "90%", solo >= 0.9)
    show("of its speed without allot", f"{crowded:.1f} times", "3 times", crowded >= 3)
