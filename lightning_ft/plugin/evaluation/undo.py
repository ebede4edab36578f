"""Takes back what hooks did to the user's objects, so that the hooks can run again."""

import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_DEEPEST_NESTING = 4


class Undo:
    """Remembers attributes, containers, arrays and tensors: of the owners, their layers and their own helper objects.

    Weights are included, since a weight-averaging callback swaps them back in the very hook that is repeated.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._steps: list[Callable[[], None]] = []
        self._seen: set[int] = set()
        self._packages: set[str] = set()
        for owner in owners:
            self._packages.add(_package_of(type(owner)))
            self._remember(owner if isinstance(owner, dict) else vars(owner), 0)

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def _remember(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEEPEST_NESTING:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not value.is_meta:
                self._steps.append(functools.partial(_restore_tensor, value, value.data, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._steps.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, nn.Module):
            self._remember(vars(value), 0)
        elif isinstance(value, dict | list | set | deque | tuple):
            contents = dict(value) if isinstance(value, dict) else list(value)
            if not isinstance(value, tuple):
                self._steps.append(functools.partial(_refill, value, contents))
            for item in contents.values() if isinstance(contents, dict) else contents:
                self._remember(item, depth + 1)
        elif hasattr(value, "__dict__") and self._is_helper(value):
            self._remember(vars(value), depth)

    def _is_helper(self, value: object) -> bool:
        """Other libraries' objects may stand for files, connections or threads, which cannot be taken back."""
        package = _package_of(type(value))
        if isinstance(value, type | Dataset | DataLoader) or package in ("torch", "lightning", "lightning_ft"):
            return False
        return package in self._packages or not _is_installed(package)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (not file or file.startswith(sysconfig.get_path("purelib")) or "-packages" in file)


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.data_ptr() != data.data_ptr():
            tensor.data = data
        if not torch.equal(data, values):
            data.copy_(values)


def _refill(container: Any, contents: dict[Any, Any] | list[Any]) -> None:
    # Only if it has changed, since some containers are read-only.
    if isinstance(contents, dict):
        if container.keys() != contents.keys() or any(container[key] is not item for key, item in contents.items()):
            container.clear()
            container.update(contents)
    elif len(container) != len(contents) or any(a is not b for a, b in zip(container, contents, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
