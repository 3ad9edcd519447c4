"""Reads a sampler so that neither its indices nor the program's random numbers depend on how far ahead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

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
        self._dataset = loader.dataset
        self._started = False
        self._inventory: Inventory | None = None
        self._states: list[Any] = []
        self._unused: dict[int, bytes] = {}  # the fingerprints of the streams that it has not drawn from

    def changed(self) -> bool:
        """Whether it records its position, or the program steers it. Reading ahead would then show."""
        return bool(self._inventory and not self.ended and self._inventory.changed())

    def draw(self) -> Draw | None:
        """None at the end."""
        if self.ended:
            return None
        if not self._inventory:
            draw = self._next()
            if not self._started and not _draws_only_at_first(self.sampler):
                self._inventory = Inventory(self.sampler, without=self._dataset)
                self._states = seeds.save(self._inventory.streams)
                self._unused = dict(enumerate(map(seeds.fingerprint, self._states)))
            self._started = True
            return draw

        streams = self._inventory.streams
        programs = seeds.save(streams)
        try:
            seeds.restore(streams, self._states)
            draw = self._next()
            self._states = seeds.save(streams)
        finally:
            seeds.restore(streams, programs)
        used = [at for at, before in self._unused.items() if seeds.fingerprint(self._states[at]) != before]
        for at in used:
            del self._unused[at]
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


def _draws_only_at_first(sampler: Any) -> bool:
    """A short cut for the usual samplers, which saves about 0.1 ms a batch."""
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler:
        return sampler.generator is None
    return type(sampler) in (SequentialSampler, DistributedSampler)
