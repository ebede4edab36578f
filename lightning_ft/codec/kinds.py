"""The types that a plain message can hold: how each is taken apart, and rebuilt from a stranger's parts."""

import argparse
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig
from torch import Tensor

from lightning_ft.codec import classes, configs, raw

# By name, since nothing down here imports Lightning.
_ATTRIBUTE_DICT = "lightning.fabric.utilities.data:AttributeDict"
# Classes that travel as values: a defaultdict's factory, and the type of the hyperparameters in a checkpoint.
_TYPES = {
    cls.__name__: cls
    for cls in (bool, int, float, complex, str, bytes, list, tuple, set, dict, OrderedDict, Counter, deque)
} | {"DictConfig": DictConfig, "ListConfig": ListConfig}


class Unsendable(Exception):
    def __init__(self, value: object, flaw: str = "") -> None:
        cls = type(value)
        super().__init__(f"a {cls.__module__}.{cls.__qualname__}".replace("builtins.", "") + (flaw and f" that {flaw}"))
        self.steps: list[str] = []
        """The way to the value, innermost first."""


@dataclass(slots=True)
class Bulk:
    """A part that is bare bytes. `rebuild` gets it as a memoryview."""

    data: memoryview


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    take_apart: Callable[[Any], Sequence[Any]]
    rebuild: Callable[[list[Any]], Any]
    step_to: Callable[[Sequence[Any], int], str] = lambda parts, index: ""
    """How a program would get from the value to one of its parts, for error messages."""
    has_bulk: bool = False


def kind_of(value: Any) -> Kind:
    cls: type = type(value)
    if kind := _BY_TYPE.get(cls):
        return kind
    if cls is Tensor and raw.is_plain_tensor(value):
        return TENSOR
    if cls is Tensor and value.layout == torch.sparse_coo:
        return BY_NAME["sparse"]
    if cls is Tensor:
        raise Unsendable(value, "is neither dense nor sparse COO, or is quantized, nested or without data")
    if isinstance(value, np.generic):
        return BY_NAME["numpy scalar"]
    if isinstance(value, np.dtype):
        return BY_NAME["numpy dtype"]
    if isinstance(value, type):
        return BY_NAME["type"]
    if classes.name_of(cls) == _ATTRIBUTE_DICT:
        return BY_NAME["AttributeDict"]
    if (family := classes.family_of(cls)) is None:
        raise Unsendable(value)
    if not classes.is_findable(cls):
        raise Unsendable(value, "is not defined at the top level of a module")
    return BY_NAME[family]


def _item(skipped: int = 0) -> Callable[[Sequence[Any], int], str]:
    return lambda parts, index: f"[{index - skipped}]" if index >= skipped else ""


def _entry(skipped: int = 0, spelling: str = "[{!r:.60}]") -> Callable[[Sequence[Any], int], str]:
    def step_to(parts: Sequence[Any], index: int) -> str:
        if index < skipped:
            return ""
        return spelling.format(parts[index - 1]) if (index - skipped) % 2 else ".keys()"

    return step_to


def _field(skipped: int = 0) -> Callable[[Sequence[Any], int], str]:
    return _entry(skipped, ".{}")


def _keys(keys: Iterable[Any]) -> list[Any]:
    keys = list(keys)
    for key in keys:
        if type(key) is not str and classes.runs_code_as_key(key):
            raise Unsendable(key, "is used as a key and has, or holds something with, its own __hash__ or __eq__")
    return keys


def _flat(mapping: Mapping[Any, Any]) -> list[Any]:
    _keys(mapping)
    return list(chain.from_iterable(mapping.items()))


def _dict(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(_keys(parts[::2]), parts[1::2], strict=True))


def _exactly(cls: type, parts: Sequence[Any]) -> Sequence[Any]:
    """Keeps a builtin from calling a part's own conversion, or from iterating over an endless range."""
    if any(type(part) is not cls for part in parts):
        raise TypeError(f"expected only parts of type {cls.__name__}")
    return parts


def _bulk(parts: list[Any]) -> memoryview:
    (data,) = _exactly(memoryview, parts)
    return data


def _array_parts(parts: list[Any]) -> tuple[Any, ...]:
    return (*_exactly(str, parts[:1]), _bulk(parts[1:2]), *parts[2:])


def _take_int_apart(number: int) -> list[Bulk]:
    return [Bulk(memoryview(number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)))]


