"""What follows when the coordinator is empty, the run is over, or no replica is left. Pure functions."""

from collections.abc import Mapping

from msgspec.structs import replace

from lightning_ft.membership.records import Machine, State

_UNSEEN_VIEWS = 10
"""Skipped numbers: views that were decided just before the coordinator was lost, and that only a joiner got."""
_UNSEEN_VERSIONS = 1_000_000


def latest_memory(state: State | None, live: Mapping[int, Machine]) -> State | None:
    """The newest sign that a run was under way before this coordinator heard of it."""
    known = (state.lineage, state.succeeds) if state else ()
    memories = [m.memory for m in live.values() if m.memory and m.memory.view and m.memory.lineage not in known]
    return max(memories, key=lambda memory: memory.version, default=None)


def adopt(memory: State, machines: Mapping[int, Machine]) -> State | None:
    """Takes `memory` for the run's state, if no later view can be at work. Silence never proves that.

    A view is founded by holders from the one before, so there is none if all of their machines know of none. And
    there is none anywhere else if every block has been accounted for.
    """

    def has_spoken(machine: Machine | None) -> bool:
        # One that knows the run and offers no memory has not noticed yet that the coordinator was emptied.
        if machine is None or (machine.memory is None and machine.view_seen >= 0):
            return False
        own = machine.memory
        return own is None or own.lineage != memory.lineage or own.version <= memory.version

    members = [machines.get(block) for block in memory.hosts]
    ids = [machine.host.id for machine in members if machine is not None and has_spoken(machine)]
    is_latest = ids == [host.id for host in memory.hosts.values()] and any(m and m.holds for m in members)
    if not is_latest and not all(has_spoken(machines.get(block)) for block in (*memory.spec.blocks, *memory.hosts)):
        return None
    state = replace(memory, version=memory.version + _UNSEEN_VERSIONS, next_view=memory.next_view + _UNSEEN_VIEWS)
    held_step = max((m.step for m in members if m and m.holds), default=None)
    saved_step = max((step for m in machines.values() if m.memory is None for step in m.checkpoint[:1]), default=0)
    if not is_latest and held_step is not None and held_step < saved_step:
        # These holders had been dropped without learning of it, and those who trained on have died since.
        return next_generation(state, saved_step)
    return state


def next_generation(state: State, lost_at_step: int) -> State:
    """It opens with a roll call, whose founders start from the newest snapshot."""
    # A set-up that has not ended is paid for by the slots that failed in it, so those are given up before the run is.
    is_fruitless = state.start is not None and lost_at_step <= state.furthest_step
    # So is the first step of a sharded model, which one bad device can fail, so that a spare gets its turn.
    is_fruitless &= state.spec.workers == 1 or state.start is None or lost_at_step > state.start.step
    return replace(
        state,
        generation=state.generation + 1,
        needed=state.needed if state.is_yet_to_train else state.spec.workers,
        is_short=False,
        start=None,
        setup_at=None,
        interrupted=False,
        joiners_waiting=False,
        latecomers=(),
        keepers=(),
        kept=(),
        lost_at_step=lost_at_step,
        furthest_step=max(lost_at_step, state.furthest_step),
        fruitless_generations=0 if lost_at_step > state.furthest_step else state.fruitless_generations + is_fruitless,
    )


def is_over(state: State, live: Mapping[int, Machine]) -> bool:
    """Whether a new attempt may replace `state`: it stopped or failed, and all who took part have gone."""
    if state.ending is None or state.ending.outcome == "completed":
        return False
    return all(machine.lineage != state.lineage for machine in live.values())
