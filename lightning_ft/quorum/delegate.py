"""One supervisor's dealings with the coordinator: it learns the state, and chairs the run if nobody else does.

It owns no clock, thread or socket, so the simulator runs it as it is.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from lightning_ft.errors import TurnedAway
from lightning_ft.quorum.board import CHAIR, STATE, Board, Watch
from lightning_ft.quorum.chair import Chair
from lightning_ft.quorum.coordinators.interface import Coordinator, CoordinatorUnavailable
from lightning_ft.quorum.reach import Answer
from lightning_ft.quorum.records import Chairs, Ending, Host, Machine, State, Terms
from lightning_ft.quorum.sealing import Sealer, Unreadable
from lightning_ft.quorum.tenancy import Tenancy
from lightning_ft.settings import Settings


class CallIsOver(Exception):
    """The other machines have made this call of `fit`, `validate`, `test` or `predict` without this one."""

    def __init__(self, run: Terms, *, completed: bool, ending: Ending | None = None) -> None:
        self.ending = ending
        """Set if this machine took part, and only missed the end."""
        self.run = run
        """The terms of the call that they are at."""
        self.completed = completed


class Delegate:
    def __init__(
        self,
        coordinator: Coordinator,
        sealer: Sealer,
        host: Host,
        terms: Terms,
        settings: Settings,
        *,
        node: int,
        needed: int,
        new_id: Callable[[], str],
    ) -> None:
        self.state: State | None = None
        """As of the last exchange. None if the coordinator holds none for this call."""
        self._board = Board(coordinator, sealer, terms)
        self._tenancy = Tenancy(self._board, host, terms, settings, node)
        self._host = host
        self._terms = terms
        self._settings = settings
        self._new_chair = lambda: Chair(terms, settings, needed, new_id)
        self._chair: Chair | None = None
        self._stored_state: bytes | None = None
        self._chair_watch = Watch()
        self._seen_alive: str | None = None
        """The last lineage of which a member has answered this machine."""
        self._beat = 0
        self._since_chairs_s = 0.0

    @property
    def block(self) -> int | None:
        return self._tenancy.block

    @property
    def rival(self) -> Host | None:
        return self._tenancy.rival

    def exchange(
        self, describe: Callable[[int], Machine], memory: State | None, answers: Mapping[str, Answer], elapsed_s: float
    ) -> bool:
        """`describe` gives this machine's record for a block, and `memory` is the last state that it has followed.

        Returns False while another run, or an earlier call of this one, has the coordinator.
        Raises `CoordinatorUnavailable`, `TurnedAway` or `CallIsOver`.
        """
        self._since_chairs_s += elapsed_s
        try:
            if not self._follow_the_chair(memory, elapsed_s):
                self.state = None
                return False
            if memory and any(answers.get(host.id) is Answer.ANSWERED for host in memory.hosts.values()):
                self._seen_alive = memory.lineage
            if self.block is None:
                self._tenancy.seek(self.state, memory, answers, elapsed_s)
            if self.block is not None:
                record = describe(self.block)
                if record.lineage is not None and record.lineage == self._seen_alive and not record.veteran:
                    # It is no restart of the job, and the checkpoint that it was launched with may be old by now.
                    record = replace(record, veteran=True)
                self._tenancy.publish(record, self.state, memory, elapsed_s)
            if self._chair is not None:
                self._preside(self._chair, memory, elapsed_s)
            return True
        except CoordinatorUnavailable:
            # Whoever was silent meanwhile may only have been unable to speak.
            self._chair, self._chair_watch, self.state = None, Watch(), None
            self._tenancy.start_afresh()
            raise

    def others(self) -> list[Machine]:
        """The machines that have not left."""
        records = self._board.read_machines()[1]
        return [machine for machine in records.values() if machine.host.id != self._host.id and not machine.gone]

    def depart(self, last_words: Machine | None) -> None:
        """Leaves nothing behind but `last_words`, which a run that goes on needs to hear."""
        with suppress(CoordinatorUnavailable):
            self._tenancy.vacate(last_words)
            if self._chair is not None:
                self._board.swap(CHAIR, self._chair_watch.value, None)

    def _follow_the_chair(self, memory: State | None, elapsed_s: float) -> bool:
        """Takes the chair if it is empty, and reads the state if it has changed."""
        watch = self._chair_watch
        stored = self._board.read(CHAIR)
        watch.see(stored, elapsed_s)
        chairs = self._board.open(CHAIR, stored, Chairs)
        remembers = memory is not None and memory.view is not None
        if isinstance(chairs, Chairs) and chairs.terms == self._terms:
            if chairs.id == self._host.id:
                take = self._chair is None
            else:
                self._chair, take = None, watch.still_s >= self._settings.late_after
            if not take:
                if self._chair is None and chairs.stamp != (self.state.stamp if self.state else None):
                    self._take_state(self._board.read(STATE), memory)
                return True
        elif chairs is not None:
            self._chair = None
            if remembers and isinstance(chairs, Chairs) and chairs.terms.call > self._terms.call:
                self._take_state(self._board.read(STATE), memory)  # It may tell how this call has ended.
            if not self._outranks(chairs, remembers) and watch.still_s < self._settings.heartbeat_timeout:
                if watch.changes and not remembers:
                    self._object_to(chairs)
                return False

        silent_s = watch.still_s
        self._take_state(self._board.read(STATE), memory)
        self._chair = None
        if self._write_chairs(memory):
            self._chair = self._new_chair()
            if isinstance(chairs, Chairs) and chairs.id != self._host.id:
                self._chair.presence.suspect(chairs.id, silent_s)
        return True

    def _outranks(self, chairs: Chairs | Unreadable, remembers: bool) -> bool:
        """Whether a live chair of other terms was merely the first to reach an empty coordinator."""
        if isinstance(chairs, Unreadable):
            return False
        if chairs.terms.call == self._terms.call:
            return remembers and not chairs.remembers
        # It has restarted the program, or has missed the end of its call.
        return chairs.terms.call < self._terms.call and (chairs.stamp is None or (remembers and not chairs.remembers))

    def _object_to(self, chairs: Chairs | Unreadable) -> None:
        """The chair is alive, and its run is not this machine's."""
        if isinstance(chairs, Unreadable):
            raise TurnedAway(f"This machine cannot join the run: {chairs}.")
        theirs, ours = chairs.terms, self._terms
        if theirs.call > ours.call:
            raise CallIsOver(theirs, completed=False)
        if theirs.call == ours.call:
            raise TurnedAway(f"This machine cannot join the run: {_difference(theirs, ours)}.")

    def _take_state(self, stored: bytes | None, memory: State | None) -> None:
        state = self._board.open(STATE, stored, State)
        self._stored_state, self.state = stored, None
        if not isinstance(state, State):
            return
        outcome = state.ending.outcome if state.ending else None
        took_part = memory is not None and memory.lineage == state.lineage
        if state.terms == self._terms:
            self.state = state
            if outcome == "completed" and not took_part:
                raise CallIsOver(state.terms, completed=True)
        elif state.terms.call > self._terms.call and (outcome in (None, "completed") or not self._terms.fitting):
            missed = state.inherited if memory is not None and state.succeeds == memory.lineage else None
            raise CallIsOver(state.terms, completed=outcome == "completed", ending=missed)

    def _preside(self, chair: Chair, memory: State | None, elapsed_s: float) -> None:
        stored, machines = self._board.read_machines()
        if stored != self._stored_state:
            # The records may have been read before this state was written.
            self._take_state(stored, memory)
        elif not self._must_hold_back(machines, memory):
            successor = chair.decide(self.state, machines, elapsed_s)
            if successor is not self.state:
                if (
                    self.state is None
                    and successor
                    and isinstance(old := self._board.open(STATE, stored, State), State)
                ):
                    successor = (
                        successor if successor.view else replace(successor, succeeds=old.lineage, inherited=old.ending)
                    )
                sealed = None if successor is None else self._board.seal(STATE, successor)
                self._take_state(self._board.swap(STATE, stored, sealed), memory)
        chairs = self._board.open(CHAIR, self._chair_watch.value, Chairs)
        announced = isinstance(chairs, Chairs) and chairs.stamp == (self.state.stamp if self.state else None)
        if (not announced or self._since_chairs_s >= self._settings.beat_interval) and not self._write_chairs(memory):
            self._chair = None

    def _must_hold_back(self, machines: Mapping[int, Machine], memory: State | None) -> bool:
        """A spare has no record in which to show what it knows, but must not start a second history either."""
        if self.state and self.state.ending and memory and memory.lineage == self.state.lineage:
            return True  # The end is this machine's too.
        offered = any(machine.memory for machine in machines.values())
        return self.state is None and memory is not None and memory.view is not None and not offered

    def _write_chairs(self, memory: State | None) -> bool:
        self._beat += 1
        stamp, remembers = self.state.stamp if self.state else None, memory is not None and memory.view is not None
        sealed = self._board.seal(CHAIR, Chairs(self._host.id, self._terms, stamp, self._beat, remembers))
        stored = self._board.swap(CHAIR, self._chair_watch.value, sealed)
        self._chair_watch.see(stored, 0.0)
        self._since_chairs_s = 0.0
        return stored == sealed


def _difference(theirs: Terms, ours: Terms) -> str:
    def named(terms: Terms) -> dict[str, object]:
        sizes = {"the world size": terms.size, "the number of replicas for each supervisor": terms.block}
        return {**sizes, **dict(terms.options), "having a Snapshot callback": terms.can_restart}

    there, here = named(theirs), named(ours)
    name = next((name for name in here if there.get(name) != here[name]), None)
    if name is None:
        return "it runs another program"
    return f"{name} is {there.get(name)} there, and {here[name]} here. Run the same command on every machine"
