"""Whether weights and gradients are finite, for the price of one sum over each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_ft.codec import is_plain_tensor
from lightning_ft.codec.readback import read
from lightning_ft.codec.shards import local_of


class FiniteWeights:
    """Finds NaN, and infinity except where the model began with some, as a mask or a table of transitions may."""

    def __init__(self, first: nn.Module | None = None) -> None:
        self._may_be_infinite = set() if first is None else set(_suspects(first))
        self._markers = set() if first is None else self._may_be_infinite & dict(first.named_buffers()).keys()
        """A buffer that begins as NaN stands for a value that is not known yet."""

    def look(self, module: nn.Module) -> str | None:
        for name, weight in _suspects(module).items():
            is_spoilt = weight.isnan().any() or (name not in self._may_be_infinite and weight.isinf().any())
            if is_spoilt and name not in self._markers:
                return name
        return None


def checksum(tensor: Tensor) -> Tensor:
    """Not finite if any element is not. It stays on the device."""
    if tensor.is_complex():
        return tensor.sum().abs().float()
    return tensor.sum(dtype=torch.float32 if tensor.element_size() < 4 else None).float()


def all_finite(checksums: Sequence[Tensor]) -> bool:
    return not checksums or math.isfinite(read(sum(checksums[1:], checksums[0])).item())


def _suspects(module: nn.Module) -> dict[str, Tensor]:
    # Other buffers may use NaN as a marker. These are spoilt for good by a batch whose step a scaler skips.
    statistics = (each for each in module.named_buffers() if each[0].endswith(("running_mean", "running_var")))
    named = ((name, local_of(weight)) for name, weight in (*module.named_parameters(), *statistics))
    weights = {name: weight.detach() for name, weight in named if _is_dense_number(weight)}
    sums = {name: checksum(weight).to(next(iter(weights.values())).device) for name, weight in weights.items()}
    if all_finite(list(sums.values())):
        return {}
    return {name: weight for name, weight in weights.items() if not all_finite([sums[name]])}


def _is_dense_number(weight: Tensor) -> bool:
    return is_plain_tensor(weight) and (weight.is_floating_point() or weight.is_complex()) and weight.element_size() > 1
