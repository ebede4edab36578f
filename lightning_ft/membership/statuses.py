"""The machines' records, boiled down to the status of each slot. Pure functions."""

import dataclasses
from collections.abc import Collection, Mapping

from lightning_ft.membership.records import Machine, State
from lightning_ft.membership.views import ReplicaId, SlotStatus, View


def follows(machine: Machine, state: State) -> bool:
    return (machine.lineage, machine.generation) == (state.lineage, state.generation)


def statuses_at_roll_call(state: State, present: Mapping[int, Machine], *, awaits_the_rest: bool) -> list[SlotStatus]:
    return [
        status
        for block in state.spec.blocks
        for status in (present[block].statuses if block in present else _empty(state, block, awaits_the_rest))
    ]


def statuses_in_view(
    state: State, view: View, machines: Mapping[int, Machine], live: Collection[int], absent: Collection[int]
) -> list[SlotStatus]:
    ids = {replica_id.slot: replica_id for replica_id in view.members}
    statuses: list[SlotStatus] = []
    for block in state.spec.blocks:
        machine, is_member = machines.get(block), block in state.hosts and block not in absent
        if machine is not None and follows(machine, state) and machine.view_seen == view.number:
            if is_member:
                statuses += machine.statuses
                continue
            if block in live and not state.includes_machine(block, machine.host):
                # It has joiners to offer at most, whatever their numbers say.
                statuses += [s if s.replica_id != ids.get(s.replica_id.slot) else _lost(s) for s in machine.statuses]
                continue
        # A record from before this view says nothing of what its replicas have done since.
        for status in _empty(state, block, True):
            replica_id = ids.get(status.replica_id.slot)
            statuses.append(SlotStatus(replica_id, True, True) if replica_id and is_member else status)
    return statuses


def _empty(state: State, block: int, replaceable: bool) -> list[SlotStatus]:
    return [SlotStatus(ReplicaId(slot, -1), False, replaceable) for slot in state.spec.slots_of(block)]


def _lost(status: SlotStatus) -> SlotStatus:
    return dataclasses.replace(status, alive=False, report=None)
