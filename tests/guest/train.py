"""A rank under torchrun: reports its threads and their sum over all ranks, then waits to be let go."""

import os
import time

import torch
import torch.distributed as distributed

# Gloo announces its connections on stdout, where the tests expect only the report.
report = os.dup(1)
os.dup2(2, 1)

distributed.init_process_group("gloo")
total = torch.tensor(torch.get_num_threads())
distributed.all_reduce(total)
line = f"rank {distributed.get_rank()}: {torch.get_num_threads()} threads, {total} in all\n"
os.write(report, line.encode())
while not os.path.exists("/run/stop-training"):
    time.sleep(0.5)
distributed.destroy_process_group()
