"""A run that ends saves first: which machine does that, and what the end then says. Pure functions."""

import math

from msgspec.structs import replace

from lightning_ft.membership.records import Ending, Machines, Saved, State

_MOST_SAVERS = 4
"""What fails on as many machines, or replicas that span several, will fail on the rest."""


def may_follow(error: str) -> bool:
    """Not after these errors, by their names: nobody knows which weights are right, or saving has just failed."""
    return error not in ("ReplicasDiverged", "SnapshotError")


def hold_back(state: State) -> State:
    """Puts the end off until the machines have been asked, if they may hold steps that no snapshot has."""
    ending, spec = state.ending, state.spec
    if ending and ending.outcome != "completed" and spec.takes_snapshots and state.start and may_follow(ending.error):
        return replace(state, ending=None, pending=ending)
    return state


def advance(state: State, pending: Ending, present: Machines) -> State:
    """One machine at a time writes, since a bug strikes all of them at once."""
    offers = {machine.host.id: machine.offer for _, machine in sorted(present.items()) if machine.offer}
    is_saving = bool(state.savers) and state.savers[-1] in offers and not offers[state.savers[-1]].is_over
    if len(offers) < len(present) or is_saving:
        return state
    answers = [offer.saved for offer in offers.values() if offer.saved]
    best = max(answers, key=lambda answer: answer.merit, default=None)
    saved_step = best.step if best else -1
    ahead = [id_ for id_, offer in offers.items() if id_ not in state.savers and offer.step > saved_step]
    if ahead and len(state.savers) < _MOST_SAVERS * math.ceil(state.spec.workers / state.spec.block_size):
        return replace(state, savers=(*state.savers, max(ahead, key=lambda id_: offers[id_].step)))
    held_step = max((offer.step for offer in offers.values()), default=-1)
    return replace(state, pending=None, ending=replace(concluded(pending, best), held_step=held_step))


def concluded(ending: Ending, saved: Saved | None) -> Ending:
    if saved is None or not saved.problem:
        return replace(ending, saved=saved or ending.saved)
    if ending.outcome == "stopped":
        return Ending("failed", f"The run was stopped on {ending.message}. {saved.problem}", "SnapshotError")
    return replace(ending, message=f"{ending.message}\n{saved.problem}", resumable=False, saved=saved)
