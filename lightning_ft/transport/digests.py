"""Checksums that tell whether two replicas hold the same bits. They guard against accidents, not attackers."""

import ctypes
import io
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
import xxhash
from torch import Tensor

from lightning_ft.codec import bytes_of, is_plain_tensor
from lightning_ft.codec.readback import Readback
from lightning_ft.codec.shards import local_of

_ROW_WORDS = 2048
_SQUARE_BYTES = 4 * _ROW_WORDS**2
_COPIED_BYTES = 32 << 10
"""Up to here, a copy of a tensor's bytes is quicker to make than a view of them."""


class Digest:
    """Comparable only between tensors on the same kind of device. Only reading it waits for a GPU."""

    def __init__(self, *, as_on_a_gpu: bool = False) -> None:
        """With `as_on_a_gpu`, it does not matter where the tensors are."""
        self._checksum = xxhash.xxh3_128()
        self._as_on_a_gpu = as_on_a_gpu
        self._readback = Readback()
        self._folds: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        """Of a sharded one, this process's part."""
        tensor = local_of(tensor)
        self._checksum.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if not self._as_on_a_gpu and _is_bare_memory(tensor) and tensor.nbytes <= _COPIED_BYTES:
            self._checksum.update(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
            return
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse().coalesce()
            self.add(sparse.indices())
            self.add(sparse.values())
            return
        data = bytes_of(tensor)
        if data.is_cpu and not self._as_on_a_gpu:
            self._checksum.update(data.numpy().data)
        else:
            self._folds.append(self._readback.start(fold(data)))

    def __str__(self) -> str:
        self._readback.wait()
        checksum = self._checksum.copy()
        for folded in self._folds:
            checksum.update(folded.numpy().data)
        return checksum.hexdigest()


def _is_bare_memory(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return (
        tensor.is_cpu and is_plain_tensor(tensor) and not is_lazy and tensor.is_contiguous() and tensor.data_ptr() != 0
    )


def digest(tensors: Iterable[Tensor]) -> str:
    total = Digest()
    for tensor in tensors:
        total.add(tensor)
    return str(total)


def digests(tensors: Iterable[Tensor]) -> list[str]:
    """One for each."""
    begun = []
    for tensor in tensors:
        begun.append(Digest())
        begun[-1].add(tensor)
    return list(map(str, begun))


def fold(data: Tensor) -> Tensor:
    """Shrinks bytes on their device, so that few have to cross to the host: to exact sums of rows and of columns."""
    whole = len(data) - len(data) % (4 * _ROW_WORDS)
    parts = []
    for start in range(0, whole, _SQUARE_BYTES):
        square = data[start : min(start + _SQUARE_BYTES, whole)]
        words = (square.clone() if square.storage_offset() % 4 else square).view(torch.int32).view(-1, _ROW_WORDS)
        parts += [words.sum(dimension, dtype=torch.int64).view(torch.uint8) for dimension in (0, 1)]
    return torch.cat([*parts, data[whole:]])


class _ByValue(pickle.Pickler):
    def __init__(self, file: io.BytesIO, digests: dict[int, tuple[object, str]], *, cuts_cycles: bool) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # Or else the bytes would depend on which equal objects are the same object.
        self._digests = digests
        self._met: dict[int, tuple[object, int]] | None = {} if cuts_cycles else None

    def persistent_id(self, item: Any) -> str | int | None:
        if isinstance(item, Tensor):
            if id(item) not in self._digests:
                self._digests[id(item)] = item, digest([item])
            return self._digests[id(item)][1]
        if isinstance(item, type | FunctionType):
            return item.__qualname__
        if self._met is not None and (isinstance(item, list | dict) or hasattr(item, "__dict__")):
            if id(item) in self._met:
                return self._met[id(item)][1]
            self._met[id(item)] = item, len(self._met)
        return None


def fingerprint(batch: Any, tensors: Sequence[Tensor] = ()) -> str | None:
    """Equal for equal batches. None if the batch holds something that cannot be compared.

    `tensors`: some that it holds, for which a GPU is then awaited only once.
    """
    known: dict[int, tuple[object, str]] = {}
    with suppress(Exception):
        known = {id(tensor): (tensor, own) for tensor, own in zip(tensors, digests(tensors), strict=True)}
    # Snapshots store fingerprints, so the second way is only for batches that refer to themselves, such as graphs.
    for cuts_cycles in (False, True):
        buffer = io.BytesIO()
        with suppress(Exception):
            _ByValue(buffer, known, cuts_cycles=cuts_cycles).dump(batch)
            return xxhash.xxh3_128_hexdigest(buffer.getbuffer())
    return None
