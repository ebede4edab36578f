"""Who runs a slot that its machine has given up. Pure functions.

Each block has an *annex*: a second place in the coordinator, for a spare that runs some of the same slots, on its own
devices of the same local ranks. The first machine keeps the rest, so no holder of the state makes way. A slot moves
only from a machine that is gone or has given it up, and only to one that has not, so the moves come to an end.
"""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from lightning_ft.membership.records import Machine, Machines, Retirement, State
from lightning_ft.membership.views import SlotStatus


def reassign(state: State, live: Machines, has_waited: Callable[[Retirement], bool]) -> State:
    """`has_waited`: whether a spare has had the time to take that slot."""
    spec, lent, openings, wanted, unclaimed = state.spec, set(state.lent), {}, [], {}
    incarnations = dict(state.incarnations)
    for block in (block for block in state.vacant if block not in live):
        twin = live.get(spec.twin_of(block))
        lent ^= {slot for slot in state.slots_of(block) if block in spec.annexes or _can_run(twin, slot)}
    for block, machine in live.items():
        for status in machine.statuses:
            slot = status.id.slot
            if not status.is_given_up or state.block_for(slot) != block:
                continue
            incarnations[slot] = max(incarnations.get(slot, 0), status.id.incarnation)
            if _can_run(live.get(spec.twin_of(block)), slot):
                lent ^= {slot}
                continue
            wanted.append(slot)
            retirement = Retirement(status.id, machine.host.name, status.last_loss)
            if state.unclaimed.get(slot) == retirement or has_waited(retirement):
                unclaimed[slot] = retirement
    state = replace(state, lent=tuple(sorted(lent)), wanted=tuple(sorted(wanted)), unclaimed=unclaimed)
    for first in sorted({slot // spec.block_size for slot in wanted}):
        places = [block for block in (spec.twin_of(first), first) if not _is_of_use(state, block, live.get(block))]
        if places:
            block = min(places, key=lambda block: block in live)
            if block in live or block in state.vacant or block not in state.hosts:
                openings[block] = live[block].host.id if block in live else ""
    annexes = {block for block in (*state.annexes, *openings, *live) if block in spec.annexes}
    return replace(state, openings=openings, incarnations=incarnations, annexes=tuple(sorted(annexes)))


def choose_leavers(state: State, present: Machines) -> tuple[str, ...]:
    """For `on_lost_device="leave"`. Without snapshots, a machine that holds the state stays until another keeps it."""
    leavers = [machine.host.id for machine in present.values() if machine.host.id in state.leavers]
    if not state.spec.fitting or state.stop or any(machine.done for machine in present.values()):
        return tuple(leavers)
    for block in sorted({state.block_for(slot) for slot in state.unclaimed} & present.keys()):
        machine = present[block]
        others = (m for m in present.values() if m is not machine and m.host.id not in leavers and not m.leaves)
        parts = {part for other in others for part in other.parts_kept(state.spec.workers)}
        is_safe = state.spec.takes_snapshots or not machine.holds or len(parts) == state.spec.workers
        if is_safe and machine.host.id not in leavers:
            leavers.append(machine.host.id)
    return tuple(sorted(leavers))


def as_assigned(state: State, block: int, machine: Machine) -> Machine:
    """Its record, without its twin's slots. One that it has given up is replaceable while another machine may come."""
    if not (state.lent or state.wanted or block in state.spec.annexes):
        return machine

    def seen(status: SlotStatus) -> SlotStatus:
        slot = status.id.slot
        if state.block_for(slot) != block:
            return dataclasses.replace(status, alive=False, replaceable=False, report=None)
        is_awaited = slot in state.wanted and (slot not in state.unclaimed or machine.host.id in state.leavers)
        return dataclasses.replace(status, replaceable=True) if is_awaited else status

    return replace(machine, statuses=tuple(map(seen, machine.statuses)))


def _can_run(machine: Machine | None, slot: int) -> bool:
    return machine is not None and not machine.leaves and not machine.statuses[slot % len(machine.statuses)].is_given_up


def _is_of_use(state: State, block: int, machine: Machine | None) -> bool:
    slots = state.slots_of(block)
    return machine is not None and any(s.id.slot in slots and not s.is_given_up for s in machine.statuses)
