"""Finds the attributes of a program's objects, under names that are the same in every process."""

import functools
import itertools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from lightning_ft.attributes.records import GENERATORS, MOST_BYTES
from lightning_ft.codec.shards import is_sharded

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_DEEPEST_NESTING = 8
"""Of helper objects and containers, counted from the last layer."""
_MOST_OPENED_ITEMS = 1000
_MOST_BULK_ITEMS = 5000
_MOST_SAMPLED_ITEMS = 16
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_NEVER_OPENED = (type, ModuleType, FunctionType, MethodType, Dataset, DataLoader, Optimizer)
FRAMEWORK = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_ft")


class Cell(NamedTuple):
    """One place that holds a value: an object's attribute, or an item of a container."""

    name: str
    holder: Any
    """The object's `vars`, or the container."""
    key: Any
    value: Any
    is_opened: bool = False
    """Whether the value's own parts are cells too."""
    is_weight: bool = False
    """Whether it is one of many tensors: of a layer that is not part of the model, or of a bulky container."""
    owner: str = ""
    """For a dataset's number, the class that it is an attribute of."""


class Walk:
    """One pass over some objects, their layers, and their helper objects."""

    def __init__(
        self,
        model: nn.Module,
        ignores: Callable[[Any], Collection[str] | None],
        enters_bulk: Callable[[str], bool] = lambda name: True,
    ) -> None:
        """`ignores` gives the attributes of an object that are not the program's own; None stands for all."""
        self.holders: dict[str, Any] = {}
        """The `vars` of each object, by its name."""
        self._ignores = ignores
        self._enters_bulk = enters_bulk
        self._model = model
        self._own = {id(part): name for name, part in model.named_modules(prefix="self")}
        self._seen: set[int] = set()
        self._packages: set[str] = set()

    def cells(self, owners: Mapping[str, object], skips: Callable[[str, nn.Module], bool]) -> Iterator[Cell]:
        """Those of the model, without the layers that it `skips`, and then those of the other `owners`."""
        self._seen.update(self._own, map(id, owners.values()))
        parts = ((self._own[id(part)], part) for part in self._model.modules())
        for name, owner in (*((name, part) for name, part in parts if not skips(name, part)), *owners.items()):
            self._packages.add(package_of(owner))
            yield from self._attributes(name, owner, 0)

    def _attributes(self, name: str, owner: Any, depth: int) -> Iterator[Cell]:
        holder, ignored = vars(owner), self._ignores(owner)
        if ignored is None:
            return
        self.holders[name] = holder
        is_layer = isinstance(owner, nn.Module)
        for key, value in list(holder.items()):
            if not (key in ignored or (is_layer and (key in _MODULE_INTERNALS or _is_derived(owner, key)))):
                yield from self._cell(f"{name}.{key}", holder, key, value, depth)
        if is_layer and id(owner) not in self._own:
            for tensors in (owner._parameters, owner._buffers):
                yield from (
                    Cell(f"{name}.{k}", tensors, k, t, is_weight=True) for k, t in tensors.items() if t is not None
                )
            for key, child in owner._modules.items():
                yield from self._cell(f"{name}.{key}", owner._modules, key, child, 0)
        elif is_layer:
            for key, child in owner._modules.items():
                yield Cell(f"{name}.{key}", owner._modules, key, child, is_opened=True)

    def _cell(self, name: str, holder: Any, key: Any, value: Any, depth: int, in_bulk: bool = False) -> Iterator[Cell]:
        if type(value) in SCALARS:
            yield Cell(name, holder, key, value)
            return
        if isinstance(value, nn.Parameter) and id(value) in self._parameters:
            return
        if in_bulk and isinstance(value, Tensor | np.ndarray):
            yield Cell(name, holder, key, value, is_weight=True)
            return
        is_container = isinstance(value, list | tuple | dict | deque)
        in_bulk = is_container and _bytes_in(value) > (0 if in_bulk else MOST_BYTES)
        opens = in_bulk or _has_parts(value) if is_container else self._is_helper(value)
        yield Cell(name, holder, key, value, opens)
        if in_bulk and not self._enters_bulk(name):
            return
        if opens and id(value) not in self._seen and depth < _DEEPEST_NESTING:
            self._seen.add(id(value))
            if not is_container:
                yield from self._attributes(name, value, depth + 1)
            for index, item in _items(value) if is_container else ():
                yield from self._cell(f"{name}[{index!r}]", value, index, item, depth + 1, in_bulk)

    @functools.cached_property
    def _parameters(self) -> set[int]:
        return set(map(id, self._model.parameters()))

    def _is_helper(self, value: object) -> bool:
        """Other libraries' objects may stand for files, connections or threads, unless they hold numbers."""
        if isinstance(value, nn.Module | LRScheduler):
            return True
        if not _may_be_opened(value):
            return False
        package = package_of(value)
        return (package in self._packages and package != "torch") or not is_installed(package) or _holds_numbers(value)


