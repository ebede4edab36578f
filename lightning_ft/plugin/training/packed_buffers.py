"""Changed buffers as they travel: the small ones in a few tensors, since a message pays for each that it holds.

A ResNet changes 159 in every step.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from lightning_ft.codec import is_plain_tensor
from lightning_ft.plugin.training.buffers import Changes, FromGpu

_SMALL_BYTES = 1 << 16
_DTYPES = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64})

Packed = dict[str, tuple[Tensor | FromGpu | None, dict[str, tuple[int, ...]]]]
"""Each value with the shapes of the buffers that it holds, by their names. Without any, it is the buffer of its key."""


def pack(changes: Changes) -> Packed:
    packed: Packed = {}
    small: defaultdict[tuple[torch.dtype, bool], dict[str, Tensor]] = defaultdict(dict)
    for name, value in changes.items():
        values = value.values if isinstance(value, FromGpu) else value
        if values is not None and _is_small(values):
            small[values.dtype, values is not value][name] = values
        else:
            packed[name] = value, {}
    for (_, from_gpu), alike in small.items():
        flat = torch.cat([values if values.dim() == 1 else values.reshape(-1) for values in alike.values()])
        shapes = {name: tuple(values.shape) for name, values in alike.items()}
        packed[next(iter(alike))] = FromGpu(flat) if from_gpu else flat, shapes
    return packed


def unpack(packed: Packed) -> Changes:
    changes: Changes = {}
    for key, (value, shapes) in packed.items():
        if value is None or not shapes:
            changes[key] = value
            continue
        flat = value.values if isinstance(value, FromGpu) else value
        for (name, shape), part in zip(shapes.items(), flat.split(list(map(math.prod, shapes.values()))), strict=True):
            values = part if len(shape) == 1 else part.view(shape)
            changes[name] = values if flat is value else FromGpu(values)
    return changes


def _is_small(values: Tensor) -> bool:
    return is_plain_tensor(values) and values.is_cpu and values.dtype in _DTYPES and values.nbytes < _SMALL_BYTES
