"""Steps a second of a PyTorch with a fixed count of 2: free, and then bound to one CPU.

Run it after a build, with PYTHONPATH=tests and a Python whose PyTorch runs on libgomp.
"""

import statistics

from support.harness import Bed
from support.python import Python

ROUNDS = 5
JOB = """
import os, time, torch
torch.set_num_threads(2)
layers = [part for _ in range(4) for part in (torch.nn.Linear(256, 256), torch.nn.LayerNorm(256))]
model, batch, cpus = torch.nn.Sequential(*layers), torch.ones(256, 256), sorted(os.sched_getaffinity(0))
def rate(cpu_count, seconds):
    for task in os.listdir("/proc/self/task"):
        try:
            os.sched_setaffinity(int(task), cpus[:cpu_count])
        except ProcessLookupError:
            pass
    start, steps = time.monotonic(), 0
    while time.monotonic() - start < seconds:
        model(batch).sum().backward()
        steps += 1
    return steps / (time.monotonic() - start)
"""
SETTINGS = {"no allot": (), "control": (), "allot run": ("allot", "run", "--no-bind", "--")}


def main() -> None:
    with Bed() as bed:
        bed.start_daemon()
        jobs = {name: Python(bed, *launcher) for name, launcher in SETTINGS.items()}
        for job in jobs.values():
            job.send(JOB)
        for job in jobs.values():
            job.process.stdout.readline()
        for title, cpu_count in (("free", 2), ("on one CPU", 1)):
            rates = {name: [] for name in jobs}
            for _ in range(ROUNDS):
                for name, job in jobs.items():
                    rates[name].append(job(f"rate({cpu_count}, 0.6)"))
            print(
                title,
                *(f"{name}: {statistics.median(values):.1f}" for name, values in rates.items()),
                sep="  ",
            )


if __name__ == "__main__":
    main()
