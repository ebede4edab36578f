"""A toy for the engine to train. Its gradient shows which batches went into it, and rounds by the order of sums."""

import json
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.engine.policy import Window
from lightning_ft.snapshots.schedule import SnapshotSchedule
from simulation.scenario import MANUAL, Scenario

_ROUNDED, _UNTRAINED, _LEDGER = range(3)
"""The parts of the weights. From the last on, each batch of an epoch has an element, whose gradient is 1."""

Batch = tuple[int, int]
"""A shard and a position."""


class Version(NamedTuple):
    """Names a model's state."""

    step: int
    digest: int
    is_final: bool

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()


@dataclass(frozen=True)
class Counters:
    step: int = 0
    epoch: int = 0
    position: int = 0
    """Of the next step's first batch."""
    trained: frozenset[Batch] = frozenset()
    """In this epoch."""
    trained_in_all: int = 0
    is_final: bool = False


@dataclass(frozen=True)
class Update:
    """What a step has done, for the oracle."""

    before: Counters
    weight: float
    """The rounded part of the weights, which the gradient depends on."""
    gradient: float
    """Its rounded part."""
    shares: dict[Batch, float]
    """The rest, where it is not 0."""


def gradient_of(batch: Batch, weight: float) -> np.float32:
    return np.float32(hash((batch, weight)) % 1000 / 7)


def version_of(checkpoint: Checkpoint) -> Version:
    return _version(checkpoint["counters"], checkpoint["weights"])


def _version(counters: Counters, weights: Tensor) -> Version:
    return Version(counters.step, zlib.crc32(weights.numpy().data), counters.is_final)


class Toy:
    """The engine's `Trainable` and `Checkpointable`. Its effect is a wish to stop, as a callback's might be."""

    def __init__(
        self,
        scenario: Scenario,
        schedule: SnapshotSchedule | None,
        work_on: Callable[[int, int], None],
        is_time_to_stop: Callable[[], bool],
    ) -> None:
        """`work_on` takes the time of a shard's batch."""
        self.counters = Counters()
        self.weights = torch.zeros(_LEDGER + scenario.size * scenario.epoch_batches)
        self.is_manual = scenario.obstacle == MANUAL
        self._scenario = scenario
        self._schedule = schedule
        self._work_on = work_on
        self._is_time_to_stop = is_time_to_stop

    @property
    def version(self) -> Version:
        return _version(self.counters, self.weights)

    def next_window(self) -> range:
        first = self.counters.position
        return range(first, min(first + self._scenario.accumulates, self._scenario.epoch_batches))

    def begin_epoch(self) -> None:
        self.counters = replace(self.counters, epoch=self.epoch + 1, position=0, trained=frozenset())

    def backward(self, shard: int, position: int) -> None:
        self._work_on(shard, position)
        if self.weights.grad is None:
            self.weights.grad = torch.zeros_like(self.weights)
        gradient = self.weights.grad.numpy()
        gradient[_ROUNDED] += gradient_of((shard, position), self.weights[_ROUNDED].item())
        gradient[_LEDGER + shard * self._scenario.epoch_batches + position] += 1

    def update(self) -> Update:
        if self.weights.grad is None:
            raise RuntimeError("The engine has left no gradient.")
        weights, gradient, before = self.weights.numpy(), self.weights.grad.numpy(), self.counters
        ledger, length = gradient[_LEDGER:], self._scenario.epoch_batches
        shares = {divmod(int(index), length): float(ledger[index]) for index in ledger.nonzero()[0]}
        update = Update(before, float(weights[_ROUNDED]), float(gradient[_ROUNDED]), shares)
        weights[_ROUNDED] /= 2
        weights += gradient
        self.weights.grad = None
        self.counters = replace(
            before,
            step=before.step + 1,
            position=self.next_window().stop,
            trained=before.trained.union(shares),
            trained_in_all=before.trained_in_all + len(shares),
        )
        return update

    def drift(self) -> None:
        self.weights[_UNTRAINED] += 1

    # Trainable

    @property
    def global_step(self) -> int:
        return self.counters.step

    @property
    def epoch(self) -> int:
        return self.counters.epoch

    def steps_left(self, position: int) -> int:
        return len(range(position, self._scenario.epoch_batches, self._scenario.accumulates))

    def parameters(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    def take_over(self, shard: int, positions: Sequence[int]) -> None:
        for position in positions:
            self.backward(shard, position)

    def make_up(self, windows: Sequence[Window]) -> None:
        for window in windows:
            self.take_over(*window)

    def take_effects(self, shard: int) -> bool:
        return self._is_time_to_stop()

    def apply_effects(self, effects: Mapping[int, bool]) -> None:
        self.counters = replace(self.counters, is_final=any(effects.values()))

    def keep_shards(self, shards: Collection[int]) -> None:
        """It has nothing open."""

    # Checkpointable

    named_tensors = destinations = parameters

    def save(self, *, final: bool = False, for_peer: bool = False) -> Checkpoint:
        callbacks = {self._schedule.state_key: self._schedule.state_dict()} if self._schedule else {}
        return {"weights": self.weights, "counters": self.counters, "callbacks": callbacks, SECTION: {}}

    def load(self, checkpoint: Checkpoint, *, from_peer: bool) -> bool:
        self.weights.copy_(checkpoint["weights"])
        self.counters = checkpoint["counters"]
        if self._schedule:
            self._schedule.load_state_dict(checkpoint["callbacks"][self._schedule.state_key])
        return True

    def fingerprint(self) -> str:
        return str(self.version)

    def bookmarks(self) -> list[None]:
        return []

    def alone(self) -> AbstractContextManager[None]:
        return nullcontext()

    def at_last_commit(self) -> AbstractContextManager[bool]:
        return nullcontext(True)
