"""Which view comes next. Pure functions: the caller owns the clock and all I/O.

A view needs every one of its members for each round, so it stops as soon as one of them is lost or asks for another.
Its successor is chosen once each member has reported or is known to be dead. Nobody is left out for silence here: a
supervisor kills its silent replica first, and `detector` says when a whole machine counts as dead.
"""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

from msgspec.structs import replace

from lightning_ft.membership.records import Machine, Machines, State
from lightning_ft.membership.replicas import hold_every_part, in_whole_replicas, siblings_of
from lightning_ft.membership.views import Patience, ReplicaId, Report, SlotStatus, Statuses, View


class Obstacle(Enum):
    UNCHANGED = "the current view is intact"
    UNREPORTED = "some replicas have not reported yet"
    TOO_FEW = "fewer than min_replicas are available"
    INCOMPLETE = "the members wait for replacements"
    NO_STATE = "no live replica holds the state"


@dataclass(frozen=True)
class Wait:
    obstacle: Obstacle
    slots: tuple[int, ...] = ()
    """Who is awaited."""
    patience: Patience = "none"


def next_view(
    previous: View | None,
    statuses: Statuses,
    *,
    number: int,
    generation: int,
    min_replicas: int,
    patient: bool = False,
    workers: int = 1,
    is_ending: bool = False,
) -> View | Wait:
    """The successor of `previous`, or why there is none yet. `patient`: whether the members' patience counts.

    A view between two steps leaves broken replicas out, unless the run `is_ending` and computes nothing more.
    """
    if previous is None or previous.generation != generation:
        return _first_view(number, generation, statuses, workers)

    included = [statuses[replica.slot] for replica in previous.members if statuses[replica.slot].id == replica]
    survivors = [status for status in included if status.alive]
    reports = {s.id: s.report for s in survivors if s.report and s.report.after_view == previous.number}
    if not reports and len(survivors) == len(previous.members):
        return Wait(Obstacle.UNCHANGED)
    if len(reports) < len(survivors):
        return Wait(Obstacle.UNREPORTED, tuple(s.id.slot for s in survivors if s.id not in reports))

    holders = {replica: report for replica, report in reports.items() if report.healed}
    if not hold_every_part([replica.slot for replica in holders], workers):
        return Wait(Obstacle.NO_STATE)

    joiners: list[ReplicaId] = []
    between_steps = _between_the_same_steps(list(holders.values()))
    if between_steps:
        joiners = waiting_joiners(statuses)
        present = {replica.slot for replica in (*holders, *joiners)}
        missing = tuple(slot for slot in range(len(statuses)) if slot not in present)
        whole = present if is_ending else set(in_whole_replicas(present, workers))
        if len(whole) < min_replicas * workers:
            return Wait(Obstacle.TOO_FEW, missing)
        patience = next(iter(holders.values())).patience if patient else "none"
        if patience == "siblings":
            missing = tuple(slot for slot in missing if not present.isdisjoint(siblings_of(slot, workers)))
        if missing and patience != "none":
            return Wait(Obstacle.INCOMPLETE, missing, patience)
        joiners = [replica for replica in joiners if replica.slot in whole]
        # Otherwise the broken ones stay for one more view, as donors.
        if hold_every_part([replica.slot for replica in holders if replica.slot in whole], workers):
            holders = {replica: report for replica, report in holders.items() if replica.slot in whole}

    members = tuple(sorted([*holders, *joiners]))
    holder_slots = sorted(replica.slot for replica in holders)
    leader = previous.leader if previous.leader in holder_slots else holder_slots[0]
    # Within a step a shard stays with whoever may have computed it already, so that no batch is run twice.
    kept = () if between_steps else previous.owners
    owners = assign_shards(len(statuses), [each.slot for each in members], kept, workers)
    return View(number, generation, members, tuple(replica.slot for replica in joiners), leader, owners)