def settings_in(name: str, value: Any, seen: set[int], deepest: int = _DEEPEST_NESTING) -> Iterator[Cell]:
    """The generators, numbers and flags of a dataset or a transform, whose other attributes are data or caches."""
    is_container = isinstance(value, list | tuple | dict)
    if id(value) in seen or deepest < 0 or not (is_container or _has_attributes(value)):
        return
    seen.add(id(value))
    holder = value if is_container else vars(value)
    for key, item in _items(holder) if len(holder) <= _MOST_OPENED_ITEMS // 10 else ():
        place = f"{name}[{key!r}]" if is_container else f"{name}.{key}"
        if isinstance(item, GENERATORS):
            yield from () if _is_global(item) else (Cell(place, holder, key, item),)
        elif type(item) not in SCALARS:
            yield from settings_in(place, item, seen, deepest - 1)
        elif not is_container and type(item) in (int, float, bool):
            yield Cell(place, holder, key, item, owner=type(value).__qualname__)


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def comes_from(value: object, packages: Collection[str]) -> bool:
    """Whether its class, or any base of that, is one of theirs."""
    return any(str(base.__module__).partition(".")[0] in packages for base in type(value).__mro__)


def version_of(value: object) -> int:
    """It rises when torch writes to a tensor in place. Inference tensors have none, and give 0 like any other value."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


@functools.cache
def is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (not file or file.startswith(sysconfig.get_path("purelib")) or "-packages" in file)


def _is_global(generator: object) -> bool:
    """Those are seeded before each batch."""
    return any(generator is each for each in (torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"]))


def _is_derived(layer: nn.Module, key: str) -> bool:
    """Spectral norm, weight norm and pruning compute a weight anew before each forward pass.

    `fully_shard` and `torch.compile` keep notes that differ from process to process.
    """
    if key.startswith(("__composable_api", "_torchdynamo")):
        return True
    return f"{key}_orig" in layer._parameters or f"{key}_g" in layer._parameters


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return [(key, item) for key, item in container.items() if type(key) in SCALARS]
    return list(enumerate(container))


def _has_attributes(value: object) -> bool:
    is_code = isinstance(value, type | ModuleType | FunctionType | MethodType | Tensor)
    return not is_code and isinstance(getattr(value, "__dict__", None), dict) and package_of(value) not in FRAMEWORK


def _may_be_opened(value: object) -> bool:
    is_leaf = isinstance(value, (*_NEVER_OPENED, *GENERATORS)) or package_of(value) in sys.stdlib_module_names
    return not is_leaf and _has_attributes(value) and not type(value).__module__.startswith("torch.distributed.")


def _bytes_in(value: Any, depth: int = 0) -> int:
    """Of the tensors and arrays in it."""
    if is_sharded(value):
        return MOST_BYTES + 1  # as in `is_large`
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes if getattr(value, "layout", torch.strided) == torch.strided else 0
    if not isinstance(value, list | tuple | dict | deque) or not 0 < len(value) <= _MOST_BULK_ITEMS or depth > 3:
        return 0
    items = value.values() if isinstance(value, dict) else value
    # A vocabulary or a list of samples would be gone through in each step.
    if len(value) > _MOST_SAMPLED_ITEMS and not any(
        _bytes_in(item, depth + 1) for item in itertools.islice(items, _MOST_SAMPLED_ITEMS)
    ):
        return 0
    return sum(_bytes_in(item, depth + 1) for item in items)


def _has_parts(container: Any, depth: int = 0) -> bool:
    """Whether it holds something that a record of the whole could not."""
    if len(container) > _MOST_OPENED_ITEMS or depth > 2:
        return False
    items = container.values() if isinstance(container, dict) else container
    if (
        isinstance(container, list | deque)
        and len(container) > 2
        and type(container[0]) is type(container[-1]) is Tensor
    ):
        return False
    return any(
        _has_parts(item, depth + 1)
        if isinstance(item, list | tuple | dict)
        else isinstance(item, (nn.Parameter, *GENERATORS)) or _is_object(item)
        for item in items
        if type(item) not in SCALARS
    )


def _is_object(value: object) -> bool:
    return _may_be_opened(value) and not hasattr(value, "__dataclass_fields__")


def _holds_numbers(value: object, depth: int = 0) -> bool:
    if isinstance(value, (Tensor, *GENERATORS)):
        return True
    if depth > 3:
        return False
    if isinstance(value, list | tuple):
        return any(_holds_numbers(item, depth + 1) for item in value[:16])
    is_ours = _may_be_opened(value)
    return is_ours and any(type(v) not in SCALARS and _holds_numbers(v, depth + 1) for v in vars(value).values())
