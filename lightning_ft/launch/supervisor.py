"""The loop of the process that called `fit`: it tells the coordinator of its crew, and its crew of the run's state."""

import dataclasses
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from msgspec.structs import replace

from lightning_ft.collectives.roll_call import format_ranks
from lightning_ft.errors import EXIT_RESUMABLE, SnapshotError
from lightning_ft.events import EventLog, say
from lightning_ft.launch.contact import Contact
from lightning_ft.launch.crew import Crew
from lightning_ft.launch.entry import Briefing, Restart
from lightning_ft.launch.failures import exception_for, original_error
from lightning_ft.launch.reporter import Reporter
from lightning_ft.launch.site import Site
from lightning_ft.quorum import messages
from lightning_ft.quorum.delegate import CallIsOver
from lightning_ft.quorum.reach import Answer, peers_to_probe
from lightning_ft.quorum.records import Ending, Machine, Start, State, Terms
from lightning_ft.quorum.sealing import Sealer
from lightning_ft.quorum.views import Seat, View
from lightning_ft.settings import Settings

TICK_S = 0.05
_PROGRESS_EVERY_S = 10.0


@dataclass(frozen=True)
class Assignment:
    terms: Terms
    node: int
    """The block that this machine asks for first. Past the last, it is a spare."""
    needed: int
    """How many replicas must answer the roll call."""
    checkpoint: tuple[int, int] = (0, 0)
    """Ranks what this machine's founders start from."""
    hosts_coordinator: bool = False
    alone: bool = False
    """Whether no other machine can take part."""


@dataclass(frozen=True)
class Finish:
    result: bytes
    block: int
    is_global_zero: bool
    machines: int
    """How many have the result."""


class _Leaving(BaseException):
    """This machine goes, and the others carry on."""