def waiting_joiners(statuses: Statuses) -> list[ReplicaId]:
    return [s.id for s in statuses if s.alive and s.report and not s.report.healed]


def joiners_to_admit(view: View, statuses: Statuses, workers: int) -> list[ReplicaId]:
    """Those that would be in whole replicas."""
    waiting = waiting_joiners(statuses)
    whole = set(in_whole_replicas({*view.slots, *(replica.slot for replica in waiting)}, workers))
    return [replica for replica in waiting if replica.slot in whole]


def assign_shards(size: int, slots: Sequence[int], previous: Sequence[int] = (), workers: int = 1) -> tuple[int, ...]:
    """Each live slot computes its own shard. The others keep their previous owner, or go to the least loaded."""
    if workers > 1:
        return _assign_by_replica(size, slots, workers)
    live = set(slots)
    owners = {shard: owner for shard, owner in enumerate(previous) if owner in live} | {slot: slot for slot in slots}
    load = Counter(owners.values())
    # Ties go to the highest slot, since the lowest tends to lead and has more to do.
    lightest = sorted((load[slot], -slot) for slot in slots)
    for shard in range(size):
        if shard not in owners:
            count, negated = lightest[0]
            owners[shard] = -negated
            heapq.heapreplace(lightest, (count + 1, negated))
    return tuple(owners[shard] for shard in range(size))


