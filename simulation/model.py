"""A toy for the engine to train. Its gradient shows which batches went into it, and rounds by the order of sums."""

import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_ft.attributes.records import Record
from lightning_ft.engine.interfaces import SECTION, Checkpoint, Phase, Place
from lightning_ft.engine.policy import Policy, Trait, Window
from lightning_ft.snapshots.schedule import SnapshotSchedule
from simulation.habits import Habit, Habits, mix
from simulation.scenario import Scenario

_ROUNDED, _UNTRAINED, _LEDGER = range(3)
"""The parts of the weights. From the last on, each batch of an epoch has an element, whose gradient is 1."""

Batch = tuple[int, int]
"""A shard and a position."""


class Version(NamedTuple):
    """Names a model's state."""

    step: int
    digest: int
    is_final: bool
    part: int
    """Of a sharded model, which worker's."""

    @property
    def place(self) -> tuple[int, int]:
        """A history has one state at each."""
        return self.step, self.part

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


@dataclass(frozen=True)
class Commit:
    """What one window of batches has led to, for the oracle."""

    before: Version
    after: Version
    update: Update
    """The first, if there were two."""
    weight: float
    present: list[int]
    """The slots that have computed its shards."""
    owed: int
    """How many batches the engine means to make up after it."""
    dropped: int


class Own(NamedTuple):
    """What a replica has that no checkpoint holds. Each part is a digest of its whole past, and gradients show it."""

    private: int = 0
    teacher: int = 0
    cursor: int = 0
    """The place in its stream."""

    @property
    def attributes(self) -> dict[str, int]:
        """Those that have changed."""
        return {name: value for name, value in (("private", self.private), ("teacher", self.teacher)) if value}

    def at_batch(self, habits: Habits, slot: int, step: int, is_first: bool) -> "Own":
        own = self._replace(cursor=mix(self.cursor, slot)) if Habit.STREAM in habits else self
        own = own.changed(slot, step) if habits.changes_own(slot, step) else own
        return own.taught(step) if is_first and habits.shows(Habit.TEACHER, step) else own

    def changed(self, slot: int, by: int) -> "Own":
        return self._replace(private=1 + mix(self.private, slot, by))

    def taught(self, by: int) -> "Own":
        return self._replace(teacher=1 + mix(self.teacher, by))

    def word(self, slot: int) -> int:
        """What it says in a collective."""
        return mix(slot, *self)


class _Mark(NamedTuple):
    counters: Counters
    weights: Tensor
    gradient: Tensor | None
    own: Own
    is_full: bool


def gradient_of(batch: Batch, weight: float, own: Own, heard: int) -> np.float32:
    return np.float32(hash((batch, weight, own, heard)) % 1000 / 7)


def word_for(weight: float, replica: int, position: int) -> int:
    """What a worker tells its siblings as it computes a batch of that replica's."""
    return hash((weight, replica, position))


def clipped(gradient: np.float32, norm: int) -> np.float32:
    """`norm`: a digest of the gradients of all siblings, or 0 if there are none."""
    return gradient + np.float32(norm % 100) if norm else gradient


def version_of(checkpoint: Checkpoint) -> Version:
    return _version(checkpoint["counters"], checkpoint["weights"], checkpoint["part"])


def is_finite(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint["weights"].isfinite().all())


def _version(counters: Counters, weights: Tensor, part: int) -> Version:
    return Version(counters.step, zlib.crc32(weights.numpy().data), counters.is_final, part)


