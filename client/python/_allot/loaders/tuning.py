"""Stands in for DataLoader.__iter__, and decides which loaders are tuned."""

from __future__ import annotations

import functools
import multiprocessing
import re
import sys
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe, get_worker_info

from _allot.loaders import meter, own_workers, seeds, stock
from _allot.loaders.spare_workers import SHARED_GENERATORS, SpareWorkersEpoch
from _allot.loaders.tuner import Tuner, say_kept

# These replace the loader that they are given with one of their own making, for the same dataset.
_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")

_all = False
_chosen: dict[int, object] = {}  # the ids of the loaders given to tune_one(), and of their datasets


def tune_all() -> None:
    global _all
    _all = True
    _stand_in()


def tune_one(loader: Any) -> None:
    for thing in (loader, loader.dataset):
        try:
            _chosen[id(thing)] = weakref.finalize(thing, _chosen.pop, id(thing), None)
        except TypeError:  # A list cannot be referred to weakly. It is kept, so that its id stays its own.
            _chosen[id(thing)] = thing
    _stand_in()


@functools.cache
def _stand_in() -> None:
    @functools.wraps(stock.iterate)
    def iterate(loader: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        chosen = _all or id(loader) in _chosen or (caller in _REBUILDERS and id(loader.dataset) in _chosen)
        return _iterate(loader) if chosen and not get_worker_info() else stock.iterate(loader)

    def bypassed(loader: Any) -> None:
        if (_all or id(loader) in _chosen) and not get_worker_info():
            say_kept(loader, _own_iterator(loader))

    DataLoader.__iter__ = iterate
    stock.watch_for_bypass(bypassed)


def _own_iterator(loader: Any) -> str:
    return f"{type(loader).__name__} has an iterator of its own"


def _iterate(loader: Any) -> Any:
    if reason := _reason_to_keep(loader):
        say_kept(loader, reason)
        return stock.iterate(loader)
    # A table of tuners would keep a loader alive for ever if its dataset or collate_fn refers to it.
    tuner = vars(loader).get("_allot_tuner")
    if not tuner or tuner.loader() is not loader or tuner.own != loader.num_workers:
        tuner = vars(loader)["_allot_tuner"] = Tuner(loader)
    if (
        not tuner.unfit
        and not tuner.persistent
        and (handle := tuner.inventory(loader.dataset, loader.collate_fn).handle)
    ):
        tuner.keep(loader, f"its dataset holds an open {handle}")
        tuner.unfit = True
    if tuner.unfit:
        return stock.iterate(loader)
    if not tuner.own:
        return SpareWorkersEpoch(loader, tuner)
    wait = meter.begin(sys._getframe().f_code)
    epoch = own_workers.iterate(loader, tuner)
    meter.end(wait, 0, tuner.count, not tuner.kept)
    return epoch


def _reason_to_keep(loader: Any) -> str | None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < stock.OLDEST_RELEASE:
        return f"PyTorch {torch.__version__} is too old"
    if isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset divides its samples by the number of workers"
    if isinstance(loader.dataset, MapDataPipe):
        return "a DataPipe divides its samples by the number of workers"
    if stock.has_own_iterator(loader):
        return _own_iterator(loader)
    if not getattr(loader, "in_order", True):
        return "it asks for in_order=False"
    if multiprocessing.current_process().daemon:
        return "a daemonic process cannot start workers"
    if not loader.num_workers and loader.timeout:
        return "a timeout needs workers"
    if not loader.num_workers and not seeds.may_borrow():
        return SHARED_GENERATORS
    if loader.generator is not None and loader.generator.device.type != "cpu":
        return "its generator is on a device"
    return None
