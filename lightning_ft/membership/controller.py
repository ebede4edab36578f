"""The run's next state, from the machines' records. Pure: the caller passes the records and the time.

Any supervisor may act as the controller, and two at once do no harm: a decision counts only if its compare-and-set
succeeds. A controller keeps nothing but clocks, and a new one starts them at zero.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from lightning_ft.membership import endings, last_snapshot, recovery, rules, spares
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.records import LOST_DEVICE, Ending, Failure, Machine, Machines, Retirement, RunSpec, State
from lightning_ft.membership.replicas import in_whole_replicas
from lightning_ft.membership.rules import Obstacle, Wait, follows, next_view
from lightning_ft.membership.views import Statuses, View
from lightning_ft.settings import Settings

_FOR_A_WHILE = ("siblings", "replacements")


class Controller:
    """Decides the roll call, each next view, a restart from snapshots, and the end."""

    def __init__(
        self, spec: RunSpec, settings: Settings, needed: int, new_id: Callable[[], str], *, is_private: bool = False
    ) -> None:
        """`is_private`: whether no other machine, and so no spare, can take part."""
        self._spare_wait_s = 0.0 if is_private else settings.pace
        self.detector = FailureDetector(settings)
        self._spec = spec
        self._settings = settings
        self._needed = needed
        self._new_id = new_id
        self._machines: Machines = {}
        self._live: dict[int, Machine] = {}
        self._elapsed_s = 0.0
        self._clocks: dict[object, float] = {}
        self._running: dict[object, float] = {}

    def decide(self, state: State | None, machines: Machines, elapsed_s: float) -> State | None:
        """`machines` must have been read after `state` was. Returns `state` itself if nothing is to change."""
        self.detector.observe(range(self._spec.annexes.stop), machines, elapsed_s)
        self._machines, self._live, self._elapsed_s = machines, self.detector.live(), elapsed_s
        self._clocks, self._running = self._running, {}
        has_no_history = state is None or (state.view is None and state.ending is None)
        if has_no_history and (memory := recovery.latest_memory(state, self._live)):
            return recovery.adopt(memory, machines)
        if state is None or recovery.is_over(state, self._live):
            return self.begin(state)
        if state.ending:
            return state
        present = self._present(state)
        if state.pending and present and not any(machine.veteran for machine in present.values()):
            return self.begin(state)  # The job was killed as it saved, and has been started again.
        if state.pending:
            successor = last_snapshot.advance(state, state.pending, present)
        else:
            assigned = self._assign_slots(state)
            successor = last_snapshot.hold_back(self._advance(assigned, self._present(state)))
        if successor.lineage != state.lineage:
            return successor
        return state if successor == state else replace(successor, version=state.version + 1)

    def begin(self, previous: State | None) -> State:
        return State(self._new_id(), self._spec, self._needed, previous.lineage if previous else None)

    def _timed(self, *condition: object) -> float:
        """For how long each decision in a row has asked this."""
        self._running[condition] = self._clocks[condition] + self._elapsed_s if condition in self._clocks else 0.0
        return self._running[condition]

    def _present(self, state: State) -> Machines:
        return {block: machine for block, machine in self._live.items() if follows(machine, state)}

    def _assign_slots(self, state: State) -> State:
        """For the rest of this decision, each record tells of its machine's own slots alone."""

        def has_waited(retirement: Retirement) -> bool:
            return self._timed("a spare", retirement) >= self._spare_wait_s

        state = spares.reassign(state, {b: m for b, m in self._live.items() if m.lineage == state.lineage}, has_waited)
        if self._settings.on_lost_device == "leave":
            state = replace(state, leavers=spares.choose_leavers(state, self._live))
        self._machines = {block: spares.as_assigned(state, block, m) for block, m in self._machines.items()}
        self._live = {block: self._machines[block] for block in self._live}
        return state

    def _advance(self, state: State, present: Machines) -> State:
        if state.stop is None and (request := next((m.stop for m in present.values() if m.stop), None)):
            state = replace(state, stop=Ending("stopped", request, resumable=True))
        if start := state.start or next((machine.start for machine in present.values() if machine.start), None):
            # A generation that starts afresh names its snapshots anew.
            first = state.first_start
            same_run = first is not None and first.snapshot_run == start.snapshot_run
            state = replace(state, start=start, first_start=first if same_run else start)
        if ending := endings.recurring_failure(self._failures(state), self._spec.workers):
            return replace(state, ending=ending)
        if state.stop and not (state.start and self._spec.fitting):
            return replace(state, ending=state.stop)  # No step boundary is coming, and no step can be lost.
        view = state.current_view
        expected = view.slots if view else range(self._spec.size)
        heard = [machine for block, machine in present.items() if view or self.detector.is_prompt(block)]
        if state.start is None and (
            ending := endings.missed_start(expected, heard, self._settings, self._spec.workers)
        ):
            return replace(state, ending=ending)
        return self._call_the_roll(state, present) if view is None else self._oversee(state, view, present)

    def _failures(self, state: State) -> list[Failure]:
        return [failure for m in self._machines.values() if m.lineage == state.lineage for failure in m.failures]

    def _step(self, state: State) -> int:
        steps = [machine.step for machine in self._machines.values() if follows(machine, state)]
        return max([state.start.step if state.start else max(state.lost_at_step, 0), *steps])

    def _call_the_roll(self, state: State, present: Machines) -> State:
        # Even with enough replicas, the rest get a moment: they may have newer snapshots, or remember a run.
        waited_s = self._timed("roll call", state.lineage, state.generation)
        waited = waited_s >= self._settings.pace
        # At the first roll call, a missing machine may be the one that holds a run which this coordinator has lost.
        vacant = self._vacancies(state, () if state.view else self._spec.blocks)
        called, state = state.called, replace(state, vacant=vacant, called=())
        statuses = rules.statuses_at_roll_call(state, present, awaits_the_rest=True)
        if state.is_yet_to_train and _possible(state, statuses) < state.needed:
            return replace(state, ending=endings.cannot_start(state, statuses, self._settings))
        reported = len(in_whole_replicas([s.id.slot for s in statuses if s.report], self._spec.workers))
        if reported >= state.needed:
            present = {block: rules.without_failing_slots(machine) for block, machine in present.items()}
        catching_up = self._live.keys() - present.keys()
        # The deadline is kept by the replicas that wait, so without any, nothing would end the wait.
        hopeful = not present or any(s.alive or s.replaceable for m in present.values() for s in m.statuses)
        awaits_the_rest = bool(catching_up) or not waited or (reported < state.needed and hopeful)
        statuses = rules.statuses_at_roll_call(state, present, awaits_the_rest=awaits_the_rest)
        decision = self._next_view(state, statuses, 1)
        if isinstance(decision, Wait):
            is_hopeless = decision.obstacle is Obstacle.NO_STATE or not self._may_be_whole(state, present)
            return self._start_again(state) if is_hopeless else state
        is_only_machine = len(self._spec.blocks) == 1 and state.view is None and state.succeeds is None
        if is_only_machine and waited_s < self._spare_wait_s:
            return state  # It fills the roll call alone, and its annex may hold a run that this coordinator has lost.

        arrived = {block: m for block, m in present.items() if any(status.alive for status in m.statuses)}
        ids = tuple(machine.host.id for machine in arrived.values())
        if ids != called or any(machine.answered != state.version for machine in arrived.values()):
            return replace(state, called=ids)
        newest = max(machine.checkpoint for machine in arrived.values())
        ahead = [machine for machine in present.values() if machine.checkpoint[:1] > newest[:1]]
        if ahead and all(block in self._spec.annexes for block in arrived):
            return replace(state, called=(), ending=endings.snapshot_is_stranded(ahead[0]))
        founders = {block: machine for block, machine in arrived.items() if machine.checkpoint == newest}
        if not _possible(state, rules.statuses_at_roll_call(state, founders, awaits_the_rest=False)):
            founders = arrived  # No sharded replica is whole without the others, so they have to agree on a snapshot.
        decision = self._next_view(state, rules.statuses_at_roll_call(state, founders, awaits_the_rest=False), 1)
        if isinstance(decision, Wait):
            raise RuntimeError(f"All founders have reported, and yet {decision.obstacle.value}.")
        return replace(self._issue(state, decision, {}), latecomers=tuple(sorted(arrived.keys() - founders.keys())))

    def _may_be_whole(self, state: State, present: Machines) -> bool:
        """Whether any sharded replica can be, if the missing machines come."""
        statuses = rules.statuses_at_roll_call(state, present, awaits_the_rest=True)
        return self._spec.workers == 1 or _possible(state, statuses) > 0

    def _oversee(self, state: State, view: View, present: Machines) -> State:
        patient = not (state.stop or any(machine.done for machine in present.values()))
        if state.is_short and state.start and self._step(state) > state.start.step:
            state = replace(state, is_short=False)
        least = max(self._settings.min_replicas, state.needed // self._spec.workers * state.is_short) if patient else 1
        reported = rules.statuses_in_view(state, view, self._machines, present, ())
        as_reported = self._next_view(state, reported, least, patient=patient, is_ending=not patient)
        broken = isinstance(as_reported, View) or as_reported.obstacle is not Obstacle.UNCHANGED
        absent = self.detector.absentees(state, broken=broken or state.interrupted, elapsed_s=self._elapsed_s)
        members = {b: m for b, m in present.items() if b in state.hosts and b not in absent}
        if ending := self._conclusion(state, members, present):
            return replace(state, ending=ending)

        statuses = rules.statuses_in_view(state, view, self._machines, present, absent)
        if patient and state.is_short and _possible(state, statuses) < state.needed:
            return replace(state, ending=endings.cannot_start(state, statuses, self._settings))
        decision = as_reported
        if absent:
            decision = self._next_view(state, statuses, least, patient=patient, is_ending=not patient)
        if isinstance(decision, Wait) and self._gives_up(decision, state, statuses, present):
            decision = self._next_view(state, statuses, least)
        # Until the others have reported, an absentee may yet be the last holder, and a spare must not displace it.
        unreported = isinstance(decision, Wait) and decision.obstacle is Obstacle.UNREPORTED
        heirs_coming = rules.heirs_are_coming(state, present)
        if not (state.stop or heirs_coming) and rules.all_holders_leave(state, present):
            state = replace(state, stop=_stop_for_leavers(state))
        stores = [machine.host.store for machine in members.values() if machine.start]
        state = replace(
            state,
            absent=tuple(sorted(absent)),
            vacant=self._vacancies(state, state.hosts.keys() - (() if unreported else absent)),
            keepers=tuple(
                sorted(block for block, machine in members.items() if machine.keeps and not machine.leaves)[:2]
            ),
            kept=rules.choose_kept(members, self._spec.workers),
            awaited=rules.awaited({block: m for block, m in members.items() if self.detector.is_prompt(block)}),
            departing=tuple(sorted(block for block, machine in members.items() if machine.leaves)),
            heirs_coming=heirs_coming,
            unheard=not any(block in self._live for block in state.hosts) and not absent,
            too_few=False,
            setup_at=state.setup_at if state.setup_at in stores else next(iter(stores), None),
        )
        latest = decision if isinstance(decision, View) else view
        waiting = rules.joiners_to_admit(latest, statuses, self._spec.workers if patient else 1)
        if isinstance(decision, View):
            if self._awaits_latecomers(state, view, statuses, present):
                return state
            losses = self._losses(state, view, decision, statuses, absent)
            # A founder that is killed has arrived all the same. One whose device has failed never did.
            is_short = state.is_short or (state.is_yet_to_train and any(statuses[s].seems_faulty for s in losses))
            issued = replace(self._issue(state, decision, losses), is_short=is_short)
            latecomers = tuple(block for block in state.latecomers if block not in issued.hosts and block in present)
            still_waiting = bool(set(waiting) - set(decision.members))
            if self._between_steps(view, statuses):
                latecomers = ()
            return replace(
                issued,
                joiners_waiting=still_waiting or bool(latecomers) or _lacks_founders(issued),
                latecomers=latecomers,
            )
        if decision.obstacle is Obstacle.NO_STATE:
            return self._start_again(state)
        if decision.obstacle in (Obstacle.TOO_FEW, Obstacle.INCOMPLETE):
            return self._await_more_replicas(state, decision, statuses)
        # An admission needs a new view, which a member that cannot reach the coordinator would not get.
        admits = bool(waiting) and all(map(self.detector.is_prompt, state.hosts))
        # Those who are done pass no more step boundaries, at which they would notice a joiner.
        idle = bool(members) and all(machine.done or not machine.holds for machine in members.values())
        interrupted = state.interrupted or decision.obstacle is Obstacle.UNREPORTED or (admits and idle)
        return replace(
            state, joiners_waiting=admits or bool(state.latecomers) or _lacks_founders(state), interrupted=interrupted
        )

    def _next_view(
        self, state: State, statuses: Statuses, least: int, *, patient: bool = False, is_ending: bool = False
    ) -> View | Wait:
        # Once a machine is done, the state is on a disk, and any worker has the result.
        is_saved = is_ending and any(machine.done for machine in self._present(state).values())
        return next_view(
            state.view,
            statuses,
            number=state.next_view,
            generation=state.generation,
            min_replicas=least,
            patient=patient,
            workers=1 if is_saved else self._spec.workers,
            is_ending=is_ending,
        )

    def _gives_up(self, wait: Wait, state: State, statuses: Statuses, present: Machines) -> bool:
        """Whether members that can go on without a replacement have waited long enough for one."""
        if wait.patience not in _FOR_A_WHILE:
            return False
        settings = self._settings
        coming = [state.block_for(slot) in present and not statuses[slot].is_given_up for slot in wait.slots]
        limit_s = max(settings.replacement_timeout, settings.quorum_timeout if any(coming) else 0.0)
        return self._timed("replacements") >= limit_s

    def _vacancies(self, state: State, taken: Collection[int]) -> dict[int, str]:
        vacant = {}
        for block in (*self._spec.blocks, *state.annexes):
            machine = self._machines.get(block)
            if block not in taken and (self.detector.is_silent(block) or (machine and machine.gone)):
                vacant[block] = machine.host.id if machine else ""
        return vacant

    @staticmethod
    def _between_steps(view: View, statuses: Statuses) -> bool:
        reports = [statuses[slot].report for slot in view.slots]
        return all(report.admitting for report in reports if report and report.healed)

    def _awaits_latecomers(self, state: State, view: View, statuses: Statuses, present: Machines) -> bool:
        slots = [slot for block in state.latecomers if block in present for slot in state.slots_of(block)]
        coming = any(s.report is None and (s.alive or s.replaceable) for s in (statuses[slot] for slot in slots))
        if not coming or state.stop or not self._between_steps(view, statuses):
            return False
        return self._timed("latecomers") < self._settings.start_timeout

    def _issue(self, state: State, view: View, losses: dict[int, str]) -> State:
        hosts = {block: self._machines[block].host for block in map(state.block_for, view.slots)}
        store = hosts[state.block_for(view.leader)].store
        return replace(
            state,
            view=dataclasses.replace(view, store=store, lineage=state.lineage, lost_at_step=state.lost_at_step),
            next_view=view.number + 1,
            hosts=hosts,
            guests=tuple(slot for slot in state.lent if slot in view.slots),
            incarnations=state.incarnations
            | {replica.slot: replica.incarnation for replica in view.members if replica.incarnation},
            losses=losses,
            interrupted=False,
            absent=(),
            vacant={block: id_ for block, id_ in state.vacant.items() if block not in hosts},
            joiners_waiting=False,
        )

    def _losses(
        self, state: State, old: View, new: View, statuses: Statuses, absent: Mapping[int, str]
    ) -> dict[int, str]:
        gone = sorted(set(old.members) - set(new.members))
        # A joiner that is left out, because the step that it was admitted at is over, is still waiting.
        lost = [each.slot for each in gone if not (statuses[each.slot].id == each and statuses[each.slot].alive)]
        return {slot: absent.get(state.block_of(slot)) or self._last_loss(state, slot) for slot in lost}

    def _last_loss(self, state: State, slot: int) -> str:
        machine = self._machines.get(state.block_of(slot))
        return machine.statuses[slot % self._spec.block_size].last_loss if machine else ""

    def _await_more_replicas(self, state: State, wait: Wait, statuses: Statuses) -> State:
        settings = self._settings
        if wait.patience in _FOR_A_WHILE:
            return replace(state, too_few=True)
        needed = len(statuses) if wait.patience == "all" else settings.min_replicas * self._spec.workers
        possible = _possible(state, statuses) >= needed
        if possible and self._timed("too few") < settings.quorum_timeout:
            return replace(state, too_few=True)
        if state.is_short:
            return replace(state, ending=endings.cannot_start(state, statuses, settings))
        stop = endings.too_few(
            self._step(state),
            wait.slots,
            settings,
            self._spec.workers,
            replaceable=possible,
            all_=wait.patience == "all",
        )
        return replace(state, too_few=True, stop=stop)

    def _conclusion(self, state: State, members: Machines, present: Machines) -> Ending | None:
        """The run ends once all its holders are done, and every machine that can have the result has it."""
        outcomes = {machine.done for machine in members.values() if machine.holds or machine.has_result}
        unheard = [block for block in state.hosts if block in self._live and block not in present]
        if not outcomes or None in outcomes or unheard:
            return None
        if "stopped" in outcomes:
            return state.stop or _stop_for_leavers(state)
        can_heal = self._spec.fitting and any(machine.holds for machine in members.values())
        expecting = [
            machine
            for machine in present.values()
            if not machine.has_result
            and (machine.holds or (can_heal and any(s.alive or s.replaceable for s in machine.statuses)))
            and not machine.cut_from
        ]
        finishers = self._finishers(state)
        if not finishers or (expecting and self._timed("handing back") < self._settings.start_timeout):
            return None
        return Ending("completed", finishers=finishers)

    def _finishers(self, state: State) -> tuple[str, ...]:
        leading = state.block_of(state.view.leader) if state.view else None
        # One that has gone with the result got tired of waiting, and is global rank zero if and only if it led.
        machines = {block: m for block, m in self._machines.items() if m.gone or block in self._live}
        blocks = [block for block, m in machines.items() if m.has_result and m.lineage == state.lineage]
        blocks.sort(key=lambda block: (block != leading, machines[block].gone, block))
        return tuple(machines[block].host.id for block in blocks)

    def _start_again(self, state: State) -> State:
        """No replica holds the state."""
        if finishers := self._finishers(state):
            return replace(state, ending=Ending("completed", finishers=finishers))
        remaining = [machine for machine in self._live.values() if machine.lineage == state.lineage]
        if state.view and not any(machine.veteran for machine in remaining):
            return self.begin(state)  # The whole job was started again, and brings its own checkpoints.

        step, first, settings = self._step(state), state.first_start, self._settings
        workers = self._spec.workers
        has_source = self._spec.can_restart or first is None or first.step == step
        slots = [s.id.slot for machine in remaining for s in machine.statuses if not s.is_given_up]
        replaceable = bool(slots) and self._may_be_whole(state, self._present(state))
        # Replicas that have raised can save their step now, which is better than the hope for a spare.
        is_hopeful = replaceable and not (state.start and set(slots) <= set(state.wanted))
        successor = recovery.next_generation(state, step)
        ending = endings.common_failure(self._failures(state), step, workers, can_restart=has_source and is_hopeful)
        ending = ending or state.stop
        if ending is None and not has_source:
            ending = endings.nothing_to_resume_from(step, workers)
        if ending is None and (not replaceable or successor.fruitless_generations >= max(settings.max_respawns, 1)):
            ending = endings.keeps_dying(state, successor.furthest_step, settings)
        return replace(state, ending=ending) if ending else successor


def _possible(state: State, statuses: Statuses) -> int:
    """The slots of the replicas that may yet be whole."""
    return len(in_whole_replicas([s.id.slot for s in statuses if not s.is_given_up], state.spec.workers))


def _lacks_founders(state: State) -> bool:
    """The members are then told that joiners wait, so that they ask for a view before the first step."""
    return state.is_short and state.view is not None and len(state.view.members) < state.needed


def _stop_for_leavers(state: State) -> Ending:
    return Ending("stopped", LOST_DEVICE if state.leavers else "SIGTERM", resumable=True)
