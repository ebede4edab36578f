"""Buffers follow shard 0, as under DDP: each shard starts from the step's values, and shard 0's changes stay."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_ft.attributes.walk import version_of
from lightning_ft.codec import bytes_of, is_plain_tensor
from lightning_ft.codec.readback import Readback, upload, upload_into
from lightning_ft.transport.digests import fold

_LARGE_BYTES = 1 << 16
"""From here on, a buffer on a GPU is compared by sums that are taken there."""


class FromGpu(NamedTuple):
    """A buffer that belongs on the GPU."""

    values: Tensor
    """On the host."""


_Value = Tensor | FromGpu | None
Changes = dict[str, _Value]
_Places = list[tuple[str, nn.Module, str, Tensor | None]]


def set_buffers(module: nn.Module, values: Mapping[str, _Value]) -> None:
    for name, value in values.items():
        path, _, attribute = name.rpartition(".")
        _set_buffer(module.get_submodule(path), attribute, value)


class _Look:
    """The buffers at one moment. Those on a GPU are read back without waiting, and take no memory there."""

    def __init__(self, places: _Places, *, keeps: bool) -> None:
        """Without `keeps` it can only be compared."""
        self.readback = Readback(recurs=True)
        self.from_gpu: dict[str, FromGpu] = {}
        self._keys: dict[str, tuple[torch.dtype, torch.Size, Tensor]] = {}
        small: defaultdict[object, dict[str, Tensor]] = defaultdict(dict)
        for name, _, _, buffer in places:
            if buffer is None or not (buffer.is_cuda and is_plain_tensor(buffer)):
                continue
            if buffer.nbytes < _LARGE_BYTES:
                small[buffer.dtype, buffer.device][name] = buffer.detach()
                continue
            self._keys[name] = buffer.dtype, buffer.shape, self.readback.start(fold(bytes_of(buffer)))
            if keeps:
                self.from_gpu[name] = FromGpu(self.readback.start(buffer))
        for alike in small.values():  # One copy for all, since each takes longer to launch than to make.
            packed = self.readback.start(torch.cat([buffer.reshape(-1) for buffer in alike.values()]))
            parts = packed.split([buffer.numel() for buffer in alike.values()])
            for (name, buffer), part in zip(alike.items(), parts, strict=True):
                self._keys[name] = buffer.dtype, buffer.shape, part
                if keeps:
                    self.from_gpu[name] = FromGpu(part.view(buffer.shape))

    def unchanged_since(self, earlier: "_Look") -> set[str]:
        """Among the buffers on a GPU."""
        self.readback.wait()
        earlier.readback.wait()
        pairs = ((name, now, earlier._keys.get(name)) for name, now in self._keys.items())
        return {name for name, now, then in pairs if then and now[:2] == then[:2] and torch.equal(now[2], then[2])}


class StepBuffers:
    """The buffers as they were when a step began, and what hooks did to them between its batches."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        places = self._current()
        self._first = first = _Look(places, keeps=True)
        self._saved = {
            name: (owner, attribute, first.from_gpu.get(name) or _copy(buffer))
            for name, owner, attribute, buffer in places
        }
        self._unchanged: Callable[[], set[str]] | None = None
        """Known from the end of a shard until the next `rewind`, which comes before anything else is computed."""
        self._marks: dict[str, tuple[Tensor | None, int]] | None = None
        self._by_hooks: dict[int, Changes] = {}

    def pause(self) -> None:
        """A batch has ended, and the step goes on."""
        self._marks = {name: (buffer, version_of(buffer)) for name, _, _, buffer in self._current()}

    def resume(self, position: int) -> None:
        """Notes what has changed since `pause`. Hooks do not run for an adopted shard, which must see this too."""
        marks, self._marks = self._marks, None
        if marks is not None:
            changed = [
                (name, owner, attribute, buffer)
                for name, owner, attribute, buffer in self._current()
                if name not in marks or marks[name][0] is not buffer or marks[name][1] != version_of(buffer)
            ]
            # They are only ever uploaded again, which the stream does after it has read them back.
            from_gpu = _Look(changed, keeps=True).from_gpu
            copies = {name: from_gpu.get(name) or _copy(buffer) for name, _, _, buffer in changed}
            self._by_hooks.setdefault(position, {}).update(copies)

    @property
    def changed_by_hooks(self) -> list[str]:
        return sorted({name for changes in self._by_hooks.values() for name in changes})

    def replay_hooks(self, position: int) -> None:
        set_buffers(self._module, self._by_hooks.get(position, {}))

    def undo_batches(self) -> None:
        """Leaves what every replica has: the step's first values, with the hooks' changes."""
        self.rewind({name: value for changes in self._by_hooks.values() for name, value in changes.items()})

    def changes(self) -> Changes:
        changes, self._unchanged = self.end_shard(sends=True)(), None
        return changes or {}

    def end_shard(self, *, sends: bool) -> Callable[[], Changes | None]:
        """With `sends`, the function that it returns gives the present `changes`. Only that waits for a GPU."""
        places = self._current() if sends or self._first.from_gpu else []
        now = _Look(places, keeps=sends)
        # By value, since BatchNorm's kernels update their statistics without raising the tensors' versions.
        candidates: Changes = {
            name: now.from_gpu.get(name) or _copy(buffer)
            for name, _, _, buffer in (places if sends else ())
            if name in now.from_gpu or name not in self._saved or not _same(buffer, self._saved[name][2])
        }
        self._unchanged = unchanged = functools.cache(functools.partial(now.unchanged_since, self._first))

        def changes() -> Changes | None:
            same = unchanged()  # In any case now, since later the device is busy again.
            return {name: value for name, value in candidates.items() if name not in same} if sends else None

        return changes

    def rewind(self, changes: Mapping[str, _Value]) -> None:
        if self._unchanged is None:
            self.end_shard(sends=False)
        unchanged, self._unchanged = self._unchanged() if self._unchanged else (), None
        for name, (owner, attribute, saved) in self._saved.items():
            value = changes.get(name, saved)
            if (name in changes or name not in unchanged) and not _is_cache_of_another_size(owner, attribute, value):
                _set_buffer(owner, attribute, value)
        set_buffers(self._module, {name: value for name, value in changes.items() if name not in self._saved})

    def _current(self) -> _Places:
        return [
            (f"{path}.{attribute}" if path else attribute, owner, attribute, buffer)
            for path, owner in self._module.named_modules()
            for attribute, buffer in owner._buffers.items()
        ]


