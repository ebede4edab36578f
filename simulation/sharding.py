"""Replicas of several workers: their scenarios, and the collectives that siblings make among themselves."""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from lightning_ft.engine.member import Member
from lightning_ft.membership.replicas import in_whole_replicas, siblings_of
from simulation.habits import mix
from simulation.scenario import Kind, Point, Scenario

_SINGLE = ((1, 2, 2), (2, 1, 2), (2, 2, 4))
_TWO = ((1, 4, 2), (2, 2, 2), (2, 2, 2), (4, 1, 2), (4, 1, 2), (3, 2, 3))
_MORE = ((1, 6, 2), (3, 2, 2), (2, 3, 2), (6, 1, 2), (2, 4, 2))
"""Machines, the slots of each, and the workers of a replica."""


def with_sharded_replicas(rng: Random, scenario: Scenario) -> Scenario:
    """The same program and faults on another cluster, with one folder for all machines and without `verify_every`."""
    faults = [replace(f, kind=Kind.KILL_REPLICA) if f.kind is Kind.MISCOMPUTE else f for f in scenario.faults]
    drifts = faults[0].kind is Kind.DRIFT
    (shapes,) = [_MORE] if drifts else rng.choices((_SINGLE, _TWO, _MORE), (20, 65, 15))
    machines, block, workers = rng.choice(shapes)
    replicas = machines * block // workers
    faults = faults[: replicas - 1] if drifts else faults  # It takes a twin to contradict it.
    least = rng.choice((1, 1, 1, rng.randint(1, replicas)))
    settings = replace(
        scenario.settings,
        min_replicas=least,
        initial_replicas=rng.randint(least, replicas) if rng.random() < 0.2 else None,
        reduction=rng.choice(("ordered", "ordered", "ordered", "native")),
        stall_timeout=1.5 + machines * block / 4,
        replacement_timeout=rng.choice((0.0, 0.3, 0.3, 1.0, 3.0)),
        verify_every=None,
    )
    return replace(
        scenario,
        machines=machines,
        block_size=block,
        workers=workers,
        settings=settings,
        shared_disk=True,
        faults=tuple(replace(f, point=Point.PLAIN_TRANSFER) if f.point and rng.random() < 0.15 else f for f in faults),
    )


class Siblings:
    """Takes the ways through a member that `plugin/collectives/routing.py` takes."""

    def __init__(self, member: Member, passes: Callable[[Point], None]) -> None:
        self._member, self._passes = member, passes

    def tell(self, word: int) -> int:
        """Returns a digest of what all workers of this replica have said, or 0 if it has only one."""
        member = self._member
        if member.workers == 1:
            return 0

        def swap(channel: Any) -> int:
            slots = member.view.slots
            peers = [slots.index(slot) for slot in siblings_of(member.slot, member.workers) if slot != member.slot]
            words = channel.swap(peers, word)
            words.insert(member.slot % member.workers, word)
            return mix(*words)

        def swap_if_whole() -> int:
            return member.run(swap) if member.slot in in_whole_replicas(member.view.slots, member.workers) else 0

        self._passes(Point.PLAIN_TRANSFER)
        if member.in_phase:
            return member.transfer(swap)
        heard = member.commit("the agreement on a collective among siblings", swap_if_whole)
        member.leave_if_broken()
        return heard

    def score(self, shard: int) -> None:
        """A batch of an evaluation."""
        workers = self._member.workers
        if self.tell(shard // workers) != mix(*[shard // workers] * workers) and workers > 1:
            raise RuntimeError("Siblings evaluate the batches of different replicas.")
