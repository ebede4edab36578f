"""Keeps a machine's crew in step with the run's state, and describes it to the chair."""

import dataclasses
import secrets
from concurrent.futures import Future

from lightning_ft.errors import SnapshotError
from lightning_ft.events import EventLog
from lightning_ft.launch.assignment import Assignment
from lightning_ft.launch.crew import Crew
from lightning_ft.launch.entry import Briefing, Restart
from lightning_ft.launch.lookout import Lookout
from lightning_ft.launch.reporter import Reporter
from lightning_ft.launch.site import Site
from lightning_ft.quorum import messages
from lightning_ft.quorum.reach import Answer
from lightning_ft.quorum.records import Machine, Start, State
from lightning_ft.quorum.sealing import Sealer
from lightning_ft.quorum.views import Seat, Standing, View
from lightning_ft.settings import Settings


class Follower:
    def __init__(
        self, site: Site, assignment: Assignment, settings: Settings, events: EventLog, sealer: Sealer
    ) -> None:
        self.reporter = Reporter(events, site.now)
        self.crew = Crew(site, settings, self.reporter)
        self.lookout = Lookout(site, self.crew, settings, self.reporter)
        self.state: State | None = None
        """The last that this machine has followed."""
        self.block: int | None = None
        self.last_seat_in = -1
        """The number of a view."""
        self.stop: str | None = None
        """What has asked this machine to stop the run."""
        self._site = site
        self._assignment = assignment
        self._settings = settings
        self._events = events
        self._sealer = sealer
        self._private_key = secrets.token_bytes(32) if assignment.alone else None
        self._interrupted_view = -1
        self._search: Future[Restart] | None = None
        self._search_began = 0.0

    @property
    def has_started(self) -> bool:
        return self.crew.start is not None or (self.state is not None and self.state.start is not None)

    @property
    def is_stopping(self) -> bool:
        return self.stop is not None or (self.state is not None and self.state.stop is not None)

    @property
    def leader(self) -> Seat:
        view = self.state.view if self.state else None
        return view.seats[view.rank_of(view.leader)] if view else Seat(0, 0)

    @property
    def others_keep_the_state(self) -> bool:
        return self.state is not None and any(block != self.block for block in self.state.keepers)

    def record(self) -> Machine:
        state, crew, watchdog, restart = self.state, self.crew, self.crew.watchdog, self._restart
        waits = {} if self.has_started else {slot.seat.slot: watchdog.waiting_s(slot.seat) for slot, _ in crew.live}
        cuts = {id_: answer for id_, answer in self.lookout.answers.items() if answer is not Answer.ANSWERED}
        return Machine(
            self._site.host,
            self._assignment.terms,
            lineage=state.lineage if state else None,
            generation=state.generation if state else 0,
            view_seen=state.view.number if state and state.view else -1,
            standings=tuple(self._as_offered(slot.standing) for slot in crew.slots),
            veteran=self.last_seat_in >= 0,
            checkpoint=restart.rank if restart and restart.checkpoint else self._assignment.checkpoint,
            start=crew.start,
            holds=bool(crew.holders),
            keeps=any(watchdog.is_responsive(slot.seat) for slot in crew.holders),
            stuck=self.lookout.stuck_since is not None,
            present=tuple(slot for slot, waited_s in waits.items() if waited_s),
            overdue=any(waited_s >= self._settings.start_timeout for waited_s in waits.values()),
            cut_from=tuple(sorted(cuts)),
            refused_by=tuple(sorted(id_ for id_, answer in cuts.items() if answer is Answer.REFUSED)),
            failures=tuple(crew.failures),
            stop=self.stop,
            done=crew.done,
            has_result=crew.result is not None,
            step=crew.step,
        )

    def take_block(self, block: int | None) -> None:
        if block != self.block:
            self.block = block
            self.lookout.reset(cleared=False)
            self.crew.take_slots(range(0) if block is None else self._assignment.terms.slots_of(block))

    def may_follow(self, state: State) -> bool:
        own = self.state
        if own is not None and own.lineage == state.lineage:
            return state.continues(own)
        if state.ending or self.crew.holders:
            return False  # An earlier attempt's end; or another history, which must not displace a live one.
        return own is None or own.view is None or state.view is not None or state.succeeds == own.lineage

    def follow(self, state: State) -> None:
        before, self.state, crew = self.state, state, self.crew
        if before is not None and before.lineage != state.lineage:
            before, self.last_seat_in, self._interrupted_view = None, -1, -1
            crew.failures, crew.has_ever_started = [], False
        crew.has_ever_started |= state.first_start is not None
        if before is None or before.generation != state.generation:
            self._begin_generation(state)
        if state.ending:
            return
        old, view = before.view if before else None, state.current_view
        if view is not None and view != old:
            self._enter(state, view, old)
        if view is not None and state.interrupted and self._interrupted_view != view.number:
            self._interrupted_view = view.number
            crew.tell_members(messages.Interrupt(view.number))
        if state.too_few:
            self.reporter.announce(f"waiting for min_replicas={self._settings.min_replicas}")

    def fill_slots(self, state: State) -> None:
        crew, founds, settings = self.crew, state.current_view is None, self._settings
        if founds and self._search is not None and not self._search.done():
            if self._site.now() - self._search_began > settings.stall_timeout + settings.start_timeout:
                raise SnapshotError("Looking for the newest snapshot does not end. Check the folder's file system.")
            return
        restart = self._search.result() if founds and self._search else None
        notes = None if founds else crew.notes or (state.notes_at if state.start else None)
        if not founds and not (state.terms.fitting and notes and self._offers_joiners):
            return

        def brief(seat: Seat) -> Briefing:
            key = self._private_key or self._sealer.key_for_replicas(state.lineage)
            return Briefing(seat, settings, self._site.address, key, self._events, notes, restart)

        slots = (slot.seat.slot for slot in crew.slots) if state.view else ()
        crew.fill(brief, {slot: state.incarnations.get(slot, 0) for slot in slots})

    @property
    def _restart(self) -> Restart | None:
        search = self._search
        return search.result() if search and search.done() and not search.exception() else None

    @property
    def _offers_joiners(self) -> bool:
        """At the end, a joiner is worth healing only where nobody else can give this machine the result."""
        crew = self.crew
        return self.lookout.is_cleared and crew.result is None and not any(slot.done for slot in crew.slots)

    def _as_offered(self, standing: Standing) -> Standing:
        view = self.state.current_view if self.state else None
        asks_to_join = view and standing.report and not standing.report.healed and standing.seat not in view.seats
        return dataclasses.replace(standing, report=None) if asks_to_join and not self._offers_joiners else standing

    def _begin_generation(self, state: State) -> None:
        self.reporter.announce("no replica is left")
        self.crew.begin_generation()
        restarts = state.generation > 0 and state.current_view is None
        self._search = self._site.find_restart(state.first_start or Start(0)) if restarts else None
        self._search_began = self._site.now()

    def _enter(self, state: State, view: View, old: View | None) -> None:
        crew, seated = self.crew, state.seats_machine(self.block, self._site.host)
        # Before the view, so that its first round already carries them.
        crew.signal(joiners_waiting=state.joiners_waiting, stop=self.is_stopping)
        crew.enter(view, seated=seated, losses=state.losses)
        own_slots = [slot.seat.slot for slot in crew.slots] if seated or self.last_seat_in >= 0 else []
        if old is not None:
            self._site.forget(old)
        if seated:
            self.last_seat_in = view.number
            self.lookout.reset(cleared=True)
        if (restart := self._restart) and (old is None or old.generation != view.generation):
            crew.step = max(crew.step, restart.step)
            if seated and view.leader in own_slots:
                self.reporter.generation(self.leader, view.generation, state.lost_at_step, restart)
        self.reporter.view(state, view, old, crew.step, own_slots)
