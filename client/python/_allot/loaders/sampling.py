"""Reads a sampler so that neither its indices nor the program's random numbers depend on how far ahead."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils import data

from _allot.loaders import seeds
from _allot.loaders.inventory import Inventory
from _allot.loaders.seeds import Stream


class Draw(NamedTuple):
    indices: Any
    error: Exception | None = None  # what the sampler raised instead
    # The program's generators from whose continuation the sampler has now drawn for the first time. They
    # must jump when the batch is delivered, or the next epoch's sampler would draw the same numbers again.
    stale_streams: Sequence[Stream] = ()


class Sampling:
    """The first draw uses the program's generators. Later ones continue from a copy of them."""

    def __init__(self, loader: Any) -> None:
        self.sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.rest = iter(self.sampler)
        self.ended = False
        self.length = math.inf  # Another sampler's __len__ may be slow or draw, and PyTorch does not call it.
        if _streams_of_stock(self.sampler) is not None:
            with contextlib.suppress(Exception):  # The first draw will raise it.
                self.length = len(self.sampler)
        self._dataset = loader.dataset
        self._started = False
        self._inventory: Inventory | None = None
        self._streams: list[Stream] = []  # those that it may draw from after its first batch
        self._states: list[Any] = []
        self._unused: list[int] = []  # the positions of those that it has not drawn from

    def changed(self) -> bool:
        """Whether it records its position, or the program steers it. Reading ahead would then show."""
        return bool(self._inventory and not self.ended and self._inventory.changed())

    def draw(self) -> Draw | None:
        """None at the end."""
        if self.ended:
            return None
        if not self._started:
            self._started, draw = True, self._next()
            if (streams := _streams_of_stock(self.sampler)) is None:
                self._inventory = Inventory(self.sampler, without=self._dataset)
                streams = self._inventory.streams
            if seeds.may_borrow():
                self._streams, self._states = streams, seeds.save(streams)
                self._unused = list(range(len(streams)))
            return draw
        if not (streams := self._streams) or not seeds.may_borrow():
            return self._next()

        programs, before = seeds.save(streams), self._states
        try:
            seeds.restore(streams, before)
            draw = self._next()
            self._states = seeds.save(streams)
        finally:
            seeds.restore(streams, programs)
        if not (used := [at for at in self._unused if not seeds.same(self._states[at], before[at])]):
            return draw
        self._unused = [at for at in self._unused if at not in used]
        return draw and draw._replace(stale_streams=[streams[at] for at in used])

    def _next(self) -> Draw | None:
        try:
            indices = next(self.rest)
        except StopIteration:
            self.ended = True
            return None
        except Exception as error:
            return Draw(None, error)
        return Draw(indices.copy() if type(indices) is list else indices)  # A sampler may reuse its list.


def _streams_of_stock(sampler: Any) -> list[Stream] | None:
    """What one of PyTorch's samplers draws from after its first batch, or None for any other sampler."""
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is data.RandomSampler:
        stream = seeds.stream_of(sampler.generator)
        return [stream] if stream else []
    others = (
        data.SequentialSampler,
        data.DistributedSampler,
        data.SubsetRandomSampler,
        data.WeightedRandomSampler,
    )
    return [] if type(sampler) in others else None