def _take_numpy_dtype_apart(dtype: np.dtype, owner: object = None) -> list[str]:
    if not raw.is_plain_numpy_dtype(dtype):
        raise Unsendable(dtype if owner is None else owner, f"holds {dtype} values")
    return [dtype.str]


def _take_array_apart(value: np.ndarray | np.generic) -> list[Any]:
    array = np.asarray(value)
    return [*_take_numpy_dtype_apart(array.dtype, value), Bulk(raw.array_data(array)), *array.shape]


def _take_type_apart(cls: type) -> list[str]:
    if _TYPES.get(cls.__name__) is not cls:
        raise Unsendable(cls, f"stands for the class {cls.__module__}.{cls.__qualname__} itself")
    return [cls.__name__]


def _take_enum_apart(member: enum.Enum) -> list[Any]:
    cls = type(member)
    if member._name_ in cls.__members__:
        return [classes.name_of(cls), member._name_]
    if not classes.has_stock_flags(cls):
        raise Unsendable(member, "is not one of its class's named members")
    return [classes.name_of(cls), member._value_]


def _take_config_apart(config: DictConfig | ListConfig) -> list[Any]:
    try:
        values = configs.values_of(config)
    except RecursionError:
        raise Unsendable(config, "contains itself") from None
    if not configs.holds_only_plain_values(values):
        raise Unsendable(config, "holds objects")
    return [values]


def _take_object_apart(instance: object) -> list[Any]:
    return [classes.name_of(type(instance)), *_flat(classes.attributes_of(instance))]


def _rebuild_dataclass(parts: list[Any]) -> object:
    cls = classes.find_in("dataclass", *_exactly(str, parts[:1]))
    return classes.with_attributes(object.__new__(cls), _dict(parts[1:]))


def _take_named_tuple_apart(value: Any) -> list[Any]:
    if classes.attributes_of(value):
        raise Unsendable(value, "has attributes besides its fields")
    return [classes.name_of(type(value)), *chain.from_iterable(zip(value._fields, tuple.__iter__(value), strict=True))]


def _rebuild_named_tuple(parts: list[Any]) -> tuple[Any, ...]:
    cls, fields = classes.find_in("namedtuple", *_exactly(str, parts[:1])), _dict(parts[1:])
    if tuple(_exactly(str, list(fields))) != tuple(cls._fields):
        raise ValueError(f"{parts[0]} has other fields here")
    return tuple.__new__(cls, fields.values())


def _rebuild_str_subclass(parts: list[Any]) -> str:
    text, name = _exactly(str, parts[:2])
    return classes.with_attributes(str.__new__(classes.find_in("str subclass", name), text), _dict(parts[2:]))


def _rebuild_ordered_dict(parts: list[Any]) -> OrderedDict[Any, Any]:
    # A module's state_dict keeps the versions of its layers in an attribute.
    return classes.with_attributes(OrderedDict(_dict(parts[1:])), *_exactly(dict, parts[:1]))


def _rebuild_deque(parts: list[Any]) -> deque[Any]:
    return deque(parts[1:], None if parts[0] is None else _exactly(int, parts[:1])[0])


def _rebuild_sparse(parts: list[Any]) -> Tensor:
    indices, values = _exactly(Tensor, parts[:2])
    (coalesced,) = _exactly(bool, parts[2:3])
    shape = list(_exactly(int, parts[3:]))
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)


def _path_kind(name: str, cls: type) -> Kind:
    return Kind(name, lambda path: [str(path)], lambda parts: cls(*_exactly(str, parts)))


def _namespace_kind(name: str, cls: type) -> Kind:
    return Kind(name, lambda it: _flat(vars(it)), lambda parts: classes.with_attributes(cls(), _dict(parts)), _field())


def _bytes_kind(cls: type) -> Kind:
    return Kind(cls.__name__, lambda it: [Bulk(memoryview(it))], lambda parts: cls(_bulk(parts)), has_bulk=True)


TENSOR = Kind(
    "tensor",
    lambda tensor: [raw.tensor_type(tensor), Bulk(raw.tensor_data(tensor)), *tensor.shape],
    lambda parts: raw.tensor_from(*_array_parts(parts)),
    has_bulk=True,
)
_CONFIG = Kind("config", _take_config_apart, lambda parts: configs.config_from(*parts))

