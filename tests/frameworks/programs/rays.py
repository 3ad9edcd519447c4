"""rays.py ADDRESS WORK...: runs `tasks`, a `wide` actor, or two actors with `devices`, on Ray.

ADDRESS is that of a running cluster, or "local".
"""

import sys

import probe
import ray


def multiply(name):
    import numpy as np

    matrix = np.random.default_rng(0).random((256, 256))
    probe.report(name, float((matrix @ matrix).sum()))


class Trainer:
    def train(self, finish, name=None):
        import regression

        finish(name or f"device {ray.get_gpu_ids()[0]}", regression.train_alone())


address, *work = sys.argv[1:]
cluster = {"num_cpus": 12, "num_gpus": 2, "include_dashboard": False, "object_store_memory": 80 << 20}
ray.init(address, **(cluster if address == "local" else {}))
if "tasks" in work:
    ray.get([ray.remote(multiply).options(num_cpus=1).remote(f"task {index}") for index in range(2)])
if "wide" in work:
    wide = ray.remote(Trainer).options(num_cpus=10).remote()
    ray.get(wide.train.remote(probe.report, "wide actor"))
if "devices" in work:
    actors = [ray.remote(Trainer).options(num_gpus=1).remote() for _ in range(2)]
    ray.get([actor.train.remote(probe.hold) for actor in actors])
else:
    import numpy as np

    probe.hold("driver", float(np.ones(8) @ np.ones(8)))
