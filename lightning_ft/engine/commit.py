"""Where a step commits: the members' gradients are reduced, and all agree that all hold the result."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from lightning_ft.engine.finite import all_finite, checksum
from lightning_ft.engine.interfaces import Trainable
from lightning_ft.engine.member import Member
from lightning_ft.errors import CollectiveMismatch
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.device_reduction import DeviceReducer
from lightning_ft.transport.reduction import Holdings, PartialSums, Reducer, Subtree, Sums

T = TypeVar("T")

_MOST_LAYOUTS = 4
"""A GAN alternates between a few sets of trainable parameters, and each keeps its buffers."""


@dataclass
class _Layout:
    buckets: Buckets
    sums: PartialSums
    reducer: Reducer | None = None
    reducer_view: int = -1


class _Offer(NamedTuple):
    signature: str
    subtrees: list[Subtree]
    used: int
    weight: int
    attachment: Any
    is_finite: bool


class Gradients:
    """Keeps this member's shards' gradients through failed attempts, until a sum of all is agreed on.

    A device never holds more than two copies of the gradients, and none of ours while it computes a batch.
    """

    def __init__(self, model: Trainable, member: Member, backend: GradientBackend, *, ordered: bool) -> None:
        self._model = model
        self._member = member
        self._backend = backend
        self._ordered = ordered
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._layout: _Layout | None = None
        self._totals_on_device: list[Tensor] = []
        self._used = 0
        self._weight = 0
        self._checksums: list[Tensor] = []
        self.first_non_finite: tuple[int, list[int]] | None = None
        """A step, and the slots whose gradients were not finite in it. An audit of finite weights clears it."""

    def bank(self, shard: int, weight: int = 1) -> None:
        """Sets the parameters' gradients aside as those of `shard`. `weight` says how many shards' worth they are."""
        layout = self._layout = self._layout or self._current_layout()
        flats, used = layout.buckets.take()
        self._checksums += map(checksum, flats)
        layout.sums.add(shard, flats)
        self._used |= used
        self._weight += weight
        if len(layout.sums.subtrees) > 1 or not self._backend.has_own_backend:
            self.park()

    def park(self) -> None:
        """Makes room on the device for a further batch of the same step."""
        if self._layout is not None:
            self._layout.sums.park()

    def commit(self, purpose: str, prepare: Callable[[], Callable[[], T]]) -> dict[int, T]:
        """Leaves the mean of all banked gradients in the parameters, and returns what each member has attached.

        `prepare` runs once for each view in which this is attempted: it may bank more. What it returns is called for
        the attachment after the step's one wait for the device, which also completes whatever it has begun to read.
        """
        member, layout = self._member, self._layout
        if layout is None:
            raise RuntimeError("No gradient has been banked.")

        def attempt() -> tuple[dict[int, _Offer], list[Tensor]]:
            self._free_last_attempt()
            attach = prepare()
            subtrees = dict(layout.sums.subtrees)
            # The step's one host sync. It comes first, so that a slow or failed kernel is not the transport's.
            is_finite = all_finite(self._checksums)
            own = _Offer(layout.buckets.signature, sorted(subtrees), self._used, self._weight, attach(), is_finite)
            offers = {slot: _Offer._make(offer) for slot, offer in member.exchange(purpose, tuple(own)).items()}
            if others := [slot for slot, offer in offers.items() if offer.signature != own.signature]:
                raise CollectiveMismatch(
                    f"At {purpose}, replicas {others} train other parameters than replica {member.slot}. "
                    "Every replica must freeze and unfreeze the same ones."
                )
            holdings = [offer.subtrees for offer in offers.values()]
            factors = layout.buckets.factors(sum(offer.weight for offer in offers.values()))
            return offers, self._reduce(layout, subtrees, holdings, factors)

        offers, totals = member.commit(f"the agreement on {purpose}", attempt)
        layout.buckets.install(totals, functools.reduce(operator.or_, (offer.used for offer in offers.values())))
        layout.buckets.recycle(next(reversed(layout.sums.subtrees.values())))
        self.discard()
        if culprits := [slot for slot, offer in offers.items() if not offer.is_finite]:
            self.first_non_finite = self.first_non_finite or (self._model.global_step, culprits)
        return {slot: offer.attachment for slot, offer in offers.items()}

    def discard(self) -> None:
        """Forgets all that is banked."""
        self._free_last_attempt()
        if self._layout is not None:
            for flats in self._layout.sums.subtrees.values():
                flats.clear()  # An abandoned job may still refer to the list.
            self._layout.sums.subtrees.clear()
        self._layout, self._used, self._weight, self._checksums = None, 0, 0, []

    def _reduce(self, layout: _Layout, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> list[Tensor]:
        member, backend = self._member, self._backend
        if backend.has_own_backend:
            on_device = DeviceReducer(layout.buckets, backend.device, member.size, ordered=self._ordered)
            self._totals_on_device = on_device.totals
            member.run(backend.job(lambda group: on_device.reduce(group, own, holdings, factors)))
            return on_device.totals
        if layout.reducer is None or layout.reducer_view != member.view.number or layout.reducer.totals_are_in_use:
            layout.reducer = Reducer(layout.buckets.allocate(), member.size, ordered=self._ordered)
            layout.reducer_view = member.view.number
        reducer = layout.reducer
        member.run(lambda channel: reducer.reduce(channel, own, holdings, factors))
        return reducer.totals

    def _free_last_attempt(self) -> None:
        self._backend.await_release()
        self._totals_on_device.clear()

    def _current_layout(self) -> _Layout:
        parameters = self._model.parameters()
        key = tuple((name, id(p), p.shape, p.stride(), p.dtype) for name, p in parameters.items())
        layout = self._layouts.pop(key, None)
        if layout is None:
            size, device = self._member.size, self._backend.device
            # The backend's all-reduce wants few large tensors, and a GPU copies faster than it launches transfers.
            buckets = Buckets(parameters, size, device, pack_all=not self._ordered or device.type != "cpu")
            layout = _Layout(buckets, PartialSums(size))
        kept = _MOST_LAYOUTS - 1 if self._model.is_manual else 0
        self._layouts = dict(list(self._layouts.items())[-kept:] if kept else []) | {key: layout}
        return layout
