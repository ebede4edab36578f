"""The objects that a program has before a call, and what becomes of them, so that another process can follow suit.

Each is known by its path from a named root, which leads to its counterpart in any process of the program.
"""

import operator
import pickle
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_ft.attributes.records import CONTAINERS, GENERATORS, generator_state, with_state
from lightning_ft.attributes.walk import SCALARS, package_of, version_of
from lightning_ft.codec.raw import array_data
from lightning_ft.codec.shards import local_of
from lightning_ft.transport.digests import digest

Path = tuple[Any, ...]
"""A root's name, and then steps: the name of an attribute, an index, or a key in a tuple."""
Change = tuple[Callable[..., object], Any, Any]
"""What to call, with the object that has changed and its news."""

_MOST_OPENED_ITEMS = 1000
_MOST_ENTRIES = 300_000
_MOST_PICKLED_BYTES = 16 << 20
_MOST_DIGESTED_ITEMS = 10_000
_MOST_DIGESTED_BYTES = 256 << 20
_SAMPLED_ITEMS = 1 << 16
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
_OPENED_IN_THE_STANDARD_LIBRARY = ("types", "argparse", "collections")


class _Entry(NamedTuple):
    value: Any
    path: Path
    group: str | None
    """The owner's attribute that it was found under. None if its changes are not followed."""
    before: Any
    """Its parts, or its signature if it is not opened."""


class Inventory:
    """Changes are grouped by the attribute of an owner that they lie under, since half of an object's are no use."""

    def __init__(
        self,
        owners: Mapping[str, object],
        others: Mapping[str, object],
        arguments: Mapping[str, object],
        ignores: Callable[[object, str, Any], bool],
        is_sealed: Callable[[Any], bool],
        *,
        signs: bool = True,
    ) -> None:
        """`others`, all in the `arguments`, and whatever `is_sealed` can be referred to, but are not followed.

        Without `signs` it only lists, and reads no values.
        """
        self._signs = signs
        self._owners = {name: (owner, dict(vars(owner))) for name, owner in owners.items()}
        self._ignores, self._is_sealed = ignores, is_sealed
        self._entries = {id(root): _Entry(root, (name,), None, None) for name, root in {**others, **owners}.items()}
        self._take_in(
            (value, (name, key), f"{name}.{key}")
            for name, (owner, attributes) in self._owners.items()
            for key, value in attributes.items()
            if not ignores(owner, key, value)
        )
        self._take_in((value, (name,), None) for name, value in arguments.items())

    def path_of(self, value: object) -> Path | None:
        entry = self._entries.get(id(value))
        return entry and entry.path

    def followed(self) -> Iterator[tuple[Path, Any]]:
        return ((entry.path, entry.value) for entry in self._entries.values() if entry.group)

    def attributes_before(self, owner: str) -> Mapping[str, Any]:
        return self._owners[owner][1]

    def signature_of(self, value: object) -> str:
        """Of a new object. It is the same in another process, as a rule, if that has made the same."""
        return _signature(value, self.path_of)

    def assigned(self) -> Iterator[tuple[str, str, Any]]:
        """Each owner's name, with an attribute that has been given another value, and that value."""
        for name, (owner, before) in self._owners.items():
            for key, value in vars(owner).items():
                if self._is_new(value, before, key) and not self._ignores(owner, key, value):
                    yield name, key, value

    def changes(self, on_progress: Callable[[], None]) -> dict[str, list[Change]]:
        """Call it once, before `path_of`."""
        groups: defaultdict[str, list[Change]] = defaultdict(list)
        followed = [entry for entry in self._entries.values() if entry.group and entry.before is not None]
        for value, _, group, before in followed:
            on_progress()
            if isinstance(before, str) and before != _signature(value):
                if change := _in_place(value):
                    groups[str(group)].append(change)
                else:
                    del self._entries[id(value)]  # Whatever holds it gets a copy.
        for value, _, group, before in followed:
            if not isinstance(before, str | tuple) and self._differ(before, now := _parts_of(value)):
                groups[str(group)].append(
                    (_fill, value, now) if isinstance(value, CONTAINERS) else self._edit(value, before)
                )
        for name, key, value in self.assigned():
            groups[f"{name}.{key}"].append((_set, self._owners[name][0], ({key: value}, [])))
        for name, (owner, before) in self._owners.items():
            for key in before.keys() - vars(owner).keys():
                if not self._ignores(owner, key, before[key]):
                    groups[f"{name}.{key}"].append((_set, owner, ({}, [key])))
        return groups

    def _take_in(self, starts: Iterator[tuple[Any, Path, str | None]]) -> None:
        pending = deque(starts)
        while pending:
            value, path, group = pending.popleft()
            if type(value) in SCALARS or id(value) in self._entries or (type(value) is tuple and not value):
                continue
            if issubclass(type(value), _CODE) or self._is_sealed(value):
                self._entries[id(value)] = _Entry(value, path, None, None)
                continue
            parts = _parts_of(value) if len(self._entries) < _MOST_ENTRIES and _may_be_opened(value) else None
            before = parts if parts is not None or group is None or not self._signs else _signature(value)
            self._entries[id(value)] = _Entry(value, path, group, before)
            if "<locals>" in type(value).__qualname__:
                pending.append((type(value), (*path, "__class__"), None))
            pending.extend((part, (*path, step), group) for step, part in _steps_in(value, parts))

    def _is_new(self, value: Any, before: Any, key: Any) -> bool:
        if isinstance(before, dict) and key not in before:
            return True
        if type(value) in SCALARS:
            return value is not before[key] and (type(value), value) != (type(before[key]), before[key])
        return value is not before[key] or not (id(value) in self._entries or type(value) is tuple)

    def _differ(self, before: Any, now: Any) -> bool:
        if len(before) != len(now) or isinstance(before, set):
            return bool(len(before) != len(now) or before != now)
        if isinstance(before, dict) and not all(map(operator.is_, before, now)):
            return True
        items = now.items() if isinstance(now, dict) else enumerate(now)
        return any(self._is_new(value, before, key) for key, value in items)

    def _edit(self, holder: object, before: dict[str, Any]) -> Change:
        now = _parts_of(holder)
        news = {key: value for key, value in now.items() if self._is_new(value, before, key)}
        return _set, holder, (news, list(before.keys() - now.keys()))


