"""Where a replica is healed: joiners are admitted between two steps, and get the leader's state, or a twin's."""

from collections.abc import Callable

from lightning_ft.engine.exits import JoinedAtTheEnd
from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.state import ReplicaState
from lightning_ft.engine.state_transfer import hand_over
from lightning_ft.engine.twins import twins_of
from lightning_ft.events import describe_bytes
from lightning_ft.membership.replicas import name_of

RUN_IS_OVER = "run_is_over"


class Healer:
    """Both sides of an admission: the members', of which the leader is the donor, and the joiners'."""

    def __init__(self, member: Member, state: ReplicaState, log: ReplicaLog, now: Callable[[], float]) -> None:
        self._member = member
        self._state = state
        self._log = log
        self._now = now

    def admit(self, **more: object) -> None:
        """Takes the waiting joiners into a new view. They are sent `more` with the state."""
        checkpoint = self._state.save(for_peer=True)
        checkpoint[SECTION].update(more)
        self._admission(checkpoint)

    def join(self) -> Checkpoint:
        """Waits to be admitted, and returns what this replica was healed with."""
        self._state.model.destinations()  # Before it asks, so that nobody waits for its memory.
        return self._admission({})

    def heal_at_the_end(self) -> None:
        """After the last round, for joiners whose machines have no other way to the result."""
        twins = twins_of(self._member)
        with self._state.model.alone():
            checkpoint = self._state.save(for_peer=True) if twins.leads else {SECTION: {}}
        checkpoint[SECTION][RUN_IS_OVER] = True
        hand_over(twins, checkpoint, self._state.model.named_tensors)

    def _admission(self, checkpoint: Checkpoint) -> Checkpoint:
        member, model = self._member, self._state.model

        def attempt() -> None:
            nonlocal checkpoint
            started = self._now()
            named = model.named_tensors if member.healed else model.destinations
            received = hand_over(twins_of(member), checkpoint, named)
            if received is None:
                return
            # Kept, because this replica may be the only one left to heal others before the round is over.
            checkpoint = received.state
            self._state.load(checkpoint, from_peer=True)
            member.vitals.step = self._state.global_step
            member.mark_healed()
            seconds = self._now() - started
            self._log.event(
                "healed", donor=received.donors[0], donors=received.donors, bytes=received.bytes, seconds=seconds
            )
            self._log.say(
                f"{member.name} healed from {name_of(received.donors[0], member.workers)} "
                f"({describe_bytes(received.bytes)} in {seconds:.2f} s); {len(member.view.members)} of {member.size}"
                f"{' workers' * (member.workers > 1)}"
            )
            if checkpoint[SECTION].get(RUN_IS_OVER):
                raise JoinedAtTheEnd

        member.gather("the admission of joiners", attempt, admitting=True)
        return checkpoint
