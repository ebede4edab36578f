"""Copies between a GPU and the host that do not each make the host wait for the GPU."""

from typing import ClassVar

import torch
from torch import Tensor

MOST_PINNED_BYTES = 64 << 20
"""For what is seldom copied. Torch never gives pinned memory back."""


class _Downloads:
    """Those that a stream has been given since it was last awaited. Asked itself, it is busy with later kernels too."""

    _latest: ClassVar[dict[torch.device, "_Downloads"]] = {}

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._is_open = self._is_pending = True

    @classmethod
    def latest(cls, device: torch.device) -> "_Downloads":
        """Those that a copy which has just been launched is among."""
        stream, latest = torch.cuda.current_stream(device), cls._latest.get(device)
        if latest is None or not latest._is_open or latest._stream != stream:
            latest = cls._latest[device] = cls(stream)
        return latest

    def wait(self) -> None:
        if self._is_pending:
            self._is_open = False  # first, since another thread may launch one meanwhile
            self._stream.synchronize()
            self._is_pending = False


class Readback:
    """Copies tensors to the host as they are now, for the price of one wait, or of none if another's has come since."""

    def __init__(self, *, recurs: bool = False) -> None:
        """`recurs`: each step makes the same copies, which are then worth any amount of pinned memory."""
        self.count = 0
        """Of the tensors that were on a GPU."""
        self._room = float("inf") if recurs else MOST_PINNED_BYTES
        self._downloads: set[_Downloads] = set()

    def start(self, tensor: Tensor) -> Tensor:
        """What it returns is garbage until `wait`. A tensor that is on the host is not copied."""
        if not tensor.is_cuda:
            return tensor.cpu()
        self.count += 1
        if tensor.layout != torch.strided or tensor.nbytes > self._room:
            return tensor.detach().cpu()
        self._room -= tensor.nbytes
        copy = tensor.detach().to("cpu", non_blocking=True)  # into pinned memory
        self._downloads.add(_Downloads.latest(tensor.device))
        return copy

    def wait(self) -> None:
        for downloads in self._downloads:
            downloads.wait()


def read(tensor: Tensor) -> Tensor:
    """Like `tensor.cpu()`, but no `Readback` that has begun before has to wait again."""
    copy = (readback := Readback()).start(tensor)
    readback.wait()
    return copy


def upload(values: Tensor, device: torch.device | str) -> Tensor:
    """Like `values.to(device)`."""
    if not values.is_cpu or torch.device(device).type != "cuda" or not _is_worth_pinning(values):
        return values.to(device)
    return values.pin_memory().to(device, non_blocking=True)


def upload_into(target: Tensor, values: Tensor) -> None:
    """Like `target.copy_(values)`."""
    if target.is_cuda and values.is_cpu and _is_worth_pinning(values):
        target.copy_(values.pin_memory(), non_blocking=True)
    else:
        target.copy_(values)


def _is_worth_pinning(values: Tensor) -> bool:
    return values.layout == torch.strided and (values.nbytes <= MOST_PINNED_BYTES or values.is_pinned())
