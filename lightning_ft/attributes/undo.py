"""Takes back what hooks did to the user's objects, so that the hooks can run again."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_ft.attributes.walk import FRAMEWORK, is_installed, package_of
from lightning_ft.codec.readback import Readback
from lightning_ft.codec.shards import local_of

_DEEPEST_NESTING = 4


class Undo:
    """Remembers attributes, containers, arrays and tensors: of the owners, their layers and their own helper objects.

    Unlike a `Tracker`, it keeps the very objects, and copies all of them each time.
    """

    def __init__(self, owners: Iterable[object], *, besides: Iterable[Tensor] = (), recurs: bool = False) -> None:
        """`recurs`: one is made in each step."""
        self._readback = Readback(recurs=recurs)
        self._steps: list[Callable[[], None]] = []
        self._seen = set(map(id, besides))
        self._packages: set[str] = set()
        for owner in owners:
            self._packages.add(package_of(owner))
            self._remember(owner if isinstance(owner, dict) else vars(owner), 0)

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def _remember(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEEPEST_NESTING:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not (value.is_meta or value.is_nested):
                self._steps.append(remember_tensor(value, self._readback))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._steps.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, nn.Module):
            self._remember(vars(value), 0)
        elif isinstance(value, dict | list | set | deque | tuple):
            contents = dict(value) if isinstance(value, dict) else list(value)
            if not isinstance(value, tuple):
                self._steps.append(functools.partial(refill, value, contents))
            for item in contents.values() if isinstance(contents, dict) else contents:
                self._remember(item, depth + 1)
        elif hasattr(value, "__dict__") and self._is_helper(value):
            self._remember(vars(value), depth)

    def _is_helper(self, value: object) -> bool:
        """Other libraries' objects may stand for files, connections or threads, which cannot be taken back."""
        package = package_of(value)
        if isinstance(value, type | Dataset | DataLoader) or package in ("torch", *FRAMEWORK):
            return False
        return package in self._packages or not is_installed(package)


def remember_tensor(tensor: Tensor, readback: Readback, memory: Tensor | None = None) -> Callable[[], None]:
    """Returns a function that puts the tensor's memory and values back: its own, or an earlier `.data`.

    The values are kept on the host, since a run may fill its GPUs.
    """
    tensor = local_of(tensor)
    data = tensor.data if memory is None else memory
    values = readback.start(data) if data.is_cuda else data.clone()

    def restore() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            readback.wait()
            if not torch.equal(data.to(values.device), values):
                data.copy_(values)

    return restore


def refill(container: Any, contents: dict[Any, Any] | list[Any]) -> None:
    # Only if it has changed, since some containers are read-only.
    if isinstance(contents, dict):
        if container.keys() != contents.keys() or any(container[key] is not item for key, item in contents.items()):
            container.clear()
            container.update(contents)
    elif len(container) != len(contents) or any(a is not b for a, b in zip(container, contents, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
