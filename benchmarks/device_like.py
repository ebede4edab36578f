"""A network whose arithmetic takes time but hardly any processor, as a host sees a GPU's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _Device:
    """Makes up for sleeping too long, but never for what the host does between two layers: that is what we measure."""

    def __init__(self) -> None:
        self._late_s = 0.0

    @contextmanager
    def busy_for(self, seconds: float) -> Iterator[None]:
        due = time.monotonic() + seconds - self._late_s
        yield
        time.sleep(max(due - time.monotonic(), 0))
        self._late_s = time.monotonic() - due


class _Kernel(torch.autograd.Function):
    """Adds the weight's mean row and the bias. That reads each weight once, and writes each gradient once."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, bias: Tensor, device: _Device, seconds: float) -> Tensor:
        ctx.device, ctx.seconds, ctx.shape = device, seconds, weight.shape
        with device.busy_for(seconds / 3):
            return stream + weight.mean(0) + bias

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        with ctx.device.busy_for(ctx.seconds * 2 / 3):
            row = gradient.sum(0)
            return gradient, (row / ctx.shape[0]).expand(ctx.shape).contiguous(), row, None, None


class _Layer(nn.Linear):
    def forward(self, stream: Tensor, device: _Device, seconds: float) -> Tensor:  # type: ignore[override]
        return _Kernel.apply(stream, self.weight, self.bias, device, seconds)


class DeviceLike(nn.Module):
    """A batch takes `seconds`: a third in forward and two thirds in backward, spread evenly over the layers."""

    def __init__(self, length: int, *, layers: int, width: int, seconds: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(width, width) for _ in range(layers))
        self._repeats = width // length
        self._layer_s = seconds / layers

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, length + 1) -> the loss
        # Not an attribute: a model whose attributes change with each batch cannot be taken over.
        device = _Device()
        stream = tokens[:, :-1].sin().repeat(1, self._repeats)  # (batch, width)
        for layer in self.layers:
            stream = layer(stream, device, self._layer_s)
        return (stream - tokens[:, -1:].sin()).square().mean()
