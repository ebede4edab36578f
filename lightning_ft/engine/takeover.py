"""Which survivor computes which of the lost replicas' batches.

A shard's accumulated batches are spread over the survivors where that gives the same bits. Whether it does shows only
as they are computed, so each member's offer says how it has dealt them and what it has seen. Unless all is well, they
deal again, with fewer shards split.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.interfaces import Trainable
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.membership.views import View

_MOST_PARKED_BYTES = 2 << 30
"""Each batch that a member takes off a shard's owner needs a copy of the gradients on the host. One is always taken."""

_STEPS_IN_DOUBT = 100
"""How long shards stay whole once spreading has failed. The cause may pass, as when a cache has stopped growing."""

_SUMMED_AS_THEY_ARE = (torch.float32, torch.float64, torch.bfloat16)
"""float16 is scaled before the sum, and kernels differ in the signs of zero that they give a complex one."""


class Part(NamedTuple):
    """Some of a shard's batches, counted from the step's first. Only the part that starts at 0 may have several."""

    shard: int
    start: int
    stop: int


class Load(NamedTuple):
    """The batches of a step's busiest member."""

    own: int = 0
    extra: int = 0
    reason: str | None = None
    """Why a shard was not split."""


class _Dealt(NamedTuple):
    """What a member says of its takeover."""

    splittable: list[int]
    parts: list[tuple[tuple[int, int, int], int, Any]]
    """Those that are not whole shards, each with a bit for every parameter that it used, and its effects."""


