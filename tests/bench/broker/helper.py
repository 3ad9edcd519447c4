"""What the helper costs for a settled job of 2,000 processes, while other processes keep starting."""

import time
from subprocess import PIPE

from support.binding import helper_of
from support.harness import ALLOT, Bed, on_device

from common import TWO_CPUS, cpu_seconds, show

SETTLING, SECONDS = 12, 40
SCRIPT = "for i in $(seq 2000); do sleep infinity & done; echo; wait"

with Bed() as bed:
    bed.start_daemon(config=TWO_CPUS + "devices = 2\n")
    job = bed.start(ALLOT, "run", "--", "sh", "-c", SCRIPT, env=on_device(0), stdout=PIPE)
    job.stdout.readline()
    time.sleep(SETTLING)
    helper = helper_of(job.pid)
    before, began = cpu_seconds(helper), time.monotonic()
    while time.monotonic() - began < SECONDS:
        bed.run("sleep", 0.5)
    percent = 100 * (cpu_seconds(helper) - before) / (time.monotonic() - began)
    show("the helper of 2,000 processes", f"{percent:.2f}% of one CPU", "under 1%", percent < 1)
