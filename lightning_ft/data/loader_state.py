"""The counters, generators and short lists that a loader keeps in attributes, however deep: found, and put back.

They are what carries over from one epoch to the next, and `state_dict` is often missing or leaves them out.
"""

import ctypes
import functools
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_ft.attributes.records import GENERATORS, generator_state, with_state
from lightning_ft.attributes.walk import comes_from
from lightning_ft.codec import Codec
from lightning_ft.codec.classes import attributes_of
from lightning_ft.errors import FaultToleranceError

Value = int | float | str | bytes
"""A number or a string as it is, and anything else encoded."""

_MOST_ATTRIBUTES = 5000
_MOST_ITEMS = 1024
"""In a list or an array that is carried as one value."""
_MOST_PARTS = 32
"""In a list or a dict of objects, such as the stages of a pipeline. A longer one is data."""
_SCALARS = frozenset({type(None), bool, int, float, str})
# A dataset may refer to the trainer or the model, whose state is restored by others.
_FOREIGN = (type, ModuleType, logging.Logger, PurePath, Tensor, torch.nn.Module, torch.optim.Optimizer)
_FOREIGN_PACKAGES = frozenset({"lightning", "lightning_fabric", "lightning_ft", "pytorch_lightning", "threading"})
_CODEC = Codec(None)


@dataclass(frozen=True)
class Attribute:
    """One attribute, or one item of a container, as it was when it was seen."""

    owner: Any
    key: Any
    held: Any
    value: Value | None
    """None if it cannot be carried to another process. So it is for flags, which tend to say that a file is open."""

    def is_like(self, other: "Attribute | None") -> bool:
        if other is None:
            return False
        if self.value is None:
            return self.held is other.held
        return self.value is other.value or self.value == other.value  # NaN equals nothing.

    def put_back(self) -> None:
        self.assign(self.held)
        if isinstance(self.value, bytes):
            _fill(self.held, _CODEC.loads(self.value)[1])

    def carry(self, value: Value) -> None:
        """Takes another process's value, unless this is of another kind: None may stand for a file's descriptor."""
        if not isinstance(value, bytes):
            if isinstance(self.held, int | float | str):
                self.assign(value)
            return
        kind, contents = _CODEC.loads(value)
        if isinstance(contents, np.number):
            self.assign(contents)
        elif self.value is not None and kind == _kind_of(self.held):
            _fill(self.held, contents)
        elif self.held is None and isinstance(contents, tuple):  # A generator that is made at the first read.
            self.assign(with_state(None, *contents))

    def assign(self, held: object) -> None:
        if isinstance(self.owner, list | dict):
            with suppress(IndexError):
                self.owner[self.key] = held
        elif not isinstance(self.owner, tuple | MethodType | FunctionType | functools.partial):
            object.__setattr__(self.owner, self.key, held)  # A DataLoader refuses some, and a dataclass may be frozen.


class Attributes(dict[str, Attribute]):
    """All that can be reached from a loader at one moment, by path."""

    def __init__(self, loader: object) -> None:
        self.data_loaders: list[DataLoader[Any]] = []
        seen, owners = {id(loader)}, deque([("", loader)])
        while owners and len(self) < _MOST_ATTRIBUTES:
            path, owner = owners.popleft()
            if isinstance(owner, DataLoader):
                self.data_loaders.append(owner)
            for key, held in _parts_of(owner):
                attribute = self[f"{path}.{key}"] = Attribute(owner, key, held, _value_of(held))
                if attribute.value is None and type(held) not in _SCALARS and id(held) not in seen:
                    seen.add(id(held))
                    owners.append((f"{path}.{key}", held))

    def changed_since(self, earlier: "Attributes") -> set[str]:
        return {path for path, attribute in self.items() if not attribute.is_like(earlier.get(path))}

    def values_beyond(self, fresh: "Attributes") -> dict[str, Value]:
        """What a loader that has just been built lacks."""
        return self.values_at(sorted(self.changed_since(fresh).intersection(fresh)))

    def values_at(self, paths: Iterable[str]) -> dict[str, Value]:
        values = {path: self[path].value for path in paths if path in self}
        return {path: value for path, value in values.items() if value is not None}

    def shares_an_iterator_with(self, earlier: "Attributes") -> bool:
        """Whether an iterator, whose place nobody can read or set, has been there all along."""
        return any(_is_iterator(each.held) and each.is_like(earlier.get(path)) for path, each in self.items())

    def carry(self, values: Mapping[str, Value]) -> None:
        for path, value in values.items():
            if path in self and self[path].value != value:
                self[path].carry(value)


