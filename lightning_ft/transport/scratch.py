"""Memory that the collectives of one channel use again: fresh pages take longer to get than to fill."""

import mmap
import time
from contextlib import suppress

import torch
from torch import Tensor

from lightning_ft.transport import memory

_LEAST_BYTES = 64 << 10
"""The allocator itself recycles what is smaller."""

_HUGE_PAGE_BYTES = 2 << 20
_MOST_ROOMS = 8
_LONGEST_IDLE_S = 60.0


class Scratch:
    """Hands memory out again only when no tensor refers to it, so a result may be kept for any length of time."""

    def __init__(self) -> None:
        self._rooms: list[tuple[float, Tensor]] = []  # with the time of the last use, the oldest first

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor on the host, of any values."""
        size, now = count * dtype.itemsize, time.monotonic()
        while self._rooms and now - self._rooms[0][0] > _LONGEST_IDLE_S:
            del self._rooms[0]
        if size < _LEAST_BYTES:
            return torch.empty(count, dtype=dtype, device="cpu")
        for index in reversed(range(len(self._rooms))):
            room = self._rooms[index][1]
            if size <= room.numel() <= 2 * size and memory.references(room) == memory.UNSHARED:
                del self._rooms[index]
                break
        else:
            del self._rooms[: 1 - _MOST_ROOMS]
            room = _allocate(size)
        self._rooms.append((now, room))
        return room[:size].view(dtype)

    def clear(self) -> None:
        self._rooms.clear()


def _allocate(size: int) -> Tensor:
    if size < _HUGE_PAGE_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    # Huge pages are faster to get, and to stream through.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
