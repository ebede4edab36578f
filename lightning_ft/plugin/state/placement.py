"""Which tensors of a checkpoint belong on the GPU. A snapshot's all arrive on the host, and some of a peer's."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ft.attributes.walk import SCALARS
from lightning_ft.codec.containers import with_items
from lightning_ft.codec.readback import upload
from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.plugin.state.optimizer_tensors import entries

_Path = tuple[object, ...]

_KEY = "on_gpu"
_DEEPEST_NESTING = 12
_WEIGHTS = {("state_dict",), *((SECTION, key) for key in ("parameters", "gradients", "pruned", "lottery_tickets"))}
"""They are copied into tensors that are in place already."""


class Placement:
    """It knows nothing, and moves nothing, unless both the checkpoint and this replica are from GPUs."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        noted = checkpoint.get(SECTION, {}).get(_KEY) if device.type == "cuda" else None
        self._on_gpu = None if noted is None else set(noted)
        self._device = device

    @staticmethod
    def note(checkpoint: Checkpoint) -> None:
        paths = []

        def see(path: _Path, tensor: Tensor) -> Tensor:
            if tensor.is_cuda:
                paths.append(repr(path))
            return tensor

        _map(checkpoint, (), see)
        checkpoint[SECTION][_KEY] = paths

    def was_on_gpu(self, *path: object) -> bool | None:
        return None if self._on_gpu is None else repr(path) in self._on_gpu

    def restored(self, checkpoint: Checkpoint) -> Checkpoint:
        """With what hooks and callbacks may keep as it is back on the GPU."""
        moved: dict[int, Tensor] = {}

        def move(path: _Path, tensor: Tensor) -> Tensor:
            is_loaded_by_us = path[:2] == (SECTION, "buffers") or path[:3:2] == ("optimizer_states", "state")
            if tensor.is_cpu and not is_loaded_by_us and self.was_on_gpu(*path) and id(tensor) not in moved:
                moved[id(tensor)] = upload(tensor, self._device)
            return moved.get(id(tensor), tensor)

        return checkpoint if self._on_gpu is None else _map(checkpoint, (), move)

    def restore_optimizers(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Torch has put their states beside the parameters, and left the counters where it found them."""
        for path, _, _, state, key in entries(trainer, checkpoint) if self._on_gpu is not None else ():
            state[key] = state[key].to(self._device if self.was_on_gpu(*path) else "cpu")


def _map(value: Any, path: _Path, change: Callable[[_Path, Tensor], Tensor]) -> Any:
    """Copies only the containers in which something changes."""
    if isinstance(value, Tensor):
        return change(path, value)
    if not isinstance(value, dict | list | tuple | deque) or path in _WEIGHTS or len(path) > _DEEPEST_NESTING:
        return value
    changes = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in SCALARS and (new := _map(item, (*path, key), change)) is not item:
            changes[key] = new
    return with_items(value, changes)
