"""Memory that the collectives of one channel use again: fresh pages take longer to get than to fill."""

import time

import torch
from torch import Tensor

from lightning_ft.transport import memory

_LEAST_BYTES = 64 << 10
"""The allocator itself recycles what is smaller."""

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
            room = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._rooms.append((now, room))
        return room[:size].view(dtype)

    def clear(self) -> None:
        self._rooms.clear()
