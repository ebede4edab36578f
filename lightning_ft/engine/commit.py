"""Where a step commits: the members' gradients are reduced, and all agree that all hold the result."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from lightning_ft.engine.finite import all_finite, checksum
from lightning_ft.engine.interfaces import Trainable
from lightning_ft.engine.member import Member
from lightning_ft.engine.overlap import Overlap
from lightning_ft.engine.twins import twins_of
from lightning_ft.errors import CollectiveMismatch
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.reduction import PartialSums, Subtree
from lightning_ft.transport.totals import Totals

T = TypeVar("T")

_MOST_LAYOUTS = 4
"""A GAN alternates between a few sets of trainable parameters, and each keeps its buffers."""


@dataclass(eq=False)
class _Layout:
    buckets: Buckets
    sums: PartialSums
    totals: Totals
    late: set[int] = field(default_factory=set)
    """Flat tensors that have once changed after all their gradients had arrived, and so are never summed early."""


class _Fed(NamedTuple):
    """What the overlap is being given."""

    layout: _Layout
    piece: Subtree


class _Offer(NamedTuple):
    signature: str
    subtrees: list[Subtree]
    used: int
    weight: int
    attachment: Any
    is_finite: bool
    summed: int
    """A bit for each flat tensor whose sum, made during the backward pass, holds this member's final gradients."""