def follow(roots: Mapping[str, object], path: Path) -> Any:
    value: Any = roots[path[0]]
    for step in path[1:]:
        if isinstance(step, str):
            value = type(value) if step == "__class__" else vars(value)[step]
        elif isinstance(value, dict):
            value = dict.__getitem__(value, step[0]) if isinstance(step, tuple) else list(dict.values(value))[step]
        else:
            value = value[step]
    return value


def _may_be_opened(value: Any) -> bool:
    """The standard library's objects stand for files, threads and the like."""
    if isinstance(value, (*CONTAINERS, tuple)):
        return len(value) <= _MOST_OPENED_ITEMS
    package = package_of(value)
    is_standard = package in sys.stdlib_module_names and package not in _OPENED_IN_THE_STANDARD_LIBRARY
    return not is_standard and not isinstance(value, (Tensor, np.ndarray, *GENERATORS))


def _parts_of(value: Any) -> Any:
    """A shallow copy. None if it has none that can be seen."""
    if isinstance(value, dict):
        return dict(dict.items(value)) if type(value) is dict else dict(value.items())
    if isinstance(value, (*CONTAINERS, tuple)):
        return set(value) if isinstance(value, set) else tuple(value) if isinstance(value, tuple) else list(value)
    with suppress(Exception):
        attributes = dict(object.__getattribute__(value, "__dict__"))
        if package_of(value) == "pandas":
            attributes.pop("_cache", None)  # Mere reading fills it, with tables that cannot be pickled.
        return attributes
    return None


def _steps_in(value: Any, parts: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict) and parts is not None:
        return (((key,) if type(key) in SCALARS else index, part) for index, (key, part) in enumerate(parts.items()))
    return iter(
        parts.items() if isinstance(parts, dict) else enumerate(parts if isinstance(parts, list | tuple) else ())
    )


class _Signer(pickle.Pickler):
    path_of: Callable[[object], Path | None] | None = None
    _digested = 0

    def reducer_override(self, item: Any) -> Any:
        if self.path_of and item is not str and (path := self.path_of(item)):
            return str, (repr(path),)
        if isinstance(item, Tensor | np.ndarray):
            self._digested += 1
            if self._digested > _MOST_DIGESTED_ITEMS:
                raise OverflowError
            return str, (_digest_of(item),)
        is_named = isinstance(item, type | FunctionType) and item is not str
        return (str, (item.__qualname__,)) if is_named else NotImplemented


class _Checksum:
    """A file that takes only so much."""

    def __init__(self) -> None:
        self.sum, self._room = xxhash.xxh3_128(), _MOST_PICKLED_BYTES

    def write(self, data: Any) -> None:
        self.sum.update(data)
        self._room -= len(data)
        if self._room < 0:
            raise OverflowError


def _signature(value: Any, path_of: Callable[[object], Path | None] | None = None) -> str:
    """Past the beginning of a long container only its items' identities count, and of a huge array a sample."""
    checksum = _Checksum()
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        signer = _Signer(checksum, protocol=4)
        signer.path_of = path_of
        signer.dump(value)
    if isinstance(value, CONTAINERS) and path_of is None:
        items = value.values() if isinstance(value, dict) else value
        checksum.sum.update(np.fromiter(map(id, items), np.uint64).data)
    return checksum.sum.hexdigest()


def _digest_of(value: Any) -> str:
    if isinstance(value, np.memmap):
        return ""  # Its file has whatever was written.
    if isinstance(value := local_of(value), Tensor):
        is_whole = value.layout != torch.strided or value.nbytes <= _MOST_DIGESTED_BYTES
        part = value if is_whole else value.take(torch.tensor(_sample(value.numel()), device=value.device))
        return f"{version_of(value)} {digest([part])}"
    sample = value if value.nbytes <= _MOST_DIGESTED_BYTES else value.flat[_sample(value.size)]
    return xxhash.xxh3_128_hexdigest(sample.tobytes() if value.dtype.hasobject else array_data(sample))


def _sample(size: int) -> np.ndarray:
    return np.linspace(0, size - 1, _SAMPLED_ITEMS).astype(np.int64)


def _in_place(value: Any) -> Change | None:
    """The news are another object than the value, which would only be referred to."""
    if isinstance(value, Tensor):
        return _copy_tensor, value, value.detach()
    if isinstance(value, np.ndarray):
        return np.copyto, value, value.view()
    if isinstance(value, GENERATORS):
        return _set_state, value, generator_state(value)
    return (_fill, value, _parts_of(value)) if isinstance(value, CONTAINERS) else None


def _copy_tensor(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if (tensor.shape, tensor.dtype, tensor.layout) == (values.shape, values.dtype, torch.strided):
            tensor.data.copy_(values)
        else:
            tensor.data = values


def _set_state(generator: Any, state: tuple[str, Any]) -> None:
    with_state(generator, *state)


def _fill(container: Any, parts: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(parts)


def _set(holder: object, edit: tuple[dict[str, Any], list[str]]) -> None:
    vars(holder).update(edit[0])
    for key in edit[1]:
        vars(holder).pop(key, None)