class Toy:
    """The engine's `Trainable`, `Rewindable` and `Checkpointable`. Its effect is a wish to stop, as a callback's is."""

    def __init__(
        self,
        scenario: Scenario,
        slot: int,
        policy: Policy,
        schedule: SnapshotSchedule | None,
        work_on: Callable[[int, int], None],
        is_time_to_stop: Callable[[], bool],
        tell_siblings: Callable[[int], int],
    ) -> None:
        """`work_on` takes the time of a shard's batch. A worker's part has the batches of its own and twins' shards."""
        self.counters = Counters()
        self.weights = torch.zeros(_LEDGER + scenario.size * scenario.epoch_batches)
        self.own = Own()
        self.phase = Phase.EPOCH_START
        self.present: list[int] = []
        self.is_sharded, self.part = scenario.workers > 1, slot % scenario.workers
        self.is_manual = Habit.MANUAL in scenario.habits
        self.miscomputes = self.is_poisoned = self.is_updating = self.has_updated = False
        self.on_offer: Callable[[bool], None] = lambda is_audited: None
        self._scenario, self._habits = scenario, scenario.habits
        self._slot = slot
        self._policy = policy
        self._schedule = schedule
        self._work_on = work_on
        self._is_time_to_stop = is_time_to_stop
        self._tell_siblings = tell_siblings
        self._norm = 0
        self._mark: _Mark | None = None
        self._audited: Version | None = None

    @property
    def weight(self) -> float:
        return float(self.weights.numpy()[_ROUNDED])

    @property
    def version(self) -> Version:
        return _version(self.counters, self.weights, self.part)

    def next_window(self) -> range:
        first = self.counters.position
        return range(first, min(first + self._scenario.accumulates, self._scenario.epoch_batches))

    def go_on(self) -> None:
        """To the next phase."""
        self.has_updated = False
        if self.phase is Phase.EPOCH_END:
            self.counters = replace(self.counters, epoch=self.epoch + 1, position=0, trained=frozenset())
            self.phase = Phase.EPOCH_START
        elif self.phase is Phase.STEP and self.counters.position == self._scenario.validates_at:
            self.phase = Phase.VALIDATION
        else:
            self.phase = Phase.STEP
        if not self.next_window():
            self.weights.grad = None

    def backward(self, shard: int, position: int, heard: int = 0, *, counts: bool = True) -> None:
        """A batch `counts` in only one of its passes."""
        word = word_for(self.weight, shard // self._scenario.workers, position)
        heard += self._tell_siblings(word)
        self._work_on(shard, position)
        if self.weights.grad is None:
            self.weights.grad = torch.zeros_like(self.weights)
        gradient = self.weights.grad.numpy()
        gradient[_ROUNDED] += gradient_of((shard, position), self.weight, self.own, heard) + self.miscomputes
        if self.is_poisoned:
            gradient[_UNTRAINED], self.is_poisoned = np.nan, False
        gradient[_LEDGER + shard * self._scenario.epoch_batches + position] += counts
        self._tell_siblings(word)

    def clip(self) -> None:
        """Before each update."""
        if self.is_sharded and self.weights.grad is not None:
            self._norm = self._tell_siblings(hash(float(self.weights.grad.numpy()[_ROUNDED])))

    def update(self) -> Update:
        if self.weights.grad is None:
            raise RuntimeError("The engine has left no gradient.")
        weights, gradient, before = self.weights.numpy(), self.weights.grad.numpy(), self.counters
        ledger, length = gradient[_LEDGER:], self._scenario.epoch_batches
        shares = {divmod(int(index), length): float(ledger[index]) for index in ledger.nonzero()[0]}
        update = Update(before, float(weights[_ROUNDED]), float(gradient[_ROUNDED]), shares)
        gradient[_ROUNDED] = clipped(gradient[_ROUNDED], self._norm)
        weights[_ROUNDED] /= 2
        weights += gradient
        self.weights.grad = None
        self.counters, self.is_updating = replace(before, step=before.step + 1), True
        return update

    def advance(self, update: Update) -> None:
        before, self.is_updating, self.has_updated = self.counters, False, True
        self.counters = replace(
            before,
            position=self.next_window().stop,
            trained=before.trained.union(update.shares),
            trained_in_all=before.trained_in_all + len(update.shares),
        )

    def drift(self) -> None:
        self.weights[_UNTRAINED] += 1

    # Trainable

    @property
    def global_step(self) -> int:
        return self.counters.step

    @property
    def epoch(self) -> int:
        return self.counters.epoch

    @property
    def keeps_gradients(self) -> bool:
        return self.is_manual and self.weights.grad is not None

    def steps_left(self, position: int) -> int:
        return len(range(position, self._scenario.epoch_batches, self._scenario.accumulates))

    def parameters(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    def take_over(self, shard: int, positions: Sequence[int]) -> None:
        habits, step = self._habits, self.global_step
        if habits.changes_own(shard, step):
            self._policy.note(Trait.INEXACT, "a lost replica's batch has changed an attribute on another")
        if habits.shows(Habit.COLLECTIVE, step) or (
            habits.shows(Habit.PAIR, step) and shard >= self._scenario.size - 2
        ):
            # A real run ends with an error here. This one goes on, so that the rest of its schedule is not wasted.
            self._policy.note(Trait.INEXACT, "nobody answers a collective for a lost replica's batch")
        for position in positions:
            self.backward(shard, position)

    def reason_to_keep_whole(self, shard: int) -> str | None:
        """Members may differ in what they know."""
        return "a hunch" if mix(shard, self._slot, self.global_step) % 11 == 0 else None

    def take_over_part(self, shard: int, positions: Sequence[int], share: Sequence[int]) -> Callable[[], Any]:
        self.take_over(shard, positions)
        # As a batch that depends on the earlier ones, which is found out too late to avoid.
        is_wrong = positions[0] != self.counters.position and mix(shard, positions[0], self.global_step) % 23 == 0
        if is_wrong and self.weights.grad is not None:
            self.weights.grad += 1
        effects = self.take_effects(shard)(), is_wrong
        return lambda: effects

    def doubt_about(self, shard: int, parts: Sequence[Any]) -> str | None:
        return "a part is wrong" if any(is_wrong for _, is_wrong in parts) else None

    def join_effects(self, parts: Sequence[Any]) -> tuple[int, bool]:
        return parts[0][0][0], any(stops for (_, stops), _ in parts)

    @contextmanager
    def trying(self, shard: int, positions: Sequence[int]) -> Iterator[None]:
        self.take_over(shard, positions)
        yield
        self.weights.grad = None

    def make_up(self, windows: Sequence[Window]) -> None:
        for window in windows:
            self.take_over(*window)

    def take_effects(self, shard: int) -> Callable[[], tuple[int, bool]]:
        effects = self._slot, self._is_time_to_stop()
        return lambda: effects

    def apply_effects(self, effects: Mapping[int, tuple[int, bool]]) -> None:
        self.present = sorted({slot for slot, _ in effects.values()})
        self.counters = replace(self.counters, is_final=any(stops for _, stops in effects.values()))

    def keep_shards(self, shards: Collection[int]) -> None:
        """It has nothing open."""

    # Rewindable

    def mark(self, phase: Phase, *, fully: bool) -> None:
        gradient = None if self.weights.grad is None else self.weights.grad.clone()
        self._mark, self._audited = _Mark(self.counters, self.weights.clone(), gradient, self.own, fully), None

    def unmark(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        mark, self._mark = self._mark, None
        if mark is None:
            raise RuntimeError("The engine rewinds to a mark that it has not set.")
        self.counters, self.weights.grad = mark.counters, mark.gradient
        self.is_updating = self.has_updated = False
        self.weights.copy_(mark.weights)
        self.own = mark.own if mark.is_full else self.own._replace(cursor=mark.own.cursor)
        if self.own != mark.own:
            self._policy.note(Trait.INEXACT, "a step was done again, and had changed an attribute the first time")

    def remember(self, phase: Phase) -> Callable[[], bool]:
        counters, own = self.counters, self.own

        def go_back() -> bool:
            self.counters, self.own, self.phase = counters, own, phase
            return True

        return go_back

    def look(self, *, thorough: bool) -> dict[str, Record]:
        return {name: (b"data", b"%d" % value) for name, value in self.own.attributes.items()}

    def matters(self, attribute: str) -> bool:
        return True

    def is_pooled(self, attribute: str) -> bool:
        return False

    def bookmarks(self) -> list[Any]:
        return [self.own.cursor] if Habit.STREAM in self._habits else []

    # Checkpointable

    named_tensors = destinations = parameters

    def save(self, *, final: bool = False, for_peer: bool = False) -> Checkpoint:
        if for_peer:
            self.on_offer(self._audited == self.version)
        callbacks = {self._schedule.state_key: self._schedule.state_dict()} if self._schedule else {}
        own = {"weights": self.weights, "part": self.part}
        return own | {"counters": self.counters, "callbacks": callbacks, SECTION: {}}

    def load(self, checkpoint: Checkpoint, *, from_peer: bool) -> bool:
        if checkpoint["part"] != self.part:
            raise RuntimeError(f"The worker with part {self.part} is given part {checkpoint['part']}.")
        self.weights.copy_(checkpoint["weights"])
        self.counters = checkpoint["counters"]
        section = checkpoint[SECTION]
        attributes = {name: int(record[1]) for name, record in section["attributes"].get(self._slot, {}).items()}
        self.own = Own(**attributes, cursor=section["bookmarks"].get(self._slot, [0])[0])
        self.phase, self._audited = Phase[section["phase"]], self.version if from_peer else None
        if self._schedule:
            self._schedule.load_state_dict(checkpoint["callbacks"][self._schedule.state_key])
        return True

    def fingerprint(self) -> str:
        self._audited = self.version
        return str(self._audited)

    def alone(self) -> AbstractContextManager[None]:
        return nullcontext()

    def non_finite(self) -> str | None:
        return "weights" if np.isnan(self.weights.numpy()[_UNTRAINED]) else None

    def leave_step(self) -> Place | None:
        if self.is_updating:
            return None
        if self.has_updated:
            self.go_on()
            self.phase = Phase.EPOCH_END if self.phase is Phase.STEP and not self.next_window() else self.phase
        return Place(self.phase, not self._habits.has_batch_hooks)