_BY_TYPE: dict[type, Kind] = {
    # Only the integers and strings that MessagePack cannot hold get here.
    int: Kind("int", _take_int_apart, lambda p: int.from_bytes(_bulk(p), "little", signed=True), has_bulk=True),
    str: Kind(
        "str",
        lambda text: [Bulk(memoryview(text.encode(errors="surrogatepass")))],
        lambda parts: str(_bulk(parts), "utf-8", "surrogatepass"),
        has_bulk=True,
    ),
    bytes: _bytes_kind(bytes),
    bytearray: _bytes_kind(bytearray),
    complex: Kind("complex", lambda it: [it.real, it.imag], lambda parts: complex(*_exactly(float, parts))),
    range: Kind("range", lambda it: [it.start, it.stop, it.step], lambda parts: range(*_exactly(int, parts))),
    slice: Kind("slice", lambda it: [it.start, it.stop, it.step], lambda parts: slice(*parts)),
    timedelta: Kind(
        "timedelta", lambda it: [it.days, it.seconds, it.microseconds], lambda parts: timedelta(*_exactly(int, parts))
    ),
    list: Kind("list", lambda it: it, lambda parts: parts, _item()),
    tuple: Kind("tuple", lambda it: it, tuple, _item()),
    set: Kind("set", _keys, lambda parts: set(_keys(parts))),
    frozenset: Kind("frozenset", _keys, lambda parts: frozenset(_keys(parts))),
    deque: Kind("deque", lambda it: [it.maxlen, *it], _rebuild_deque, _item(1)),
    dict: Kind("dict", _flat, _dict, _entry()),
    OrderedDict: Kind("OrderedDict", lambda it: [vars(it), *_flat(it)], _rebuild_ordered_dict, _entry(1)),
    Counter: Kind("Counter", _flat, lambda parts: Counter(_dict(parts)), _entry()),
    defaultdict: Kind(
        "defaultdict",
        lambda it: [it.default_factory, *_flat(it)],
        lambda parts: defaultdict(None if parts[0] is None else _exactly(type, parts[:1])[0], _dict(parts[1:])),
        lambda parts, index: _entry(1)(parts, index) or ".default_factory",
    ),
    type(Path()): _path_kind("Path", Path),
    PurePosixPath: _path_kind("PurePosixPath", PurePosixPath),
    PureWindowsPath: _path_kind("PureWindowsPath", PureWindowsPath),
    argparse.Namespace: _namespace_kind("Namespace", argparse.Namespace),
    SimpleNamespace: _namespace_kind("SimpleNamespace", SimpleNamespace),
    DictConfig: _CONFIG,
    ListConfig: _CONFIG,
    np.ndarray: Kind("array", _take_array_apart, lambda parts: raw.array_from(*_array_parts(parts)), has_bulk=True),
    torch.nn.Parameter: Kind(
        "Parameter",
        lambda it: [it.data, it.requires_grad],
        lambda parts: torch.nn.Parameter(*_exactly(Tensor, parts[:1]), *_exactly(bool, parts[1:])),
    ),
    torch.dtype: Kind("dtype", lambda it: [str(it)], lambda parts: raw.DTYPES[_exactly(str, parts)[0]]),
    torch.device: Kind("device", lambda it: [str(it)], lambda parts: torch.device(*_exactly(str, parts))),
    torch.Size: Kind("Size", list, lambda parts: torch.Size(_exactly(int, parts))),
}

BY_NAME = {
    kind.name: kind
    for kind in (
        *_BY_TYPE.values(),
        TENSOR,
        Kind("sparse", lambda it: [it._indices(), it._values(), it.is_coalesced(), *it.shape], _rebuild_sparse),
        Kind("numpy scalar", _take_array_apart, lambda parts: raw.array_from(*_array_parts(parts))[()], has_bulk=True),
        Kind("numpy dtype", _take_numpy_dtype_apart, lambda parts: raw.numpy_dtype_from(*_exactly(str, parts))),
        Kind("type", _take_type_apart, lambda parts: _TYPES[_exactly(str, parts)[0]]),
        Kind("AttributeDict", _flat, lambda parts: classes.find(_ATTRIBUTE_DICT)(_dict(parts)), _entry()),
        Kind("enum", _take_enum_apart, lambda parts: classes.enum_member(*_exactly(str, parts[:1]), *parts[1:])),
        Kind("dataclass", _take_object_apart, _rebuild_dataclass, _field(1)),
        Kind("namedtuple", _take_named_tuple_apart, _rebuild_named_tuple, _field(1)),
        Kind("str subclass", lambda it: [str.__str__(it), *_take_object_apart(it)], _rebuild_str_subclass, _field(2)),
    )
}
