"""Gives each part of a sharded weight random numbers of its own, in a program that has set no seed.

Lightning's ranks would each have a seed by chance. Our workers all have the caller's, and on the CPU a `DTensor` draws
from the plain generator. Tensor-parallel parts that start out equal get equal gradients, and stay equal.
"""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_ft.codec.shards import is_sharded
from lightning_ft.data.seeds import SHUFFLE_SEED, derive

_LEAST_SEED_BY_CHANCE = 1 << 32
"""Torch draws 53 bits or more. People choose smaller seeds."""


def is_unseeded() -> bool:
    return SHUFFLE_SEED not in os.environ and torch.initial_seed() >= _LEAST_SEED_BY_CHANCE


class SeedByPart(TorchFunctionMode):
    """Workers that hold the same part draw the same. Plain tensors draw as ever, and so alike on all."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._draws = seed, itertools.count()

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensor: Any = args[0] if args else kwargs.get("tensor")  # as `torch.nn.init` passes it
        may_draw = name.endswith(("_", "_like")) and not name.endswith("__")
        if not (may_draw and is_sharded(tensor) and is_unseeded()):
            return func(*args, **kwargs)
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        part = [at for at, placement in places if not placement.is_replicate()]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive(self._seed, "first weights", next(self._draws), *part))
            return func(*args, **kwargs)
