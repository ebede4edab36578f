"""One supervisor's dealings with the coordinator: it gets a block, publishes its record, and learns the state.

It owns no clock, thread or socket, so the simulator runs it as it is.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from lightning_ft.errors import TurnedAway
from lightning_ft.quorum.chair import Chair
from lightning_ft.quorum.coordinators.interface import Coordinator, CoordinatorUnavailable
from lightning_ft.quorum.reach import Answer
from lightning_ft.quorum.records import Chairs, Ending, Host, Machine, State, Terms
from lightning_ft.quorum.sealing import R, Sealer, Unreadable
from lightning_ft.settings import Settings

_STATE, _CHAIR = "state", "chair"


class CallIsOver(Exception):
    """The other machines have made this call of `fit`, `validate`, `test` or `predict` without this one."""

    def __init__(self, run: Terms, *, completed: bool, ending: Ending | None = None) -> None:
        self.ending = ending
        """Set if this machine took part, and only missed the end."""
        self.run = run
        """The terms of the call that they are at."""
        self.completed = completed


class _Watch:
    """For how long a key has kept its value."""

    def __init__(self) -> None:
        self.value: bytes | None = None
        self.still_s = 0.0
        self.changes = -1

    def see(self, value: bytes | None, elapsed_s: float) -> None:
        changed = self.changes < 0 or value != self.value
        self.value, self.still_s, self.changes = (
            value,
            0.0 if changed else self.still_s + elapsed_s,
            self.changes + changed,
        )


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
        self.block: int | None = None
        """None while this machine is a spare."""
        self.state: State | None = None
        """As of the last exchange. None if the coordinator holds none for this call."""
        self.rival: Host | None = None
        """Who has the block that this machine's rank entitles it to."""
        self._coordinator = coordinator
        self._sealer = sealer
        self._host = host
        self._terms = terms
        self._settings = settings
        self._node = node
        self._new_chair = lambda: Chair(terms, settings, needed, new_id)
        self._chair: Chair | None = None
        self._opened: dict[str, tuple[bytes, State | Machine | Chairs | Unreadable]] = {}
        self._stored_state: bytes | None = None
        self._stored_record: bytes | None = None
        self._published: Machine | None = None
        self._chair_watch, self._rival_watch = _Watch(), _Watch()
        self._beat = 0
        self._since_record_s = self._since_chairs_s = 0.0

    def exchange(
        self, describe: Callable[[int], Machine], memory: State | None, answers: Mapping[str, Answer], elapsed_s: float
    ) -> bool:
        """`describe` gives this machine's record for a block, and `memory` is the last state that it has followed.

        Returns False while another run, or an earlier call of this one, has the coordinator.
        Raises `CoordinatorUnavailable`, `TurnedAway` or `CallIsOver`.
        """
        self._since_record_s += elapsed_s
        self._since_chairs_s += elapsed_s
        try:
            if not self._follow_the_chair(memory, elapsed_s):
                self.state = None
                return False
            if self.block is None:
                self._seek_block(memory, answers, elapsed_s)
            if self.block is not None:
                self._publish(describe(self.block), memory)
            if self._chair is not None:
                self._preside(self._chair, memory, elapsed_s)
            return True
        except CoordinatorUnavailable:
            # Whoever was silent meanwhile may only have been unable to speak.
            self._chair, self._published, self.state = None, None, None
            self._chair_watch, self._rival_watch = _Watch(), _Watch()
            raise

    def others(self) -> list[Machine]:
        """The machines that have not left."""
        records = self._read_machines()[1]
        return [machine for machine in records.values() if machine.host.id != self._host.id and not machine.gone]

    def depart(self, last_words: Machine | None) -> None:
        """Leaves nothing behind but `last_words`, which a run that goes on needs to hear."""
        with suppress(CoordinatorUnavailable):
            if self.block is not None and self._stored_record is not None:
                key = _key(self.block)
                record = None if last_words is None else replace(last_words, gone=True, beat=self._beat + 1)
                sealed = None if record is None else self._sealer.seal(key, record)
                self._coordinator.swap(key, self._stored_record, sealed)
            if self._chair is not None:
                self._coordinator.swap(_CHAIR, self._chair_watch.value, None)

    def _follow_the_chair(self, memory: State | None, elapsed_s: float) -> bool:
        """Takes the chair if it is empty, and reads the state if it has changed."""
        watch = self._chair_watch
        (stored,) = self._coordinator.read([_CHAIR])
        watch.see(stored, elapsed_s)
        chairs = self._open(_CHAIR, stored, Chairs)
        remembers = memory is not None and memory.view is not None
        if isinstance(chairs, Chairs) and chairs.terms == self._terms:
            if chairs.id == self._host.id:
                take = self._chair is None
            else:
                self._chair, take = None, watch.still_s >= self._settings.late_after
            if not take:
                if self._chair is None and chairs.stamp != (self.state.stamp if self.state else None):
                    self._take_state(self._coordinator.read([_STATE])[0], memory)
                return True
        elif chairs is not None:
            self._chair = None
            # A machine that has restarted the program may be the first to reach an empty coordinator.
            outranks = remembers and isinstance(chairs, Chairs) and not chairs.remembers
            if not outranks and watch.still_s < self._settings.heartbeat_timeout:
                if watch.changes and not remembers:
                    self._object_to(chairs)
                return False

        silent_s = watch.still_s
        self._take_state(self._coordinator.read([_STATE])[0], memory)
        self._chair = None
        if self._write_chairs(memory):
            self._chair = self._new_chair()
            if isinstance(chairs, Chairs) and chairs.id != self._host.id:
                self._chair.presence.suspect(chairs.id, silent_s)
        return True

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
        state = self._open(_STATE, stored, State)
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

    def _seek_block(self, memory: State | None, answers: Mapping[str, Answer], elapsed_s: float) -> None:
        state = self.state
        if state is not None and state.ending:
            if state.ending.outcome == "completed":
                return
            state = None
        known = state or memory
        seated = next((b for b, host in known.hosts.items() if host.id == self._host.id), None) if known else None
        # Without a state, nothing but this machine's memory says that its block has passed to another.
        passed_on = state is None and memory is not None and self._node in memory.hosts
        own = seated if seated is not None else None if passed_on else self._node
        vacant = state.vacant if state else {}
        for block in [own] * (own in self._terms.blocks) + list(vacant)[:1]:
            if block is None:
                continue
            (stored,) = self._coordinator.read([_key(block)])
            holder = self._open(_key(block), stored, Machine)
            free = (
                not isinstance(holder, Machine) or holder.gone or holder.host.id in (self._host.id, vacant.get(block))
            )
            if block == own and isinstance(holder, Machine) and not free:
                self.rival = holder.host
                self._rival_watch.see(stored, elapsed_s)
                free = (block == seated and self._prevails(holder, memory)) or self._rival_is_dead(answers)
            if free:
                self.block, self._stored_record, self._published, self.rival = block, stored, None, None
                self._rival_watch = _Watch()
                return

    def _rival_is_dead(self, answers: Mapping[str, Answer]) -> bool:
        """One that answers is alive, though it may be frozen or cut off from the coordinator."""
        answer, still_s = answers.get(self.rival.id) if self.rival else None, self._rival_watch.still_s
        if answer is Answer.REFUSED:
            return still_s >= self._settings.late_after
        return answer is Answer.UNREACHABLE and still_s >= self._settings.heartbeat_timeout

    def _prevails(self, other: Machine, memory: State | None) -> bool:
        """Over another machine that has written under this one's block."""
        if self.state is not None and self.state.current_view:
            return any(host.id == self._host.id for host in self.state.hosts.values())
        return memory is not None and (other.memory is None or other.memory.version < memory.version)

    def _publish(self, record: Machine, memory: State | None) -> None:
        if self.block is None:
            return
        if memory and memory.view and not (self.state and self.state.continues(memory)):
            record = replace(record, memory=memory)
        # Steps come too fast to be news.
        news = replace(record, step=0)
        if news == self._published and self._since_record_s < self._settings.beat_interval:
            return
        key = _key(self.block)
        self._beat += 1
        sealed = self._sealer.seal(key, replace(record, beat=self._beat))
        stored = self._coordinator.swap(key, self._stored_record, sealed)
        if stored != sealed:
            holder = self._open(key, stored, Machine)
            if isinstance(holder, Machine) and holder.host.id != self._host.id and not self._prevails(holder, memory):
                self.block = self._stored_record = None
                return
            stored = self._coordinator.swap(key, stored, sealed)
        if stored == sealed:
            self._stored_record, self._published, self._since_record_s = sealed, news, 0.0

    def _preside(self, chair: Chair, memory: State | None, elapsed_s: float) -> None:
        stored, machines = self._read_machines()
        if stored != self._stored_state:
            # The records may have been read before this state was written.
            self._take_state(stored, memory)
        elif not self._must_hold_back(machines, memory):
            successor = chair.decide(self.state, machines, elapsed_s)
            if successor is not self.state:
                if self.state is None and successor and isinstance(old := self._open(_STATE, stored, State), State):
                    successor = (
                        successor if successor.view else replace(successor, succeeds=old.lineage, inherited=old.ending)
                    )
                sealed = None if successor is None else self._sealer.seal(_STATE, successor)
                self._take_state(self._coordinator.swap(_STATE, stored, sealed), memory)
        chairs = self._open(_CHAIR, self._chair_watch.value, Chairs)
        announced = isinstance(chairs, Chairs) and chairs.stamp == (self.state.stamp if self.state else None)
        if (not announced or self._since_chairs_s >= self._settings.beat_interval) and not self._write_chairs(memory):
            self._chair = None

    def _must_hold_back(self, machines: Mapping[int, Machine], memory: State | None) -> bool:
        """A spare has no record in which to offer its memory, but must not start a second history either."""
        offered = any(machine.memory for machine in machines.values())
        return self.state is None and memory is not None and memory.view is not None and not offered

    def _write_chairs(self, memory: State | None) -> bool:
        self._beat += 1
        stamp, remembers = self.state.stamp if self.state else None, memory is not None and memory.view is not None
        sealed = self._sealer.seal(_CHAIR, Chairs(self._host.id, self._terms, stamp, self._beat, remembers))
        stored = self._coordinator.swap(_CHAIR, self._chair_watch.value, sealed)
        self._chair_watch.see(stored, 0.0)
        self._since_chairs_s = 0.0
        return stored == sealed

    def _read_machines(self) -> tuple[bytes | None, dict[int, Machine]]:
        keys = [_key(block) for block in self._terms.blocks]
        state, *stored = self._coordinator.read([_STATE, *keys])
        machines = {}
        for block, (key, sealed) in enumerate(zip(keys, stored, strict=True)):
            machine = self._open(key, sealed, Machine)
            if not isinstance(machine, Machine) or machine.terms != self._terms:
                continue
            if [standing.seat.slot for standing in machine.standings] == list(self._terms.slots_of(block)):
                machines[block] = machine
        return state, machines

    def _open(self, key: str, sealed: bytes | None, kind: type[R]) -> R | Unreadable | None:
        if sealed is None:
            return None
        if key not in self._opened or self._opened[key][0] != sealed:
            try:
                self._opened[key] = sealed, self._sealer.open(key, sealed, kind)
            except Unreadable as problem:
                self._opened[key] = sealed, problem
        return self._opened[key][1]  # type: ignore[return-value]


def _key(block: int) -> str:
    return f"machine/{block}"


def _difference(theirs: Terms, ours: Terms) -> str:
    def named(terms: Terms) -> dict[str, object]:
        sizes = {"the world size": terms.size, "the number of replicas for each supervisor": terms.block}
        return {**sizes, **dict(terms.options), "having a Snapshot callback": terms.can_restart}

    there, here = named(theirs), named(ours)
    name = next((name for name in here if there.get(name) != here[name]), None)
    if name is None:
        return "it runs another program"
    return f"{name} is {there.get(name)} there, and {here[name]} here. Run the same command on every machine"
