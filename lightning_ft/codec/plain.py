"""Messages as plain data: opening one imports nothing and calls nothing that the sender chose.

A message is one MessagePack tree of scalars and `Node`s, and msgspec checks its form and depth before it is rebuilt.
Containers are nodes too, since msgspec would send a tuple or a set as a list, and hash keys before they are checked.
Nothing refers back, so a message cannot describe much more than it holds, and an object sent twice arrives as two.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from torch import Tensor

from lightning_ft.codec import kinds
from lightning_ft.codec.classes import UnknownClass, Unsendable, inert_keys
from lightning_ft.codec.kinds import SCALARS, Node
from lightning_ft.codec.raw import ON_GPU, SetAside, is_plain_tensor
from lightning_ft.codec.readback import Readback
from lightning_ft.errors import ConfigurationError, FaultToleranceError

MOST_LEVELS = 100
_SURROGATE = re.compile("[\ud800-\udfff]")
_ASIDE = "aside"
_Tensors = SetAside | Readback
"""What becomes of plain tensors."""


def _tree_type() -> Any:
    # One node type for each level. A recursive type would leave the depth to the recursion limit, and in a program
    # that has raised that, a deep message would overflow the stack.
    scalar = bool | int | float | str | None
    tree: Any = scalar
    for _ in range(MOST_LEVELS):
        fields = [(name, list[tree], ()) for name in ("args", "keys", "items")]
        tree = scalar | msgspec.defstruct("Node", fields, bases=(Node,))
    return tree


_DECODER = msgspec.msgpack.Decoder(_tree_type())


def dumps(value: object, set_aside: SetAside | None, name: str) -> bytes:
    readback = Readback()
    tree = tree_of(value, readback if set_aside is None else set_aside, name)
    readback.wait()
    return msgspec.msgpack.encode(tree)


def begin_dumps(value: object, readback: Readback) -> bytes | Callable[[], bytes]:
    """If the value has tensors on a GPU, a function that gives its present bytes once `readback` has been awaited."""
    count, tree = readback.count, tree_of(value, readback, "value")
    if readback.count == count:
        return msgspec.msgpack.encode(tree)
    _copy_live_memory(tree)
    return functools.partial(msgspec.msgpack.encode, tree)


def _copy_live_memory(tree: Any) -> None:
    if isinstance(tree, Node) and not (tree.class_name == Tensor.__name__ and str(tree.args[0]).endswith(ON_GPU)):
        tree.chunks = [memoryview(bytes(chunk)) for chunk in tree.chunks]
        for part in (*tree.args, *tree.keys, *tree.items):
            _copy_live_memory(part)


def tree_of(value: object, tensors: _Tensors, name: str) -> object:
    try:
        return _trees([value], tensors, 0, "")[0]
    except Unsendable as error:
        steps = [step for step in reversed(error.steps) if step]
        place = name + "".join(steps if len(steps) <= 16 else [*steps[:16], "..."])
        raise ConfigurationError(
            f"{place} cannot be sent to the other replicas: it is {error}. Machines that share no secret exchange "
            "only plain data. Set LIGHTNING_FT_TOKEN to the same secret on every machine, and they exchange "
            "whatever can be pickled."
        ) from None


def loads(message: bytes, tensors: Sequence[Tensor]) -> Any:
    try:
        return _values([_DECODER.decode(message)], dict(enumerate(tensors)))[0]
    except UnknownClass as error:
        raise FaultToleranceError(
            f"A message from another replica was not opened: {error}. Run the same program on every machine, and "
            "import that class at its top."
        ) from None
    except Exception as error:  # The parts are a stranger's, and each library rejects wrong ones in its own way.
        raise FaultToleranceError(
            f"A message from another replica is malformed ({type(error).__name__}: {str(error)[:200]}). Something "
            "else is writing to the run's ports, or the transport corrupts data."
        ) from error


def _trees(values: Iterable[Any], tensors: _Tensors, level: int, step: str, keys: Iterable[Any] = ()) -> list:
    """`step` spells the way to one of the values for an error, from its key if there are keys, or else its index."""
    trees = []
    try:
        for value in values:
            cls = type(value)
            if cls is str:
                is_scalar = value.isascii() or not _SURROGATE.search(value)
            else:
                is_scalar = -(2**63) <= value < 2**63 if cls is int else cls in SCALARS
            trees.append(value if is_scalar else _node(value, tensors, level))
    except Unsendable as error:
        error.steps.append(step.format(list(keys)[len(trees)] if keys else len(trees)))
        raise
    return trees


def _node(value: Any, tensors: _Tensors, level: int) -> Node:
    if level >= MOST_LEVELS:
        raise Unsendable(value, f"is nested more than {MOST_LEVELS} levels deep, or contains itself")
    if type(value) is Tensor and is_plain_tensor(value):
        if isinstance(tensors, Readback):
            return kinds.take_plain_tensor_apart(value, tensors)
        return Node([tensors(value)], class_name=_ASIDE)
    name, kind = kinds.BY_CLASS.get(type(value)) or kinds.by_family(value)
    node = kind.take_apart(value)
    args = _trees(node.args, tensors, level + 1, kind.arg_step) if node.args else ()
    keys = _trees(inert_keys(node.keys), tensors, level + 1, ".keys()" if node.items else "") if node.keys else ()
    items = _trees(node.items, tensors, level + 1, kind.item_step, node.keys) if node.items else ()
    return Node(args, keys, items, node.chunks, name)


def _values(trees: Iterable[Any], tensors: dict[int, Tensor]) -> list[Any]:
    return [tree if type(tree) in SCALARS else _value(tree, tensors) for tree in trees]


def _value(node: Node, tensors: dict[int, Tensor]) -> Any:
    if node.class_name == _ASIDE:
        return tensors[node.args[0]]
    cls, kind = kinds.BY_NAME.get(node.class_name) or kinds.find(node.class_name)
    if node.args:
        node.args = _values(node.args, tensors)
        if not kind.arg_types.issuperset(map(type, node.args)):
            raise TypeError(f"a {node.class_name} is not made of such parts")
    if node.keys:
        node.keys = inert_keys(_values(node.keys, tensors))
    if node.items:
        node.items = _values(node.items, tensors)
    return kind.rebuild(cls, node)
