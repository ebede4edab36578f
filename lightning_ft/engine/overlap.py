"""Sums gradients on the group's thread while the backward pass goes on.

The members vote on which flat tensors they have ready, sum those that all have, and vote again. So the order in which
gradients arrive may differ between them, and some may never arrive. None of this commits anything: the step's offers
say which of the sums still hold, and the rest are made then.
"""

import collections
import copy
import functools
import operator
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from lightning_ft.engine.early_flats import EarlyFlats
from lightning_ft.engine.member import Member
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.reduction import Subtree, Sums
from lightning_ft.transport.totals import Totals

_KERNEL_POLL_S = 5e-4
_INTERRUPT_POLL_S = 0.05


class _Plan(NamedTuple):
    """What a member expects to offer."""

    signature: str
    subtrees: list[Subtree]
    weight: int
    late: int
    """A bit for each flat tensor that it leaves for after the pass."""


class _Vote(NamedTuple):
    plan: tuple[str, list[Subtree], int, int] | None
    ready: int
    """A bit for each flat tensor."""
    is_last: bool
    """Whether no more will become ready."""


class _Filled(NamedTuple):
    flat: int
    is_computed: Callable[[], bool]
    """The host is ahead of a GPU."""


class _Work(NamedTuple):
    plan: _Plan
    own: Sums
    buckets: Buckets
    totals: Totals


class Overlap:
    """All members begin one at the same point. It ends by itself when this member needs the group for anything else."""

    def __init__(self, member: Member, purpose: str) -> None:
        self.view = member.view.number
        self.early: EarlyFlats | None = None
        self._member = member
        self._exchange = functools.partial(member.exchange_within, member.view, purpose)
        self._work: _Work | None = None
        self._closed = threading.Event()
        self._news: queue.SimpleQueue[_Filled | None] = queue.SimpleQueue()
        # The rest is the group's thread's, until the member has settled.
        self._computing: collections.deque[_Filled] = collections.deque()
        self._ready = self._summed = 0
        self._has_all = False
        member.start(self._run, self._close)

    @property
    def is_open(self) -> bool:
        return not self._closed.is_set()

    def feed(self, buckets: Buckets, totals: Totals, banked: Sums, piece: Subtree, weight: int, late: set[int]) -> None:
        """From the backward pass that begins, whose gradients are `piece`. `weight` counts the `banked` ones too."""
        totals = copy.copy(totals)  # Once abandoned, the job must not reach those of the next attempt.
        closed, news = self._closed, self._news  # A cycle through `self` would keep the totals until it is collected.

        def on_filled(index: int) -> None:
            if not closed.is_set():
                news.put(_Filled(index, totals.reserve_early(index)))

        self.early = EarlyFlats(buckets, late, on_filled)
        own = {**banked, piece: self.early.flats}
        plan = _Plan(buckets.signature, sorted(own), weight, sum(1 << index for index in late))
        self._work = _Work(plan, own, buckets, totals)

    def finish(self, weight: int) -> tuple[int, set[int]]:
        """A bit for each flat tensor that was summed with this `weight`, and those that have changed once filled."""
        self._member.settle()
        if self.early is None or self._work is None or weight != self._work.plan.weight:
            return 0, set()
        return self._summed, self.early.changed()

    def abandon(self) -> None:
        self._member.settle()
        if self.early is not None:
            self.early.release()

    def _close(self) -> None:
        self._closed.set()
        self._news.put(None)

    def _run(self, channel: Channel) -> None:
        known = 0
        while True:
            self._await_more_than(known, channel)
            work = self._work
            own = work and tuple(work.plan), self._ready, self._has_all
            votes = [_Vote._make(vote) for vote in self._exchange(channel, own).values()]
            plans = [_Plan._make(vote.plan) for vote in votes if vote.plan]
            if work is None or len(plans) < len(votes) or len({plan.signature for plan in plans}) > 1:
                return
            settled = functools.reduce(operator.or_, (plan.late for plan in plans), self._summed)
            pending = [vote.ready & ~settled for vote in votes]
            if all(vote.is_last for vote in votes) or any(v.is_last and not v.ready & ~settled for v in votes):
                return
            due = functools.reduce(operator.and_, pending)
            # Somebody has to wait for news, or the votes would spin. If one had nothing pending, that is enough.
            known = settled | (self._ready if all(pending) and not due else due)
            if due:
                factors = work.buckets.factors(sum(plan.weight for plan in plans))
                factors = {index: factor for index, factor in factors.items() if due >> index & 1}
                work.totals.early_job(work.own, [plan.subtrees for plan in plans], factors)(channel)
                self._summed |= due

    def _await_more_than(self, known: int, channel: Channel) -> None:
        """As long as the backward pass takes, which the supervisor bounds."""
        while True:
            while not self._news.empty():
                self._note(self._news.get())
            while self._computing and self._computing[0].is_computed():
                self._ready |= 1 << self._computing.popleft().flat
            if self._has_all:
                return self._computing.clear()
            if self._ready & ~known:
                return
            if channel.cancelled.is_set():
                raise GroupBroken("the group was interrupted")
            with suppress(queue.Empty):
                self._note(self._news.get(timeout=_KERNEL_POLL_S if self._computing else _INTERRUPT_POLL_S))

    def _note(self, news: _Filled | None) -> None:
        if news is None:
            self._has_all = True
        else:
            self._computing.append(news)
