"""What a dataset or sampler holds, as far as that decides whether a copy of it behaves like the original.

The walk follows attributes, containers and closures, and the globals that the program's own code names. It
samples large containers, so that its cost does not grow with the number of samples. It avoids getattr(),
which a lazy object may answer by loading something.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import io
import itertools
import logging
import operator
import os
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from _allot.loaders import files, seeds

_MOST_OBJECTS = 20_000
_SAMPLED_ITEMS = 32
_ATOMS = (type(None), int, float, complex, str, bytes, range, os.PathLike, types.ModuleType, logging.Logger)
_SEQUENCES = (list, tuple, collections.deque)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Inventory:
    def __init__(self, *roots: object, without: object = None) -> None:
        self.streams = list(seeds.GLOBAL_STREAMS)  # then its own, in an order that is the same in every copy
        self.handle: str | None = None  # the type of something that two processes cannot share
        self._contents: list[Iterable[Any]] = []  # live views, which change with what they show
        self._sized: list[Any] = []
        self._probes: list[Callable[[], object]] = [torch.get_default_dtype]

        seen = {id(without): without}
        queue = collections.deque((root, True) for root in roots)
        while queue and len(seen) < _MOST_OBJECTS:
            thing, watched = queue.popleft()
            if id(thing) not in seen and not issubclass(type(thing), _ATOMS):
                seen[id(thing)] = thing
                with contextlib.suppress(Exception):  # A proxy may refuse even this look.
                    queue.extend(self._visit(thing, watched))
        self._held = list(itertools.chain.from_iterable(map(list, self._contents)))
        self._values = self._measure()

    def changed(self) -> bool:
        try:
            contents = itertools.chain.from_iterable(self._contents)
            return self._measure() != self._values or not all(map(operator.is_, contents, self._held))
        except RuntimeError:  # Another thread is changing a container right now.
            return True

    def _measure(self) -> tuple[list[int], list[object]]:
        return list(map(len, self._sized)), [probe() for probe in self._probes]

    def _visit(self, thing: Any, watched: bool) -> Iterator[tuple[Any, bool]]:
        """Takes note of an object, and yields what it holds, each with whether a change in that counts."""
        kind = type(thing)
        if stream := seeds.stream_of(thing):
            self.streams.append(stream)
        elif _is_handle(thing):
            self.handle = self.handle or kind.__name__
        elif issubclass(kind, torch.Tensor):
            if watched and not thing.is_inference():
                self._probes.append(lambda: thing._version)
        elif seeds.numpy and issubclass(kind, seeds.numpy.ndarray):
            if watched and kind is seeds.numpy.ndarray and thing.flags.writeable:
                step = thing.size // _SAMPLED_ITEMS + 1
                self._probes.append(lambda: thing.flat[::step].tobytes())
        elif issubclass(kind, DataLoader):  # Its private attributes, of which its tuner is one, come and go.
            names = [name for name in vars(thing) if not name.startswith("_")]
            yield from ((part, watched) for part in self._watch(lambda: map(vars(thing).get, names), watched))
        elif not issubclass(kind, io.IOBase):
            if issubclass(kind, (dict, set, *_SEQUENCES)):
                yield from self._visit_container(thing, watched)
            yield from ((part, watched) for part in self._parts(thing, watched))

    def _visit_container(self, container: Any, watched: bool) -> Iterator[tuple[Any, bool]]:
        items = dict.values(container) if isinstance(container, dict) else container
        small = len(container) <= 8 * _SAMPLED_ITEMS
        if watched and not isinstance(container, tuple):
            self._sized.append(container)
            if small:
                self._contents.append(items)
            elif isinstance(container, list):
                step = len(container) // _SAMPLED_ITEMS
                self._contents.append(_View(lambda: container[::step]))
        if not isinstance(container, set):  # whose order differs from copy to copy
            first = next(iter(items), None)
            whole = small or callable(first) or issubclass(type(first), Dataset)
            # A sample may cache something when it is read, which changes nothing that matters.
            for item in itertools.islice(items, None if whole else _SAMPLED_ITEMS):
                yield item, watched and whole

    def _parts(self, thing: Any, watched: bool) -> Iterator[Any]:
        kind = type(thing)
        if kind is types.FunctionType:
            yield from thing.__closure__ or ()
            if not _is_installed(thing.__code__.co_filename):
                yield thing.__defaults__
                yield from self._globals(thing, watched)
        elif kind is types.CellType:
            yield from self._watch(lambda: _cell_contents(thing), watched)
        elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property):
            yield from (getattr(thing, name, None) for name in ("__self__", "__func__", "fget"))
        elif issubclass(kind, type):
            if not _class_is_installed(thing):
                yield from thing.__bases__
                # What the constructor names is of no consequence once the object exists.
                names = tuple(name for name in vars(thing) if name != "__init__")
                yield from self._watch(lambda: map(vars(thing).get, names), watched)
        else:
            if watched and kind is type(_named):  # It has functools.lru_cache.
                self._probes.append(lambda: thing.cache_info().currsize)
            if issubclass(kind, functools.partial):
                yield from (thing.func, thing.args, thing.keywords)
            if kind.__dictoffset__:
                yield object.__getattribute__(thing, "__dict__")
            if not _class_is_installed(kind):
                yield kind
                if slots := _slots(kind):
                    yield from self._watch(lambda: _slot_contents(thing, slots), watched)

    def _globals(self, function: Any, watched: bool) -> Iterator[Any]:
        """Those that it names, in its own module or as attributes of the program's others."""
        spaces = [(function.__globals__, _named(function.__code__, ("LOAD_GLOBAL",)))]
        attributes = _named(function.__code__, ("LOAD_ATTR", "LOAD_METHOD"))
        for space, names in spaces:
            for value in self._watch(functools.partial(map, space.get, names), watched):
                yield value
                is_own_module = type(value) is types.ModuleType and not _module_is_installed(value)
                if is_own_module and not any(vars(value) is each for each, _ in spaces[1:]):
                    spaces.append((vars(value), attributes))

    def _watch(self, contents: Callable[[], Iterable[Any]], watched: bool) -> Iterable[Any]:
        if watched:
            self._contents.append(_View(contents))
        return contents()


