"""The machines' records, boiled down to the standing of each slot. Pure functions."""

import dataclasses
from collections.abc import Collection, Mapping

from lightning_ft.quorum.records import Machine, State
from lightning_ft.quorum.views import Seat, Standing, View


def follows(machine: Machine, state: State) -> bool:
    return (machine.lineage, machine.generation) == (state.lineage, state.generation)


def at_roll_call(state: State, present: Mapping[int, Machine], *, awaits_the_rest: bool) -> list[Standing]:
    return [
        standing
        for block in state.terms.blocks
        for standing in (present[block].standings if block in present else _empty(state, block, awaits_the_rest))
    ]


def in_view(
    state: State, view: View, machines: Mapping[int, Machine], live: Collection[int], absent: Collection[int]
) -> list[Standing]:
    seats = {seat.slot: seat for seat in view.seats}
    standings: list[Standing] = []
    for block in state.terms.blocks:
        machine, is_member = machines.get(block), block in state.hosts and block not in absent
        if machine is not None and follows(machine, state) and machine.view_seen == view.number:
            if is_member:
                standings += machine.standings
                continue
            if block in live and not state.seats_machine(block, machine.host):
                # It has joiners to offer at most, whatever their numbers say.
                standings += [s if s.seat != seats.get(s.seat.slot) else _lost(s) for s in machine.standings]
                continue
        # A record from before this view says nothing of what its replicas have done since.
        for standing in _empty(state, block, True):
            seat = seats.get(standing.seat.slot)
            standings.append(Standing(seat, True, True) if seat and is_member else standing)
    return standings


def _empty(state: State, block: int, replaceable: bool) -> list[Standing]:
    return [Standing(Seat(slot, -1), False, replaceable) for slot in state.terms.slots_of(block)]


def _lost(standing: Standing) -> Standing:
    return dataclasses.replace(standing, alive=False, report=None)
