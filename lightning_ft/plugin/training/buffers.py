"""Buffers follow shard 0, as under DDP: each shard starts from the step's values, and shard 0's changes stay."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_ft.attributes.walk import version_of

Changes = dict[str, Tensor | None]


def set_buffers(module: nn.Module, values: Mapping[str, Tensor | None]) -> None:
    for name, value in values.items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        if value is not None:
            # A snapshot's values are on the CPU.
            buffer = owner._buffers.get(attribute)
            value = value.to(getattr(module, "device", value.device) if buffer is None else buffer.device)
        _set_buffer(owner, attribute, value)


class StepBuffers:
    """The buffers as they were when a step began, and what hooks did to them between its batches."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._saved = {name: (owner, attribute, _copy(buffer)) for name, owner, attribute, buffer in self._current()}
        self._marks: dict[str, tuple[Tensor | None, int]] | None = None
        self._by_hooks: dict[int, Changes] = {}

    def pause(self) -> None:
        """A batch has ended, and the step goes on."""
        self._marks = {name: (buffer, version_of(buffer)) for name, _, _, buffer in self._current()}

    def resume(self, position: int) -> None:
        """Notes what has changed since `pause`. Hooks do not run for an adopted shard, which must see this too."""
        marks, self._marks = self._marks, None
        if marks is not None:
            self._by_hooks.setdefault(position, {}).update(
                (name, _copy(buffer))
                for name, _, _, buffer in self._current()
                if name not in marks or marks[name][0] is not buffer or marks[name][1] != version_of(buffer)
            )

    def replay_hooks(self, position: int) -> None:
        set_buffers(self._module, self._by_hooks.get(position, {}))

    def undo_batches(self) -> None:
        """Leaves what every replica has: the step's first values, with the hooks' changes."""
        self.rewind({name: value for changes in self._by_hooks.values() for name, value in changes.items()})

    def changes(self) -> Changes:
        # By value, since BatchNorm's kernels update their statistics without raising the tensors' versions.
        return {
            name: _copy(buffer)
            for name, _, _, buffer in self._current()
            if name not in self._saved or not _same(buffer, self._saved[name][2])
        }

    def rewind(self, changes: Mapping[str, Tensor | None]) -> None:
        for name, (owner, attribute, saved) in self._saved.items():
            value = changes.get(name, saved)
            if not _is_cache_of_another_size(owner, attribute, value):
                _set_buffer(owner, attribute, value)
        set_buffers(self._module, {name: value for name, value in changes.items() if name not in self._saved})

    def _current(self) -> list[tuple[str, nn.Module, str, Tensor | None]]:
        return [
            (f"{path}.{attribute}" if path else attribute, owner, attribute, buffer)
            for path, owner in self._module.named_modules()
            for attribute, buffer in owner._buffers.items()
        ]


def _is_cache_of_another_size(owner: nn.Module, attribute: str, value: Tensor | None) -> bool:
    """A layer that grows a table on demand notes its size in a plain attribute, which we could not rewind with it."""
    buffer = owner._buffers.get(attribute)
    if buffer is None or attribute not in owner._non_persistent_buffers_set:
        return False
    return value is None or value.shape != buffer.shape


def _copy(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()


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
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and a.layout == b.layout == torch.strided


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a.to_dense(), b.to_dense()) if a.is_sparse else _alike(a, b) and torch.equal(a, b)
