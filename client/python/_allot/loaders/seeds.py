"""Makes a batch's random numbers depend on the batch alone, and a sampler's on nothing but the sampler."""

from __future__ import annotations

import hashlib
import importlib.util
import pickle
import random
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

numpy: Any = importlib.util.find_spec("numpy") and importlib.import_module("numpy")


class Stream(NamedTuple):
    """One generator of random numbers, whichever library it is from."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]

    def jump(self) -> None:
        """Moves it to a distant state, which its present one determines."""
        self.seed(_hash(fingerprint(self.get())))


def _python_stream(generator: Any) -> Stream:
    return Stream(generator.getstate, generator.setstate, generator.seed)


def _legacy_numpy_stream(generator: Any) -> Stream:
    def get() -> Any:
        state = generator.get_state(legacy=False)
        if "key" in state["state"]:
            # set_state() reads a list ten times as fast as an array.
            state["state"]["key"] = state["state"]["key"].tolist()
        return state

    return Stream(get, generator.set_state, lambda seed: generator.seed(seed % 2**32))


def _numpy_stream(bits: Any) -> Stream:
    def set_state(state: Any) -> None:
        bits.state = state

    return Stream(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))


def _torch_stream(generator: Any) -> Stream:
    return Stream(generator.get_state, generator.set_state, generator.manual_seed)


# Not torch.manual_seed(), which would seed the devices' generators as well.
GLOBAL_STREAMS = [_python_stream(random), _torch_stream(torch.default_generator)]
if numpy:
    GLOBAL_STREAMS.append(_legacy_numpy_stream(numpy.random))


def stream_of(thing: Any) -> Stream | None:
    """The stream behind an object, if it is a generator that can be seeded."""
    kind = type(thing)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _python_stream(thing)
    if issubclass(kind, torch.Generator) and thing.device.type == "cpu":
        return _torch_stream(thing)
    if not numpy:
        return None
    if issubclass(kind, numpy.random.Generator):
        return _numpy_stream(thing.bit_generator)
    if issubclass(kind, numpy.random.BitGenerator):
        return _numpy_stream(thing)
    if kind is numpy.random.RandomState and thing.get_state(legacy=False)["bit_generator"] == "MT19937":
        return _legacy_numpy_stream(thing)
    return None


def fingerprint(state: Any) -> bytes:
    return bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


def batch_seed(epoch_seed: int, number: int, indices: Any) -> int:
    """The first index is part of it, so that ranks with one seed do not augment their samples alike."""
    first = indices[0] if isinstance(indices, (list, tuple)) and indices else indices
    try:
        return _hash(struct.pack("qqq", epoch_seed, number, first))
    except (struct.error, TypeError):
        return _hash(struct.pack("qq", epoch_seed, number))


def seed_all(streams: Sequence[Stream], seed: int) -> None:
    for position, stream in enumerate(streams):
        stream.seed(_hash(struct.pack("qq", seed, position)))


def save(streams: Sequence[Stream]) -> list[Any]:
    return [stream.get() for stream in streams]


def restore(streams: Sequence[Stream], states: Sequence[Any]) -> None:
    for stream, state in zip(streams, states):
        stream.set(state)
