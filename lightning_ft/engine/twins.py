"""The members that hold the same part of the model. They sum their gradients, and heal each other."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from lightning_ft.engine.member import Member
from lightning_ft.membership.replicas import twins_among
from lightning_ft.transport.channel import Channel
from lightning_ft.transport.subchannel import Subchannel

T = TypeVar("T")


class Twins:
    """What a `Member` is within one attempt at a round, as if the view had no others than this one's twins."""

    def __init__(self, member: Member) -> None:
        self.slot, self.codec = member.slot, member.codec
        self._member = member
        whole = member.view
        ranks = [rank for rank, each in enumerate(whole.members) if member.is_twin(each.slot)]
        members, self._ranks = tuple(whole.members[rank] for rank in ranks), tuple(ranks)
        healed = [each.slot for each in members if each.slot not in whole.joiners]
        self.view = dataclasses.replace(
            whole,
            members=members,
            joiners=tuple(twins_among(whole.joiners, member.slot, member.workers)),
            leader=whole.leader if whole.leader in healed else min(healed, default=member.slot),
        )
        self.leads = self.view.leader == member.slot

    def run(self, work: Callable[[Channel], T]) -> T:
        return self._member.run(lambda channel: work(Subchannel.of(channel, self._ranks)))

    def exchange(self, purpose: str, contribution: T) -> dict[int, T]:
        member = self._member
        return self.run(lambda channel: member.exchange_within(self.view, purpose, channel, contribution))


def twins_of(member: Member) -> Member | Twins:
    """In the present view. Where each replica is one worker, all are twins."""
    return member if member.workers == 1 else Twins(member)
