"""The daemon where pidfd_open is missing: how soon a budget returns, and what looking for ends costs."""

import random
import time
from pathlib import Path
from statistics import median

from support.harness import Bed, on_device
from support.old_kernel import start_node, without_pidfd

from common import cpu_seconds, show


def milliseconds_to_return(bed):
    """A neighbour waits for the budget, since a Status call would make the daemon look for ends at once."""
    neighbour, process = bed.library_member(on_device(0)), bed.join(on_device(0))
    neighbour.wait_for(3)
    time.sleep(random.uniform(0, 0.1))
    start = time.perf_counter()
    process.kill()
    assert neighbour.ask("wait", 3) == 6
    elapsed = time.perf_counter() - start
    bed.kill(neighbour.process)
    return elapsed * 1000


def wakeups(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[2])


with Bed() as without, Bed() as usual:
    beds = (start_node(without, *without_pidfd()), start_node(usual))
    slow, fast = zip(*([milliseconds_to_return(bed) for bed in beds] for _ in range(60)))
    figure = (
        f"median {median(slow):.0f} ms, worst {max(slow):.0f} ms; with pidfd, median {median(fast):.1f} ms"
    )
    show("a dead member's budget returns", figure, "200 ms", max(slow) <= 200)

    time.sleep(0.5)
    before = wakeups(without.daemon.pid)
    time.sleep(2)
    woken = wakeups(without.daemon.pid) - before
    show("daemon without members", f"{woken} wake-ups in 2 s", "none", woken == 0)

    for bed in beds * 64:
        bed.join()
    time.sleep(2)
    before = [cpu_seconds(bed.daemon.pid) for bed in beds]
    time.sleep(4)
    percents = [(cpu_seconds(bed.daemon.pid) - then) / 4 * 100 for bed, then in zip(beds, before)]
    print("daemon with 64 members: {:.2f}% of one CPU; with pidfd, {:.2f}%".format(*percents))
