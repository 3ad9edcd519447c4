"""joblib's default pool of processes, started by a program that uses NumPy itself."""

import joblib
import numpy as np
import probe


def multiply(seed):
    matrix = np.random.default_rng(seed).random((256, 256))
    return float((matrix @ matrix).sum())


def task(seed):
    probe.report(f"task {seed}", multiply(seed))


joblib.Parallel(n_jobs=2)(joblib.delayed(task)(seed) for seed in range(2))
probe.hold("main", multiply(2))
