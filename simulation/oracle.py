"""Sees everything, and ends the schedule when a promise is broken. Each violation starts with the promise's name."""

import json
from collections import Counter

from msgspec.structs import asdict

from lightning_ft.engine.audit import AUDIT_EVERY_N_STEPS
from lightning_ft.engine.interfaces import SECTION
from lightning_ft.membership.records import State
from lightning_ft.membership.replicas import hold_every_part
from lightning_ft.membership.sealing import STATE
from lightning_ft.membership.views import View
from lightning_ft.supervisor.calls import Finish
from simulation.accounting import flaw_in
from simulation.cluster import Cluster, ReplicaProcess, SupervisorProcess
from simulation.disks import Files
from simulation.exactness import Exactness, Waiting
from simulation.habits import Habit
from simulation.model import Commit, Version, is_finite, version_of
from simulation.scenario import HEARTBEAT_TIMEOUT_S, OUTAGES, QUORUM_TIMEOUT_S, Fault, Kind

_CUTS = (Kind.ONE_WAY_CUT, Kind.ISOLATION, Kind.PARTITION, Kind.CUT_FROM_COORDINATOR)


class _History:
    """One generation of one lineage."""

    def __init__(self, name: str, waiting: Waiting) -> None:
        self.name = name
        self.waiting = waiting
        self.models: dict[tuple[int, int], Version] = {}
        """By step and part."""
        self.view: View | None = None
        """The latest that a replica has entered."""
        self.views: dict[int, View] = {}
        self.decided: State | None = None
        """The latest state."""
        self.saved_steps: dict[Files, int] = {}
        self.global_zeros = 0
        self.stored_in: object = None
        self.dropped: set[str] = set()
        """Machines whose blocks were offered to spares, since no view could be made without those."""
        self.has_gone_back = False
        self.may_go_on = False
        """Beside its successor, because an assumption of the protocol has failed."""


