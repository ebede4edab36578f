"""Moves gradients between parameters and flat buffers, one for each dtype."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from lightning_ft.errors import ConfigurationError

_ALIGNMENT = 16
"""In elements. Kernels then see each gradient as aligned as a tensor of its own would be."""


class Buckets:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = list(parameters.values())
        self._sizes: dict[torch.dtype, int] = {}
        self._places = []
        for parameter in self.parameters:
            offset = self._sizes.setdefault(parameter.dtype, 0)
            self._sizes[parameter.dtype] += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
            # Optimizers expect a gradient in its parameter's memory format.
            dense = parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
            self._places.append((list(self._sizes).index(parameter.dtype), parameter.shape, dense.stride(), offset))
        self.signature = xxhash.xxh3_64_hexdigest(repr((list(parameters), self._sizes, self._places)).encode())
        """Equal on replicas whose gradients line up."""

    def allocate(self) -> list[Tensor]:
        return [torch.zeros(size, dtype=dtype) for dtype, size in self._sizes.items()]

    def views(self, flats: list[Tensor]) -> list[Tensor]:
        return [flats[index].as_strided(shape, strides, offset) for index, shape, strides, offset in self._places]

    @torch.no_grad()
    def pack(self, flats: list[Tensor], scale: float) -> int:
        """Moves the scaled gradients out of the parameters. Returns a bit for each parameter that has one."""
        used = 0
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views(flats), strict=True)):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
            elif gradient.layout != torch.strided:
                raise ConfigurationError(
                    f"A parameter of shape {tuple(parameter.shape)} has a sparse gradient, which cannot be reduced. "
                    "Build its layer with sparse=False."
                )
            else:
                torch.mul(gradient, scale, out=view)
                parameter.grad = None
                used |= 1 << index
        return used

    def install(self, flats: list[Tensor], used: int) -> None:
        """A parameter that no shard used keeps `grad=None`, so that optimizers leave it alone as they do under DDP."""
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views(flats), strict=True)):
            parameter.grad = view if used >> index & 1 else None
