"""Deals the shards of an evaluation out, so that the live members compute each of them once."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from lightning_ft.engine.exits import CutShort
from lightning_ft.engine.member import Member
from lightning_ft.membership.replicas import twins_among

T = TypeVar("T")
Held = dict[int, tuple[int, T]]


def evaluate_shards(member: Member, purpose: str, compute: Callable[[int], T], held: Held[T]) -> list[T]:
    """The result of `compute` for each shard, whoever ran it. `held` gets each with the slot that did, by shard.

    A shard stays with that slot for as long as it lives, over several calls too, so that whatever a model has
    collected on the side holds each sample once.
    """
    while True:
        for shard in [shard for shard, (slot, _) in held.items() if slot not in member.live]:
            del held[shard]
        if len(held) == member.size:
            return [held[shard][1] for shard in range(member.size)]
        dealt = _deal({shard: slot for shard, (slot, _) in held.items()}, sorted(member.live), member)
        own = {shard: compute(shard) for shard, slot in dealt.items() if slot == member.slot}
        for slot, results in member.gather(purpose, own.copy).items():
            held |= {shard: (slot, result) for shard, result in results.items()}


def heed_a_stop(member: Member) -> None:
    """Between two batches of a validation, which has no rounds that could carry the news."""
    if member.vitals.stop:
        member.lose_phase("the run is stopping")


def end_if_stopping(member: Member) -> None:
    """After the first round of each attempt at a validation."""
    if member.is_stopping:
        raise CutShort


def _deal(holders: dict[int, int], live: list[int], member: Member) -> dict[int, int]:
    """Who computes each shard that nobody holds: its own slot, or else the twin that has the fewest."""
    dealt = {shard: shard for shard in live if shard not in holders}
    for shard in range(member.size):
        if shard not in holders and shard not in dealt:
            load = Counter([*holders.values(), *dealt.values()])
            dealt[shard] = min(twins_among(live, shard, member.workers), key=load.__getitem__)
    return dealt
