"""PyTorch on this machine's real CPUs, as a rank whose home is only some of them."""

import os
from subprocess import PIPE

import pytest
from support.harness import cpu_list, on_device
from support.python import RUN, Python

EVERY_CPU = os.sched_getaffinity(0)


def test_a_loader_warns_of_too_many_workers_only_where_it_would_without_allot(bed):
    if bed.start_daemon(config="lending = no\ndevices = 2").call("Status")["node"]["cores"] < 2:
        pytest.skip("binding needs two cores")
    bed.join(on_device(1))
    python = Python(bed, *RUN, env=on_device(0), stderr=PIPE)
    python("import os, torch")
    assert python("os.sched_getaffinity(0)") == cpu_list(python.entry()["home"]) < EVERY_CPU
    for workers in len(EVERY_CPU), len(EVERY_CPU) + 1:
        python(f"loader = torch.utils.data.DataLoader([0], num_workers={workers})")
    errors = python.finish()
    assert errors.count("DataLoader will create") == 1
    assert f"will create {len(EVERY_CPU) + 1} worker" in errors and "_allot" not in errors