class _View:
    def __init__(self, contents: Callable[[], Iterable[Any]]) -> None:
        self._contents = contents

    def __iter__(self) -> Iterator[Any]:
        return iter(self._contents())


def _is_handle(thing: Any) -> bool:
    """Whether it stands for something outside the process's memory, which a fork does not copy."""
    kind = type(thing)
    if issubclass(kind, threading.Thread) or (hasattr(kind, "cursor") and hasattr(kind, "commit")):
        return True
    if not hasattr(kind, "fileno"):
        return False
    try:
        descriptor = thing.fileno()
        return descriptor > 2 and not files.is_read_only_file(descriptor)
    except (OSError, ValueError, TypeError):  # It is closed, or in memory.
        return False


def _cell_contents(cell: types.CellType) -> tuple[Any]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return (None,)


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for each in itertools.chain(*members) if isinstance(each, types.MemberDescriptorType)]


def _slot_contents(thing: Any, slots: list[types.MemberDescriptorType]) -> Iterator[Any]:
    for slot in slots:
        try:
            yield slot.__get__(thing)
        except AttributeError:
            yield None


@functools.lru_cache(maxsize=1024)
def _named(code: types.CodeType, operations: tuple[str, ...]) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    inner = (
        _named(constant, operations) for constant in code.co_consts if isinstance(constant, types.CodeType)
    )
    return tuple(dict.fromkeys(itertools.chain(names, *inner)))


def _is_installed(file: str) -> bool:
    """A library's globals are left out, since they hold registries and caches that change all the time."""
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) or "-packages" + os.sep in file


def _class_is_installed(kind: type) -> bool:
    if kind.__module__ in ("__main__", "__mp_main__"):
        return False
    return _module_is_installed(sys.modules.get(kind.__module__))


def _module_is_installed(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return not file or _is_installed(file)
