"""Large buffers that are quick to fill, and tensors seen as the flat memory that they occupy."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20


def allocate(length: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Like `torch.empty`, on huge pages where Linux has them: faulting small pages in costs more than filling them."""
    size = length * dtype.itemsize
    if size < _HUGE_PAGE_BYTES or torch.device(device).type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(length, dtype=dtype, device=device)
    # The margin for alignment is never touched, so it takes no memory.
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE_BYTES
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return torch.frombuffer(memory, dtype=dtype, count=length, offset=start)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def memory_of(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def references(tensor: Tensor) -> int:
    """Rises with each other tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


UNSHARED = references(torch.empty(1))
