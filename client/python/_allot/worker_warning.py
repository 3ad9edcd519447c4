"""A DataLoader warns if it has more workers than its mask has CPUs. A mask of allot's must not cause that.

Such a mask grows as soon as the workers wait for CPUs, so what counts is the affinity that the user has set.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import Any

from _allot.native import follower

_CHECK = "check_worker_number_rationality"


class _OnlyIfTooMany:
    """Stands for the check. It is on no stack during the call, so a warning still names the same line."""

    def __init__(self, check: Any) -> None:
        self._check = check

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        workers = getattr(loader, "num_workers", None)
        if isinstance(workers, int) and 0 < workers <= follower.follower_count_users_cpus():
            return lambda: None
        return self._check.__get__(loader, owner)


def watch(spec: ModuleSpec) -> None:
    loader_class: Any = getattr(sys.modules.get(spec.name), "DataLoader", object)
    if callable(check := vars(loader_class).get(_CHECK)):
        setattr(loader_class, _CHECK, _OnlyIfTooMany(check))
