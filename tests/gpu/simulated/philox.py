"""Lets `DTensor` draw random numbers, which it does by moving the offset in the state of CUDA's generator."""

from contextlib import nullcontext
from unittest import mock

import torch
import xxhash

from tests.gpu import simulated


class _State:
    """Of the CPU's kind of generator, which has no offset. Each one stands for another seed."""

    def __init__(self, state):
        self._state, self.offset = state.cpu(), torch.zeros(1, dtype=torch.int64)

    @property
    def state(self):
        seed = xxhash.xxh32_intdigest(self._state.numpy().tobytes() + self.offset.numpy().tobytes())
        return torch.Generator().manual_seed(seed).get_state()


def offsets():
    """Not installed with the rest, since importing `DTensor` takes a while."""
    return mock.patch("torch.distributed.tensor._random._PhiloxState", _State) if simulated.IS_ON else nullcontext()
