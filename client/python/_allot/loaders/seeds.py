"""Makes a batch's random numbers depend on the batch alone, and a sampler's on nothing but the sampler."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import pickle
import random
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

numpy: Any = importlib.util.find_spec("numpy") and importlib.import_module("numpy")

_TWISTER_WORDS = 624
_TwisterMemory = ctypes.c_char * (4 * (_TWISTER_WORDS + 1))  # the words, and the position in them
_ANY_WORDS = [1] * _TWISTER_WORDS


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
    """get_state() takes longer than a small batch does, so the usual generator's memory is copied instead."""

    def memory() -> Any:
        bits = generator._bit_generator  # The program may replace it.
        return type(bits) is numpy.random.MT19937 and _TwisterMemory.from_address(bits.ctypes.state_address)

    def get() -> Any:
        if not (twister := memory()):
            return generator.get_state(legacy=False)
        # Normal deviates are made in pairs. One that comes without moving the twister was left from a pair.
        before, deviate = twister.raw, generator.standard_normal()
        state = (before, True, deviate) if twister.raw == before else (before, False, 0.0)
        set_state(state)
        return state

    def set_state(state: Any) -> None:
        if isinstance(state, dict):
            generator.set_state(state)
        else:
            generator.set_state(("MT19937", _ANY_WORDS, 0, *state[1:]))
            memory().raw = state[0]

    def seed(number: int) -> None:
        if (kind := type(generator._bit_generator)) is numpy.random.MT19937:
            generator.seed(number % 2**32)
        else:
            generator.set_state(kind(number).state)

    return Stream(get, set_state, seed)


def _numpy_stream(bits: Any) -> Stream:
    def set_state(state: Any) -> None:
        bits.state = state

    return Stream(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))


def _torch_stream(generator: Any) -> Stream:
    return Stream(generator.get_state, generator.set_state, generator.manual_seed)


# Not torch.manual_seed(), which would seed the devices' generators as well.
GLOBAL_STREAMS = [_python_stream(random), _torch_stream(torch.default_generator)]
if numpy:
    GLOBAL_STREAMS.append(_legacy_numpy_stream(numpy.random.random.__self__))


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
    if kind is numpy.random.RandomState:
        return _legacy_numpy_stream(thing)
    return None


def fingerprint(state: Any) -> bytes:
    return bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state)


def same(first: Any, second: Any) -> bool:
    """Whether two states of one stream are equal."""
    if isinstance(first, torch.Tensor):
        return bool(torch.equal(first, second))
    return first == second if isinstance(first, tuple) else fingerprint(first) == fingerprint(second)


def may_borrow() -> bool:
    """Any other thread would change the program's generators while the main one draws from them."""
    return threading.get_ident() == threading.main_thread().ident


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
