from __future__ import annotations

import sys
from typing import TypeVar

from _allot import guards

Loader = TypeVar("Loader")


def tune_loader(loader: Loader) -> Loader:
    """Has allot choose this PyTorch DataLoader's number of workers from its next epoch on, and returns it.

    It does for one loader what `allot run --tune-loaders` does for all. That includes the loader with which
    accelerate or Lightning replaces it.
    """
    data = sys.modules.get("torch.utils.data")
    if not data or not isinstance(loader, data.DataLoader):
        raise TypeError(f"loader must be a torch.utils.data.DataLoader, not {type(loader).__name__}")
    from _allot.loaders import tuning

    guards.watch_for_package()
    tuning.tune_one(loader)
    return loader
