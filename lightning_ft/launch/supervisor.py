"""The loop of the process that called `fit`: start replicas, watch them, decide views, replace the lost."""

import os
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning_ft.collectives.roll_call import describe_absence
from lightning_ft.errors import EXIT_RESUMABLE, PreBarrierTimeout, QuorumTimeout, ReplicaFailed
from lightning_ft.events import EventLog, say
from lightning_ft.launch.entry import Briefing, Restart
from lightning_ft.launch.failures import FailureLedger, Place, describe_exit, original_error, resumable
from lightning_ft.launch.processes import ReplicaProcess, Starter
from lightning_ft.launch.reporter import Reporter
from lightning_ft.launch.slots import Slot
from lightning_ft.quorum import messages
from lightning_ft.quorum.coordinator import EmbeddedCoordinator
from lightning_ft.quorum.rules import Obstacle, Wait, next_view, waiting_joiners
from lightning_ft.quorum.views import Report, Seat, View
from lightning_ft.quorum.watchdog import LONGEST_OBSERVED_GAP_S, Sample, Watchdog
from lightning_ft.settings import Settings

_TICK_S = 0.05
_REAP_TIMEOUT_S = 10.0

FindRestart = Callable[[messages.Started], Restart | None]
"""Given how the first generation started, where another can; None if the run keeps no snapshots."""