class Gradients:
    """Keeps this member's shards' gradients through failed attempts, until a sum of all is agreed on.

    A device never holds more than two copies of the gradients, and none of ours when it begins a batch.
    A sharded replica's worker sums its part with its twins. A failure loses its step, so it keeps nothing.
    """

    def __init__(self, model: Trainable, member: Member, backend: GradientBackend, *, ordered: bool) -> None:
        self._model = model
        self._member = member
        self._backend = backend
        self._ordered = ordered
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._layout: _Layout | None = None
        self._overlap: Overlap | None = None
        self._fed: _Fed | None = None
        self._used = 0
        self._weight = 0
        self._parts: dict[Subtree, int] = {}
        """Of shards that are split, with the parameters that each has used."""
        self._checksums: list[Tensor] = []
        self.first_non_finite: tuple[int, list[int]] | None = None
        """A step, and the slots whose gradients were not finite in it. An audit of finite weights clears it."""

    def begin_overlap(self, purpose: str) -> bool:
        """Every member calls this at the same point, before the backward pass that precedes a `commit`."""
        member = self._member
        self._end_overlap()
        # Not those that were frozen since the last step: a joiner lacks the stale gradients by which they are listed.
        trained = (parameter for parameter in self._model.parameters().values() if parameter.requires_grad)
        # A sharded model's backward pass needs the group itself.
        may_overlap = member.is_in_line and len(member.view.slots) > 1 and not self._model.is_sharded
        if may_overlap and self._backend.overlaps(trained):
            self._overlap = Overlap(member, f"the backward pass of {purpose}")
        return self._overlap is not None

    def feed_overlap(self, piece: Subtree, weight: int, most_pieces: int) -> None:
        """The backward pass that begins should be this member's last, and be banked as `piece` with `weight`."""
        if self._overlap is None or not self._overlap.is_open or self._fed:
            return
        layout = self._layout or self._current_layout()
        self._fed, buckets, banked = _Fed(layout, piece), layout.buckets, layout.sums.subtrees
        # What a part has not used is only settled with the offers. Parked gradients need room to pass through a device.
        late = layout.late.union(*map(buckets.with_unused, self._parts.values()), [buckets.largest] if banked else ())
        layout.totals.begin(self._overlap.view, most_pieces)
        self._overlap.feed(buckets, layout.totals, banked, piece, self._banked_weight + weight, late)

    def bank(self, shard: int, weight: int = 1) -> None:
        """Sets the parameters' gradients aside as those of `shard`. `weight` says how many shards' worth they are."""
        layout = self._layout = self._layout or self._current_layout()
        flats, used = self._take(layout, (shard, shard + 1))
        layout.sums.add(shard // self._member.workers, flats)
        self._used |= used
        self._weight += weight
        if len(layout.sums.subtrees) > 1 or not self._backend.has_own_backend:
            layout.sums.park()

    def bank_part(self, shard: int, start: int) -> int:
        """The same for some of a lost shard's batches. Returns a bit for each parameter that they have used."""
        layout, part = self._banked, (shard, shard + 1, start)
        flats, used = self._take(layout, part)
        layout.sums.subtrees[part], self._parts[part] = flats, used
        layout.sums.park()
        layout.buckets.fill_unused(flats, used, -0.0)  # Adding +0.0 would change a gradient of -0.0.
        return used

    def drop_part(self, shard: int, start: int) -> None:
        self.park()
        del self._parts[shard, shard + 1, start]
        self._banked.sums.subtrees.pop((shard, shard + 1, start)).clear()

    def end_chain(self, shard: int, used: Iterable[int]) -> None:
        """For the holder of a shard's first part: what none of the parts has used is +0.0, as in a whole shard."""
        layout = self._banked
        layout.buckets.fill_unused(layout.sums.subtrees[shard, shard + 1, 0], functools.reduce(operator.or_, used), 0.0)

    def park(self) -> None:
        """Makes room on the device for a further batch of the same step."""
        if self._layout is not None:
            if self._fed:
                self._end_overlap()
            self._layout.sums.park()

    def commit(
        self, purpose: str, prepare: Callable[[], Callable[[], T]], accept: Callable[[list[T]], bool] = lambda _: True
    ) -> dict[int, T]:
        """Leaves the mean of all banked gradients in the parameters, and returns what each member has attached.

        `prepare` runs once for each view in which this is attempted: it may bank more. What it returns is called for
        the attachment after the step's one wait for the device, which also completes whatever it has begun to read.
        It runs again if `accept`, which has to answer alike on all members, turns the attachments down.
        """
        member, layout = self._member, self._banked

        def attempt() -> dict[int, _Offer]:
            if self._overlap is None or self._overlap.view != member.view.number:
                self._end_overlap()
                layout.totals.release()
            attach = prepare()
            subtrees = dict(layout.sums.subtrees)
            # The step's one host sync. It comes first, so that a slow or failed kernel is not the transport's.
            is_finite = all_finite(self._checksums)
            used = functools.reduce(operator.or_, self._parts.values(), self._used)
            weight, attachment = self._banked_weight, attach()
            summed = self._sums_that_hold(weight)
            own = _Offer(layout.buckets.signature, sorted(subtrees), used, weight, attachment, is_finite, summed)
            offers = {slot: _Offer._make(offer) for slot, offer in member.exchange(purpose, tuple(own)).items()}
            twins = {slot: offer for slot, offer in offers.items() if member.is_twin(slot)}
            if others := [slot for slot, offer in twins.items() if offer.signature != own.signature]:
                raise CollectiveMismatch(
                    f"At {purpose}, replicas {others} train other parameters than replica {member.slot}. "
                    "Every replica must freeze and unfreeze the same ones."
                )
            if not accept([offer.attachment for offer in offers.values()]):
                return attempt()
            holdings = [offer.subtrees for offer in twins.values()]
            factors = layout.buckets.factors(sum(offer.weight for offer in twins.values()))
            if member.workers > 1:
                twins_of(member).run(layout.totals.consuming_job(layout.sums, holdings, factors))
                return offers
            summed = functools.reduce(operator.and_, (offer.summed for offer in offers.values()))
            if not summed:
                layout.totals.begin(member.view.number)
            due = {index: factor for index, factor in factors.items() if not summed >> index & 1}
            member.run(layout.totals.job(subtrees, holdings, due))
            return offers

        offers = member.commit(f"the agreement on {purpose}", attempt)
        used = functools.reduce(operator.or_, (offer.used for slot, offer in offers.items() if member.is_twin(slot)))
        layout.buckets.install(layout.totals.flats, used)
        if member.workers == 1:
            layout.buckets.recycle(next(reversed(layout.sums.subtrees.values())))
        self.discard()
        if culprits := [slot for slot, offer in offers.items() if not offer.is_finite]:
            self.first_non_finite = self.first_non_finite or (self._model.global_step, culprits)
        return {slot: offer.attachment for slot, offer in offers.items()}

    def discard(self) -> None:
        """Forgets all that is banked."""
        layout, self._layout = self._layout, None
        self._end_overlap()
        if layout is not None:
            layout.totals.release()
            for flats in layout.sums.subtrees.values():
                flats.clear()  # An abandoned job may still refer to the list.
            layout.sums.subtrees.clear()
        self._used, self._weight, self._parts, self._checksums = 0, 0, {}, []

    @property
    def _banked(self) -> _Layout:
        if self._layout is None:
            raise RuntimeError("No gradient has been banked.")
        return self._layout

    @property
    def _banked_weight(self) -> int:
        return self._weight + sum(start == 0 for _, _, start in self._parts)

    def _take(self, layout: _Layout, piece: Subtree) -> tuple[list[Tensor], int]:
        early = self._overlap.early if self._overlap else None
        if early is not None:
            early.stop()
            if early.is_banked or self._fed != (layout, piece):
                early = None
                self._end_overlap()
        flats, used = layout.buckets.take()
        checksums = [checksum(flat) for flat in flats]
        self._checksums += checksums
        if early is not None:
            early.check(flats, checksums)
            if layout.sums.subtrees:  # These are about to be added up in place, and parked.
                self._backend.await_own_kernels()
                self._member.settle()
                early.release()
                early.unshare()
        return flats, used

    def _sums_that_hold(self, weight: int) -> int:
        if self._overlap is None or self._fed is None:
            return 0
        summed, changed = self._overlap.finish(weight)
        self._fed.layout.late |= changed
        return summed & ~sum(1 << index for index in changed)

    def _end_overlap(self) -> None:
        """Whatever it has summed is void."""
        overlap, fed, self._overlap, self._fed = self._overlap, self._fed, None, None
        if overlap is not None and fed is not None:
            overlap.abandon()
            if overlap.early is not None and self._layout is not None:
                overlap.early.unshare()
            fed.layout.totals.release()

    def _current_layout(self) -> _Layout:
        parameters = self._model.parameters()
        key = tuple((name, id(p), p.shape, p.stride(), p.dtype) for name, p in parameters.items())
        layout = self._layouts.pop(key, None)
        if layout is None:
            size, device = self._member.size // self._member.workers, self._backend.device
            # The backend's all-reduce wants few large tensors, and a GPU copies faster than it launches transfers.
            buckets = Buckets(parameters, size, device, pack_all=not self._ordered or device.type != "cpu")
            layout = _Layout(buckets, PartialSums(size), Totals(buckets, self._backend, size, ordered=self._ordered))
        kept = _MOST_LAYOUTS - 1 if self._model.is_manual else 0
        self._layouts = dict(list(self._layouts.items())[-kept:] if kept else []) | {key: layout}
        return layout
