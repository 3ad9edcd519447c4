"""The programs, how each is started, and what the ledger should show for it."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from support.harness import on_device

PROGRAMS = Path(__file__).with_name("programs")

# Shapes for support.topology. A device's share is 6 on the first, and the second has 12 cores.
EIGHT_DEVICES = {}
NO_DEVICES = {"packages": 1, "cores": 12, "devices": 0}


@dataclass(eq=False)
class Case:
    command: tuple
    # Each member's name, with its device and budget. The ledger must list no other process.
    members: dict
    workers: tuple = ()
    node: dict = field(default_factory=lambda: EIGHT_DEVICES)
    env: dict = field(default_factory=dict)
    # The job, if it only leaves servers behind. `command` is then their client, and runs without allot.
    detached: tuple = ()
    # The runtimes that cannot be resized, by the names that the probe gives them.
    unresized: tuple = ()


def python(program, *arguments):
    return ("python", PROGRAMS / program, *arguments)


def accelerate(*options):
    return ("accelerate", "launch", *options, PROGRAMS / "accelerated.py")


def deepspeed(devices):
    hosts = (f"--hostfile={PROGRAMS}/hostfile", "--no_ssh_check", "--master_addr=127.0.0.1")
    return ("deepspeed", *hosts, f"--include=localhost:{devices}", PROGRAMS / "ranks.py")


def ranks_on(*devices):
    return {f"rank {rank}": (device, 6) for rank, device in enumerate(devices)}


LOADERS = ("loader 0", "loader 1")
TASKS = ("task 0", "task 1")
ON_DEVICE_3 = {"members": {"main": (3, 6)}, "env": on_device(3)}
RAY_ACTORS = {"device 0": (0, 6), "device 1": (1, 6)}
RAY_HEAD = ("ray", "start", "--head", "--num-cpus=12", "--num-gpus=2", "--include-dashboard=false")
RAY = {
    # Ray would start an idle worker for each of the CPUs that it is told of.
    "RAY_enable_worker_prestart": 0,
    "RAY_prestart_worker_first_driver": 0,
    # MKL would lower Ray's count of 10 to the cores of the machine that runs the test.
    "MKL_DYNAMIC": "FALSE",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "PYTHONPATH": PROGRAMS,
}

CASES = {
    "trainer": Case(python("hf_trainer.py"), workers=("loader",), **ON_DEVICE_3),
    "accelerate": Case(
        accelerate("--multi_gpu", "--num_processes=2", "--gpu_ids=2,5"), ranks_on(2, 5), LOADERS
    ),
    "accelerate-config": Case(
        accelerate("--config_file", PROGRAMS / "accelerate.yaml"), ranks_on(None, None), LOADERS, NO_DEVICES
    ),
    # accelerate gives a lone process one thread, and that default stands.
    "accelerate-alone": Case(accelerate("--num_processes=1"), {"rank 0": (None, 1)}, LOADERS[:1], NO_DEVICES),
    "lightning": Case(python("lit.py"), ranks_on(0, 1), LOADERS),
    "deepspeed": Case(deepspeed("2,5"), ranks_on(2, 5), LOADERS),
    "deepspeed-alone": Case(deepspeed("3"), ranks_on(3), LOADERS[:1]),
    "server": Case(python("server.py"), ranks_on(0, 1)),
    "ray-tasks": Case(
        python("rays.py", "local", "tasks", "wide"),
        {"driver": (None, 12)},
        (*TASKS, "wide actor"),
        NO_DEVICES,
        RAY,
    ),
    "ray-devices": Case(python("rays.py", "local", "devices"), RAY_ACTORS, env=RAY),
    "ray-detached": Case(
        python("rays.py", "auto", "tasks", "devices"),
        RAY_ACTORS,
        TASKS,
        env=RAY,
        detached=(*RAY_HEAD, f"--object-store-memory={80 << 20}"),
    ),
    "joblib": Case(python("pooled.py"), {"main": (None, 12)}, TASKS, NO_DEVICES),
    "scikit-learn": Case(python("scored.py"), unresized=("scikit_learn openmp",), **ON_DEVICE_3),
    "paddle": Case(
        python("paddled.py"), unresized=("paddle mkl", "paddle openmp", "system openmp"), **ON_DEVICE_3
    ),
    "jax": Case(python("jitted.py"), unresized=("jax",), **ON_DEVICE_3),
    "jupyter": Case(python("notebooks.py"), {"kernel 0": (None, 6), "kernel 1": (None, 6)}, node=NO_DEVICES),
}
