"""The run's next state, from the machines' records. Pure: the caller passes the records and the time.

Any supervisor may act as the controller, and two at once do no harm: a decision counts only if its compare-and-set
succeeds. A controller keeps nothing but clocks, and a new one starts them at zero.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from lightning_ft.membership import endings, last_snapshot, recovery, rules
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.records import Ending, Failure, Machine, Machines, RunSpec, State
from lightning_ft.membership.rules import Obstacle, Wait, follows, next_view, waiting_joiners
from lightning_ft.membership.views import Statuses, View
from lightning_ft.settings import Settings


class Controller:
    """Decides the roll call, each next view, a restart from snapshots, and the end."""

    def __init__(self, spec: RunSpec, settings: Settings, needed: int, new_id: Callable[[], str]) -> None:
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
        self.detector.observe(self._spec.blocks, machines, elapsed_s)
        self._machines, self._live, self._elapsed_s = machines, self.detector.live(), elapsed_s
        self._clocks, self._running = self._running, {}
        has_no_history = state is None or (state.view is None and state.ending is None)
        if has_no_history and (memory := recovery.latest_memory(state, self._live)):
            return recovery.adopt(memory, machines)
        if state is None or recovery.is_over(state, self._live):
            return self.begin(state)
        if state.ending:
            return state
        present = {block: machine for block, machine in self._live.items() if follows(machine, state)}
        if state.pending and present and not any(machine.veteran for machine in present.values()):
            return self.begin(state)  # The job was killed as it saved, and has been started again.
        if state.pending:
            successor = last_snapshot.advance(state, state.pending, present)
        else:
            successor = last_snapshot.hold_back(self._advance(state, present))
        if successor.lineage != state.lineage:
            return successor
        return state if successor == state else replace(successor, version=state.version + 1)

    def begin(self, previous: State | None) -> State:
        return State(self._new_id(), self._spec, self._needed, previous.lineage if previous else None)

    def _timed(self, *condition: object) -> float:
        """For how long each decision in a row has asked this."""
        self._running[condition] = self._clocks[condition] + self._elapsed_s if condition in self._clocks else 0.0
        return self._running[condition]

    def _advance(self, state: State, present: Machines) -> State:
        if state.stop is None and (request := next((m.stop for m in present.values() if m.stop), None)):
            state = replace(state, stop=Ending("stopped", request, resumable=True))
        if start := state.start or next((machine.start for machine in present.values() if machine.start), None):
            # A generation that starts afresh names its snapshots anew.
            first = state.first_start
            same_run = first is not None and first.snapshot_run == start.snapshot_run
            state = replace(state, start=start, first_start=first if same_run else start)
        if ending := endings.recurring_failure(self._failures(state)):
            return replace(state, ending=ending)
        if state.stop and not (state.start and self._spec.fitting):
            return replace(state, ending=state.stop)  # No step boundary is coming, and no step can be lost.
        view = state.current_view
        expected = view.slots if view else range(self._spec.size)
        heard = [machine for block, machine in present.items() if view or self.detector.is_prompt(block)]
        if state.start is None and (ending := endings.missed_start(expected, heard, self._settings)):
            return replace(state, ending=ending)
        return self._call_the_roll(state, present) if view is None else self._oversee(state, view, present)

    def _failures(self, state: State) -> list[Failure]:
        return [failure for m in self._machines.values() if m.lineage == state.lineage for failure in m.failures]

    def _step(self, state: State) -> int:
        steps = [machine.step for machine in self._machines.values() if follows(machine, state)]
        return max([state.start.step if state.start else max(state.lost_at_step, 0), *steps])

    def _call_the_roll(self, state: State, present: Machines) -> State:
        # Even with enough replicas, the rest get a moment: they may have newer snapshots, or remember a run.
        waited = self._timed("roll call", state.lineage, state.generation) >= self._settings.pace
        # At the first roll call, a missing machine may be the one that holds a run which this coordinator has lost.
        called, state = state.called, replace(state, vacant=self._vacancies(()) if state.view else {}, called=())
        reported = sum(status.report is not None for machine in present.values() for status in machine.statuses)
        catching_up = self._live.keys() - present.keys()
        # The deadline is kept by the replicas that wait, so without any, nothing would end the wait.
        hopeful = not present or any(s.alive or s.replaceable for m in present.values() for s in m.statuses)
        awaits_the_rest = bool(catching_up) or not waited or (reported < state.needed and hopeful)
        statuses = rules.statuses_at_roll_call(state, present, awaits_the_rest=awaits_the_rest)
        decision = self._next_view(state, statuses, 1)
        if isinstance(decision, Wait):
            return self._start_again(state) if decision.obstacle is Obstacle.NO_STATE else state

        arrived = {block: m for block, m in present.items() if any(status.alive for status in m.statuses)}
        ids = tuple(machine.host.id for machine in arrived.values())
        if ids != called or any(machine.answered != state.version for machine in arrived.values()):
            return replace(state, called=ids)
        newest = max(machine.checkpoint for machine in arrived.values())
        founders = {block: machine for block, machine in arrived.items() if machine.checkpoint == newest}
        decision = self._next_view(state, rules.statuses_at_roll_call(state, founders, awaits_the_rest=False), 1)
        if isinstance(decision, Wait):
            raise RuntimeError(f"All founders have reported, and yet {decision.obstacle.value}.")
        return replace(self._issue(state, decision, {}), latecomers=tuple(sorted(arrived.keys() - founders.keys())))

    def _oversee(self, state: State, view: View, present: Machines) -> State:
        patient = not (state.stop or any(machine.done for machine in present.values()))
        least = self._settings.min_replicas if patient else 1
        reported = rules.statuses_in_view(state, view, self._machines, present, ())
        as_reported = self._next_view(state, reported, least, patient=patient)
        broken = isinstance(as_reported, View) or as_reported.obstacle is not Obstacle.UNCHANGED
        absent = self.detector.absentees(state, broken=broken or state.interrupted, elapsed_s=self._elapsed_s)
        members = {b: m for b, m in present.items() if b in state.hosts and b not in absent}
        if ending := self._conclusion(state, members, present):
            return replace(state, ending=ending)

        statuses = rules.statuses_in_view(state, view, self._machines, present, absent)
        decision = self._next_view(state, statuses, least, patient=patient) if absent else as_reported
        if isinstance(decision, Wait) and self._gives_up(decision, statuses, present):
            decision = self._next_view(state, statuses, least)
        # Until the others have reported, an absentee may yet be the last holder, and a spare must not displace it.
        unreported = isinstance(decision, Wait) and decision.obstacle is Obstacle.UNREPORTED
        heirs_coming = rules.heirs_are_coming(state, present)
        if not (state.stop or heirs_coming) and rules.all_holders_leave(state, present):
            state = replace(state, stop=Ending("stopped", "SIGTERM", resumable=True))
        stores = [machine.host.store for machine in members.values() if machine.start]
        state = replace(
            state,
            absent=tuple(sorted(absent)),
            vacant=self._vacancies(state.hosts.keys() - (() if unreported else absent)),
            keepers=tuple(
                sorted(block for block, machine in members.items() if machine.keeps and not machine.leaves)[:2]
            ),
            awaited=rules.awaited({block: m for block, m in members.items() if self.detector.is_prompt(block)}),
            departing=tuple(sorted(block for block, machine in members.items() if machine.leaves)),
            heirs_coming=heirs_coming,
            unheard=not any(block in self._live for block in state.hosts) and not absent,
            too_few=False,
            setup_at=state.setup_at if state.setup_at in stores else next(iter(stores), None),
        )
        waiting = waiting_joiners(statuses)
        if isinstance(decision, View):
            if self._awaits_latecomers(state, view, statuses, present):
                return state
            issued = self._issue(state, decision, self._losses(view, decision, statuses, absent))
            latecomers = tuple(block for block in state.latecomers if block not in issued.hosts and block in present)
            still_waiting = bool(set(waiting) - set(decision.members))
            if self._between_steps(view, statuses):
                latecomers = ()
            return replace(issued, joiners_waiting=still_waiting or bool(latecomers), latecomers=latecomers)
        if decision.obstacle is Obstacle.NO_STATE:
            return self._start_again(state)
        if decision.obstacle in (Obstacle.TOO_FEW, Obstacle.INCOMPLETE):
            return self._await_more_replicas(state, decision, statuses)
        # An admission needs a new view, which a member that cannot reach the coordinator would not get.
        admits = bool(waiting) and all(map(self.detector.is_prompt, state.hosts))
        # Those who are done pass no more step boundaries, at which they would notice a joiner.
        idle = bool(members) and all(machine.done or not machine.holds for machine in members.values())
        interrupted = state.interrupted or decision.obstacle is Obstacle.UNREPORTED or (admits and idle)
        return replace(state, joiners_waiting=admits or bool(state.latecomers), interrupted=interrupted)

    def _next_view(self, state: State, statuses: Statuses, least: int, *, patient: bool = False) -> View | Wait:
        number, generation = state.next_view, state.generation
        return next_view(
            state.view, statuses, number=number, generation=generation, min_replicas=least, patient=patient
        )

    def _gives_up(self, wait: Wait, statuses: Statuses, present: Machines) -> bool:
        """Whether members that can go on without a replacement have waited long enough for one."""
        if wait.patience != "replacements":
            return False
        settings, block = self._settings, self._spec.block_size
        coming = [
            slot // block in present and (statuses[slot].alive or statuses[slot].replaceable) for slot in wait.slots
        ]
        limit_s = max(settings.replacement_timeout, settings.quorum_timeout if any(coming) else 0.0)
        return self._timed("replacements") >= limit_s

    def _vacancies(self, taken: Collection[int]) -> dict[int, str]:
        vacant = {}
        for block in self._spec.blocks:
            machine = self._machines.get(block)
            if block not in taken and (self.detector.is_silent(block) or (machine and machine.gone)):
                vacant[block] = machine.host.id if machine else ""
        return vacant

    @staticmethod
    def _between_steps(view: View, statuses: Statuses) -> bool:
        reports = [statuses[slot].report for slot in view.slots]
        return all(report.admitting for report in reports if report and report.healed)

    def _awaits_latecomers(self, state: State, view: View, statuses: Statuses, present: Machines) -> bool:
        slots = [slot for block in state.latecomers if block in present for slot in self._spec.slots_of(block)]
        coming = any(s.report is None and (s.alive or s.replaceable) for s in (statuses[slot] for slot in slots))
        if not coming or state.stop or not self._between_steps(view, statuses):
            return False
        return self._timed("latecomers") < self._settings.start_timeout

    def _issue(self, state: State, view: View, losses: dict[int, str]) -> State:
        block = self._spec.block_size
        hosts = {slot // block: self._machines[slot // block].host for slot in view.slots}
        store = hosts[view.leader // block].store
        return replace(
            state,
            view=dataclasses.replace(view, store=store, lineage=state.lineage, lost_at_step=state.lost_at_step),
            next_view=view.number + 1,
            hosts=hosts,
            incarnations=state.incarnations
            | {replica.slot: replica.incarnation for replica in view.members if replica.incarnation},
            losses=losses,
            interrupted=False,
            absent=(),
            vacant={block: id_ for block, id_ in state.vacant.items() if block not in hosts},
            joiners_waiting=False,
        )

    def _losses(self, old: View, new: View, statuses: Statuses, absent: Mapping[int, str]) -> dict[int, str]:
        gone = sorted(set(old.members) - set(new.members))
        # A joiner that is left out, because the step that it was admitted at is over, is still waiting.
        lost = [each.slot for each in gone if not (statuses[each.slot].id == each and statuses[each.slot].alive)]
        return {slot: absent.get(slot // self._spec.block_size) or statuses[slot].last_loss for slot in lost}

    def _await_more_replicas(self, state: State, wait: Wait, statuses: Statuses) -> State:
        settings = self._settings
        if wait.patience == "replacements":
            return replace(state, too_few=True)
        needed = len(statuses) if wait.patience == "all" else settings.min_replicas
        possible = sum(status.alive or status.replaceable for status in statuses) >= needed
        if possible and self._timed("too few") < settings.quorum_timeout:
            return replace(state, too_few=True)
        stop = endings.too_few(
            self._step(state), wait.slots, settings, replaceable=possible, all_=wait.patience == "all"
        )
        return replace(state, too_few=True, stop=stop)

    def _conclusion(self, state: State, members: Machines, present: Machines) -> Ending | None:
        """The run ends once all its holders are done, and every machine that can have the result has it."""
        outcomes = {machine.done for machine in members.values() if machine.holds or machine.has_result}
        unheard = [block for block in state.hosts if block in self._live and block not in present]
        if not outcomes or None in outcomes or unheard:
            return None
        if "stopped" in outcomes:
            return state.stop or Ending("stopped", "SIGTERM", resumable=True)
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
        leading = state.view.leader // self._spec.block_size if state.view else None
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
        has_source = self._spec.can_restart or first is None or first.step == step
        replaceable = any(s.alive or s.replaceable for machine in remaining for s in machine.statuses)
        successor = recovery.next_generation(state, step)
        ending = endings.common_failure(self._failures(state), step, can_restart=has_source and replaceable)
        ending = ending or state.stop
        if ending is None and not has_source:
            ending = endings.nothing_to_resume_from(step)
        if ending is None and (not replaceable or successor.fruitless_generations >= max(settings.max_respawns, 1)):
            ending = endings.keeps_dying(successor.furthest_step, settings)
        return replace(state, ending=ending) if ending else successor
