"""A node of two CPUs, on a machine of any size."""

import os

CPUS = set(sorted(os.sched_getaffinity(0))[:2])


def start_two_cpu_node(bed, devices=1):
    spare = ",".join(map(str, sorted(set(range(os.cpu_count())) - CPUS)))
    bed.start_daemon(config=f"devices = {devices}\n" + (f"reserved = {spare}\n" if spare else ""))