class Supervisor:
    def __init__(
        self, starter: Starter, find_restart: FindRestart, size: int, settings: Settings, events: EventLog
    ) -> None:
        self._starter = starter
        self._find_restart = find_restart
        self._settings = settings
        self._events = events
        self._reporter = Reporter(events, size)
        self._key = secrets.token_bytes(32)
        self._slots = [Slot(Seat(slot, -1)) for slot in range(size)]
        self._coordinator = EmbeddedCoordinator(size, settings.quorum_timeout)
        self._watchdog = Watchdog(settings)
        self._ledger = FailureLedger()
        self._dying: list[ReplicaProcess] = []
        self._claimed: set[str] = set()
        self._view: View | None = None
        self._wait = Wait(Obstacle.UNREPORTED)
        self._waited_s = 0.0
        self._interrupted_view = -1
        self._standings_changed = False
        self._last_tick = time.monotonic()
        self._step = 0
        # Generations.
        self._generation = 0
        self._restart: Restart | None = None
        self._started: messages.Started | None = None
        self._starts: list[messages.Started] = []
        self._furthest_step = -1
        self._fruitless_generations = 0
        # The end.
        self._stop_reason: str | QuorumTimeout | None = None
        self._asked_for_result: Seat | None = None
        self._result: bytes | None = None

    def run(self) -> bytes:
        """Returns the result that a replica sent at the end. No replica outlives this call."""
        try:
            with self._stop_signals():
                for slot in self._slots:
                    self._publish(slot)
                while self._result is None:
                    self._fill_slots()
                    self._sleep()
                    self._read_replicas()
                    self._tick()
                    self._decide_view()
                    self._conclude()
            self._finished("completed")
            return self._result
        except BaseException as error:
            stopped = isinstance(error, SystemExit | KeyboardInterrupt)
            self._reporter.event("finished", self._leader, self._step, outcome="stopped" if stopped else "failed")
            raise
        finally:
            self._end_all_replicas()
            self._coordinator.close()

    @property
    def _live(self) -> list[tuple[Slot, ReplicaProcess]]:
        return [(slot, slot.process) for slot in self._slots if slot.process is not None]

    @property
    def _founded(self) -> bool:
        return self._view is not None and self._view.generation == self._generation

    @property
    def _leader(self) -> Seat:
        return self._slots[self._view.leader if self._view else 0].seat

    def _fill_slots(self) -> None:
        # A joiner needs the record of the founders' set-up, so none starts while that is under way.
        if self._stop_reason or (self._founded and not (self._started and self._started.admits_joiners)):
            return
        for slot in self._slots:
            if slot.process is None and slot.start_at is not None and slot.start_at <= time.monotonic():
                slot.seat = Seat(slot.seat.slot, slot.seat.incarnation + 1)
                store = self._coordinator.address
                briefing = Briefing(
                    slot.seat, self._settings, store, self._key, self._events, self._started, self._restart
                )
                slot.process = self._starter.start(briefing, [process for _, process in self._live])
                self._reporter.event("started", slot.seat, self._step, pid=slot.process.pid)
                self._publish(slot)

    def _sleep(self) -> None:
        poller = select.poll()
        for _, process in self._live:
            process.register(poller)
        poller.poll(_TICK_S * 1000)

    def _read_replicas(self) -> None:
        for slot, process in self._live:
            # The status first: whatever a dead replica said is then sure to be read before it is buried.
            status = process.exit_status()
            self._step = max(self._step, process.vitals.step)
            for message in process.receive():
                if slot.process is process:
                    self._handle(slot, process, message)
            if status is not None and slot.process is process:
                cause, crashed = describe_exit(status)
                self._lose(slot, process, cause, crashed=crashed)
        self._dying = [process for process in self._dying if process.exit_status() is None]

    def _handle(self, slot: Slot, process: ReplicaProcess, message: object) -> None:
        match message:
            case Report():
                slot.report = message
                self._publish(slot)
            case messages.Started() if self._started is None:
                self._started = message
                self._starts = self._starts or [message]
                self._step = max(self._step, message.step)
            case messages.Claim(key, step):
                # What was due before this run began belongs to an earlier one.
                process.send(messages.Granted(key not in self._claimed and step >= self._starts[0].step))
                self._claimed.add(key)
            case messages.Leaving(cause):
                self._lose(slot, process, cause)
            case messages.Failed():
                self._handle_exception(slot, process, message)
            case messages.Done():
                slot.done = message
            case messages.Result(payload):
                self._result = payload

    def _handle_exception(self, slot: Slot, process: ReplicaProcess, failure: messages.Failed) -> None:
        holds_state = slot.holds_state
        self._lose(slot, process, f"raised {failure.summary}", traceback=failure.traceback)
        # A joiner's troubles are its own: they cost its slot a respawn, and never end a healthy run.
        if holds_state and (failure.fatal or (not self._starts and failure.origin is not None)):
            raise original_error(slot.seat.slot, failure)
        if holds_state:
            self._ledger.raised(slot.seat.slot, Place.of(process.vitals), failure)

    def _lose(self, slot: Slot, process: ReplicaProcess, cause: str, crashed: bool = False, **details: object) -> None:
        held_state = slot.holds_state
        self._remove(slot, process)
        had_committed = bool(process.vitals.has_committed)
        slot.plan_replacement(time.monotonic(), had_committed=had_committed, max_respawns=self._settings.max_respawns)
        self._publish(slot)
        self._reporter.lost(slot.seat, self._step, cause, retired=slot.start_at is None, **details)
        if not held_state and self._wait.obstacle is Obstacle.UNCHANGED:
            self._reporter.announce("it had not been healed yet")
        if crashed and held_state:
            self._ledger.crashed(Place.of(process.vitals), cause)

    def _remove(self, slot: Slot, process: ReplicaProcess) -> None:
        """Killing is the fence: a replica that was dropped while frozen never wakes up to act on an old view."""
        process.kill()
        self._dying.append(process)
        self._step = max(self._step, process.vitals.step)
        slot.empty()

    def _publish(self, slot: Slot) -> None:
        self._coordinator.publish(slot.standing)
        self._standings_changed = True

    def _tick(self) -> None:
        elapsed_s = time.monotonic() - self._last_tick
        if elapsed_s < _TICK_S:
            return
        self._last_tick += elapsed_s
        samples = {}
        for slot, process in self._live:
            vitals = process.vitals
            vitals.supervisor_beat += 1
            vitals.stop = self._stop_reason is not None
            samples[slot.seat] = Sample(process.is_responsive(), vitals.progress, vitals.waiting > 0, slot.holds_state)
        for eviction in self._watchdog.observe(elapsed_s, samples, training=self._started is not None):
            slot = self._slots[eviction.seat.slot]
            if slot.process is not None:
                self._lose(slot, slot.process, eviction.cause, crashed=eviction.stalled)
        if self._started is None and self._watchdog.longest_wait_s >= self._settings.start_timeout:
            self._fail_roll_call([seat.slot for seat, sample in samples.items() if sample.waiting])
        if self._wait.obstacle is Obstacle.TOO_FEW:
            self._wait_for_more_replicas(min(elapsed_s, LONGEST_OBSERVED_GAP_S))
        else:
            self._waited_s = 0.0

    def _fail_roll_call(self, present: list[int]) -> NoReturn:
        settings = self._settings
        missing = [slot.seat.slot for slot in self._slots if slot.seat.slot not in present]
        setting = "pre_barrier_timeout" if settings.pre_barrier else "quorum_timeout"
        text = describe_absence(missing, present, settings.start_timeout, [socket.gethostname()], setting)
        raise (PreBarrierTimeout if settings.pre_barrier else QuorumTimeout)(text)

    def _wait_for_more_replicas(self, elapsed_s: float) -> None:
        self._waited_s += elapsed_s
        settings = self._settings
        self._reporter.announce(f"waiting for min_replicas={settings.min_replicas}")
        possible = sum(slot.process is not None or slot.start_at is not None for slot in self._slots)
        if self._stop_reason is None and (
            possible < settings.min_replicas or self._waited_s >= settings.quorum_timeout
        ):
            why = "are not replaced any more" if possible < settings.min_replicas else "did not come back in time"
            self._stop_reason = QuorumTimeout(
                f"Fewer than min_replicas={settings.min_replicas} are left at step {self._step}: replicas "
                f"{list(self._wait.slots)} {why} (max_respawns={settings.max_respawns}, quorum_timeout="
                f"{settings.quorum_timeout:g} s). See {self._events.path} for why they were lost."
            )
        self._standings_changed |= self._stop_reason is not None

    def _decide_view(self) -> None:
        if not self._standings_changed:
            return
        self._standings_changed = False
        standings = self._coordinator.standings()
        # A run that is stopping needs only enough replicas to write a snapshot.
        least = 1 if self._stop_reason else self._settings.min_replicas
        decision = next_view(self._view, standings, generation=self._generation, min_replicas=least)
        waiting = set(waiting_joiners(standings)) - set(decision.seats if isinstance(decision, View) else ())
        for _, process in self._live:
            process.vitals.joiners_waiting = bool(waiting)
            process.vitals.stop = self._stop_reason is not None
        if isinstance(decision, View):
            self._issue(decision)
            return
        self._wait = decision
        if decision.obstacle is Obstacle.NO_STATE:
            self._start_new_generation()
        elif decision.obstacle is Obstacle.UNREPORTED and self._view and self._interrupted_view < self._view.number:
            self._interrupted_view = self._view.number
            self._tell(self._view, messages.Interrupt(self._view.number))

    def _issue(self, view: View) -> None:
        self._view = self._coordinator.propose(self._view, view)
        self._wait = Wait(Obstacle.UNCHANGED)
        self._tell(self._view, self._view)
        for seat in self._view.seats:
            self._slots[seat.slot].report = None
            self._coordinator.publish(self._slots[seat.slot].standing)
        self._reporter.view(self._view, self._step)

    def _tell(self, view: View, message: object) -> None:
        for slot, process in self._live:
            if slot.seat in view.seats:
                process.send(message)

    def _start_new_generation(self) -> None:
        """Every holder of the state is known to be dead."""
        for slot, process in self._live:
            self._remove(slot, process)
        first = self._starts[0] if self._starts else None
        restart = self._find_restart(first) if first else None
        if restart is None and (first is None or first.step == self._step):
            restart = Restart(None, self._step)
        replaceable = any(slot.start_at is not None for slot in self._slots)
        self._ledger.everyone_lost(self._step, can_restart=restart is not None and replaceable)
        self._reporter.announce("no replica is left")
        if self._stop_reason:
            self._stop()
        self._fruitless_generations = 0 if self._step > self._furthest_step else self._fruitless_generations + 1
        self._furthest_step = max(self._furthest_step, self._step)
        if restart is None:
            raise ReplicaFailed(
                f"Every replica was lost at step {self._step}, and the run has no Snapshot callback to resume from. "
                f"Add one. See {self._events.path} for the causes."
            )
        if not replaceable or self._fruitless_generations >= self._settings.max_respawns:
            self._fail(
                ReplicaFailed(
                    f"Every replica was lost, and after max_respawns={self._settings.max_respawns} replacements the "
                    f"run has not got past step {self._furthest_step}. See {self._events.path} for the causes; "
                    "SIGKILL often means that the machine ran out of memory."
                )
            )
        lost_steps = self._step - restart.step
        say(f"step {self._step}: resuming from {restart.checkpoint or 'the start'}; {lost_steps} steps are redone")
        self._generation += 1
        self._reporter.event("generation", self._leader, restart.step, number=self._generation, lost_steps=lost_steps)
        self._restart, self._step, self._started, self._asked_for_result = restart, restart.step, None, None
        for slot in self._slots:
            self._publish(slot)

    def _conclude(self) -> None:
        if self._stop_reason and not (self._started and self._started.admits_joiners):
            self._stop()  # No step boundary is coming, and no step can be lost.
        holders = [slot for slot in self._slots if slot.holds_state]
        if not holders or any(slot.done is None for slot in holders):
            return
        if any(slot.done and slot.done.stopped for slot in holders):
            self._stop()
        if self._asked_for_result not in [slot.seat for slot in holders]:
            source = next((slot for slot in holders if slot.seat == self._leader), holders[0])
            self._asked_for_result = source.seat
            if source.process is not None:
                source.process.send(messages.SendResult())

    def _finished(self, outcome: str) -> None:
        self._reporter.announce("the run has finished")
        self._reporter.event("finished", self._leader, self._step, outcome=outcome)

    def _stop(self) -> NoReturn:
        self._reporter.announce("the run is stopping")
        if isinstance(self._stop_reason, QuorumTimeout):
            self._fail(self._stop_reason)
        stopped = f"step {self._step}: stopped on {self._stop_reason or 'SIGTERM'}"
        if not self._can_resume():
            say(f"{stopped}; the run has no Snapshot callback, so nothing was saved")
            raise SystemExit(128 + signal.SIGTERM)
        say(f"{stopped}; run the same command to resume")
        raise SystemExit(EXIT_RESUMABLE)

    def _fail(self, error: QuorumTimeout | ReplicaFailed) -> NoReturn:
        if not self._can_resume():
            raise error
        # Python shows nothing of a SystemExit.
        say(f"{type(error).__name__}: {error} Run the same command to resume.")
        raise resumable(error)

    def _can_resume(self) -> bool:
        return not self._starts or self._find_restart(self._starts[0]) is not None

    @contextmanager
    def _stop_signals(self) -> Iterator[None]:
        def request_stop(signum: int, _: object) -> None:
            self._stop_reason = self._stop_reason or signal.Signals(signum).name

        on_main_thread = threading.current_thread() is threading.main_thread()
        signums = [s for s in {signal.SIGTERM, self._settings.stop_signal} if s is not None and on_main_thread]
        handlers = {signum: signal.signal(signum, request_stop) for signum in signums}
        try:
            yield
        finally:
            for signum, handler in handlers.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def _end_all_replicas(self) -> None:
        for slot, process in self._live:
            self._remove(slot, process)
        deadline = time.monotonic() + _REAP_TIMEOUT_S
        while pids := [process.pid for process in self._dying if process.exit_status() is None]:
            if time.monotonic() > deadline:
                say(f"processes {pids} of supervisor {os.getpid()} were killed but have not ended; check for hung I/O")
                return
            time.sleep(0.002)
