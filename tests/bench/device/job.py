"""One rank of a training job on a modelled device. It answers each line of JSON, a Work, with what happened.

The main thread issues real PyTorch operations. Each queues a kernel on a clock that stands for the device,
and a step ends by spinning until that clock is reached, as a thread that waits for CUDA does. A real
DataLoader decodes JPEGs. Side work is done by children of the job, as checkpoint writers are.
"""

import io
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import torch
from model import STEP_SECONDS, Work
from PIL import Image
from torch.utils.data import DataLoader, Dataset

KERNELS = 100  # in a step
FORK = multiprocessing.get_context("fork")


class Photos(Dataset):
    """JPEGs that are decoded, cropped at random and scaled."""

    def __init__(self):
        coarse = np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(coarse).resize((640, 480), Image.BICUBIC).save(file, "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        left, top = random.randrange(320), random.randrange(160)
        image = Image.open(io.BytesIO(self.jpeg)).resize((64, 64), box=(left, top, left + 320, top + 320))
        return torch.from_numpy(np.array(image)), index


def issue(operations, tensor):
    for _ in range(operations):
        tensor.mul(2)


def compute(operations):
    """Side work, which ends after that many operations."""
    issue(operations, torch.ones(8))


def cpu_seconds_each(function, count):
    """The least of several tries, since the machine can only add time."""
    tries = []
    for _ in range(7):
        start = time.thread_time()
        function(count)
        tries.append((time.thread_time() - start) / count)
    return min(tries)


def calibrate(photos):
    return {
        "operation": cpu_seconds_each(compute, 20_000),
        "photo": cpu_seconds_each(lambda count: [photos[index] for index in range(count)], 20),
    }


def start_side_work(children, operations):
    started = [FORK.Process(target=compute, args=(operations,), daemon=True) for _ in range(children)]
    for child in started:
        child.start()
    return started


def start_strangers(count):
    """Orphans are no part of a member. They stay in this session, since Linux may schedule by session."""
    script = "while :; do :; done >/dev/null & echo $!"
    return [int(subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE).stdout) for _ in range(count)]


def train(work, costs, photos):
    """Returns when each step ended, in seconds from the loader's creation, and the workers at the end."""
    per_kernel = round(work.issuing * STEP_SECONDS / KERNELS / costs["operation"])
    batch_size = max(1, round(work.loading * STEP_SECONDS / costs["photo"]))
    awaited_operations = round(work.awaited_seconds / costs["operation"])
    side_work = start_side_work(work.side_children, sys.maxsize)
    strangers = start_strangers(work.strangers)
    tensor, ends, awaited = torch.ones(8), [], []
    start = device_clock = time.perf_counter()
    for _ in DataLoader(photos, batch_size, num_workers=work.workers):
        for _ in range(KERNELS):
            issue(per_kernel, tensor)
            device_clock = max(device_clock, time.perf_counter()) + STEP_SECONDS / KERNELS
        while time.perf_counter() < device_clock:
            pass
        # A job that waits for children ends just after a wait, when all the work that it began is done.
        may_end = not work.awaited_children or (len(ends) + 1) % work.awaited_every == 0
        if may_end:
            for child in awaited or start_side_work(work.awaited_children, awaited_operations):
                child.join()
            awaited = []
        elif work.awaited_later and not awaited:
            awaited = start_side_work(work.awaited_children, awaited_operations)
        ends.append(time.perf_counter() - start)
        if may_end and ends[-1] > work.seconds:
            workers = len(multiprocessing.active_children()) - len(side_work)
            break
    for child in side_work:
        child.kill()
        child.join()
    for stranger in strangers:
        os.kill(stranger, signal.SIGKILL)
    return {"ends": ends, "workers": workers, "step_seconds": STEP_SECONDS}


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_start_method("fork")
    photos = Photos()
    for line in sys.stdin:
        order = json.loads(line)
        answer = calibrate(photos) if order is None else train(Work(**order["work"]), order["costs"], photos)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