class Oracle:
    def __init__(self, cluster: Cluster) -> None:
        self.seen: Counter[str] = Counter()
        self._cluster = cluster
        self._workers = cluster.scenario.workers
        self._fail = cluster.kernel.fail
        self._histories: dict[tuple[str, int], _History] = {}
        self._history_of_view: dict[View, _History] = {}
        self._history_of: dict[ReplicaProcess, _History] = {}
        self._current: _History | None = None
        """The last that was founded."""
        self._holders: dict[ReplicaProcess, Version] = {}
        """The live replicas that hold a state, and have neither stopped nor given up."""
        self._raised: set[ReplicaProcess] = set()
        self._unable: set[ReplicaProcess] = set()
        """Those that have tried to save, and had a reason to fail."""
        self._committed = set[Version]()
        self._newest_steps: dict[Files, int] = {}
        self._last_accident = self._last_failed_write = -QUORUM_TIMEOUT_S
        self.suffered: list[Fault] = []
        self.exactness = Exactness(cluster, self.seen, self.suffered)
        self._last_state: State | None = None
        self.is_finished = self._is_kept = False
        self.fewest_members = 0
        cluster.store.on_state = lambda sealed: self.decides(cluster.sealer.open(STATE, sealed, State))
        for disk in cluster.disks:
            disk.files.on_change = self.changes_disk

    @property
    def is_whole(self) -> bool:
        """Whether all slots train, and the coordinator knows it."""
        state = self._current.decided if self._current else None
        if self._current is None or state is None or not state.start or state.stop or state.ending:
            return False
        return len(self._members(self._current)) == self._cluster.scenario.size

    @property
    def has_trained(self) -> bool:
        return any(model.is_final for model in self._committed)

    # Views

    def decides(self, state: State) -> None:
        if self._cluster.kernel.tracing:
            self._cluster.kernel.note(f"decides {_changes(self._last_state, state)}")
        self._last_state = state
        name = f"generation {state.generation} of lineage {state.lineage}"
        fresh = _History(name, Waiting.at_the_start(self._cluster))
        history = self._histories.setdefault((state.lineage, state.generation), fresh)
        if history.decided is None and (before := self._histories.get((state.lineage, state.generation - 1))):
            history.saved_steps = dict(before.saved_steps)
        if state.current_view and history.view and state.current_view.number < history.view.number:
            self._go_back(history, state.current_view)
        if state.current_view and history.decided and not history.decided.current_view:
            self._expect_all_at_once(state)
        self.seen["states with slots in an annex"] += bool(state.guests)
        self.seen["states with a machine that leaves for a lost device"] += bool(state.leavers)
        history.dropped |= set(state.vacant.values()) if state.too_few else set()
        history.decided, history.stored_in = state, self._cluster.store.values
        if view := state.current_view:
            self._history_of_view[view] = history

    def _expect_all_at_once(self, state: State) -> None:
        """A roll call is complete only if its machines were alive at the same time."""
        sites = [site for site in self._cluster.supervisors if site.host in state.hosts.values()]
        last = max(sites, key=lambda site: site.launched_at)
        if dead := [site.name for site in sites if site.ended_at < last.launched_at]:
            self._fail(f"roll call: {dead} count, though they died before {last.name} was launched")

    def _go_back(self, history: _History, view: View) -> None:
        """An emptied coordinator has adopted an old view. That is right only if all who went on from it are dead."""
        self.seen["old views adopted"] += 1
        if ahead := [r.name for r in self._members(history) if r.view and r.view.number > view.number]:
            self._fail(f"one history: view {view.number} is adopted, while {ahead} are in a later one")
        history.view, history.views, history.has_gone_back = view, {view.number: view}, True

    def enters(self, replica: ReplicaProcess, view: View) -> None:
        history = self._history_of[replica] = self._history_of_view[view]
        if view.number not in history.views:
            self.seen["views"] += 1
        if (other := history.views.setdefault(view.number, view)) != view:
            self._fail(f"one history: two views have the number {view.number}: {other} and {view}")
        if history.view is None or history.view.number < view.number:
            history.view = view
            self.fewest_members = min(self.fewest_members, len(view.members))

    # One history, and every batch once

    def founds(self, replica: ReplicaProcess, model: Version) -> None:
        history = self._history_of[replica]
        if not history.models:
            self._begin(history, replica, model)
        if not any(part == model.part for _, part in history.models):
            self._expect_to_start_from(history, model)
            history.models[model.place] = model
        self.holds(replica, model)

    def holds(self, replica: ReplicaProcess, model: Version) -> None:
        history = self._history_of[replica]
        if history.models.get(model.place) != model:
            self._fail(f"one history: {replica.name} has {model}, and the others {history.models.get(model.place)}")
        self._holders[replica] = model

    def commits(self, replica: ReplicaProcess, commit: Commit, *, flaw: str | None) -> None:
        """`flaw`: why the replica does not claim exactness."""
        before, model, update = commit.before, commit.after, commit.update
        if replica.drifted_at is not None:
            if model.step > replica.drifted_at + AUDIT_EVERY_N_STEPS:
                self._fail(f"audits: {replica.name} has drifted at step {replica.drifted_at}, and trains on")
            return
        history = self._history_of[replica]
        if history.has_gone_back and history.models.get(model.place, model) != model:
            history.has_gone_back = False
            history.models = {place: old for place, old in history.models.items() if old.step < model.step}
            self._expect_no_later_snapshot(history, replica, model)
        if model.place not in history.models:
            is_first = not any((model.step, part) in history.models for part in range(self._workers))
            self._cluster.kernel.note(f"is the first to commit step {model.step}")
            self.seen["steps"] += is_first
            history.models[model.place] = model
            self._committed.add(model)
            scenario = self._cluster.scenario
            for habit in [habit.value for habit in scenario.habits.kinds] or ["no habit"]:
                self.seen[f"steps under {scenario.settings.batch_policy}, with {habit}"] += 1
            self.seen["batches made up"] += sum(position < update.before.position for _, position in update.shares)
            if mistake := flaw_in(scenario, commit):
                self._fail(f"{mistake}, at step {model.step}")
            if is_first:
                self.exactness.is_first_to_commit(commit, history.waiting)
            if history is not self._current and not (history.may_go_on or self.is_finished):
                self._fail(f"one history: {history.name} trains on, after another has been founded")
        if history.models.get(before.place) != before or history.models[model.place] != model:
            self._fail(f"one history: {replica.name} commits {model}, and another {history.models[model.place]}")
        self.exactness.commits(replica, commit, flaw, history.waiting)
        self._holders[replica] = model

    def names(self, replica: ReplicaProcess, culprit: int) -> None:
        self.exactness.names(culprit, self._history_of[replica].waiting)

    # No step lost

    def dies(self, replica: ReplicaProcess, *, by_accident: bool) -> None:
        if self._holders.pop(replica, None) and by_accident:
            self._last_accident = self._cluster.kernel.now

    def raises(self, replica: ReplicaProcess, *, holds_a_step: bool) -> None:
        self._raised.add(replica)
        if not (holds_a_step and self._cluster.scenario.snapshot_every):
            self.dies(replica, by_accident=True)

    def fails_to_save(self, replica: ReplicaProcess, cause: str) -> None:
        kinds = {fault.kind for fault in self.suffered}
        reasons = {"No space": Kind.FULL_DISK in kinds, "not finite": Kind.POISON in kinds, "draft was removed": True}
        reasons["middle of an update"] = Habit.MANUAL in self._cluster.scenario.habits
        if not any(is_true and words in cause for words, is_true in reasons.items()):
            self._fail(f"snapshots: {replica.name} fails to write one: {cause}")
        self._unable.add(replica)
        self._last_failed_write = self._cluster.kernel.now

    def validates(self, replica: ReplicaProcess, *, is_stopping: bool) -> None:
        self.seen["batches of validation"] += 1
        if is_stopping:
            self._fail(f"a prompt stop: {replica.name} begins another batch of a validation")

    def abandons(self, replica: ReplicaProcess) -> None:
        if self._workers > 1:
            state = self._history_of[replica].decided
            self.seen[f"last snapshots in parts, {'with' if state and state.pending else 'without'} a controller"] += 1
        self._holders.pop(replica, None)

    def is_dismissed(self, replica: ReplicaProcess) -> None:
        """By its supervisor, or as a worker that leaves. Either may have counted on a holder that has just died."""
        history, now = self._history_of.get(replica), self._cluster.kernel.now
        if history is None or history is not self._current or not self._is_indispensable(history, replica):
            return
        saved_step = max(min(history.models)[0], *(disk.files.newest_step for disk in self._cluster.disks))
        if self._holders[replica].step <= saved_step or now - self._last_accident < 2 * HEARTBEAT_TIMEOUT_S:
            return
        ending = history.decided.ending if history.decided else None
        if replica.site.outcome or ending:
            has_diverged = ending is not None and ending.error == "ReplicasDiverged"
            has_failed_to_save = bool(self._unable) and ending is not None and ending.error == "SnapshotError"
            has_tried = has_failed_to_save or now - self._last_failed_write < QUORUM_TIMEOUT_S
            excused = not self._cluster.scenario.snapshot_every or bool(replica.pauses) or has_diverged or has_tried
            if self._workers > 1:  # Siblings may be a step apart, or at different places, or out of reach.
                is_one_behind = ending and ending.saved and ending.saved.step == self._holders[replica].step - 1
                excused |= ending is None or bool(is_one_behind) or "the workers of no replica" in ending.message
        else:  # Its steps are done again, unless it can save them without changing a bit.
            is_unable = replica in self._unable or self._cluster.scenario.habits.has_batch_hooks or replica.pauses
            excused = replica in self._raised and bool(is_unable)
        # A worker's part is of no use without the others.
        usable = [each for each in self._members(history) if not self._may_be_given_up(each)]
        if self._workers > 1 and not (replica.site.outcome or ending):
            usable = [each for each in usable if each not in self._raised]
        if not (excused or replica.is_stalled) and self._hold_the_state(usable):
            self._fail(f"no step lost: {replica.name} is dismissed, though it is the last to hold the state")

    def _is_indispensable(self, history: _History, replica: ReplicaProcess) -> bool:
        members = self._members(history)
        return self._hold_the_state(members) and not self._hold_the_state([r for r in members if r is not replica])

    def _hold_the_state(self, replicas: list[ReplicaProcess]) -> bool:
        return hold_every_part([replica.id.slot for replica in replicas], self._workers)

    def _expect_to_start_from(self, history: _History, model: Version) -> None:
        if not model.step:
            self._committed.add(model)
        if model not in self._committed or (history.models and min(history.models)[0] != model.step):
            self._fail(f"one history: {history.name} starts from {model}, which nobody has committed with the rest")

    def _begin(self, history: _History, founder: ReplicaProcess, model: Version) -> None:
        self.seen["generations"] += 1
        before, self._current = self._current, history
        if self.is_finished:
            return
        if before and self._hold_the_state(members := self._members(before)):
            has_ended = before.decided is not None and before.decided.ending is not None
            is_excused = has_ended or not self._hold_the_state([r for r in members if not self._may_be_given_up(r)])
            before.may_go_on = is_excused or self._may_be_unheard_of(before, members)
            self.seen["runs given up or unheard of while alive"] += before.may_go_on and not has_ended
            if not before.may_go_on and (ahead := [r.name for r in members if self._holders[r].step > model.step]):
                self._fail(f"no step lost: {history.name} starts from step {model.step}, while {ahead} hold later ones")
        self._expect_no_later_snapshot(history, founder, model)

    def _expect_no_later_snapshot(self, history: _History, replica: ReplicaProcess, model: Version) -> None:
        if (saved := history.saved_steps.get(replica.site.disk.files, 0)) > model.step:
            self._fail(f"no step lost: {history.name} starts from step {model.step}, with a snapshot of {saved}")

    def _members(self, history: _History) -> list[ReplicaProcess]:
        """The holders in its latest view."""
        view = history.decided.current_view if history.decided else None
        if view is None or history.decided is None:
            return []
        state = history.decided
        return [
            replica
            for replica in self._holders
            if self._history_of[replica] is history
            and replica.id in view.members
            and replica.site.host.id not in history.dropped
            and state.hosts[state.block_of(replica.id.slot)] == replica.site.host
        ]

    def _may_be_given_up(self, replica: ReplicaProcess) -> bool:
        """The protocol assumes that a last holder which is silent for quorum_timeout is lost.

        So are workers that are cut apart for as long. A single sharded replica with snapshots gets heartbeat_timeout.
        """
        frozen_s = self._cluster.kernel.now - replica.paused_since if replica.pauses else 0.0
        silent_s, scenario = max(frozen_s, replica.site.coordinator.longest_silence_s), self._cluster.scenario
        if self._workers > 1:
            silent_s = max(silent_s, sum(fault.duration_s for fault in self.suffered if fault.kind in _CUTS))
        is_quick = scenario.replicas == 1 < self._workers and scenario.snapshot_every
        return (
            silent_s
            >= (HEARTBEAT_TIMEOUT_S if is_quick else QUORUM_TIMEOUT_S) / scenario.skew - HEARTBEAT_TIMEOUT_S / 5
        )

    def _may_be_unheard_of(self, history: _History, members: list[ReplicaProcess]) -> bool:
        """It also assumes that an emptied coordinator hears from a member before others fill a roll call."""
        scenario = self._cluster.scenario
        was_emptied = history.stored_in is not self._cluster.store.values
        needs_all = scenario.settings.initial_replicas in (None, scenario.size)
        silent_s = min(replica.site.coordinator.longest_silence_s for replica in members)
        is_in_an_annex = history.decided and all(replica.id.slot in history.decided.guests for replica in members)
        if was_emptied and is_in_an_annex:
            return scenario.machines > 1 or silent_s >= 3 * HEARTBEAT_TIMEOUT_S
        return was_emptied and not needs_all and (scenario.spares > 0 or silent_s >= HEARTBEAT_TIMEOUT_S / 2)

    # Snapshots

    def starts_snapshot(self, replica: ReplicaProcess) -> None:
        if self._workers == 1 and (replica.view is None or replica.view.leader != replica.id.slot):
            self._fail(f"snapshots: {replica.name} writes one, and does not lead")

    def changes_disk(self, files: Files, name: str) -> None:
        if name in files.contents:
            self._cluster.kernel.note(f"has written {name}")
            self.seen["snapshots"] += 1
            writer = self._cluster.kernel.current.process
            for part, model in enumerate(map(version_of, files.contents[name])):
                if model not in self._committed or model.place != (files.labels[name].step, part):
                    self._fail(f"snapshots: {name} holds {model}, which nobody has committed at that step")
            if len({(each["counters"].epoch, each[SECTION]["phase"]) for each in files.contents[name]}) > 1:
                self._fail(f"snapshots: the parts of {name} are from different places")
            if not all(map(is_finite, files.contents[name])):
                self._fail(f"snapshots: {name} holds weights that are not finite")
            if isinstance(writer, ReplicaProcess) and (history := self._history_of[writer]):
                history.saved_steps[files] = max(history.saved_steps.get(files, 0), model.step)
        if files.newest_step < self._newest_steps.get(files, 0):
            self._fail(f"snapshots: {name}, the newest, was deleted")
        self._newest_steps[files] = files.newest_step

    def stops(self, replica: ReplicaProcess, model: Version) -> None:
        self._holders.pop(replica, None)
        self._expect_snapshot(model, "stops")

    def _expect_snapshot(self, model: Version, verb: str) -> None:
        saved = max(disk.files.newest_step for disk in self._cluster.disks)
        if self._cluster.scenario.snapshot_every and saved < model.step:
            self._fail(f"snapshots: the run {verb} at step {model.step}, and the newest is of step {saved}")

    def evaluates(self, replica: ReplicaProcess, shards: list[int]) -> None:
        self.seen["evaluations on a replica"] += 1
        if shards != list(range(self._cluster.scenario.size)):
            self._fail(f"every batch once: the evaluation on {replica.name} has the shards {shards}")

    # The end

    def ends_training(self, replica: ReplicaProcess) -> None:
        if replica.drifted_at is not None:
            self._fail(f"audits: {replica.name} has drifted at step {replica.drifted_at}, and reaches the end")

    def keeps(self, parts: list[Version]) -> None:
        """A sharded model is left on a disk."""
        self._is_kept = True
        if len(set(parts)) != self._workers or not all(part.is_final and part in self._committed for part in parts):
            self._fail(f"one history: the caller is left {parts}, which is not the final state")

    def finishes(self, site: SupervisorProcess, finish: Finish) -> None:
        model = Version(*json.loads(b"".join(finish.result)))
        self.is_finished = True
        if not model.is_final or model not in self._committed or (self._workers > 1 and not self._is_kept):
            self._fail(f"one history: {site.name} returns {model}, which is not the final state")
        self._expect_snapshot(model, "finishes")
        history = next(self._history_of[r] for r in reversed(self._history_of) if r.site is site)
        history.global_zeros += finish.is_global_zero
        # A leader that is out of touch takes the role unasked, since none at all would be worse than two.
        if history.global_zeros > 1 and not any(f.kind in {*OUTAGES, Kind.EMPTY_COORDINATOR} for f in self.suffered):
            self._fail(f"one history: {site.name} is the second to return as global rank zero")


def _changes(before: State | None, state: State) -> str:
    old = asdict(before) if before and before.lineage == state.lineage else asdict(State("", state.spec, 0))
    changes = {name: value for name, value in asdict(state).items() if value != old[name]}
    if (view := state.view) and "view" in changes:
        members = " ".join(f"{replica_id.slot}.{replica_id.incarnation}" for replica_id in view.members)
        changes["view"] = f"<{view.number}: {members}, joiners {list(view.joiners)}, leader {view.leader}>"
    if "hosts" in changes:
        changes["hosts"] = {block: host.name for block, host in state.hosts.items()}
    return " ".join(f"{name}={value}" for name, value in changes.items() if name != "next_view")
