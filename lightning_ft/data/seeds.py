"""Seeds torch, numpy and `random` from coordinates."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

SHUFFLE_SEED = "PL_GLOBAL_SEED"
"""The variable that Lightning's `seed_everything` sets."""


def derive(seed: int, *coordinates: int | str) -> int:
    """This and its callers' coordinates are a stored format: a change alters every run that resumes a snapshot."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, (seed, *coordinates))).encode())


def reseed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)  # this replica's own device
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def seed_generator(generator: object, seed: int) -> None:
    """Does nothing to what is not one."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(seed & 0xFFFFFFFF)


@dataclass
class Seeds:
    """The run's seed, from which every hook, batch and shard gets its own."""

    seed: int

    def derive(self, *coordinates: int | str) -> int:
        return derive(self.seed, *coordinates)

    def reseed(self, *coordinates: int | str) -> None:
        reseed(derive(self.seed, *coordinates))


class RandomState:
    """The state of the global generators at one moment."""

    def __init__(self) -> None:
        self._torch, self._numpy, self._python = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._cuda is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(self._cuda)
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