def _is_iterator(held: object) -> bool:
    is_stock = type(held).__module__ in ("builtins", "itertools")
    return isinstance(held, _BaseDataLoaderIter) or (is_stock and isinstance(held, Iterator))


def _parts_of(owner: Any) -> list[tuple[Any, Any]]:
    if isinstance(owner, list | tuple):
        return list(enumerate(owner)) if len(owner) <= _MOST_PARTS else []
    if isinstance(owner, dict):
        return [each for each in dict.items(owner) if type(each[0]) in _SCALARS] if len(owner) <= _MOST_PARTS else []
    if isinstance(owner, FunctionType):
        return list(enumerate(owner.__closure__ or ()))
    if isinstance(owner, CellType):
        with suppress(ValueError):
            return [("cell_contents", owner.cell_contents)]
        return []
    if isinstance(owner, MethodType):
        return [("__self__", owner.__self__)]
    if isinstance(owner, functools.partial):
        return [("func", owner.func), ("args", owner.args), ("keywords", owner.keywords)]
    if isinstance(owner, (*_FOREIGN, _BaseDataLoaderIter)) or type(owner).__module__ == "builtins":
        return []
    if comes_from(owner, _FOREIGN_PACKAGES):
        return []
    # A counter may begin as a default of its class.
    parts = {
        name: default
        for base in reversed(type(owner).__mro__)
        for name, default in vars(base).items()
        if type(default) in _SCALARS and not name.startswith("__")
    } | attributes_of(owner)
    if isinstance(owner, DataLoader):
        parts.pop("_iterator", None)
    return list(parts.items())


def _value_of(held: Any) -> Value | None:
    if type(held) in (int, float, str):
        return held
    if type(held) in _SCALARS or (contents := _contents_of(held)) is None:
        return None
    try:
        return _CODEC.dumps((_kind_of(held), contents))
    except FaultToleranceError:
        return None


def _kind_of(held: object) -> str:
    return f"{type(held).__module__.partition('.')[0]}.{type(held).__name__}"


def _contents_of(held: Any) -> Any:
    if isinstance(held, GENERATORS):
        return None if isinstance(held, random.SystemRandom) else generator_state(held)
    if isinstance(held, ctypes._SimpleCData):  # As in a multiprocessing.Value.
        return [held.value]
    if isinstance(held, np.number):
        return held
    if type(held) is np.ndarray:
        return held if held.size <= _MOST_ITEMS and held.flags.writeable else None
    if type(held) is Tensor:
        return held if held.numel() <= _MOST_ITEMS and held.is_cpu and not held.requires_grad else None
    if type(held) in (list, deque, set) and len(held) <= _MOST_ITEMS and all(type(each) in _SCALARS for each in held):
        return sorted(held, key=repr) if isinstance(held, set) else list(held)
    return None


def _fill(held: Any, contents: Any) -> None:
    """In place, since others may refer to the object, and persistent workers may share its memory."""
    if isinstance(held, GENERATORS):
        with_state(held, *contents)
    elif isinstance(held, ctypes._SimpleCData):
        held.value = contents[0]
    elif isinstance(held, np.ndarray | Tensor):
        held[...] = contents
    elif isinstance(held, list | deque | set):
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(contents)
