"""The classes that a plain message can hold: how each is taken apart, and rebuilt from a stranger's parts."""

import argparse
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import NoneType, SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from omegaconf import DictConfig, ListConfig
from torch import Tensor

from lightning_ft.codec import classes, configs, raw
from lightning_ft.codec.classes import Unsendable
from lightning_ft.codec.readback import Readback

SCALARS = frozenset({NoneType, bool, int, float, str})
_MOST_CHUNK_BYTES = 2**32 - 1  # MessagePack's limit.
# Classes that travel as values: a defaultdict's factory, and the type of the hyperparameters in a checkpoint.
_TYPES = {
    cls.__name__: cls
    for cls in (bool, int, float, complex, str, bytes, list, tuple, set, dict, OrderedDict, Counter, deque)
} | {"DictConfig": DictConfig, "ListConfig": ListConfig}


class Node(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A value taken apart: what its constructor reads, what it hashes, what it only holds, and its bare bytes."""

    args: Sequence[Any] = ()
    keys: Collection[Any] = ()
    items: Collection[Any] = ()
    chunks: Sequence[memoryview] = ()
    class_name: str = ""

    @property
    def entries(self) -> dict[Any, Any]:
        return dict(zip(self.keys, self.items, strict=True))

    @property
    def data(self) -> memoryview:
        # Cast, because msgspec 0.19 gives a view the length of the whole message.
        return self.chunks[0].cast("B") if len(self.chunks) == 1 else memoryview(b"".join(self.chunks))


@dataclass(frozen=True, slots=True)
class Kind:
    """How the instances of some classes become nodes, and nodes become instances again."""

    take_apart: Callable[[Any], Node]
    rebuild: Callable[[Any, Node], Any]
    arg_types: set[type] | frozenset[type] = SCALARS
    """Others are refused, since a constructor may call an argument's own conversion, or iterate over a huge range."""
    item_step: str = "[{!r:.60}]"
    """How a program would get from the value to an item, for error messages."""
    arg_step: str = ""


def _entries(mapping: Mapping[Any, Any], *args: object) -> Node:
    return Node(args, mapping, type(mapping).values(mapping))  # An instance's attribute may hide the method.


def _bytes(data: bytes | memoryview, *args: object) -> Node:
    view = memoryview(data)
    return Node(args, chunks=[view[at : at + _MOST_CHUNK_BYTES] for at in range(0, len(view), _MOST_CHUNK_BYTES)])


def _call(cls: type, node: Node) -> object:
    return cls(*node.args)


def _dtype_name(value: Any, dtype: np.dtype) -> str:
    if not raw.is_plain_numpy_dtype(dtype):
        raise Unsendable(value, f"holds {dtype} values")
    return dtype.str


def _take_array_apart(value: np.ndarray | np.generic) -> Node:
    array = np.asarray(value)
    dtype_name = _dtype_name(value, array.dtype)
    return _bytes(raw.array_data(array), dtype_name, *array.shape)


def take_plain_tensor_apart(tensor: Tensor, readback: Readback) -> Node:
    node = _bytes(raw.tensor_data(tensor, readback), raw.tensor_type(tensor), *tensor.shape)
    node.class_name = Tensor.__name__
    return node


def _take_other_tensor_apart(tensor: Tensor) -> Node:
    if tensor.layout != torch.sparse_coo:
        raise Unsendable(tensor, "is neither dense nor sparse COO, or is quantized, nested or without data")
    return Node([tensor._indices(), tensor._values(), tensor.is_coalesced(), *tensor.shape])


def _rebuild_tensor(cls: type, node: Node) -> Tensor:
    if isinstance(node.args[0], str):
        return raw.tensor_from(node.data, *node.args)
    indices, values, coalesced, *shape = node.args
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)


def _take_type_apart(cls: type) -> Node:
    if _TYPES.get(cls.__name__) is not cls:
        raise Unsendable(cls, f"stands for the class {cls.__module__}.{cls.__qualname__} itself")
    return Node([cls.__name__])


def _take_named_tuple_apart(value: Any) -> Node:
    if classes.attributes_of(value):
        raise Unsendable(value, "has attributes besides its fields")
    return _entries(dict(zip(value._fields, tuple.__iter__(value), strict=True)))


def _rebuild_named_tuple(cls: Any, node: Node) -> tuple[Any, ...]:
    if tuple(node.entries) != tuple(cls._fields):
        raise ValueError(f"{node.class_name} has other fields here")
    return tuple.__new__(cls, node.entries.values())


