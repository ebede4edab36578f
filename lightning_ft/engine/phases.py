"""The stretches of training that are done whole or not at all: a step, and under the waiting policy a few more."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning_ft.engine.census import Census
from lightning_ft.engine.interfaces import Phase, Place, Rewindable
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.errors import QuorumTimeout

_FIRST_WATCHED_STEPS = 3
_WATCH_EVERY_N_STEPS = 97
"""A prime, so that it keeps step with no schedule of the user's."""
_MOST_FRUITLESS_ATTEMPTS = 20


class Phases:
    """Opens a phase, and then either closes it or takes it back."""

    def __init__(self, model: Rewindable, member: Member, policy: Policy) -> None:
        self.census = Census(model, member, policy)
        self.current: Phase | None = None
        self.steps = 0
        """How many the run has closed since its start or resume."""
        self.is_watched = False
        """Whether the current step is searched for what it changes."""
        self.is_whole = False
        """Whether the current phase began with every slot, and would be abandoned without one."""
        self.was_lost = False
        """Whether the last phase was taken back."""
        self.was_paused = False
        """Whether the current step has had a validation between its batches."""
        self._model = model
        self._member = member
        self._policy = policy
        self._attempts: list[object] = []
        self._way_back: tuple[Phase, Callable[[], bool], Callable[[], None]] | None = None

    @property
    def is_young(self) -> bool:
        """Whether the program's habits are still being learnt."""
        return self.steps <= _FIRST_WATCHED_STEPS

    @property
    def is_undoable(self) -> bool:
        """Whether a loss would have the current phase taken back."""
        return self.is_whole or self._member.workers > 1

    def open(self, phase: Phase, *, watched: bool) -> None:
        policy, is_step = self._policy, phase is Phase.STEP
        self.current, self.was_lost, self.was_paused = phase, False, False
        self.is_whole = policy.waits and not policy.goes_without
        is_due = self.steps < _FIRST_WATCHED_STEPS or self.steps % _WATCH_EVERY_N_STEPS == 0
        self.is_watched = is_step and (watched or is_due)
        self.census.is_current = False
        self._model.mark(phase, fully=self.is_undoable or self.is_watched)
        self._member.begin_phase(needs_everyone=self.is_whole)
        self._member.vitals.needs_everyone = self.is_whole

    def remember(self, phase: Phase | None) -> None:
        """Under any policy, and past the phase's last round: monitoring callbacks come after that, and may fail."""
        self._way_back = None
        if phase is not None:
            self._way_back = phase, self._model.remember(phase), self.census.remember()

    def go_back(self) -> Place | None:
        """To the start of the phase that was remembered, if any."""
        if self._way_back is None:
            return None
        (phase, restore_model, restore_census), self._way_back = self._way_back, None
        restore_census()
        return Place(phase, restore_model())

    def note(self, trait: Trait, reason: str) -> None:
        """What this replica has just seen. If that calls for waiting, it counts for the step under way too."""
        policy = self._policy
        policy.note(trait, reason)
        is_new = self.current is Phase.STEP and self._member.in_phase and not self._member.needs_everyone
        if is_new and (trait is Trait.COLLECTIVE or (policy.is_about_to_wait and not policy.goes_without)):
            self._member.need_everyone()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a validation between accumulated batches, which has its own way with losses."""
        member, self.was_paused = self._member, True
        member.gather("a pause in a step", lambda: None)
        needs_everyone, view = member.needs_everyone, member.view.number
        member.end_phase()
        yield
        member.begin_phase(needs_everyone=needs_everyone)
        if member.workers > 1 and member.view.number != view:
            member.lose_phase("an abandoned validation takes gradients with it that siblings have yet to sum")

    def confirm(self, *, is_commit: bool = False) -> None:
        """Closes a phase that is still open, in a round of its own. `is_commit`: a step's update is yet to come."""
        if self.current is None:
            return
        member, purpose = self._member, f"the end of {self.current.value}"
        own = self.census.statement(looks=self._policy.waits)
        statements = member.commit(f"the agreement on {purpose}", lambda: member.exchange(purpose, own))
        self.close()
        self.census.take_in(statements, of_commit=is_commit)

    def close(self) -> None:
        """After a round: nothing before it can be taken back."""
        self.steps += self.current is Phase.STEP
        self.current, self._attempts = None, []
        self._member.end_phase()
        self._model.unmark()

    def take_back(self) -> None:
        member = self._member
        self.current, self.was_lost = None, True
        member.end_phase()
        self._model.rewind()
        self._attempts.append(member.view.members)
        if self._attempts.count(member.view.members) > _MOST_FRUITLESS_ATTEMPTS:
            raise QuorumTimeout(
                f"Replicas {member.view.slots} are alive, but a transfer between them has failed in each of "
                f"{_MOST_FRUITLESS_ATTEMPTS} attempts. The last error: {member.last_error}\n"
                "Mend its cause, and run the same command again."
            )
