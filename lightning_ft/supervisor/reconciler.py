"""Keeps a machine's replicas in step with the run's state, and describes it to the controller."""

import dataclasses
import secrets
from concurrent.futures import Future

from lightning_ft.errors import SnapshotError
from lightning_ft.events import EventLog
from lightning_ft.ipc import messages
from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.membership.failure_detector import Answer
from lightning_ft.membership.records import LOST_DEVICE, Machine, Start, State
from lightning_ft.membership.sealing import Sealer
from lightning_ft.membership.views import ReplicaId, SlotStatus, View
from lightning_ft.settings import Settings
from lightning_ft.supervisor.calls import Assignment
from lightning_ft.supervisor.network_monitor import NetworkMonitor
from lightning_ft.supervisor.reporter import CAUSES, Dismissal, Reporter
from lightning_ft.supervisor.rescue import Rescue
from lightning_ft.supervisor.slots import Slot
from lightning_ft.supervisor.system import System
from lightning_ft.supervisor.worker_pool import WorkerPool


class Reconciler:
    """Turns each new state of the run into starts, dismissals and messages, and the pool into a record."""

    def __init__(
        self, system: System, assignment: Assignment, settings: Settings, events: EventLog, sealer: Sealer
    ) -> None:
        self.reporter = Reporter(events, system.now, assignment.spec.workers)
        keeps_failed = assignment.salvages or assignment.spec.takes_snapshots
        self.pool = WorkerPool(system, settings, self.reporter, keeps_failed=keeps_failed)
        self.rescue = Rescue(system, self.pool, settings)
        """For the end of the run, and for the replicas whose failure has ended a generation."""
        self.network = NetworkMonitor(system, self.pool, settings, self.reporter)
        self.state: State | None = None
        """The last that this machine has followed."""
        self.block: int | None = None
        self.last_view = -1
        """The number of a view."""
        self.stop: str | None = None
        """What has asked this machine to stop the run."""
        self.leaves: str | None = None
        """What has asked it to leave."""
        self._system = system
        self._assignment = assignment
        self._settings = settings
        self._events = events
        self._sealer = sealer
        self._private_key = secrets.token_bytes(32) if assignment.is_private else None
        self._interrupted_view = -1
        self._rescues_before_search = False
        self._search: Future[Restart] | None = None
        self._search_began = 0.0

    @property
    def has_started(self) -> bool:
        return self.pool.start is not None or (self.state is not None and self.state.start is not None)

    @property
    def is_stopping(self) -> bool:
        return self.stop is not None or (self.state is not None and bool(self.state.stop or self.state.pending))

    @property
    def leader(self) -> ReplicaId:
        view = self.state.view if self.state else None
        return view.members[view.rank_of(view.leader)] if view else ReplicaId(0, 0)

    def record(self) -> Machine:
        state, pool, watchdog, restart = self.state, self.pool, self.pool.watchdog, self._restart
        holders = pool.holders
        kept = tuple(slot.id.slot for slot in holders if watchdog.is_responsive(slot.id))
        waits = {} if self.has_started else {slot.id.slot: watchdog.waiting_s(slot.id) for slot, _ in pool.live}
        cuts = {id_: answer for id_, answer in self.network.answers.items() if answer is not Answer.ANSWERED}
        return Machine(
            self._system.host,
            self._assignment.spec,
            lineage=state.lineage if state else None,
            generation=state.generation if state else 0,
            view_seen=state.view.number if state and state.view else -1,
            answered=state.version if state and state.called else -1,
            statuses=tuple(self._as_offered(slot.status) for slot in pool.block),
            veteran=self.last_view >= 0,
            checkpoint=restart.recency if restart and restart.checkpoint else self._assignment.checkpoint,
            start=pool.start,
            holds=bool(holders),
            keeps=bool(kept),
            kept=kept if self._assignment.spec.workers > 1 else (),
            stuck=self.network.stuck_since is not None,
            paused=watchdog.has_pause,
            present=tuple(slot for slot, waited_s in waits.items() if waited_s),
            overdue=any(waited_s >= self._settings.start_timeout for waited_s in waits.values()),
            cut_from=tuple(sorted(cuts)),
            refused_by=tuple(sorted(id_ for id_, answer in cuts.items() if answer is Answer.REFUSED)),
            failures=tuple(pool.failures),
            stop=self.stop,
            leaves=self.leaves is not None,
            holders_leave=bool(holders) and all(slot.is_leaving for slot in holders),
            has_heirs=not (self.leaves or cuts) and any(slot.has_heir for slot in pool.slots),
            offer=self.rescue.offer if state and state.pending else None,
            done=pool.done,
            has_result=pool.result is not None,
            step=pool.step,
        )

    def take_block(self, block: int | None) -> None:
        if block != self.block:
            self.block = block
            self.network.reset(cleared=False)
            self.pool.take_slots(range(0) if block is None else self._assignment.spec.slots_of(block))
            self._take_assignment()

    def may_follow(self, state: State) -> bool:
        own = self.state
        if own is not None and own.lineage == state.lineage:
            return state.continues(own)
        if state.ending or self.pool.holders:
            return False  # An earlier attempt's end; or another history, which must not displace a live one.
        return own is None or own.view is None or state.view is not None or state.succeeds == own.lineage

    def follow(self, state: State) -> None:
        before, self.state, pool = self.state, state, self.pool
        if before is not None and before.lineage != state.lineage:
            before, self.last_view, self._interrupted_view = None, -1, -1
            pool.failures, pool.has_ever_started = [], False
        pool.has_ever_started |= state.first_start is not None
        if before is None or before.generation != state.generation:
            self._begin_generation(state)
        self.reporter.unclaimed(state, pool.step, None if self._assignment.is_private else self.block)
        if state.ending or state.pending:
            return
        self._take_assignment()
        if self._system.host.id in state.leavers:
            self.leaves = self.leaves or LOST_DEVICE
        old, view = before.view if before else None, state.current_view
        if view is not None and view != old:
            self._enter(state, view, before)
        if view is not None and state.interrupted and self._interrupted_view != view.number:
            self._interrupted_view = view.number
            pool.tell_members(messages.Interrupt(view.number))
        if state.too_few:
            pool.release_failed()  # The others wait for a replacement, and have shown that they hold the state.
            least = 1 if state.is_short else self._settings.min_replicas
            self.reporter.announce(f"waiting for min_replicas={least}" if least > 1 else "waiting for its replacement")

    def signal(self, state: State | None, *, is_in_touch: bool = True) -> None:
        """An admission needs a view, and so the coordinator."""
        waiting, coming = (state.joiners_waiting, state.heirs_coming) if state and is_in_touch else (False, False)
        self.pool.signal(joiners_waiting=waiting, heirs_coming=coming, stop=self.is_stopping)

    def fill_slots(self, state: State) -> None:
        pool, founds, settings = self.pool, state.current_view is None, self._settings
        if self._rescues_before_search:
            if not self.rescue.advance(only_if_exact=True):
                return
            self._search_for_restart(state)
        if founds and self._search is not None and not self._search.done():
            if self._system.now() - self._search_began > settings.stall_timeout + settings.start_timeout:
                raise SnapshotError("Looking for the newest snapshot does not end. Check the folder's file system.")
            return
        restart = self._search.result() if founds and self._search else None
        setup = None if founds else pool.setup or (state.setup_at if state.start else None)
        if not founds and not (state.spec.fitting and setup and self._offers_joiners):
            return

        def configure(replica: ReplicaId) -> ReplicaConfig:
            key = self._private_key or self._sealer.key_for_replicas(state.lineage)
            return ReplicaConfig(replica, settings, self._system.address, key, self._events, setup, restart)

        slots = (slot.id.slot for slot in pool.slots if state.view or slot.id.slot in state.incarnations)
        pool.fill(configure, {slot: state.incarnations.get(slot, 0) for slot in slots})

    def keep_warm(self) -> None:
        """Only once each replica here has taken a step, so that none competes with it for the machine as it starts."""
        pool, state = self.pool, self.state
        if self.is_stopping or self.leaves:
            return  # The same signal may have ended it.
        if warmth := self._system.warmth():
            self.reporter.warm(self.leader, pool.step, warmth)
        trains = state is not None and state.spec.fitting and state.current_view and self.has_started and not pool.done
        slots = [slot for slot in pool.slots if slot.start_at is not None]
        is_settled = all(slot.process and slot.process.vitals.has_committed for slot in slots)
        if trains and is_settled and self._settings.max_respawns:
            self._system.keep_warm()

    @property
    def _restart(self) -> Restart | None:
        search = self._search
        return search.result() if search and search.done() and not search.exception() else None

    @property
    def _offers_joiners(self) -> bool:
        """At the end, a joiner is worth healing only where nobody else can give this machine the result."""
        pool = self.pool
        return self.network.is_cleared and pool.result is None and not any(slot.done for slot in pool.slots)

    def _as_offered(self, status: SlotStatus) -> SlotStatus:
        view = self.state.current_view if self.state else None
        asks_to_join = view and status.report and not status.report.healed and status.id not in view.members
        return dataclasses.replace(status, report=None) if asks_to_join and not self._offers_joiners else status

    def _take_assignment(self) -> None:
        state, pool, block = self.state, self.pool, self.block
        if state is None or block is None:
            return
        was_idle = not pool.slots
        taken = [slot for slot in pool.assign(state.slots_of(block)) if slot.start_at is not None]
        if block in state.spec.annexes:
            for slot in taken:
                self.reporter.stands_in(slot.id, pool.step, self._system.host.name)
        if taken and was_idle and self._search is not None and state.current_view is None:
            self._search_for_restart(state)  # The machine that it stands in for may have saved since.

    def _begin_generation(self, state: State) -> None:
        if state.spec.workers > 1 and state.current_view is None:
            self._dismiss(self.pool.holders, "restart")
        self.reporter.state_is_lost()
        self.pool.begin_generation()
        self.rescue = Rescue(self._system, self.pool, self._settings)
        self._search, self._rescues_before_search = None, False
        if state.generation == 0 or state.current_view is not None:
            self.pool.release_failed()
        elif self.pool.failed:
            # The roll call will prefer this machine's snapshot to the older ones that the others find meanwhile.
            self._rescues_before_search = True
        else:
            self._search_for_restart(state)

    def _dismiss(self, slots: list[Slot], why: Dismissal) -> None:
        for slot in slots:
            self.pool.dismiss(slot)
            slot.last_loss = CAUSES[why]
        self.reporter.dismissed([slot.id for slot in slots], self.pool.step, why)

    def _search_for_restart(self, state: State) -> None:
        self.pool.release_failed()
        self.rescue, self._rescues_before_search = Rescue(self._system, self.pool, self._settings), False
        self._search = self._system.find_restart(state.first_start or Start(0))
        self._search_began = self._system.now()

    def _enter(self, state: State, view: View, before: State | None) -> None:
        old = before.view if before else None
        pool, included = self.pool, state.includes_machine(self.block, self._system.host)
        # Before the view, so that its first round already carries them.
        self.signal(state)
        own = {replica for replica in view.members if included and state.block_of(replica.slot) == self.block}
        if state.spec.workers > 1 and old is not None and old.number + 1 == view.number:
            left_out = {each for each in old.members if each not in view.members and each.slot not in state.losses}
            self._dismiss([slot for slot in pool.holders if slot.id in left_out], "sibling")
        pool.enter(view, own, state.losses)
        own_slots = [slot.id.slot for slot in pool.slots] if included or self.last_view >= 0 else []
        if before and own_slots:  # Its own losses are logged already, in slots that have moved on too.
            own_slots += [slot for slot in state.losses if before.block_of(slot) == self.block]
        if old is not None:
            self._system.forget(old)
        if included:
            self.last_view = view.number
            self.network.reset(cleared=True)
        if (restart := self._restart) and (old is None or old.generation != view.generation):
            pool.step = max(pool.step, restart.step)
            if included and view.leader in own_slots:
                self.reporter.generation(self.leader, view.generation, state.lost_at_step, restart)
        waits = any(process.vitals.needs_everyone for _, process in pool.live)
        if state.spec.workers > 1 and self._settings.batch_policy in ("fixed", "elastic"):
            waits = False  # Siblings need everyone within a step, but the whole replicas then go on.
        self.reporter.view(state, view, old, pool.step, own_slots, waits=waits)
