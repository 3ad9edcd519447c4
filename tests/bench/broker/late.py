"""1,000 jobs that started before the daemon, and another user's launches while it catches up with them."""

import contextlib
import resource
import shutil
import time
from subprocess import DEVNULL

from support import topology
from support.harness import ALLOT, Bed, on_device, wait_until

from common import show

JOBS = 1000
OTHER_USER = 65534


def start_jobs(bed):
    for index in range(JOBS):
        bed.start(ALLOT, "run", "--", "sleep", "infinity", env=on_device(index % 8), stderr=DEVNULL)


def start_library_members(bed):
    for index in range(JOBS):
        bed.library_member(on_device(index % 8), admitted=False)


def count_members(bed):
    """From the state folder, since asking for a Status again and again would slow the daemon down."""
    return len(list(bed.directory.glob("*.state/*.page"))) - 1


def catch_up(name, start):
    with Bed() as bed:
        allot = shutil.copy(ALLOT, bed.directory)  # where the other user can reach it
        start(bed)
        time.sleep(2)
        began = time.perf_counter()
        bed.start_daemon(topology.write(bed.directory / "node.xml", cores=96))
        launches = []
        with contextlib.suppress(TimeoutError):
            while count_members(bed) < JOBS and time.perf_counter() - began < 30:
                launches.append(
                    bed.run(allot, "run", "--static", "--", "true", user=OTHER_USER, cwd="/").stderr
                )
                time.sleep(0.03)
            wait_until(lambda: len(bed.members()) == JOBS)
        took, served = time.perf_counter() - began, launches.count("")
        show(f"{JOBS:,} late {name} in the ledger", f"{took:.1f} s", "5 s", took <= 5)
        show(
            "  another user's launches meanwhile",
            f"{served} of {len(launches)} served",
            "all",
            served == len(launches),
        )


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
catch_up("jobs", start_jobs)
catch_up("library members", start_library_members)
