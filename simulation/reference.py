"""A scenario's program as it runs without faults, for all slots at once and without any of the engine's code."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightning_ft.engine.interfaces import Phase
from simulation.habits import Habit, mix
from simulation.model import Own, clipped, gradient_of, word_for
from simulation.scenario import Scenario


class Reference:
    """Runs only as far as it is asked about."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._habits, self._slots = scenario, scenario.habits, range(scenario.size)
        self._own = [Own()] * scenario.size
        self._parts, self._step = [np.float32(0)] * scenario.workers, 0
        self._gradients = [np.float32(0)] * scenario.size
        self._weights: dict[int, list[np.float32]] = {}
        self._states: dict[tuple[Phase, int, int], list[Own]] = {}
        self._epochs = self._run()
        self._finished = -1

    def weight_after(self, epoch: int, step: int, part: int) -> float:
        self._run_through(epoch)
        return float(self._weights[step][part])

    def own_before(self, phase: Phase, epoch: int, position: int, slot: int) -> Own | None:
        """None if the program has no such place."""
        self._run_through(epoch)
        states = self._states.get((phase, epoch, position))
        return states[slot] if states else None

    def _run_through(self, epoch: int) -> None:
        while self._finished < epoch:
            self._finished = next(self._epochs)

    def _run(self) -> Iterator[int]:
        scenario, epoch, length = self._scenario, 0, self._scenario.epoch_batches
        while True:
            self._hooks(Phase.EPOCH_START, epoch, 0)
            for first in range(0, length, scenario.accumulates):
                window = range(first, min(first + scenario.accumulates, length))
                self._states[Phase.STEP, epoch, first] = self._own
                self._train(window)
                if window.stop == scenario.validates_at:
                    self._hooks(Phase.VALIDATION, epoch, window.stop)
            self._gradients = [np.float32(0)] * scenario.size
            self._hooks(Phase.EPOCH_END, epoch, length)
            yield epoch
            epoch += 1

    def _hooks(self, phase: Phase, epoch: int, position: int) -> None:
        self._states[phase, epoch, position] = self._own
        if Habit.HOOKS in self._habits:
            heard = self._said_by(self._slots)
            self._own = [own.changed(slot, heard) for slot, own in enumerate(self._own)]

    def _train(self, window: range) -> None:
        habits, step = self._habits, self._step
        for position in window:
            self._own = [own.at_batch(habits, s, step, position == window[0]) for s, own in enumerate(self._own)]
            self._backward(position, step)
        self._update()
        if Habit.MANUAL in habits:
            self._backward(window[0], step)
            if not habits.keeps_gradients(window[0]):
                self._update()
        if habits.shows(Habit.LATE_TALK, step):
            heard = self._said_by(self._slots)
            self._own = [own.taught(heard) for own in self._own]
        if Habit.LATE_TEACHER in habits:
            self._own = [own.taught(step) for own in self._own]
        if Habit.LATE_STATE in habits:
            self._own = [own.changed(slot, step) for slot, own in enumerate(self._own)]

    def _backward(self, position: int, step: int) -> None:
        pair = self._slots[-2:] if self._habits.shows(Habit.PAIR, step) else ()
        from_all = self._said_by(self._slots) if self._habits.shows(Habit.COLLECTIVE, step) else 0
        for slot, own in enumerate(self._own):
            heard = from_all + (self._said_by(pair) if slot in pair else 0)
            replica, part = divmod(slot, len(self._parts))
            heard += _among_siblings([word_for(float(weight), replica, position) for weight in self._parts])
            self._gradients[slot] += gradient_of((slot, position), float(self._parts[part]), own, heard)

    def _update(self) -> None:
        workers = len(self._parts)
        means = [mean_in_order(self._gradients[part::workers]) for part in range(workers)]
        norm = _among_siblings([hash(float(mean)) for mean in means])
        self._parts = [old / np.float32(2) + clipped(mean, norm) for old, mean in zip(self._parts, means, strict=True)]
        self._gradients = [np.float32(0)] * len(self._slots)
        self._step += 1
        self._weights[self._step] = self._parts

    def _said_by(self, slots: Sequence[int]) -> int:
        return mix(*(self._own[slot].word(slot) for slot in slots))


def _among_siblings(words: list[int]) -> int:
    return mix(*words) if len(words) > 1 else 0


def mean_in_order(values: list[np.float32]) -> np.float32:
    factor = np.float32(1 / len(values))
    while len(values) > 1:
        values = [sum(values[first : first + 2], np.float32(0)) for first in range(0, len(values), 2)]
    return values[0] * factor
