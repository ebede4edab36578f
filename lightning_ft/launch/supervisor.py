"""The loop of the process that called `fit`, and the ways in which it ends."""

from collections.abc import Callable

from lightning_ft.collectives.roll_call import format_ranks
from lightning_ft.errors import EXIT_RESUMABLE, SnapshotError
from lightning_ft.events import EventLog, say
from lightning_ft.launch.assignment import Assignment, Finish
from lightning_ft.launch.contact import Contact
from lightning_ft.launch.failures import exception_for, original_error
from lightning_ft.launch.follower import Follower
from lightning_ft.launch.site import Site
from lightning_ft.quorum.delegate import CallIsOver
from lightning_ft.quorum.records import Ending, Machine, State
from lightning_ft.quorum.sealing import Sealer
from lightning_ft.settings import Settings

TICK_S = 0.05
_PROGRESS_EVERY_S = 10.0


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
        self._follower = Follower(site, assignment, settings, events, sealer)
        self._crew = self._follower.crew
        self._reporter = self._follower.reporter
        self._contact = Contact(site, sealer, self._terms, settings, node=assignment.node, needed=assignment.needed)
        self._done_since: float | None = None
        self._idle_since: float | None = None
        self._leaves = False
        self._last_tick = self._last_progress = site.now()

    def request_stop(self, cause: str) -> None:
        """Safe in a signal handler, as is `request_leave`."""
        self._follower.stop = self._follower.stop or cause

    def request_leave(self) -> None:
        if len(self._terms.blocks) == 1 and self._follower.block is not None:
            self.request_stop("SIGTERM")
        else:
            self._leaves = True

    def run(self) -> Finish:
        """No replica outlives this call."""
        follower, crew, outcome, ending = self._follower, self._crew, "failed", None
        try:
            while (ending := self._turn()) is None:
                pause_s = min(TICK_S, self._contact.wait_s(follower.record()))
                self._site.sleep(pause_s, [process for _, process in crew.live])
            outcome = ending.outcome
            return self._finish(ending)
        except _Leaving:
            outcome = "left"
            self._reporter.announce("this machine is leaving")
            say(f"step {crew.step}: this machine has left on SIGTERM; run the same command to join again")
            raise SystemExit(EXIT_RESUMABLE) from None
        except KeyboardInterrupt:
            outcome = "stopped"
            raise
        except CallIsOver:
            outcome = "completed" if ending else "left"
            raise
        finally:
            self._reporter.event("finished", follower.leader, crew.step, outcome=outcome)
            if pids := crew.disband():
                say(f"processes {pids} were killed but have not ended; check for hung I/O")
            state = follower.state
            self._contact.depart(None if state and state.ending else follower.record())
            if self._assignment.hosts_coordinator and state is not None:
                self._contact.serve_until(self._has_no_need_of_us(state))

    def _turn(self) -> Ending | None:
        follower, crew = self._follower, self._crew
        crew.listen()
        self._tick()
        try:
            self._confer()
        except CallIsOver as over:
            if over.ending is None and crew.result is None:
                raise
            return over.ending or Ending("completed")
        state = follower.state
        # An admission needs a view, and so the coordinator.
        admits = state is not None and state.joiners_waiting and self._contact.away_since is None
        crew.signal(joiners_waiting=admits, stop=follower.is_stopping)
        if state is not None and state.ending:
            return state.ending
        if self._leaves and not crew.done:
            self._leave()
        if crew.done == "completed" and crew.holders:
            crew.ask_for_result(follower.leader.slot)
        self._check_joiners()
        try:
            if state is not None and not (follower.is_stopping or self._leaves):
                follower.fill_slots(state)
        except SnapshotError as error:
            return Ending("failed", f"Every replica was lost, and: {error}", "ReplicaFailed", resumable=True)
        return self._give_up()

    def _tick(self) -> None:
        now, follower, crew = self._site.now(), self._follower, self._crew
        if (elapsed_s := now - self._last_tick) >= TICK_S:
            self._last_tick = now
            kept_elsewhere = self._contact.away_since is None and follower.others_keep_the_state
            crew.watch(elapsed_s, training=follower.has_started, kept_elsewhere=kept_elsewhere)
        follower.lookout.look(follower.state, follower.block, self._contact.rival)
        self._done_since = (self._done_since or now) if crew.result is not None or crew.done == "stopped" else None
        if now - self._last_progress >= _PROGRESS_EVERY_S:
            self._last_progress = now
            self._reporter.event("progress", crew.holders[0].seat if crew.holders else follower.leader, crew.step)

    def _confer(self) -> None:
        follower, contact = self._follower, self._contact

        def describe(block: int) -> Machine:
            follower.take_block(block)
            return follower.record()

        if contact.wait_s(follower.record()) > 0:
            return
        was_away, had_view = contact.away_since is not None, follower.state and follower.state.view
        state = contact.confer(describe, follower.state, follower.lookout.answers, follower.may_follow)
        follower.take_block(contact.block)
        if state is not None and state is not follower.state:
            follower.follow(state)
        if had_view and was_away != (contact.away_since is not None):
            self._reporter.coordinator(follower.leader, self._crew.step, None if was_away else contact.problem)
        spare = state is not None and state.current_view and not state.ending and follower.block is None
        self._reporter.condition("spare", "all slots are taken; this machine waits as a spare" if spare else None)

    def _check_joiners(self) -> None:
        """A machine that has never been able to take part has no reason to stay."""
        crew = self._crew
        if self._follower.last_seat_in < 0 and crew.joiner_exception is not None:
            slot, failed = crew.joiner_exception
            if failed.turned_away or not any(s.standing.alive or s.standing.replaceable for s in crew.slots):
                raise original_error(slot, failed)

    def _leave(self) -> None:
        follower, crew = self._follower, self._crew
        crew.listen()  # Training may have begun while the coordinator kept this process waiting.
        no_step_is_coming = follower.state is not None and follower.state.too_few
        if no_step_is_coming and crew.holders and not follower.others_keep_the_state:
            self.request_stop("SIGTERM")
        if follower.stop and crew.holders:
            return
        if no_step_is_coming or not (crew.holders and self._terms.fitting and follower.has_started):
            raise _Leaving
        for slot, process in crew.live:
            if slot.has_sat:
                process.ask_to_leave()
            else:
                crew.dismiss(slot)

    def _give_up(self) -> Ending | None:
        """The deadlines that hold while no chair can enforce its own."""
        now, away_since, settings = self._site.now(), self._contact.away_since, self._settings
        follower, crew, state = self._follower, self._crew, self._follower.state
        if away_since is None:
            return self._nobody_to_stand_in_for(now)
        stopping = follower.stop or ("SIGTERM" if self._leaves else None)
        if self._done_since is not None:
            if now - max(away_since, self._done_since) < settings.heartbeat_timeout:
                return None
            if crew.result is None:
                return state.stop if state and state.stop else Ending("stopped", stopping or "SIGTERM", resumable=True)
            leads = any(slot.seat.slot == follower.leader.slot for slot in crew.slots)
            return Ending("completed", finishers=(self._site.host.id,) * leads)
        if stopping and not crew.holders:
            return Ending("stopped", stopping, resumable=True)
        if state is None or state.view is None:
            return self._nobody_to_start_with() if now - away_since >= settings.start_timeout else None
        since = follower.lookout.stuck_since if crew.holders else away_since
        limit_s = settings.heartbeat_timeout if stopping else settings.quorum_timeout
        if since is None or now - max(since, away_since) < limit_s:
            return None
        self._reporter.announce("no new view can be agreed on")
        if self._terms.fitting and self._terms.can_restart:
            crew.save_last_commit(TICK_S)
        who = f"replicas {format_ranks(slot.seat.slot for slot in crew.slots)}" if crew.slots else "this spare"
        message = (
            f"At step {crew.step}, {who} needed a new view and got none for {limit_s:g} s. {self._contact.problem} "
            "Check the network and the coordinator, or raise quorum_timeout."
        )
        return Ending("failed", message, "QuorumTimeout", resumable=True)

    def _nobody_to_stand_in_for(self, now: float) -> Ending | None:
        """The roll call's deadline is kept by the replicas that wait, and a spare has none. Theirs fires first."""
        state, settings = self._follower.state, self._settings
        idle = self._follower.block is None and state is not None and state.view is None
        self._idle_since = (self._idle_since or now) if idle else None
        if self._idle_since is None or now - self._idle_since < 2 * settings.start_timeout:
            return None
        message = (
            f"This spare has waited {2 * settings.start_timeout:g} s for a run to begin. Start the machines with ranks "
            f"{format_ranks(range(self._terms.size))}, or raise {settings.start_timeout_name}."
        )
        return Ending("failed", message, "PreBarrierTimeout" if settings.pre_barrier else "QuorumTimeout")

    def _nobody_to_start_with(self) -> Ending:
        settings = self._settings
        message = (
            f"The roll call could not be held within {settings.start_timeout:g} s. {self._contact.problem} An embedded "
            f"coordinator runs beside ranks {format_ranks(self._terms.slots_of(0))}, so then those did not arrive. "
            f"Check the coordinator's address and log, or raise {settings.start_timeout_name}."
        )
        return Ending("failed", message, "PreBarrierTimeout" if settings.pre_barrier else "QuorumTimeout")

    def _finish(self, ending: Ending) -> Finish:
        crew, block = self._crew, self._follower.block
        if ending.outcome == "completed":
            self._reporter.announce("the run has finished")
            if crew.result is None or block is None:
                raise CallIsOver(self._terms, completed=True)
            return Finish(crew.result, block, ending.finishers[:1] == (self._site.host.id,), len(ending.finishers) or 1)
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
            return state.ending is None and other.view_seen > self._follower.last_seat_in

        return judge
