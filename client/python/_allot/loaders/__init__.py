"""PyTorch's DataLoaders: how long the loop waits for them, and how many workers they get.

meter           measures the wait, in every job
reports         passes that on to the daemon
tuning          stands in for DataLoader.__iter__, and decides which loaders are tuned
tuner           what is known about one of those
policy, room    choose the number of workers, within the CPUs and memory that there are
epoch           one pass over a loader: `own_workers` if the script asks for some, else `spare_workers`
pool, worker    the workers, from outside and from within; `files` and `batches` serve them
seeds, sampling keep random numbers and indices independent of the workers
inventory       finds a dataset's generators and open handles, and notices when it changes
stock           what tuning borrows from PyTorch, the private names included
"""

import os
import sys


def install(_: object = None) -> None:
    """Comes after each attempt to import PyTorch."""
    if "torch" not in sys.modules:
        return
    from _allot.loaders import meter, reports

    meter.install()
    meter.on_first_wait.append(reports.start)
    # A spawned worker imports PyTorch from the middle of its own module, and has no loaders to tune.
    is_worker = "_allot.loaders.worker" in sys.modules and "_allot.loaders.tuning" not in sys.modules
    if os.environ.get("ALLOT_TUNE_LOADERS") == "1" and not is_worker:
        try:
            from _allot.loaders import tuning
        except (ImportError, AttributeError) as error:
            print(
                f"allot: loaders keep their settings under this release of PyTorch: {error}", file=sys.stderr
            )
        else:
            tuning.tune_all()