def _is_cache_of_another_size(owner: nn.Module, attribute: str, value: _Value) -> bool:
    """A layer that grows a table on demand notes its size in a plain attribute, which we could not rewind with it."""
    buffer = owner._buffers.get(attribute)
    if buffer is None or attribute not in owner._non_persistent_buffers_set:
        return False
    return value is None or (value.values if isinstance(value, FromGpu) else value).shape != buffer.shape


def _copy(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()


def _set_buffer(owner: nn.Module, attribute: str, value: _Value) -> None:
    buffer = owner._buffers.get(attribute)
    if _same(buffer, value):
        return
    values, on_gpu = (
        (value.values, True) if isinstance(value, FromGpu) else (value, value is not None and value.is_cuda)
    )
    if values is None:
        owner._buffers[attribute] = None
    elif buffer is None or not _alike(buffer, values) or buffer.is_cuda != on_gpu or buffer.requires_grad:
        owner._buffers[attribute] = upload(values, "cuda") if on_gpu and values.is_cpu else values.clone()
    elif buffer.is_inference() or values.requires_grad:
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            upload_into(buffer, values)
    else:
        upload_into(buffer, values)  # Entering those two takes longer than the copy.


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.layout == b.layout == torch.strided


def _same(a: Tensor | None, b: _Value) -> bool:
    """False for one `FromGpu`, which only a `_Look` compares."""
    if a is None or not isinstance(b, Tensor):
        return a is b
    if a.device != b.device:
        return False
    return torch.equal(a.to_dense(), b.to_dense()) if a.is_sparse else _alike(a, b) and torch.equal(a, b)
