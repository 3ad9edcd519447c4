"""A lone rank whose two busy processes need more than its home, which is one of two CPUs."""

import os
import time
from statistics import median
from subprocess import PIPE

from support.harness import ALLOT, Bed, on_device

from common import PROGRAMS, TWO_CPUS, paired, show

RUN = (ALLOT, "run", "--")


def start(bed, prefix, seconds):
    """The work begins once the rank has been idle for a moment."""
    script = f'read go; exec "{PROGRAMS}/spin" 2 {seconds}'
    job = bed.start(*prefix, "sh", "-c", script, env=on_device(0), stdin=PIPE, stdout=PIPE)
    time.sleep(0.2)
    job.stdin.close()
    return job


def speed(bed, prefix):
    job = start(bed, prefix, 2)
    job.wait()
    return float(job.stdout.read())


def milliseconds_to_spread(bed):
    job = start(bed, RUN, 5)
    began = time.monotonic()
    assert len(os.sched_getaffinity(job.pid)) == 1
    while len(os.sched_getaffinity(job.pid)) == 1 and job.poll() is None:
        time.sleep(0.002)
    taken = time.monotonic() - began
    bed.kill(job)
    return taken * 1000


os.sched_setaffinity(0, {0, 1})
with Bed() as bed:
    bed.start_daemon(config=TWO_CPUS + "devices = 2\n")
    delays = [milliseconds_to_spread(bed) for _ in range(15)]
    figure = f"{median(delays):.0f} ms, at worst {max(delays):.0f}"
    show("until it has the idle core", figure, "100 ms", median(delays) <= 100)
    rows = [[speed(bed, prefix) for prefix in (RUN, (), ())] for _ in range(5)]
    ratio = paired(rows, 0, 1)
    show(
        "of its speed without allot", f"{ratio:.1%} (control {paired(rows, 2, 1):.1%})", "97%", ratio >= 0.97
    )
