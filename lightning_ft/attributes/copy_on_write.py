"""Keeps the values of weights that hooks may write to, without a copy of those that they leave alone."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lightning_ft.attributes.undo import remember_tensor
from lightning_ft.attributes.walk import version_of
from lightning_ft.codec import is_plain_tensor
from lightning_ft.codec.readback import Readback
from lightning_ft.codec.shards import local_of

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_MAY_WRITE = frozenset({"__setitem__", "numpy", "__array__", "__dlpack__", *(f"__i{name}__" for name in _OPERATORS)})


class CopyOnWrite:
    """Copies a weight to the host just before the first write to it that is made under `WatchForWrites`."""

    live: ClassVar[WeakSet["CopyOnWrite"]] = WeakSet()

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._restores: list[Callable[[], None]] = []
        self._readback = Readback()
        self._uncopied: defaultdict[int, list[tuple[Tensor, Tensor, int]]] = defaultdict(list)
        for weight in weights:
            if is_plain_tensor(local := local_of(weight)):
                self._uncopied[_address(local)].append((weight, local.data, version_of(weight)))
            else:
                self._restores.append(remember_tensor(weight, self._readback))
        self.live.add(self)

    def before_write(self, address: int) -> None:
        self._restores += [remember_tensor(w, self._readback, data) for w, data, _ in self._uncopied.pop(address, ())]

    def undo(self) -> bool:
        """Returns false if a write has gone unseen, and so stays."""
        uncopied = list(itertools.chain(*self._uncopied.values()))
        for weight, data, _ in uncopied:
            if is_plain_tensor(weight) and weight.data_ptr() != data.data_ptr():
                weight.data = data
        for restore in self._restores:
            restore()
        return all(version_of(weight) == version for weight, _, version in uncopied)


class WatchForWrites(TorchFunctionMode):
    """It sees writes through `.data` and through views too, which share the weight's storage."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            for target in filter(is_plain_tensor, map(local_of, _targets(func, args, kwargs))):
                for copies in list(CopyOnWrite.live):
                    copies.before_write(_address(target))
        return func(*args, **kwargs)


def _targets(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    name = getattr(func, "__name__", "").partition(".")[0]
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return tree_leaves((args, kwargs))
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_in_place or name in _MAY_WRITE or kwargs.get("inplace"):
        return tree_leaves([*args, *kwargs.values()][:1])
    return tree_leaves(kwargs["out"]) if "out" in kwargs else []


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Within torch.func's transforms, a tensor has no storage.
        return 0
