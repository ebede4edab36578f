"""The loop of the process that called `fit`, and the ways in which it ends."""

from collections import deque
from collections.abc import Callable

from lightning_ft.errors import EXIT_RESUMABLE, SnapshotError
from lightning_ft.events import EventLog, say
from lightning_ft.ipc.messages import Signalled
from lightning_ft.membership import last_snapshot
from lightning_ft.membership.client import CallIsOver
from lightning_ft.membership.endings import loss_of_the_state, start_overdue
from lightning_ft.membership.records import Ending, Machine, Saved, State
from lightning_ft.membership.rules import parts_kept_elsewhere
from lightning_ft.membership.sealing import Sealer
from lightning_ft.settings import Settings
from lightning_ft.supervisor.calls import Assignment, Finish
from lightning_ft.supervisor.causes import exception_for, original_error
from lightning_ft.supervisor.polling import PollingClient
from lightning_ft.supervisor.reconciler import Reconciler
from lightning_ft.supervisor.salvage import salvage
from lightning_ft.supervisor.system import System
from lightning_ft.transport.roll_call import format_ranks

TICK_S = 0.05
_PROGRESS_EVERY_S = 10.0


class _Leaving(BaseException):
    """This machine goes, and the others carry on."""


class Supervisor:
    """Takes turns at its replicas and at the coordinator, on one thread, until the run ends."""

    def __init__(
        self, system: System, assignment: Assignment, settings: Settings, events: EventLog, sealer: Sealer
    ) -> None:
        self._system = system
        self._assignment = assignment
        self._spec = assignment.spec
        self._settings = settings
        self._reconciler = Reconciler(system, assignment, settings, events, sealer)
        self._pool = self._reconciler.pool
        self._reporter = self._reconciler.reporter
        self._client = PollingClient(system, sealer, assignment, settings)
        self._done_since: float | None = None
        self._idle_since: float | None = None
        self._leaving_since: float | None = None
        self._interrupts = 0
        self._signals: deque[int] = deque()
        self.salvaged: deque[bytes] | None = None
        """The state of a run that has ended early."""
        self._last_tick = self._last_progress = system.now()

    def request_stop(self, cause: str) -> None:
        """Safe in a signal handler, as are the next three."""
        self._reconciler.stop = self._reconciler.stop or cause

    def request_leave(self) -> None:
        reconciler = self._reconciler
        if len(self._spec.blocks) == 1 and reconciler.block == 0 and not (reconciler.state and reconciler.state.lent):
            self.request_stop("SIGTERM")
        else:
            reconciler.leaves = reconciler.leaves or "SIGTERM"

    def interrupt(self) -> None:
        """The first Ctrl-C is a SIGTERM, where there are steps to save."""
        self._interrupts += 1
        if self._interrupts > 1 or not (self._spec.takes_snapshots and self._pool.start):
            raise KeyboardInterrupt
        self.request_leave()

    def pass_on(self, signum: int) -> None:
        self._signals.append(signum)

    def run(self) -> Finish:
        """No replica outlives this call."""
        reconciler, pool, outcome, ending = self._reconciler, self._pool, "failed", None
        try:
            while (ending := self._turn()) is None:
                pause_s = min(TICK_S, self._client.wait_s(reconciler.record()))
                self._system.sleep(pause_s, pool.processes)
            outcome = ending.outcome
            return self._finish(ending)
        except _Leaving:
            outcome = "left"
            self._reporter.announce("this machine is leaving")
            cause = "Ctrl-C" if self._interrupts else reconciler.leaves
            say(f"step {pool.step}: this machine has left on {cause}; run the same command to join again")
            raise (KeyboardInterrupt() if self._interrupts else SystemExit(EXIT_RESUMABLE)) from None
        except KeyboardInterrupt:
            outcome = "stopped"
            raise
        except CallIsOver as over:
            has_trained = self._spec.fitting and (over.completed or not over.run.fitting)
            outcome = "completed" if ending or has_trained else "left"
            raise
        except Exception:
            is_last = ending is None and not self._others_keep_the_state
            if is_last and (saved := self._save_alone(Ending("failed")).saved):
                _report(saved)
            raise
        finally:
            self._reporter.event("finished", reconciler.leader, pool.step, outcome=outcome)
            try:
                if pool.start and outcome != "completed" and self._caller_needs_the_state(ending):
                    self.salvaged = pool.result or salvage(self._system, self._settings, pool.sources, TICK_S)
            finally:
                if pids := pool.shut_down():
                    say(f"processes {pids} were killed but have not ended; check for hung I/O")
            state = reconciler.state
            self._client.depart(None if state and state.ending else reconciler.record())
            if self._assignment.hosts_coordinator and state is not None:
                self._client.serve_until(self._has_no_need_of_us(state))

    def _parts_kept_elsewhere(self, parts: int) -> set[int]:
        state = self._reconciler.state
        return parts_kept_elsewhere(state, self._reconciler.block, parts) if state else set()

    @property
    def _others_keep_the_state(self) -> bool:
        return len(self._parts_kept_elsewhere(self._spec.workers)) == self._spec.workers

    def _caller_needs_the_state(self, ending: Ending | None) -> bool:
        if self._assignment.salvages or ending is None or ending.outcome == "stopped":
            return self._assignment.salvages
        is_trained = any(process.vitals.is_past_training for process in self._pool.sources)
        return is_trained or ending.error == SnapshotError.__name__

    def _turn(self) -> Ending | None:
        reconciler, pool = self._reconciler, self._pool
        pool.listen()
        self._tick()
        try:
            self._poll()
        except CallIsOver as over:
            if over.ending is None and pool.result is None:
                raise
            return over.ending or Ending("completed")
        state = reconciler.state
        while self._signals:
            pool.tell_members(Signalled(self._signals.popleft()))
        reconciler.signal(state, is_in_touch=self._client.away_since is None)
        if state is not None and state.ending and (ending := self._wind_up(state.ending)):
            return ending
        if state is not None and state.pending:
            if state.savers[-1:] == (self._system.host.id,):
                reconciler.rescue.advance()
            return self._give_up()
        if self._interrupts:
            self._reporter.condition("interrupt", "stopping after this step; press Ctrl-C again to quit without saving")
        if reconciler.leaves and not pool.done:
            self._leave(reconciler.leaves)
        if pool.done == "completed" and pool.holders:
            pool.ask_for_result(reconciler.leader.slot)
        self._check_joiners()
        try:
            if state is not None and not (reconciler.is_stopping or reconciler.leaves):
                reconciler.fill_slots(state)
        except SnapshotError as error:
            message = f"{loss_of_the_state(self._spec.workers)}, and: {error}"
            return Ending("failed", message, "ReplicaFailed", resumable=True)
        reconciler.keep_warm()
        return self._give_up()

    def _wind_up(self, ending: Ending) -> Ending | None:
        """None until all is in. The end may have been decided on an old record of this machine, or without one."""
        pool = self._pool
        pool.listen()
        if ending.outcome == "completed":
            return None if pool.done == "completed" and pool.result is None else ending
        is_ahead = (pool.start or pool.failed) and self._reconciler.rescue.offer.step > ending.held_step
        return self._save_alone(ending) if is_ahead and last_snapshot.may_follow(ending.error) else ending

    def _save_alone(self, ending: Ending) -> Ending:
        """Where no controller will choose a machine for that."""
        if not self._spec.takes_snapshots:
            return ending
        if saved := self._reconciler.rescue.finish(TICK_S):
            self._pool.step = max(self._pool.step, saved.step)
        return last_snapshot.concluded(ending, saved)

    def _tick(self) -> None:
        now, reconciler, pool = self._system.now(), self._reconciler, self._pool
        if (elapsed_s := now - self._last_tick) >= TICK_S:
            self._last_tick = now
            parts, state = self._spec.guarded_parts, reconciler.state
            kept = self._parts_kept_elsewhere(parts) if self._client.away_since is None else set()
            awaited = bool(kept) and state is not None and reconciler.block in state.awaited
            pool.watch(
                elapsed_s, training=reconciler.has_started, parts=parts, kept_elsewhere=kept, awaited_elsewhere=awaited
            )
        reconciler.network.look(reconciler.state, reconciler.block, self._client.rival)
        self._done_since = (self._done_since or now) if pool.result is not None or pool.done == "stopped" else None
        if now - self._last_progress >= _PROGRESS_EVERY_S:
            self._last_progress = now
            self._reporter.event("progress", pool.holders[0].id if pool.holders else reconciler.leader, pool.step)

    def _poll(self) -> None:
        reconciler, client = self._reconciler, self._client

        def describe(block: int) -> Machine:
            reconciler.take_block(block)
            return reconciler.record()

        if client.wait_s(reconciler.record()) > 0:
            return
        was_away, had_view = client.away_since is not None, reconciler.state and reconciler.state.view
        state = client.poll(describe, reconciler.state, reconciler.network.answers, reconciler.may_follow)
        reconciler.take_block(client.block)
        if state is not None and state is not reconciler.state:
            reconciler.follow(state)
        if had_view and was_away != (client.away_since is not None):
            self._reporter.coordinator(reconciler.leader, self._pool.step, None if was_away else client.problem)
        spare = state is not None and state.current_view and not state.ending and not self._pool.slots
        self._reporter.condition("spare", "all slots are taken; this machine waits as a spare" if spare else None)

    def _check_joiners(self) -> None:
        """A machine that has never been able to take part has no reason to stay."""
        pool = self._pool
        if self._reconciler.last_view < 0 and pool.joiner_exception is not None:
            slot, failed = pool.joiner_exception
            is_useless = all(each.status.is_given_up for each in pool.block) and self._settings.on_lost_device == "stay"
            if failed.turned_away or (pool.block and is_useless):
                raise original_error(slot, failed, self._spec.workers)

    def _leave(self, cause: str) -> None:
        reconciler, pool = self._reconciler, self._pool
        pool.listen()  # Training may have begun while the coordinator kept this process waiting.
        state, now = reconciler.state, self._system.now()
        self._leaving_since = self._leaving_since or now
        if reconciler.stop and pool.sources:
            return
        if pool.failed and not (pool.holders or self._others_keep_the_state):
            self.request_stop(cause)
            return
        if not (state and pool.holders and self._spec.fitting and reconciler.has_started):
            raise _Leaving
        # Until the controller knows of it, two machines could each count on the other to keep the state.
        if reconciler.block in state.departing:
            is_far_from_a_boundary = state.too_few or any(process.vitals.evaluating for _, process in pool.live)
            if state.too_few and self._others_keep_the_state:
                raise _Leaving
            is_overdue = not state.heirs_coming or now - self._leaving_since >= self._settings.pace
            if is_far_from_a_boundary and is_overdue and not self._others_keep_the_state:
                self.request_stop(cause)
        for slot, process in pool.live:
            if slot.has_view:
                process.ask_to_leave()
            else:
                pool.dismiss(slot)

    def _give_up(self) -> Ending | None:
        """The deadlines that hold while no controller can enforce its own."""
        now, away_since, settings = self._system.now(), self._client.away_since, self._settings
        reconciler, pool, state = self._reconciler, self._pool, self._reconciler.state
        if away_since is None:
            return self._nobody_to_stand_in_for(now)
        stopping = reconciler.stop or reconciler.leaves
        if self._done_since is not None:
            if now - max(away_since, self._done_since) < settings.pace:
                return None
            if pool.result is None:
                return state.stop if state and state.stop else Ending("stopped", stopping or "SIGTERM", resumable=True)
            leads = any(slot.id.slot == reconciler.leader.slot for slot in pool.slots)
            return Ending("completed", finishers=(self._system.host.id,) * leads)
        if state is not None and state.pending and now - away_since >= settings.pace:
            return self._save_alone(state.pending)
        if stopping and not pool.holders:
            return self._save_alone(Ending("stopped", stopping, resumable=True))
        if state is None or state.view is None:
            return self._nobody_to_start_with() if now - away_since >= settings.start_timeout else None
        since = reconciler.network.stuck_since if pool.holders else away_since
        limit_s = settings.pace if stopping else settings.quorum_timeout
        if since is None or now - max(since, away_since) < limit_s:
            return None
        self._reporter.announce("no new view can be agreed on")
        kind = "replicas" if self._spec.workers == 1 else "workers"
        who = f"{kind} {format_ranks(slot.id.slot for slot in pool.slots)}" if pool.slots else "this spare"
        message = (
            f"At step {pool.step}, {who} needed a new view and got none for {limit_s:g} s. {self._client.problem} "
            "Check the network and the coordinator, or raise quorum_timeout."
        )
        return self._save_alone(Ending("failed", message, "QuorumTimeout", resumable=True))

    def _nobody_to_stand_in_for(self, now: float) -> Ending | None:
        """The roll call's deadline is kept by the replicas that wait, and a spare has none. Theirs fires first."""
        state, settings = self._reconciler.state, self._settings
        idle = self._reconciler.block is None and state is not None and state.view is None
        self._idle_since = (self._idle_since or now) if idle else None
        if self._idle_since is None or now - self._idle_since < 2 * settings.start_timeout:
            return None
        message = (
            f"This spare has waited {2 * settings.start_timeout:g} s for a run to begin. Start the machines with ranks "
            f"{format_ranks(range(self._spec.size))}, or raise {settings.start_timeout_name}."
        )
        return start_overdue(message, settings)

    def _nobody_to_start_with(self) -> Ending:
        settings = self._settings
        message = (
            f"The roll call could not be held within {settings.start_timeout:g} s. {self._client.problem} An embedded "
            f"coordinator runs beside ranks {format_ranks(self._spec.slots_of(0))}, so then those did not arrive. "
            f"Check the coordinator's address and log, or raise {settings.start_timeout_name}."
        )
        return start_overdue(message, settings)

    def _finish(self, ending: Ending) -> Finish:
        pool, block = self._pool, self._reconciler.block
        if ending.outcome == "completed":
            self._reporter.announce("the run has finished")
            if pool.result is None or block is None:
                raise CallIsOver(self._spec, completed=True)
            is_first = ending.finishers[:1] == (self._system.host.id,)
            state = self._reconciler.state
            done = {each for each, host in state.hosts.items() if host.id in ending.finishers} if state else set()
            # The next call begins without annexes. Their machines are spares, or take the blocks that are left empty.
            shared = {each for each in done if each in self._spec.annexes and self._spec.twin_of(each) in done}
            block = block if block in shared else block % len(self._spec.blocks)
            return Finish(pool.result, block, is_first, len(ending.finishers) - len(shared) or 1)
        if ending.saved and (ending.failure in pool.exceptions or not ending.saved.problem):
            _report(ending.saved)  # Our own exceptions tell of a problem themselves.
        if ending.failure in pool.exceptions:
            slot = next(failure.slot for failure in pool.failures if failure.id == ending.failure)
            raise original_error(slot, pool.exceptions[ending.failure], self._spec.workers)
        if ending.resumable:
            self._reporter.announce("the run is stopping")
        if self._interrupts and ending.outcome == "stopped":
            say(f"step {pool.step}: stopped on Ctrl-C; run the same command to resume")
            raise KeyboardInterrupt
        raise exception_for(ending, pool.step, can_resume=self._spec.can_restart or not pool.has_ever_started)

    def _has_no_need_of_us(self, state: State) -> Callable[[Machine], bool]:
        """The others need the embedded coordinator until they have read the end, or have a view without its host."""

        def judge(other: Machine) -> bool:
            if other.lineage != state.lineage or other.host.id in state.vacant.values():
                return True
            return state.ending is None and other.view_seen > self._reconciler.last_view

        return judge


def _report(saved: Saved) -> None:
    if saved.problem or saved.step > 0:
        say(saved.problem or f"step {saved.step}: the run ends early, and a snapshot holds this step")