def _assign_by_replica(size: int, slots: Sequence[int], workers: int) -> tuple[int, ...]:
    """Siblings compute together, so a lost replica's shards all go to one that is whole."""
    live, whole = set(slots), [slot // workers for slot in in_whole_replicas(slots, workers)[::workers]]
    if not whole:  # Nothing is computed in such a view.
        return tuple(shard if shard in live else slots[0] for shard in range(size))
    owners = assign_shards(size // workers, whole)
    return tuple(s if s in live else owners[s // workers] * workers + s % workers for s in range(size))


def _first_view(number: int, generation: int, statuses: Statuses, workers: int) -> View | Wait:
    """The roll call: everyone who is running, or still may, has to answer."""
    expected = [status for status in statuses if status.alive or status.replaceable]
    if not expected:
        return Wait(Obstacle.NO_STATE)
    if missing := tuple(s.id.slot for s in expected if not (s.alive and s.report)):
        return Wait(Obstacle.UNREPORTED, missing)
    if not (slots := in_whole_replicas([status.id.slot for status in expected], workers)):
        return Wait(Obstacle.TOO_FEW, tuple(status.id.slot for status in statuses if status.is_given_up))
    members = tuple(statuses[slot].id for slot in slots)
    return View(number, generation, members, (), slots[0], assign_shards(len(statuses), slots, (), workers))


def _between_the_same_steps(reports: Sequence[Report]) -> bool:
    return all(report.admitting and report.rounds == reports[0].rounds for report in reports)


def follows(machine: Machine, state: State) -> bool:
    return (machine.lineage, machine.generation) == (state.lineage, state.generation)


def heirs_are_coming(state: State, present: Machines) -> bool:
    """A lost machine may be replaced at any time, but one that is leaving too cannot wait for that."""
    if state.spec.workers > 1:
        return _a_replica_is_being_refilled(state, present)
    lacks_a_machine = any(state.block_for(slot) not in present for slot in range(state.spec.size))
    return any(m.has_heirs or (lacks_a_machine and m.holds and not m.leaves) for m in present.values())


def _a_replica_is_being_refilled(state: State, present: Machines) -> bool:
    """Only a whole one is admitted, so each of its slots has to stay or be filled."""
    spec, staying, heirs = state.spec, set[int](), set[int]()
    can_wait = not any(machine.leaves and machine.holds for machine in present.values())
    for slot in range(spec.size):
        machine = present.get(state.block_for(slot))
        if (
            can_wait
            if machine is None
            else not (machine.leaves or machine.statuses[slot % spec.block_size].is_given_up)
        ):
            staying.add(slot)
        if machine is None or (machine.has_heirs and slot not in machine.kept):
            heirs.add(slot)
    return not heirs.isdisjoint(in_whole_replicas(staying, spec.workers))


def choose_kept(members: Machines, workers: int) -> tuple[int, ...]:
    """Two of each part tell every machine whether another has it."""
    by_part: dict[int, dict[int, int]] = {}
    for block, machine in sorted(members.items()):
        for slot in () if machine.leaves else machine.kept:
            by_part.setdefault(slot % workers, {}).setdefault(block, slot)
    return tuple(sorted(slot for by_block in by_part.values() for slot in list(by_block.values())[:2]))


def parts_kept_elsewhere(state: State, block: int | None, parts: int) -> set[int]:
    """Of a state that falls into so many, those that a responsive holder has on a machine that is not leaving."""
    if parts == 1:
        return {0 for other in state.keepers if other != block}
    return {slot % parts for slot in state.kept if state.block_of(slot) != block}


def awaited(members: Machines) -> tuple[int, ...]:
    """Those that may drop a hung replica. None counts on another of them, so together they cannot lose the state."""
    someone_waits = any(m.stuck and m.keeps and not (m.paused or m.leaves) for m in members.values())
    return tuple(sorted(block for block, machine in members.items() if machine.paused and someone_waits))


def all_holders_leave(state: State, present: Machines) -> bool:
    """They would find that out at the next step boundary, which may be a whole validation away."""
    manned = [machine for machine in present.values() if any(status.alive for status in machine.statuses)]
    is_known = state.hosts.keys() <= present.keys() | set(state.absent)
    is_training = state.spec.fitting and any(m.holds for m in manned) and not any(m.done for m in manned)
    return bool(state.start) and is_known and is_training and all(m.leaves or m.holders_leave for m in manned)


def statuses_at_roll_call(state: State, present: Machines, *, awaits_the_rest: bool) -> list[SlotStatus]:
    size, blocks = state.spec.block_size, map(state.block_for, range(state.spec.size))
    return [
        present[block].statuses[slot % size] if block in present else _empty(slot, awaits_the_rest)
        for slot, block in enumerate(blocks)
    ]


def without_failing_slots(machine: Machine) -> Machine:
    """A roll call that has enough replicas does not wait for these. They can join later."""
    if not any(status.keeps_failing for status in machine.statuses):
        return machine
    statuses = (
        dataclasses.replace(s, alive=False, replaceable=False) if s.keeps_failing and not s.report else s
        for s in machine.statuses
    )
    return replace(machine, statuses=tuple(statuses))


def statuses_in_view(
    state: State, view: View, machines: Machines, live: Collection[int], absent: Collection[int]
) -> list[SlotStatus]:
    ids = {replica.slot: replica for replica in view.members}
    statuses: list[SlotStatus] = []
    for slot in range(state.spec.size):
        block, replica = state.block_for(slot), ids.get(slot)
        machine = machines.get(block)
        is_member = block in state.hosts and block not in absent
        has_stayed = replica is None or block == state.block_of(slot)
        status = None
        if machine is not None and follows(machine, state) and machine.view_seen == view.number:
            own = machine.statuses[slot % state.spec.block_size]
            if is_member and has_stayed:
                status = own
            elif is_member or (block in live and not state.includes_machine(block, machine.host)):
                # It has joiners to offer at most, whatever their numbers say.
                status = _lost(own) if own.id == replica else own
        elif replica and is_member and has_stayed:
            # A record from before this view says nothing of what its replicas have done since.
            status = SlotStatus(replica, True, True)
        statuses.append(status or _empty(slot, True))
    return statuses


def _empty(slot: int, replaceable: bool) -> SlotStatus:
    return SlotStatus(ReplicaId(slot, -1), False, replaceable)


def _lost(status: SlotStatus) -> SlotStatus:
    return dataclasses.replace(status, alive=False, report=None)
