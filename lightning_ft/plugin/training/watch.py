"""Finds out whether a batch's gradients depend on who computes it, and what else computing it changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ft.attributes.tensors import copies_of, digests_of
from lightning_ft.attributes.tracker import Sights
from lightning_ft.data.rank_reads import RankReads
from lightning_ft.engine.interfaces import Phase
from lightning_ft.engine.phases import Phases
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.plugin.accessors import optimizer_settings, parameter_groups, set_optimizer_setting
from lightning_ft.plugin.state.own_state import OwnState
from lightning_ft.transport.digests import digest

Copies = dict[str, Callable[[], None]]

_SETTINGS = "an optimizer's settings"


class StepWatch:
    """Reads of the rank are noticed in every step. Changes are searched for in watched steps, and in every takeover."""

    def __init__(self, trainer: Trainer, state: OwnState, phases: Phases, policy: Policy) -> None:
        self.computed: set[str] = set()
        """The attributes and tensors that computing a batch has been seen to change."""
        self.first_digests: dict[str, str] = {}
        """Of the tensors at the start of the step under way, if it is watched."""
        self._trainer = trainer
        self._state = state
        self._groups: list[dict[str, Any]] = []
        self._gradients: str | None = None
        self._hooks_edit = False
        self._phases = phases
        self._policy = policy
        self._digests: dict[str, str] = {}
        self._start: tuple[Sights, Copies] | None = None
        self._first_copies: Copies = {}

    def step_begins(self, copies: Copies) -> None:
        """`copies`: of tensors that may turn out to change."""
        self._first_copies, self._start = copies, None
        self.first_digests = self._digests = digests_of(self._state.everything()) if self._phases.is_watched else {}

    def step_ends(self) -> None:
        self._first_copies, self._start, self.first_digests = {}, None, {}

    def before_loading(self, *, accumulates: bool) -> None:
        RankReads.take()
        if accumulates:
            self._note_hooks_changes(self._look())

    def look_between_batches(self) -> None:
        changed = self._state.look(thorough=True)
        if self._phases.current is Phase.STEP and self._phases.is_watched:
            self._note_hooks_changes(changed)

    def after_loading(self) -> None:
        self._note_computation("loading a batch", self._look())

    def before_computing(self, *, accumulates: bool, hooks_edit: bool, stands_in: bool) -> None:
        """The batch's start hooks have run. `stands_in`: whether this step may go on to another replica's batches."""
        has_read_rank, changed = RankReads.take(), self._look()
        if hooks_edit and not self._hooks_edit:
            self._hooks_edit = True
            self._state.look(thorough=True)
            changed = changed | {name for name in self._state.tracker.changed if self._may_edit_batches(name)}
        if hooks_edit and (has_read_rank or changed):
            what = "reads its rank" if has_read_rank else f"changes {min(changed)}"
            self._phases.note(Trait.RANKED, f"on_train_batch_start edits the batch, and {what}")
        if accumulates:
            self._note_hooks_changes(changed)
            if self._gradients is not None and self._gradients != self._digest_gradients():
                self._phases.note(Trait.OWN_STATE, "a hook changes gradients between accumulated batches")
            return
        state, self._groups = self._state, self._settings() if self._phases.is_watched else []
        state.tensors.changed |= self._changed_tensors()
        if stands_in and (self.computed or self._phases.is_watched):
            state.look()
            self._start = (
                state.tracker.sights,
                self._first_copies | copies_of(state.everything(), self.computed, recurs=True),
            )

    def after_computing(self, *, is_last: bool, updates: bool, is_short: bool) -> None:
        """`updates`: whether optimizers have run meanwhile. `is_short`: whether a replica is away."""
        attributes = self._look()  # First, since it finds the large tensors that have been bound anew.
        tensors = self._changed_tensors() if is_last else set()
        if updates and tensors:
            tensors &= self._state.untrained().keys()
        self._state.tensors.changed |= tensors
        self._gradients = self._digest_gradients() if not is_last and (self._phases.is_watched or is_short) else None
        settings = {_SETTINGS} if self._groups and self._groups != self._settings() and not updates else set()
        self._note_computation("training_step", attributes | tensors | settings)

    @contextmanager
    def standing_in(self, *, for_good: bool) -> Iterator[None]:
        """Another replica's batches start from what this one's own did. What all change alike is changed once.

        With `for_good`, they add to what is this replica's own, such as a training metric.
        """
        state, tracker = self._state, self._state.tracker
        state.look()
        tensors, settings = state.everything(), self._settings()
        sights, digests, copies = tracker.sights, digests_of(tensors), copies_of(tensors, self.computed)
        census = self._phases.census
        # A metric's count may be the same everywhere, and still belongs with its own sum.
        common = {name for name in census.common if not state.is_metrics(name)} if for_good else set(sights)
        if self._start is not None:
            tracker.restore(self._start[0], self.computed & common | tracker.rebound_since(self._start[0]))
            for name in self.computed & self._start[1].keys():
                self._start[1][name]()
        RankReads.take()
        yield
        state.look()
        unlike, after = tracker.changed_since(sights), digests_of(state.everything())
        tracker.restore(sights, (unlike & common if for_good else unlike) | tracker.rebound_since(sights))
        census.set_apart(unlike - common if for_good else set())
        unlike |= {name for name, now in after.items() if now != digests.get(name)}
        for restore in copies.values():
            restore()
        if settings != self._settings():
            unlike.add(_SETTINGS)
            for group, values in zip(parameter_groups(self._trainer), settings, strict=True):
                for key, value in values.items():
                    set_optimizer_setting(group, key, value)
        causes = [f"changed {name}" for name in sorted(unlike) if state.matters(name)]
        if for_good and (causes := causes + ["read the rank"] * RankReads.take()):
            self._policy.note(Trait.INEXACT, f"a lost replica's batch has {causes[0]} on the one that took it over")

    def _settings(self) -> list[dict[str, Any]]:
        return optimizer_settings(self._trainer)

    def _may_edit_batches(self, name: str) -> bool:
        callback = self._state.callback_of(name)
        return callback is not None and is_overridden("on_train_batch_start", callback, Callback)

    def _look(self) -> set[str]:
        return self._state.look(thorough=True) if self._phases.is_watched else set()

    def _changed_tensors(self) -> set[str]:
        if not self._phases.is_watched:
            return set()
        before, self._digests = self._digests, digests_of(self._state.everything())
        return {name for name, now in self._digests.items() if before.get(name) != now}

    def _digest_gradients(self) -> str:
        return digest(p.grad for p in self._trainer.lightning_module.parameters() if p.grad is not None)

    def _note_computation(self, what: str, changed: set[str]) -> None:
        self.computed |= changed
        if RankReads.take():
            self._phases.note(Trait.RANKED, f"{what} reads its rank")
        if names := sorted(filter(self._state.matters, changed)):
            self._phases.note(Trait.CHANGES, f"{what} changes {names[0]}")

    def _note_hooks_changes(self, changed: set[str]) -> None:
        """Hooks do not run for another replica's batches, which would all see the last value."""
        if names := sorted(filter(self._state.matters, changed)):
            self._phases.note(Trait.OWN_STATE, f"a hook changes {names[0]} between accumulated batches")