# A string stands for a whole family of classes: see `classes.family_of`.
_TABLE: dict[tuple[type | str, ...], Kind] = {
    # Only the integers and strings that MessagePack cannot hold get here.
    (int,): Kind(lambda it: Node([hex(it)]), lambda cls, node: int(node.args[0], 16)),
    (str,): Kind(
        lambda it: _bytes(it.encode(errors="surrogatepass")), lambda cls, node: str(node.data, errors="surrogatepass")
    ),
    (bytes, bytearray): Kind(_bytes, lambda cls, node: cls(node.data)),
    (complex,): Kind(lambda it: Node([it.real, it.imag]), _call),
    (range, timedelta, torch.device): Kind(lambda it: Node(it.__reduce__()[1]), _call),
    (type(Path()), PurePosixPath, PureWindowsPath): Kind(lambda it: Node([str(it)]), _call),
    (slice,): Kind(lambda it: Node(items=it.__reduce__()[1]), lambda cls, node: slice(*node.items), item_step=""),
    (list, tuple): Kind(lambda it: Node(items=it), lambda cls, node: cls(node.items)),
    (set, frozenset): Kind(lambda it: Node(keys=it), lambda cls, node: cls(node.keys)),
    (deque,): Kind(lambda it: Node([it.maxlen], items=it), lambda cls, node: deque(node.items, *node.args)),
    (dict, Counter, "AttributeDict"): Kind(_entries, lambda cls, node: cls(node.entries)),
    (OrderedDict,): Kind(
        lambda it: _entries(it, vars(it)),  # A module's state_dict keeps the versions of its layers in an attribute.
        lambda cls, node: classes.with_attributes(OrderedDict(node.entries), *node.args),
        arg_types={dict},
    ),
    (defaultdict,): Kind(
        lambda it: _entries(it, it.default_factory),
        lambda cls, node: defaultdict(node.args[0], node.entries),
        arg_types={type, NoneType},
        arg_step=".default_factory",
    ),
    (argparse.Namespace, SimpleNamespace): Kind(
        lambda it: _entries(vars(it)), lambda cls, node: classes.with_attributes(cls(), node.entries), item_step=".{}"
    ),
    (DictConfig, ListConfig): Kind(
        lambda it: Node([configs.plain_values(it)]), lambda cls, node: cls(configs.inert(*node.args)), {dict, list}
    ),
    (type,): Kind(_take_type_apart, lambda cls, node: _TYPES[node.args[0]]),
    (np.ndarray,): Kind(_take_array_apart, lambda cls, node: raw.array_from(node.data, *node.args)),
    (np.generic,): Kind(_take_array_apart, lambda cls, node: raw.array_from(node.data, *node.args)[()]),
    (np.dtype,): Kind(lambda it: Node([_dtype_name(it, it)]), lambda cls, node: raw.numpy_dtype_from(*node.args)),
    (Tensor,): Kind(_take_other_tensor_apart, _rebuild_tensor, {str, int, bool, Tensor}),
    (torch.nn.Parameter,): Kind(lambda it: Node([it.data, it.requires_grad]), _call, {Tensor, bool}),
    (torch.dtype,): Kind(lambda it: Node([str(it)]), lambda cls, node: raw.DTYPES[node.args[0]]),
    (torch.Size,): Kind(lambda it: Node(it), lambda cls, node: torch.Size(node.args)),
    ("enum",): Kind(lambda it: Node([classes.enum_key(it)]), lambda cls, node: classes.enum_member(cls, *node.args)),
    ("dataclass",): Kind(
        lambda it: _entries(classes.attributes_of(it)),
        lambda cls, node: classes.with_attributes(object.__new__(cls), node.entries),
        item_step=".{}",
    ),
    ("str subclass",): Kind(
        lambda it: _entries(classes.attributes_of(it), str.__str__(it)),
        lambda cls, node: classes.with_attributes(str.__new__(cls, *node.args), node.entries),
        item_step=".{}",
    ),
    ("namedtuple",): Kind(_take_named_tuple_apart, _rebuild_named_tuple, item_step=".{}"),
}
_KINDS = {member: kind for members, kind in _TABLE.items() for member in members}
BY_CLASS = {cls: (cls.__name__, kind) for cls, kind in _KINDS.items() if isinstance(cls, type)}
BY_CLASS[np.dtype] = "numpy dtype", _KINDS[np.dtype]  # torch's has the same name.
BY_NAME = {name: (cls, kind) for cls, (name, kind) in BY_CLASS.items()}


def by_family(value: object) -> tuple[str, Kind]:
    """For a value whose own class is not in the table: the name that it travels under, and its kind."""
    for base in (np.generic, np.dtype, type):
        if isinstance(value, base):
            return BY_CLASS[base]
    cls: type = type(value)
    if (family := classes.family_of(cls)) is None:
        raise Unsendable(value)
    if not classes.is_findable(cls):
        raise Unsendable(value, "is not defined at the top level of a module")
    return classes.name_of(cls), _KINDS[family]


def find(name: str) -> tuple[type, Kind]:
    """The program's own class of that name, and its kind."""
    cls = classes.find(name)
    if (family := classes.family_of(cls)) is None:
        raise TypeError(f"{name} is not plain data")
    return cls, _KINDS[family]
