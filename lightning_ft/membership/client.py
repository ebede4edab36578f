"""One supervisor's dealings with the coordinator: it learns the state, and is the controller if nobody else does.

It owns no clock, thread or socket, so the simulator runs it as it is.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from lightning_ft.coordinator.interface import Coordinator, CoordinatorUnavailable
from lightning_ft.errors import TurnedAway
from lightning_ft.membership.changes import digest_of
from lightning_ft.membership.controller import Controller
from lightning_ft.membership.failure_detector import Answer, Answers
from lightning_ft.membership.records import ControllerRecord, Ending, Host, Machine, RunSpec, State
from lightning_ft.membership.sealing import CONTROLLER, STATE, RunRecords, Sealer, Unreadable, Watch, is_large
from lightning_ft.membership.slot_lease import SlotLease
from lightning_ft.settings import Settings

Describe = Callable[[int], Machine]

_MOST_CALLS_KEPT = 8


class CallIsOver(Exception):
    """The other machines have made this call of `fit`, `validate`, `test` or `predict` without this one."""

    def __init__(self, run: RunSpec, *, completed: bool, ending: Ending | None = None) -> None:
        self.ending = ending
        """Set if this machine took part, and only missed the end."""
        self.run = run
        """The spec of the call that they are at."""
        self.completed = completed


class MembershipClient:
    """Publishes this machine's record, and reads or decides the run's state."""

    def __init__(
        self,
        coordinator: Coordinator,
        sealer: Sealer,
        host: Host,
        spec: RunSpec,
        settings: Settings,
        *,
        node: int,
        needed: int,
        new_id: Callable[[], str],
        is_private: bool = False,
    ) -> None:
        self.state: State | None = None
        """As of the last exchange. None if the coordinator holds none for this call."""
        self._records = RunRecords(coordinator, sealer, spec)
        self._lease = SlotLease(self._records, host, spec, settings, node)
        self._host = host
        self._spec = spec
        self._settings = settings
        self._new_controller = lambda: Controller(spec, settings, needed, new_id, is_private=is_private)
        self._controller: Controller | None = None
        self._stored_state: bytes | None = None
        """As it was last read whole, which a controller always does."""
        self._control_watch = Watch()
        self._seen_alive: str | None = None
        """The last lineage of which a member has answered this machine."""
        self._beat = 0
        self._since_control_s = 0.0

    @property
    def block(self) -> int | None:
        return self._lease.block

    @property
    def rival(self) -> Host | None:
        return self._lease.rival

    def exchange(self, describe: Describe, memory: State | None, answers: Answers, elapsed_s: float) -> bool:
        """`describe` gives this machine's record for a block, and `memory` is the last state that it has followed.

        Returns False while another run, or an earlier call of this one, has the coordinator.
        Raises `CoordinatorUnavailable`, `TurnedAway` or `CallIsOver`.
        """
        self._since_control_s += elapsed_s
        try:
            if not self._follow_the_controller(memory, elapsed_s):
                self.state = None
                return False
            if memory and answers and any(answers.get(host.id) is Answer.ANSWERED for host in memory.hosts.values()):
                self._seen_alive = memory.lineage
            self._lease.move_on(self.state, describe)
            if self.block is None:
                self._lease.seek(self.state, memory, answers, elapsed_s)
            if self.block is not None:
                record = describe(self.block)
                self._lease.lost_devices = [place for place, s in enumerate(record.statuses) if s.is_given_up]
                if record.lineage is not None and record.lineage == self._seen_alive and not record.veteran:
                    # It is no restart of the job, and the checkpoint that it was launched with may be old by now.
                    record = replace(record, veteran=True)
                self._lease.publish(record, self.state, memory, elapsed_s)
            if self._controller is not None:
                self._decide(self._controller, memory, elapsed_s)
            return True
        except CoordinatorUnavailable:
            # Whoever was silent meanwhile may only have been unable to speak.
            self._controller, self._control_watch, self.state = None, Watch(), None
            self._lease.start_afresh()
            raise

    def others(self) -> list[Machine]:
        """The machines that have not left."""
        records = self._records.read_machines(self.state)[1]
        return [machine for machine in records.values() if machine.host.id != self._host.id and not machine.gone]

    def depart(self, last_words: Machine | None) -> None:
        """Leaves nothing behind but `last_words`, which a run that goes on needs to hear."""
        with suppress(CoordinatorUnavailable):
            self._lease.vacate(last_words)
            if self._controller is not None:
                self._records.swap(CONTROLLER, self._control_watch.value, None)

    def _follow_the_controller(self, memory: State | None, elapsed_s: float) -> bool:
        """Becomes the controller if there is none, and reads the state if it has changed."""
        watch = self._control_watch
        stored = self._records.read(CONTROLLER)
        watch.see(stored, elapsed_s)
        control = self._records.open(CONTROLLER, stored, ControllerRecord)
        remembers = memory is not None and memory.view is not None
        if isinstance(control, ControllerRecord) and control.spec == self._spec:
            if control.id == self._host.id:
                take = self._controller is None
            else:
                self._controller, take = None, watch.still_s >= self._settings.late_after
            if not take:
                if self._controller is None and control.stamp != (self.state.stamp if self.state else None):
                    if state := self._records.catch_up(self.state or memory, control):
                        self._take_opened(state, memory)
                    else:
                        self._take_state(self._records.read(STATE), memory)
                return True
        elif control is not None:
            self._controller = None
            if remembers and isinstance(control, ControllerRecord) and control.spec.call > self._spec.call:
                self._take_state(self._records.read(STATE), memory)  # It may tell how this call has ended.
            if not self._outranks(control, remembers) and watch.still_s < self._settings.pace:
                if watch.changes and not remembers:
                    self._object_to(control)
                return False

        silent_s = watch.still_s
        self._take_state(self._records.read(STATE), memory)
        self._controller = None
        if self._write_control(memory):
            self._controller = self._new_controller()
            if isinstance(control, ControllerRecord) and control.id != self._host.id:
                self._controller.detector.suspect(control.id, silent_s)
        return True

    def _outranks(self, control: ControllerRecord | Unreadable, remembers: bool) -> bool:
        """Whether a live controller with another run spec was merely the first to reach an empty coordinator."""
        if isinstance(control, Unreadable):
            return False
        if control.spec.call == self._spec.call:
            return remembers and not control.remembers
        # It has restarted the program, or has missed the end of its call.
        return control.spec.call < self._spec.call and (control.stamp is None or not control.remembers)

    def _object_to(self, control: ControllerRecord | Unreadable) -> None:
        """The controller is alive, and its run is not this machine's."""
        if isinstance(control, Unreadable):
            raise TurnedAway(f"This machine cannot join the run: {control}.")
        theirs, ours = control.spec, self._spec
        if theirs.call > ours.call:
            raise CallIsOver(theirs, completed=False)
        if theirs.call == ours.call:
            raise TurnedAway(f"This machine cannot join the run: {_difference(theirs, ours)}.")

    def _take_state(self, stored: bytes | None, memory: State | None) -> None:
        self._stored_state = stored
        self._take_opened(self._records.open(STATE, stored, State), memory)

    def _take_opened(self, state: State | Unreadable | None, memory: State | None) -> None:
        self.state = None
        if not isinstance(state, State):
            return
        outcome = state.ending.outcome if state.ending else None
        took_part = memory is not None and memory.lineage == state.lineage
        if state.spec == self._spec:
            self.state = state
            if outcome == "completed" and not took_part:
                raise CallIsOver(state.spec, completed=True)
        elif any(spec.call == self._spec.call and spec != self._spec for spec in state.earlier):
            return  # Another command's, such as one with fewer steps, however many calls that went on to make.
        elif state.spec.call > self._spec.call and (outcome in (None, "completed") or not self._spec.fitting):
            missed = state.inherited if memory is not None and state.succeeds == memory.lineage else None
            raise CallIsOver(state.spec, completed=outcome == "completed", ending=missed)

    def _decide(self, controller: Controller, memory: State | None, elapsed_s: float) -> None:
        stored, machines = self._records.read_machines(self.state)
        if stored != self._stored_state:
            # The records may have been read before this state was written.
            self._take_state(stored, memory)
        elif not self._must_hold_back(machines, memory):
            successor = controller.decide(self.state, machines, elapsed_s)
            if successor is not self.state:
                old = self._records.open(STATE, stored, State)
                if successor and not successor.view and isinstance(old, State):
                    earlier = tuple(spec for spec in (*old.earlier, old.spec) if spec.call < self._spec.call)
                    successor = replace(successor, earlier=earlier[:_MOST_CALLS_KEPT])
                    if self.state is None:
                        successor = replace(successor, succeeds=old.lineage, inherited=old.ending)
                if self.state and successor and is_large(stored):
                    self._records.write_change(self.state, successor)
                sealed = None if successor is None else self._records.seal(STATE, successor)
                self._take_state(self._records.swap(STATE, stored, sealed), memory)
        control = self._records.open(CONTROLLER, self._control_watch.value, ControllerRecord)
        stamp = self.state.stamp if self.state else None
        announced = isinstance(control, ControllerRecord) and control.stamp == stamp
        if (not announced or self._since_control_s >= self._settings.beat_interval) and not self._write_control(memory):
            self._controller = None

    def _must_hold_back(self, machines: Mapping[int, Machine], memory: State | None) -> bool:
        """A spare has no record in which to show what it knows, but must not start a second history either."""
        if self.state and self.state.ending and memory and memory.lineage == self.state.lineage:
            return True  # The end is this machine's too.
        offered = any(machine.memory for machine in machines.values())
        return self.state is None and memory is not None and memory.view is not None and not offered

    def _write_control(self, memory: State | None) -> bool:
        self._beat += 1
        stamp, remembers = self.state.stamp if self.state else None, memory is not None and memory.view is not None
        digest = digest_of(self.state) if self.state and is_large(self._stored_state) else None
        record = ControllerRecord(self._host.id, self._spec, stamp, self._beat, remembers, digest)
        sealed = self._records.seal(CONTROLLER, record)
        stored = self._records.swap(CONTROLLER, self._control_watch.value, sealed)
        self._control_watch.see(stored, 0.0)
        self._since_control_s = 0.0
        return stored == sealed


def _difference(theirs: RunSpec, ours: RunSpec) -> str:
    def named(spec: RunSpec) -> dict[str, object]:
        sizes = {"the world size": spec.size, "the number of replicas for each supervisor": spec.block_size}
        return {**sizes, **dict(spec.options), "having a Snapshot callback": spec.can_restart}

    there, here = named(theirs), named(ours)
    name = next((name for name in here if there.get(name) != here[name]), None)
    if name is None:
        return "it runs another program"
    return f"{name} is {there.get(name)} there, and {here[name]} here. Run the same command on every machine"
