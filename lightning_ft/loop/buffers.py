"""Buffers follow shard 0, as under DDP: each shard starts from the step's values, and shard 0's changes stay."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

Changes = dict[str, Tensor | None]


def set_buffers(module: nn.Module, values: Mapping[str, Tensor | None]) -> None:
    for name, value in values.items():
        path, _, attribute = name.rpartition(".")
        _set_buffer(module.get_submodule(path), attribute, value)


class StepBuffers:
    """The buffers as they were when a step began."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._saved = {
            name: (owner, attribute, None if buffer is None else buffer.detach().clone())
            for name, owner, attribute, buffer in self._current()
        }

    def changes(self) -> Changes:
        # By value, since BatchNorm's kernels update their statistics without raising the tensors' versions.
        return {
            name: None if buffer is None else buffer.detach().clone()
            for name, _, _, buffer in self._current()
            if name not in self._saved or not _same(buffer, self._saved[name][2])
        }

    def rewind(self, changes: Mapping[str, Tensor | None]) -> None:
        for name, (owner, attribute, saved) in self._saved.items():
            if name not in changes:
                _set_buffer(owner, attribute, saved)
        set_buffers(self._module, changes)

    def _current(self) -> list[tuple[str, nn.Module, str, Tensor | None]]:
        return [
            (f"{path}.{attribute}" if path else attribute, owner, attribute, buffer)
            for path, owner in self._module.named_modules()
            for attribute, buffer in owner._buffers.items()
        ]


def _set_buffer(owner: nn.Module, attribute: str, value: Tensor | None) -> None:
    buffer = owner._buffers.get(attribute)
    if _same(buffer, value):
        return
    if buffer is None or value is None or not _alike(buffer, value) or buffer.requires_grad:
        owner._buffers[attribute] = None if value is None else value.clone()
    else:
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.copy_(value)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.layout == b.layout == torch.strided


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a.to_dense(), b.to_dense()) if a.is_sparse else _alike(a, b) and torch.equal(a, b)
