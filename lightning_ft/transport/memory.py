"""Tensors seen as the memory that they occupy."""

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def memory_of(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def references(tensor: Tensor) -> int:
    """Rises with each other tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


UNSHARED = references(torch.empty(1))
