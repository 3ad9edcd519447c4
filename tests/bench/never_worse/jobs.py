"""jobs.py KIND: NumPy work, done in this process, a pool, joblib or Ray. It knows nothing of allot."""

import json
import os
import socket
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

CPUS = len(os.sched_getaffinity(0))


def task(seed):
    matrix = np.random.default_rng(seed).random((512, 512))
    return float(np.tanh(matrix @ matrix @ matrix / 1e5).sum())


def with_numpy():
    return run_tasks


def with_joblib():
    import joblib

    return lambda steps: joblib.Parallel(-1)(joblib.delayed(task)(seed) for seed in range(steps * CPUS))


def run_tasks(steps):
    return [task(seed) for seed in range(steps)]


def with_pool():
    """The pool has a worker for each CPU, and only one task at a time."""
    pool = ProcessPoolExecutor()
    return lambda steps: pool.submit(run_tasks, steps).result()


def with_ray():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray looks for other hosts: run this under tests/support/loopback-only")
    import ray

    ray.init("local", num_cpus=CPUS, include_dashboard=False, logging_level="error")
    remote = ray.remote(task)
    return lambda steps: ray.get([remote.remote(seed) for seed in range(steps * CPUS)])


def main():
    work = {"numpy": with_numpy, "joblib": with_joblib, "pool": with_pool, "ray": with_ray}[sys.argv[1]]()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["BENCH_SOCKET"])
        channel = connection.makefile("rw")
        for line in channel:
            steps = int(line.split()[0])
            work(steps)
            print(json.dumps({"steps": steps}), file=channel, flush=True)


if __name__ == "__main__":
    main()
