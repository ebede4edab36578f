"""Tensors seen as the memory that they occupy, and quick copies of them on the host."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_ft.codec import is_plain_tensor

T = TypeVar("T")


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def memory_of(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def references(tensor: Tensor) -> int:
    """Rises with each other tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


UNSHARED = references(torch.empty(1))


def keep_freed_pages() -> None:
    """Has malloc keep up to 32 MB at the top of its heap. A step frees all its gradients at once, unlike ddp's.

    Glibc would hand those pages back, and the next step fault them in again. It keeps twice the largest block that it
    has seen freed, unless its environment variables say otherwise. This block is never touched, and so costs nothing.
    """
    torch.empty(16 << 20, dtype=torch.uint8, device="cpu")


class HostCopier:
    """Keeps the last copy's memory for the next: getting fresh pages takes many times as long as filling them."""

    def __init__(self) -> None:
        self._memory: list[Tensor] = []

    def copy(self, state: T) -> T:
        """Like `deepcopy`, but the plain tensors in its containers end up on the CPU. Views stay views."""
        spare: dict[int, list[Tensor]] = defaultdict(list)
        while self._memory:
            if references(room := self._memory.pop()) == UNSHARED:
                spare[len(room)].append(room)
        storages: dict[object, torch.UntypedStorage] = {}
        copies: dict[int, Any] = {}
        for tensor in _tensors_in(state, set()):
            storage, size = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
            key = (storage.device, storage.data_ptr(), size, tensor.dtype)  # `torch.save` wants one dtype a storage
            if key not in storages:
                room = spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8)
                room.copy_(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
                self._memory.append(room)
                storages[key] = room.untyped_storage()
            copies[id(tensor)] = torch.empty(0, dtype=tensor.dtype).set_(
                storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        return copy.deepcopy(state, copies)


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    if type(value) is Tensor:
        is_trained = value.requires_grad and value.is_leaf  # `deepcopy` refuses those that are no leaves.
        if is_plain_tensor(value) and not (is_trained or value.is_conj() or value.is_neg() or vars(value)):
            yield value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)
