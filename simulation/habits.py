"""What a toy program does besides computing gradients, which is what decides whether a run has to wait."""

from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from lightning_ft.settings import BatchPolicy


class Habit(Enum):
    STREAM = "a stream"
    MANUAL = "two manual updates"
    KEEPS = "gradients kept across batches"
    COLLECTIVE = "a collective"
    PAIR = "a transfer between two ranks"
    OWN_STATE = "an attribute of each slot's own"
    TEACHER = "an attribute that changes alike"
    LATE_STATE = "an own attribute that changes after the update"
    LATE_TEACHER = "an attribute that changes alike after the update"
    LATE_TALK = "a collective after the update"
    HOOKS = "collectives and changes between steps"


class Handling(Enum):
    """What the program does with an exception from a transfer."""

    PASSES = auto()
    SWALLOWS = auto()
    WRAPS = auto()


_ALWAYS = {Habit.STREAM, Habit.MANUAL, Habit.KEEPS, Habit.LATE_STATE, Habit.LATE_TEACHER, Habit.HOOKS}
_UNSHARED = (Habit.STREAM, Habit.MANUAL)
_TRANSFERS = (Habit.COLLECTIVE, Habit.PAIR)


@dataclass(frozen=True)
class Habits:
    kinds: tuple[Habit, ...] = ()
    from_step: int = 0
    """Where those begin that a program can take up in mid-run."""
    every_nth_slot: int = 1
    """Which slots change an attribute of their own in a step."""
    handling: Handling = Handling.PASSES

    def __contains__(self, habit: Habit) -> bool:
        return habit in self.kinds

    def shows(self, habit: Habit, step: int) -> bool:
        return habit in self.kinds and (step >= self.from_step or habit in _ALWAYS)

    def changes_own(self, slot: int, step: int) -> bool:
        return self.shows(Habit.OWN_STATE, step) and slot % self.every_nth_slot == 0

    def keeps_gradients(self, position: int) -> bool:
        return Habit.KEEPS in self.kinds and position % 2 == 0

    def needs_every_rank(self, step: int) -> bool:
        return any(self.shows(habit, step) for habit in _TRANSFERS)

    @property
    def has_batch_hooks(self) -> bool:
        return any(habit in self.kinds for habit in (Habit.LATE_STATE, Habit.LATE_TEACHER, Habit.LATE_TALK))

    @property
    def obstacle(self) -> Habit | None:
        """What rules takeover out before the first step."""
        return next((habit for habit in _UNSHARED if habit in self.kinds), None)


def mix(*values: int) -> int:
    """Small enough to travel in a float."""
    return hash(values) % 1_000_003


def draw_habits(rng: Random, policy: BatchPolicy) -> Habits:
    if policy == "fixed" or rng.random() < {"elastic": 0.6, "auto": 0.15, "wait": 0.05}[policy]:
        return Habits()
    kinds = {rng.choice(_TRANSFERS)} if policy == "elastic" else set(rng.sample(list(Habit), rng.randint(1, 4)))
    if Habit.KEEPS in kinds:
        kinds.add(Habit.MANUAL)
    if policy != "wait" and not kinds.intersection(_UNSHARED):
        kinds.discard(Habit.HOOKS)  # Only a run that waits already looks at what they do.
    ordered = tuple(habit for habit in Habit if habit in kinds)
    return Habits(ordered, rng.choice((0, 0, 2, 4, 7)), rng.choice((1, 1, 2, 64)), rng.choice(list(Handling)))