def deal(view: View, batches: int, splittable: Collection[int], most_taken: int) -> dict[int, list[Part]]:
    """By slot. A lost shard's owner keeps its first batches, and gives up no more than shortens the step."""
    loads = dict.fromkeys(view.slots, 0)
    lost = [shard for shard in range(len(view.owners)) if shard not in loads]
    for shard in lost:
        loads[view.owners[shard]] += batches
    even = -(-len(lost) * batches // len(loads))
    room = [(load, -slot, most_taken) for slot, load in loads.items() if load < even]
    heapq.heapify(room)
    dealt: dict[int, list[Part]] = defaultdict(list)
    for shard in lost:
        owner, takers = view.owners[shard], list[int]()
        while room and loads[owner] > even and len(takers) < batches - 1 and shard in splittable:
            load, negated, left = heapq.heappop(room)
            takers.append(-negated)
            loads[owner] -= 1
            if load + 1 < even and left > 1:
                heapq.heappush(room, (load + 1, negated, left - 1))
        kept = batches - len(takers)
        dealt[owner].append(Part(shard, 0, kept))
        for index, taker in enumerate(sorted(takers), kept):
            dealt[taker].append(Part(shard, index, index + 1))
    return dealt


class Takeover:
    """This member's work for lost replicas within a step. What an earlier view has computed is kept if it fits."""

    def __init__(self, model: Trainable, member: Member, policy: Policy, gradients: Gradients) -> None:
        self.shards: set[int] = set()
        """Those that it has read from in its last takeover."""
        self.load = Load()
        """Of the last takeover."""
        self._model = model
        self._member = member
        self._policy = policy
        self._gradients = gradients
        self._doubt: tuple[int, str] | None = None
        self._kept_whole: set[int] = set()
        self._splittable: list[int] = []
        self._reason: str | None = None
        self._whole: dict[int, Callable[[], Any]] = {}
        self._parts: dict[Part, tuple[int, Callable[[], Any]]] = {}
        self._joined: dict[int, Any] = {}

    def begin(self) -> None:
        """A step, or another attempt at one that was taken back."""
        self.shards, self._kept_whole, self._whole, self._parts, self._joined = set(), set(), {}, {}, {}

    def _reason_to_keep_whole(self, shard: int) -> str | None:
        """As far as this member knows."""
        model = self._model
        if model.is_sharded:
            return "the model is sharded"
        if self._doubt and model.global_step < self._doubt[0] + _STEPS_IN_DOUBT:
            return self._doubt[1]
        if reason := self._policy.other_bits or self._policy.traits.get(Trait.CHANGES):
            return reason
        if others := {p.dtype for p in model.parameters().values()}.difference(_SUMMED_AS_THEY_ARE):
            return f"there are weights of {min(map(str, others))}"
        return model.reason_to_keep_whole(shard)

    def plan(self, batches: int) -> dict[int, list[Part]]:
        """For the present view. It is empty if nothing is taken over, and all members' are equal unless one objects."""
        view, lost = self._member.view, self._lost
        self._splittable = []
        if not lost:
            return {}
        reasons = {shard: self._reason_to_keep_whole(shard) for shard in lost} if batches > 1 else {}
        self._reason = next(filter(None, reasons.values()), None)
        self._splittable = [shard for shard, reason in reasons.items() if not (reason or shard in self._kept_whole)]
        gradient_bytes = sum(p.nbytes for p in self._model.parameters().values()) if self._splittable else 0
        dealt = deal(view, batches, set(self._splittable), max(_MOST_PARKED_BYTES // max(gradient_bytes, 1), 1))
        # One that was computed whole may have been added to its neighbours since.
        if split := self._whole.keys() & {part.shard for parts in dealt.values() for part in parts if part.start}:
            self._kept_whole |= split
            return self.plan(batches)
        return dealt

    def compute(self, window: Sequence[int]) -> Callable[[], tuple[dict[int, Any], tuple[Any, ...] | None]]:
        """Banks this member's parts. What it returns gives the whole shards' effects, and what `accept` takes."""
        model, gradients = self._model, self._gradients
        plan = self.plan(len(window))
        due = plan.get(self._member.slot, [])
        if plan:
            extra = max(sum(part.stop - part.start for part in parts) for parts in plan.values())
            self.shards, self.load = {part.shard for part in due}, Load(len(window), extra, self._reason)
        for part in self._parts.keys() - set(due):
            gradients.drop_part(part.shard, part.start)
            del self._parts[part]
        for part in due:
            shard, start, stop = part
            if shard in self._whole or part in self._parts:
                continue
            if reason := self._policy.other_bits:
                self._policy.note(Trait.INEXACT, f"another has stood in for replica {shard}, although {reason}")
            gradients.park()
            if stop - start == len(window):
                model.take_over(shard, tuple(window))
                gradients.bank(shard)
                self._whole[shard] = model.take_effects(shard)
            else:
                share = [position for each in due if each.shard == shard for position in window[each.start : each.stop]]
                effects = model.take_over_part(shard, tuple(window[start:stop]), share)
                self._parts[part] = gradients.bank_part(shard, start), effects
        may_split = len(window) > 1 and bool(self._lost)

        def read() -> tuple[dict[int, Any], tuple[Any, ...] | None]:
            parts = [(tuple(part), used, effects()) for part, (used, effects) in self._parts.items()]
            whole = {shard: effects() for shard, effects in self._whole.items()}
            return whole, (self._splittable, parts) if may_split else None

        return read

    def accept(self, said: Sequence[tuple[Any, ...] | None]) -> bool:
        """Whether the members' parts add up to the lost shards. If not, all `compute` again, and split fewer."""
        members, self._joined = [_Dealt(*each) for each in said if each is not None], {}
        if not members:
            return True
        agreed = set(members[0].splittable).intersection(*(each.splittable for each in members))
        if any(len(each.splittable) > len(agreed) for each in members):
            self._kept_whole |= set(self._lost) - agreed
            return False
        chains: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        for part, used, effects in sorted((p for each in members for p in each.parts), key=lambda p: p[0]):
            chains[part[0]].append((used, effects))
        for shard, chain in chains.items():
            effects = [each for _, each in chain]
            if doubt := self._model.doubt_about(shard, effects):
                self._doubt = self._model.global_step, doubt
                return False
            self._joined[shard] = self._model.join_effects(effects)
        for shard in (part.shard for part in self._parts if not part.start):
            self._gradients.end_chain(shard, [used for used, _ in chains[shard]])
        return True

    @property
    def effects_of_split_shards(self) -> Mapping[int, Any]:
        """As last accepted."""
        return self._joined

    @property
    def _lost(self) -> list[int]:
        view, size = self._member.view, self._member.size
        return (
            sorted(set(range(size)).difference(view.slots)) if self._policy.fixed and len(view.members) < size else []
        )
