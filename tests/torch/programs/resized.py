"""resized.py SCENARIO RESIZES: computes until its thread count has changed that often.

It knows nothing of allot. Values are small integers, so each result is exact in any order of summation.
"""

import gc
import os
import sys
import threading

import numpy as np
import threadpoolctl

SCENARIO, RESIZES = sys.argv[1], int(sys.argv[2])
if not SCENARIO.startswith("numpy"):
    import torch
    from torch.nn import functional

chance = np.random.default_rng(0)


def integers(*shape):
    return chance.integers(-3, 4, shape)


def numpy_checks():
    """Integer arrays do not go through BLAS, so they give the expected values."""
    a, b, vector = integers(160, 160), integers(160, 160), integers(200_000)
    product, square = a @ b, vector @ vector
    a, b, vector = a.astype(float), b.astype(float), vector.astype(float)
    return [lambda: np.array_equal(a @ b, product), lambda: vector @ vector == square]


def torch_checks():
    a, b, table = integers(128, 128), integers(128, 128), integers(400, 250)
    images, filters = integers(4, 8, 12, 12), integers(16, 8, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (2, 3))
    expected = [a @ b, table.sum(), table.sum(0), np.einsum("nchwij,ocij->nohw", windows, filters)]
    expected.append(np.broadcast_to(windows.sum((0, 2, 3)), filters.shape))
    product, total, columns, convolved, gradient = (torch.tensor(x).float() for x in expected)
    a, b, table, images, filters = (torch.tensor(x).float() for x in (a, b, table, images, filters))

    def convolution():
        weights = filters.clone().requires_grad_()
        output = functional.conv2d(images, weights)
        output.sum().backward()
        return torch.equal(output, convolved) and torch.equal(weights.grad, gradient)

    return [
        lambda: torch.equal(a @ b, product),
        lambda: torch.equal(table.sum(), total) and torch.equal(table.sum(0), columns),
        convolution,
    ]


if SCENARIO.startswith("numpy"):
    CHECKS = numpy_checks()
    thread_count = (
        threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers[0].get_num_threads
    )
else:
    # OpenBLAS crawls with several callers on few CPUs, and has a scenario of its own for that.
    CHECKS = torch_checks() + ([] if SCENARIO in ("threads", "ddp") else numpy_checks())
    thread_count = torch.get_num_threads


class Resizes:
    def __init__(self):
        self.seen, self.counts, self.last = 0, set(), thread_count()

    def look(self):
        count = thread_count()
        self.seen += count != self.last
        self.counts.add(count)
        self.last = count

    def compute(self):
        for check in CHECKS:
            assert check()
            self.look()

    def done(self):
        return self.seen >= RESIZES


def alone(resizes):
    while not resizes.done():
        resizes.compute()


def beside_threads(resizes):
    """One thread lasts, and the others start at whatever count is current."""
    failures = []

    def compute():
        failures.extend(check for check in CHECKS if not check())

    def keep(action):
        while not resizes.done():
            action()

    def compute_in_new_thread():
        thread = threading.Thread(target=compute)
        thread.start()
        thread.join()

    threading.excepthook = failures.append
    threads = [threading.Thread(target=keep, args=[action]) for action in (compute, compute_in_new_thread)]
    for thread in threads:
        thread.start()
    alone(resizes)
    for thread in threads:
        thread.join()
    assert not failures


def forking(resizes):
    while not resizes.done():
        for _ in range(40):
            resizes.compute()
        if not (child := os.fork()):
            os._exit(0 if all(check() for check in CHECKS) else 1)
        assert os.waitpid(child, 0)[1] == 0


class Checked:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index if CHECKS[index % len(CHECKS)]() else -1


def with_loaders(resizes):
    """Forked workers start anew in every pass."""
    loaders = [
        torch.utils.data.DataLoader(Checked(), num_workers=2, multiprocessing_context="fork"),
        torch.utils.data.DataLoader(
            Checked(), num_workers=1, multiprocessing_context="spawn", persistent_workers=True
        ),
    ]
    while not resizes.done():
        for loader in loaders:
            for index, item in enumerate(loader):
                assert item == index
                resizes.compute()


def data_parallel(resizes):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 128, bias=False))
    batches = torch.tensor(integers(2, 64, 256)).float()
    mean_gradient = (batches.sum((0, 1)) / 2).expand(128, 256)
    finished = torch.zeros(1)
    while finished < 2:
        model.zero_grad()
        model(batches[torch.distributed.get_rank()]).sum().backward()
        assert torch.equal(model.module.weight.grad, mean_gradient)
        resizes.look()
        resizes.compute()
        finished[0] = resizes.done()
        torch.distributed.all_reduce(finished)
    # gloo's threads can abort a process that exits before the group is gone, and the model keeps it alive.
    del model
    gc.collect()
    torch.distributed.destroy_process_group()


def compiling(resizes):
    """Compiles in mid-resize. From then on the count must stand still, however the grant moves."""
    alone(resizes)
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    square = torch.compile(lambda x: x @ x, backend=backend, fullgraph=True)
    matrix = integers(128, 128)
    x, expected = torch.tensor(matrix).float(), torch.tensor(matrix @ matrix).float()
    square(x)
    later = Resizes()
    for _ in range(RESIZES):
        assert torch.equal(square(x), expected)
        later.compute()
    assert (len(graphs), later.seen) == (1, 0)


SCENARIOS = {
    "numpy": alone,
    "numpy-threads": beside_threads,
    "numpy-fork": forking,
    "torch": alone,
    "threads": beside_threads,
    "fork": forking,
    "loaders": with_loaders,
    "ddp": data_parallel,
    "compile": compiling,
}

if __name__ == "__main__":
    observed = Resizes()
    os.write(1, b"ready\n")
    SCENARIOS[SCENARIO](observed)
    assert observed.done() and max(observed.counts) > 1
    os.write(1, f"exact after {RESIZES} resizes\n".encode())
