"""One machine's replicas: starts them, listens to them, drops those that hang, and tells them of views."""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from lightning_ft.ipc import messages
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.membership.records import Failure, Location, Outcome, Saved, Start
from lightning_ft.membership.views import ReplicaId, Report, View
from lightning_ft.settings import Settings
from lightning_ft.supervisor.causes import describe_exit, summarise
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.reporter import Reporter
from lightning_ft.supervisor.slots import Slot
from lightning_ft.supervisor.system import System
from lightning_ft.supervisor.watchdog import Sample, Watchdog

_MOST_FAILURES = 16
_LEADERS_MEMORY_STEPS = 200
"""A bug in code that only the leader runs, such as a logger's, strikes each new leader at a later step."""
_REAP_TIMEOUT_S = 10.0


class WorkerPool:
    """The replica processes in this machine's slots, and what they have reported."""

    def __init__(self, system: System, settings: Settings, reporter: Reporter, *, keeps_failed: bool) -> None:
        self.block: list[Slot] = []
        """All slots of this machine's block."""
        self.slots: list[Slot] = []
        """Those that it is to run, and not the machine that it shares the block with."""
        self.watchdog = Watchdog(settings)
        self.step = 0
        self.has_ever_started = False
        """Whether the run has got through set-up once, here or elsewhere."""
        self.start: Start | None = None
        self.setup: bytes | None = None
        self.failures: list[Failure] = []
        self.exceptions: dict[str, messages.Failed] = {}
        """By the id of each `Failure` that is one."""
        self.joiner_exception: tuple[int, messages.Failed] | None = None
        self.result: deque[bytes] | None = None
        self.failed: dict[ReplicaId, ReplicaProcess] = {}
        """Replicas that have raised. Each keeps its state, and its device, until others are known to have the state."""
        self.answers: dict[ReplicaProcess, Saved] = {}
        self._keeps_failed = keeps_failed
        self._lost_devices: dict[int, str] = {}
        """By place within a block, why a slot was given up. The same device would serve that place in any block."""
        self._parts: deque[bytes] = deque()
        self._system = system
        self._settings = settings
        self._reporter = reporter
        self._dying: list[ReplicaProcess] = []
        self._claimed: set[str] = set()
        self._first_step: int | None = None
        self._view = -1
        self._overdue: set[ReplicaId] = set()
        self._asked_for_result: ReplicaId | None = None

    @property
    def live(self) -> list[tuple[Slot, ReplicaProcess]]:
        return [(slot, slot.process) for slot in self.slots if slot.process is not None]

    @property
    def holders(self) -> list[Slot]:
        """Those that have the state, and are in a view."""
        return [slot for slot in self.slots if slot.holds_state and slot.has_view]

    @property
    def processes(self) -> list[ReplicaProcess]:
        return [*(process for _, process in self.live), *self.failed.values()]

    @property
    def sources(self) -> list[ReplicaProcess]:
        """All that have the state, the most promising first."""
        found = {slot.id: slot.process for slot in self.holders if slot.process} | self.failed

        def promise(replica: ReplicaId) -> tuple[bool, int, bool]:
            vitals = found[replica].vitals
            return self.watchdog.is_responsive(replica), vitals.step, vitals.waiting > 0

        return [found[replica] for replica in sorted(found, key=promise, reverse=True)]

    @property
    def done(self) -> Outcome | None:
        if self.result is not None:
            return "completed"
        finishes = [slot.done for slot in self.holders]
        if not finishes or None in finishes:
            return None
        return "stopped" if any(finish and finish.stopped for finish in finishes) else "completed"

    def take_slots(self, slots: range) -> None:
        self.dismiss_all("another machine has taken its slot")
        self.release_failed()
        self.block, self.slots = [Slot(ReplicaId(slot, -1)) for slot in slots], []
        for place, cause in self._lost_devices.items() if slots else ():
            self.block[place].start_at, self.block[place].last_loss = None, cause

    def assign(self, slots: Collection[int]) -> list[Slot]:
        """Returns those that are new."""
        before, self.slots = self.slots, [slot for slot in self.block if slot.id.slot in slots]
        for slot in before:
            if slot.id.slot not in slots:
                self.dismiss(slot, "another machine has taken its slot" if slot.has_view else None)
        return [slot for slot in self.slots if slot not in before]

    def begin_generation(self) -> None:
        self.dismiss_all("the run has gone on without it")
        self.start, self.setup, self.step = None, None, 0

    def fill(self, configure: Callable[[ReplicaId], ReplicaConfig], incarnations: Mapping[int, int]) -> None:
        """`incarnations`: by slot, a number that has been used already."""
        for slot in self.slots:
            is_free = slot.process is None and slot.id not in self.failed
            if is_free and slot.start_at is not None and slot.start_at <= self._system.now():
                number = slot.id.slot
                slot.id = ReplicaId(number, max(slot.id.incarnation, incarnations.get(number, -1)) + 1)
                slot.process = self._system.start(configure(slot.id), self.processes)
                self._reporter.event("started", slot.id, self.step, pid=slot.process.pid, host=self._system.host.name)

    def listen(self) -> None:
        for slot, process in self.live:
            # The status first: whatever a dead replica said is then sure to be read before it is buried.
            status = process.exit_status()
            self.step = max(self.step, process.vitals.step)
            for message in process.receive():
                if slot.process is process:
                    self._handle(slot, process, message)
            if status is not None and slot.process is process:
                cause, crashed = describe_exit(status)
                self._lose(slot, process, cause, crashed=crashed)
        for replica, process in list(self.failed.items()):
            has_ended = process.exit_status() is not None
            for message in process.receive():
                if isinstance(message, Saved):
                    self.answers[process] = message
            if has_ended:
                self._end(self.failed.pop(replica))
        self._dying = [process for process in self._dying if process.exit_status() is None]
        # What the survivors have got past may come up again after a restart, but then it is counted again too.
        self.failures = [
            failure
            for failure in self.failures
            if failure.fatal or self.step - failure.location.step <= (_LEADERS_MEMORY_STEPS if failure.led else 1)
        ]
        self.exceptions = {f.id: self.exceptions[f.id] for f in self.failures if f.id in self.exceptions}

    def watch(
        self,
        elapsed_s: float,
        *,
        training: bool,
        parts: int = 1,
        kept_elsewhere: Collection[int] = (),
        awaited_elsewhere: bool = False,
    ) -> None:
        """`kept_elsewhere`: those of the state's `parts` that a responsive holder has on another machine."""
        samples, settings = {}, self._settings
        replaceable = {slot.id for slot in self.slots if slot.may_be_replaced(settings.max_respawns)}
        for replica, process in ({slot.id: process for slot, process in self.live} | self.failed).items():
            vitals = process.vitals
            vitals.supervisor_beat += 1
            holds_state = bool(vitals.holds_state) and replica not in self.failed
            dispensable = replica in replaceable or (settings.min_replicas == 1 and not vitals.needs_everyone)
            samples[replica] = Sample.of(
                process, holds_state=holds_state, view=self._view, dispensable=dispensable, part=replica.slot % parts
            )
        evictions = self.watchdog.observe(
            elapsed_s,
            samples,
            training=training,
            kept_elsewhere=len(kept_elsewhere) == parts,
            parts_kept_elsewhere=kept_elsewhere,
            awaited_elsewhere=awaited_elsewhere,
        )
        for eviction in evictions:
            if eviction.id in self.failed:
                self._end(self.failed.pop(eviction.id))
            for slot, process in self.live:
                if slot.id == eviction.id:
                    stacks = {"stacks": process.stacks()} if eviction.stalled else {}
                    cause = eviction.cause + (f"; {process.caveat}" if eviction.stalled and process.caveat else "")
                    crashed = eviction.stalled and not eviction.presumed
                    self._lose(slot, process, cause, crashed=crashed, is_free=False, **stacks)
        overdue = {slot.id: limit_s for slot, _ in self.live if (limit_s := self.watchdog.overdue(slot.id))}
        for replica in sorted(overdue.keys() - self._overdue):
            self._reporter.overdue(replica, self.step, overdue[replica], settings.stall_timeout)
        self._overdue = set(overdue)

    def signal(self, *, joiners_waiting: bool, heirs_coming: bool, stop: bool) -> None:
        for _, process in self.live:
            vitals = process.vitals
            vitals.joiners_waiting, vitals.heirs_coming, vitals.stop = joiners_waiting, heirs_coming, stop

    def enter(self, view: View, members: Collection[ReplicaId], losses: Mapping[int, str]) -> None:
        """`members`: those that are this machine's."""
        self._view = view.number
        self.release_failed(but=members)
        for slot, process in self.live:
            if slot.id in members:
                slot.has_lost_a_peer |= slot.has_view and bool(losses)
                slot.report, slot.has_view, slot.leads = None, True, slot.id.slot == view.leader
                process.send(view)
            elif slot.has_view and (slot.holds_state or slot.report is None):
                self.dismiss(slot, losses.get(slot.id.slot) or "the others have gone on without it")
            elif slot.holds_state:
                self.dismiss(slot)  # A founder that has missed the roll call. It comes back as a joiner.

    def tell_members(self, message: object) -> None:
        for slot, process in self.live:
            if slot.has_view:
                process.send(message)

    def ask_for_result(self, leader: int) -> None:
        holders = self.holders
        if self.result is None and self._asked_for_result not in [slot.id for slot in holders]:
            source = min(holders, key=lambda slot: slot.id.slot != leader)
            self._asked_for_result, self._parts = source.id, deque()
            if source.process is not None:
                source.process.send(messages.SendResult())

    def release_failed(self, *, but: Collection[ReplicaId] = ()) -> None:
        for replica in [replica for replica in self.failed if replica not in but]:
            self._end(self.failed.pop(replica))

    def dismiss(self, slot: Slot, cause: str | None = None) -> None:
        """For a replica that has done nothing wrong, so it costs the slot no respawn."""
        if slot.process is not None:
            self._remove(slot, slot.process)
            if cause:
                slot.last_loss = cause
                self._reporter.lost(slot.id, self.step, cause, retired=False)
                self._reporter.announce("it will be healed from them")

    def dismiss_all(self, cause: str | None = None) -> None:
        for slot in self.slots:
            self.dismiss(slot, cause if slot in self.holders else None)

    def shut_down(self) -> list[int]:
        """Returns the pids of any that have not ended."""
        self.dismiss_all()
        self.release_failed()
        deadline = self._system.now() + _REAP_TIMEOUT_S
        while (pids := [p.pid for p in self._dying if p.exit_status() is None]) and self._system.now() < deadline:
            self._system.sleep(0.002)
        return pids

    def _handle(self, slot: Slot, process: ReplicaProcess, message: object) -> None:
        match message:
            case Report():
                slot.report = message
            case messages.Started(start, setup) if self.start is None:
                self._system.publish_setup(setup)
                self.start, self.setup, self.has_ever_started = start, setup, True
                self.step = max(self.step, start.step)
                self._first_step = start.step if self._first_step is None else self._first_step
            case messages.Claim(key, step):
                # What was due before this machine came belongs to an earlier run, or to its predecessor.
                process.send(messages.Granted(key not in self._claimed and step >= (self._first_step or 0)))
                self._claimed.add(key)
            case messages.Leaving(cause):
                self._lose(slot, process, cause)
            case messages.Failed():
                self._handle_exception(slot, process, message)
            case messages.Done():
                slot.done = message
            case Saved():
                self.answers[process] = message
            case messages.Result(None):
                self.result = self._parts
            case messages.Result(bytes(part)):
                self._parts.append(part)

    def _handle_exception(self, slot: Slot, process: ReplicaProcess, failed: messages.Failed) -> None:
        holds_state, led = slot.holds_state, slot.leads
        if (self._keeps_failed or process.vitals.is_past_training) and self.start and slot in self.holders:
            self.failed[slot.id] = process
        # Until the run has started, nothing says that the device works, so its errors say nothing of the program.
        origin = None if failed.is_from_device and not self.has_ever_started else failed.origin
        # A set-up that needs every rank fails on all of them, and only the first that was lost is at fault.
        is_bystander = self.start is None and slot.has_lost_a_peer and holds_state and origin is None
        self._lose(slot, process, f"raised {failed.summary}", is_free=is_bystander, traceback=failed.traceback)
        slot.seems_faulty = origin is None and not is_bystander
        if not holds_state:
            # A joiner's troubles are its own: they cost its slot a respawn, and never end a healthy run.
            self.joiner_exception = slot.id.slot, failed
            return
        fatal = failed.fatal or (not self.has_ever_started and origin is not None)
        location, id_ = _location(process), self._system.new_id()
        self.exceptions[id_] = failed
        traceback = summarise(failed.traceback)
        facts = origin, fatal, led, bool(process.vitals.is_past_training)
        self._record(Failure(id_, slot.id.slot, location, failed.summary, traceback, *facts))

    def _lose(
        self,
        slot: Slot,
        process: ReplicaProcess,
        cause: str,
        crashed: bool = False,
        is_free: bool = False,
        **details: object,
    ) -> None:
        """`is_free`: whether it costs the slot no respawn."""
        slot.false_starts = 0 if slot.has_view else slot.false_starts + 1
        held_state, was_member = slot.holds_state, slot.has_view and slot.report is None
        self._remove(slot, process)
        had_committed, most = bool(process.vitals.has_committed), self._settings.max_respawns
        if not (is_free and most):
            slot.plan_replacement(self._system.now(), had_committed=had_committed, max_respawns=most)
        slot.last_loss, slot.seems_faulty = cause, False
        if slot.start_at is None:
            self._lost_devices[self.block.index(slot)] = cause
        self._reporter.lost(slot.id, self.step, cause, retired=slot.start_at is None, **details)
        if not held_state and not was_member:
            self._reporter.announce("it had not been healed yet", only=slot.id)
        if crashed and held_state:
            self._record(Failure(self._system.new_id(), slot.id.slot, _location(process), cause))

    def _record(self, failure: Failure) -> None:
        # The first are kept, since they have the cause of which later ones are often the effect.
        self.failures = [*self.failures[: _MOST_FAILURES - 1], failure]

    def _remove(self, slot: Slot, process: ReplicaProcess) -> None:
        """Killing is the fence: a replica that was dropped while frozen never wakes up to act on an old view."""
        if slot.id not in self.failed:
            self._end(process)
        self.step = max(self.step, process.vitals.step)
        slot.empty()

    def _end(self, process: ReplicaProcess) -> None:
        process.kill()
        self._dying.append(process)


def _location(process: ReplicaProcess) -> Location:
    vitals = process.vitals
    return Location(vitals.step, bool(vitals.evaluating), vitals.batch, vitals.shard)
