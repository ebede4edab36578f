"""Seeds torch, numpy and `random` from coordinates."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash


def derive(seed: int, *coordinates: int | str) -> int:
    """Changing this changes the result of every run that is resumed from an existing snapshot."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, (seed, *coordinates))).encode())


def reseed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


class RandomState:
    """The state of the three global generators at one moment."""

    def __init__(self) -> None:
        self._torch, self._numpy, self._python = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    before = RandomState()
    reseed(seed)
    try:
        yield
    finally:
        before.restore()
