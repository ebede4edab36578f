"""Copies between a GPU and the host that do not each make the host wait for the GPU."""

import torch
from torch import Tensor

MOST_PINNED_BYTES = 64 << 20
"""For what is seldom copied. Torch never gives pinned memory back."""


class Readback:
    """Copies tensors to the host as they are now, for the price of one wait, or of none if another has come since."""

    def __init__(self, *, recurs: bool = False) -> None:
        """`recurs`: each step makes the same copies, which are then worth any amount of pinned memory."""
        self.count = 0
        """Of the tensors that were on a GPU."""
        self._room = float("inf") if recurs else MOST_PINNED_BYTES
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def start(self, tensor: Tensor) -> Tensor:
        """What it returns is garbage until `wait`. A tensor that is on the host is not copied."""
        if not tensor.is_cuda:
            return tensor.cpu()
        self.count += 1
        if tensor.layout != torch.strided or tensor.nbytes > self._room:
            return tensor.detach().cpu()
        self._room -= tensor.nbytes
        if tensor.device not in self._streams:
            self._streams[tensor.device] = torch.cuda.current_stream(tensor.device)
        return tensor.detach().to("cpu", non_blocking=True)  # into pinned memory

    def wait(self) -> None:
        while self._streams:
            if not (stream := self._streams.popitem()[1]).query():
                stream.synchronize()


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