class Supervisor:
    def __init__(
        self, site: Site, assignment: Assignment, settings: Settings, events: EventLog, sealer: Sealer
    ) -> None:
        self._site = site
        self._assignment = assignment
        self._terms = assignment.terms
        self._settings = settings
        self._events = events
        self._sealer = sealer
        self._reporter = Reporter(events, site.now)
        self._crew = Crew(site, settings, self._reporter)
        self._contact = Contact(site, sealer, self._terms, settings, node=assignment.node, needed=assignment.needed)
        self._private_key = secrets.token_bytes(32) if assignment.alone else None
        self._state: State | None = None
        """The last that this machine has followed."""
        self._block: int | None = None
        self._last_seat_in = -1
        self._interrupted_view = -1
        self._restart: Future[Restart] | None = None
        self._restart_since = 0.0
        self._answers: dict[str, Answer] = {}
        self._is_cleared = False
        self._stuck_since: float | None = None
        self._done_since: float | None = None
        self._stop: str | None = None
        self._leaves = False
        self._last_tick = self._last_progress = site.now()

    def request_stop(self, cause: str) -> None:
        """Safe in a signal handler, as is `request_leave`."""
        self._stop = self._stop or cause

    def request_leave(self) -> None:
        if len(self._terms.blocks) == 1 and self._block is not None:
            self.request_stop("SIGTERM")
        else:
            self._leaves = True

    def run(self) -> Finish:
        """No replica outlives this call."""
        outcome, ending = "failed", None
        try:
            while (ending := self._turn()) is None:
                self._site.sleep(min(TICK_S, self._contact.wait_s(self._record())), [p for _, p in self._crew.live])
            outcome = ending.outcome
            return self._finish(ending)
        except _Leaving:
            outcome = "left"
            self._reporter.announce("this machine is leaving")
            say(f"step {self._crew.step}: this machine has left on SIGTERM; run the same command to join again")
            raise SystemExit(EXIT_RESUMABLE) from None
        except KeyboardInterrupt:
            outcome = "stopped"
            raise
        except CallIsOver:
            outcome = "completed" if ending else "left"
            raise
        finally:
            self._reporter.event("finished", self._leader, self._crew.step, outcome=outcome)
            if pids := self._crew.disband():
                say(f"processes {pids} were killed but have not ended; check for hung I/O")
            is_over = self._state is not None and self._state.ending is not None
            self._contact.depart(None if is_over else self._record())
            if self._assignment.hosts_coordinator and self._state is not None:
                self._contact.serve_until(self._has_no_need_of_us(self._state))

    def _turn(self) -> Ending | None:
        self._crew.listen()
        self._tick()
        try:
            self._confer()
        except CallIsOver as over:
            if over.ending is None and self._crew.result is None:
                raise
            return over.ending or Ending("completed")
        state, crew = self._state, self._crew
        admits = state is not None and state.joiners_waiting and self._contact.away_since is None
        crew.signal(joiners_waiting=admits, stop=self._stop is not None or bool(state and state.stop))
        if state is not None and state.ending:
            return state.ending
        if self._leaves and not crew.done:
            self._leave()
        if state is not None:
            if crew.done == "completed" and crew.holders and state.view:
                crew.ask_for_result(state.view.leader)
            self._fill(state)
        return self._give_up()

    # Telling the coordinator

    def _record(self) -> Machine:
        state, crew, watchdog = self._state, self._crew, self._crew.watchdog
        waits = {} if self._has_started else {s.seat.slot: watchdog.waiting_s(s.seat) for s, _ in crew.live}
        standings = [slot.standing for slot in crew.slots]
        if state and state.current_view and not self._offers_joiners:
            standings = [
                s
                if not s.report or s.report.healed or s.seat in state.current_view.seats
                else dataclasses.replace(s, report=None)
                for s in standings
            ]
        cuts = {id_: answer for id_, answer in self._answers.items() if answer is not Answer.ANSWERED}
        restart = self._restart.result() if self._restart and self._restart.done() else None
        return Machine(
            self._site.host,
            self._terms,
            lineage=state.lineage if state else None,
            generation=state.generation if state else 0,
            view_seen=state.view.number if state and state.view else -1,
            standings=tuple(standings),
            veteran=self._last_seat_in >= 0,
            checkpoint=restart.rank if restart and restart.checkpoint else self._assignment.checkpoint,
            start=crew.start,
            holds=bool(crew.holders),
            keeps=any(watchdog.is_responsive(slot.seat) for slot in crew.holders),
            stuck=self._stuck_since is not None,
            present=tuple(slot for slot, waited_s in waits.items() if waited_s),
            overdue=any(waited_s >= self._settings.start_timeout for waited_s in waits.values()),
            cut_from=tuple(sorted(cuts)),
            refused_by=tuple(sorted(id_ for id_, answer in cuts.items() if answer is Answer.REFUSED)),
            failures=tuple(crew.failures),
            stop=self._stop,
            done=crew.done,
            has_result=crew.result is not None,
            step=crew.step,
        )

    def _confer(self) -> None:
        def describe(block: int) -> Machine:
            self._take_block(block)
            return self._record()

        was_away = self._contact.away_since is not None
        if self._contact.wait_s(self._record()) > 0:
            return
        state = self._contact.confer(describe, self._state, self._answers, self._may_follow)
        self._take_block(self._contact.block)
        if state is not None and state is not self._state:
            self._follow(state)
        away = self._contact.away_since is not None
        if away != was_away and self._state is not None and self._state.view:
            self._reporter.event("coordinator", self._leader, self._crew.step, reachable=not away)
            line = (
                f"{self._contact.problem} Training goes on while no replica is lost"
                if away
                else "The coordinator is back"
            )
            if away or self._contact.has_been_away:
                say(f"step {self._crew.step}: {line}.")
        spare = state is not None and state.current_view and not state.ending and self._block is None
        self._reporter.condition("spare", "all slots are taken; this machine waits as a spare" if spare else None)

    def _take_block(self, block: int | None) -> None:
        if block != self._block:
            self._block, self._answers, self._is_cleared = block, {}, False
            self._crew.take_slots(range(0) if block is None else self._terms.slots_of(block))

    # Following the state

    def _may_follow(self, state: State) -> bool:
        own = self._state
        if own is not None and own.lineage == state.lineage:
            return state.continues(own)
        if state.ending or self._crew.holders:
            return False  # An earlier attempt's end; or another history, which must not displace a live one.
        return own is None or own.view is None or state.view is not None or state.succeeds == own.lineage

    def _follow(self, state: State) -> None:
        before, self._state, crew = self._state, state, self._crew
        if before is not None and before.lineage != state.lineage:
            before, self._last_seat_in, self._interrupted_view, crew.failures = None, -1, -1, []
            crew.has_ever_started = False
        crew.has_ever_started |= state.first_start is not None
        if before is None or before.generation != state.generation:
            self._reporter.announce("no replica is left")
            crew.begin_generation()
            first = (state.first_start or Start(0)) if state.generation and state.current_view is None else None
            self._restart, self._restart_since = first and self._site.find_restart(first), self._site.now()
            crew.step = 0
        if state.ending:
            return
        old, view = before.view if before else None, state.current_view
        if view is not None and view != old:
            self._enter(state, view, old)
        if view is not None and state.interrupted and self._interrupted_view != view.number:
            self._interrupted_view = view.number
            crew.tell_members(messages.Interrupt(view.number))
        if state.too_few:
            self._reporter.announce(f"waiting for min_replicas={self._settings.min_replicas}")

    def _enter(self, state: State, view: View, old: View | None) -> None:
        crew, seated = self._crew, state.seats_machine(self._block, self._site.host)
        # Before the view, so that its first round already carries them.
        crew.signal(joiners_waiting=state.joiners_waiting, stop=self._stop is not None or state.stop is not None)
        crew.enter(view, seated=seated, losses=state.losses)
        own_slots = [slot.seat.slot for slot in crew.slots] if seated or self._last_seat_in >= 0 else []
        if old is not None:
            self._site.forget(old)
        if seated:
            self._last_seat_in, self._answers, self._stuck_since = view.number, {}, None
        if seated and view.leader in own_slots and self._restart and (old is None or old.generation != view.generation):
            restart = self._restart.result()
            lost_steps = max(state.lost_at_step - restart.step, 0)
            say(
                f"step {state.lost_at_step}: resuming from {restart.checkpoint or 'the start'}; "
                f"{lost_steps} steps are redone"
            )
            self._reporter.event(
                "generation", self._leader, restart.step, number=view.generation, lost_steps=lost_steps
            )
        if seated or not crew.step:
            crew.step = max(crew.step, self._restart.result().step if self._restart and self._restart.done() else 0)
        self._reporter.view(state, view, old, crew.step, own_slots)

    # Keeping the crew

    @property
    def _has_started(self) -> bool:
        return self._crew.start is not None or (self._state is not None and self._state.start is not None)

    @property
    def _offers_joiners(self) -> bool:
        return self._is_cleared and not any(slot.done for slot in self._crew.slots) and self._crew.result is None

    @property
    def _leader(self) -> Seat:
        view = self._state.view if self._state else None
        return view.seats[view.rank_of(view.leader)] if view else Seat(0, 0)

    def _tick(self) -> None:
        now, state, crew = self._site.now(), self._state, self._crew
        elapsed_s = now - self._last_tick
        if elapsed_s >= TICK_S:
            self._last_tick = now
            others = state is not None and self._contact.away_since is None and set(state.keepers) - {self._block}
            crew.watch(elapsed_s, training=self._has_started, kept_elsewhere=bool(others))
        members = [slot for slot, _ in crew.live if slot.has_sat and not slot.done]
        stuck = any(crew.watchdog.waiting_s(slot.seat) >= 2 * self._settings.beat_interval for slot in members)
        # Giving up the group and reporting is no way out, and the probes' verdicts must last until the next view.
        ending = state is not None and (state.interrupted or any(slot.report for slot in members))
        stuck |= self._stuck_since is not None and ending and bool(members)
        self._stuck_since = (self._stuck_since or now) if stuck else None
        self._done_since = (self._done_since or now) if crew.result is not None or crew.done == "stopped" else None
        self._probe(state)
        if now - self._last_progress >= _PROGRESS_EVERY_S:
            self._last_progress = now
            self._reporter.event("progress", crew.holders[0].seat if crew.holders else self._leader, crew.step)

    def _probe(self, state: State | None) -> None:
        """A machine is admitted only once it reaches the view's, so that one cut cannot break view after view."""
        seated = state is not None and state.seats_machine(self._block, self._site.host)
        targets = []
        if self._block is None:
            targets = [self._contact.rival] if self._contact.rival else []
        elif state is not None and state.current_view and (self._stuck_since is not None or not seated):
            # A member goes on probing those who are about to be dropped, or the reason to drop them would vanish.
            targets = peers_to_probe(replace(state, absent=()) if seated else state, self._block)
        self._answers = self._site.probe(targets)
        self._is_cleared = seated or all(self._answers.get(host.id) is Answer.ANSWERED for host in targets)
        cut = [h for h in targets if self._answers.get(h.id) is Answer.UNREACHABLE and self._block is not None]
        line = f"this machine cannot reach {cut[0].name} ({cut[0].address}), and joins once it can" if cut else None
        self._reporter.condition("cut", None if seated else line)

    def _fill(self, state: State) -> None:
        crew, founds = self._crew, state.current_view is None
        self._check_joiners()
        if self._stop or state.stop or self._leaves:
            return
        if founds and self._restart is not None and not self._restart.done():
            if self._site.now() - self._restart_since > self._settings.stall_timeout + self._settings.start_timeout:
                raise SnapshotError("Looking for the newest snapshot does not end. Check the folder's file system.")
            return
        notes = crew.notes or (state.notes_at if state.start else None)
        if not founds and not (self._terms.fitting and notes and self._offers_joiners):
            return

        def brief(seat: Seat) -> Briefing:
            key = self._private_key or self._sealer.key_for_replicas(state.lineage)
            restart = self._restart.result() if founds and self._restart else None
            address = self._site.address
            return Briefing(seat, self._settings, address, key, self._events, None if founds else notes, restart)

        used = dict.fromkeys((slot.seat.slot for slot in crew.slots), 0) if state.view else {}
        crew.fill(brief, used | state.incarnations)

    def _check_joiners(self) -> None:
        """A machine that has never been able to take part has no reason to stay."""
        crew = self._crew
        if self._last_seat_in < 0 and crew.joiner_exception is not None:
            slot, failed = crew.joiner_exception
            if failed.turned_away or not any(s.standing.alive or s.standing.replaceable for s in crew.slots):
                raise original_error(slot, failed)

    # The end

    def _leave(self) -> None:
        state, crew = self._state, self._crew
        if state is not None and state.too_few and crew.holders and not set(state.keepers) - {self._block}:
            self.request_stop("SIGTERM")  # The only copy of the state is here, and no step is coming.
        if self._stop and crew.holders:
            return
        if not (crew.holders and self._terms.fitting and self._has_started) or (state is not None and state.too_few):
            raise _Leaving
        for slot, process in crew.live:
            if slot.has_sat:
                process.ask_to_leave()
            else:
                crew.dismiss(slot)

    def _give_up(self) -> Ending | None:
        """The deadlines that hold while no chair can enforce its own."""
        now, away_since, crew, settings = self._site.now(), self._contact.away_since, self._crew, self._settings
        if away_since is None:
            return None
        stopping = self._stop or ("SIGTERM" if self._leaves else None)
        if self._done_since is not None:
            if now - max(away_since, self._done_since) < settings.heartbeat_timeout:
                return None
            if crew.result is None:
                return (self._state and self._state.stop) or Ending("stopped", stopping or "SIGTERM", resumable=True)
            leads = any(slot.seat.slot == self._leader.slot for slot in crew.slots)
            return Ending("completed", finishers=(self._site.host.id,) * leads)
        if stopping and not crew.holders:
            return Ending("stopped", stopping, resumable=True)
        if self._state is None or self._state.view is None:
            return self._nobody_to_start_with() if now - away_since >= settings.start_timeout else None
        since = self._stuck_since if crew.holders else away_since
        limit_s = settings.heartbeat_timeout if stopping else settings.quorum_timeout
        if since is None or now - max(since, away_since) < limit_s:
            return None
        self._reporter.announce("no new view can be agreed on")
        self._abandon()
        message = (
            f"At step {crew.step}, replicas {format_ranks(slot.seat.slot for slot in crew.slots)} needed a new view "
            f"and got none for {limit_s:g} s. {self._contact.problem} Check the network and the coordinator, or raise "
            "quorum_timeout."
        )
        return Ending("failed", message, "QuorumTimeout", resumable=True)

    def _nobody_to_start_with(self) -> Ending:
        settings = self._settings
        message = (
            f"The roll call could not be held within {settings.start_timeout:g} s. {self._contact.problem} An embedded "
            f"coordinator runs beside ranks {format_ranks(self._terms.slots_of(0))}, so then those did not arrive. "
            f"Check the coordinator's address and log, or raise {settings.start_timeout_name}."
        )
        return Ending("failed", message, "PreBarrierTimeout" if settings.pre_barrier else "QuorumTimeout")

    def _abandon(self) -> None:
        """Has one holder after another try to save the last committed step."""
        crew = self._crew
        for slot in crew.holders if self._terms.fitting and self._terms.can_restart else ():
            if (process := slot.process) is None or slot.done:
                continue
            process.send(messages.Abandon())
            deadline = self._site.now() + self._settings.stall_timeout
            while slot.process is process and not slot.done and self._site.now() < deadline:
                self._site.sleep(TICK_S, [process])
                crew.listen()
                crew.watch(TICK_S, training=True, kept_elsewhere=False)
            if slot.done:
                return

    def _finish(self, ending: Ending) -> Finish:
        crew = self._crew
        if ending.outcome == "completed":
            self._reporter.announce("the run has finished")
            if crew.result is None or self._block is None:
                raise CallIsOver(self._terms, completed=True)
            machines = len(ending.finishers) or 1
            return Finish(crew.result, self._block, ending.finishers[:1] == (self._site.host.id,), machines)
        if ending.failure in crew.exceptions:
            slot = next(failure.slot for failure in crew.failures if failure.id == ending.failure)
            raise original_error(slot, crew.exceptions[ending.failure])
        if ending.resumable:
            self._reporter.announce("the run is stopping")
        raise exception_for(ending, crew.step, can_resume=self._terms.can_restart or not crew.has_ever_started)

    def _has_no_need_of_us(self, state: State) -> Callable[[Machine], bool]:
        """The others need the embedded coordinator until they have read the end, or have a view without its host."""

        def judge(other: Machine) -> bool:
            if other.lineage != state.lineage or other.host.id in state.vacant.values():
                return True
            return state.ending is None and other.view_seen > self._last_seat_in

        return judge
