"""job.py KIND WIDTH: trains an MLP, and takes orders as tests/support/rounds.py describes.

It knows nothing of allot. KIND is `plain`, `ideal` (it is told when to double its threads), `ddp` (a rank
under torchrun) or `loaders` (the same, fed by NumPy-heavy workers).
"""

import itertools
import json
import os
import select
import socket
import sys
import time

import numpy as np
import torch
from torch import nn

KIND, WIDTH = sys.argv[1], int(sys.argv[2])
BATCH = 256


class Augmented(torch.utils.data.IterableDataset):
    def __iter__(self):
        chance = np.random.default_rng(0)
        mixing = chance.standard_normal((1024, 1024), dtype=np.float32) / 32
        while True:
            batch = chance.standard_normal((BATCH, 1024), dtype=np.float32)
            yield np.tanh(batch @ mixing @ mixing)[:, :WIDTH].copy()


def main():
    layers = ((nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(4))
    model = nn.Sequential(*itertools.chain(*layers))
    if KIND in ("ddp", "loaders"):
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batches = itertools.repeat(torch.randn(BATCH, WIDTH))
    if KIND == "loaders":
        batches = iter(torch.utils.data.DataLoader(Augmented(), batch_size=None, num_workers=2))
    target, own_threads = torch.randn(BATCH, WIDTH), torch.get_num_threads()

    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["BENCH_SOCKET"])
    with connection.makefile("rw") as channel:
        for line in channel:
            if not line.strip():  # The news that the other job has finished has come too late.
                continue
            wanted, limit = map(float, line.split())
            if KIND == "ideal":
                torch.set_num_threads(own_threads)
            start, steps, changes = time.monotonic(), 0, []
            while steps < wanted and time.monotonic() < start + limit:
                if KIND == "ideal" and select.select([connection], [], [], 0)[0]:
                    channel.readline()
                    torch.set_num_threads(2 * own_threads)
                state = [torch.get_num_threads(), len(os.sched_getaffinity(0))]
                if not changes or changes[-1][1:] != state:
                    changes.append([time.monotonic(), *state])
                optimizer.zero_grad()
                nn.functional.mse_loss(model(next(batches)), target).backward()
                optimizer.step()
                steps += 1
            print(json.dumps({"start": start, "steps": steps, "changes": changes}), file=channel, flush=True)


if __name__ == "__main__":
    main()
