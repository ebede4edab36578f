"""Where a step commits: the members' gradients are reduced, and all agree that all hold the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from lightning_ft.errors import CollectiveMismatch
from lightning_ft.plugin.context import Context
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.reduction import PartialSums, Reducer, Subtree

T = TypeVar("T")

_MOST_LAYOUTS = 4
"""A GAN alternates between a few sets of trainable parameters, and each keeps its buffers."""


@dataclass
class _Layout:
    buckets: Buckets
    sums: PartialSums
    reducer: Reducer | None = None
    reducer_view: int = -1


@dataclass(frozen=True)
class _Offer(Generic[T]):
    signature: str
    subtrees: list[Subtree]
    used: int
    weight: int
    notes: T


class Gradients:
    def __init__(self, context: Context, *, ordered: bool) -> None:
        self._context = context
        self._ordered = ordered
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._layout: _Layout | None = None
        self._used = 0
        self._weight = 0

    def __contains__(self, shard: int) -> bool:
        return self._layout is not None and shard in self._layout.sums

    def bank(self, shard: int, weight: int = 1) -> None:
        """Sets the parameters' gradients aside as those of `shard`. `weight` says how many shards' worth they are."""
        layout = self._layout = self._layout or self._current_layout()
        flats, used = layout.buckets.take()
        layout.sums.add(shard, flats)
        self._used |= used
        self._weight += weight

    def commit(self, purpose: str, prepare: Callable[[], T]) -> dict[int, T]:
        """Leaves the mean of all banked gradients in the parameters, and returns each member's notes.

        `prepare` runs once for each view in which this is attempted: it may bank more, and returns the notes.
        """
        member, gradient_backend, size, layout = (
            self._context.member,
            self._context.gradient_backend,
            self._context.size,
            self._layout,
        )
        if layout is None:
            raise RuntimeError("No gradient has been banked.")

        def attempt() -> tuple[dict[int, _Offer[T]], list[Tensor]]:
            notes = prepare()
            subtrees = dict(layout.sums.subtrees)
            own = _Offer(layout.buckets.signature, sorted(subtrees), self._used, self._weight, notes)
            gradient_backend.await_own_kernels()
            offers = member.exchange(purpose, own)
            if others := [slot for slot, offer in offers.items() if offer.signature != own.signature]:
                raise CollectiveMismatch(
                    f"At {purpose}, replicas {others} train other parameters than replica {member.replica_id.slot}. "
                    "Every replica must freeze and unfreeze the same ones."
                )
            if layout.reducer is None or layout.reducer_view != member.view.number or layout.reducer.totals_are_in_use:
                layout.reducer = Reducer(layout.buckets.allocate(), size, ordered=self._ordered)
                layout.reducer_view = member.view.number
            reducer, holdings = layout.reducer, [offer.subtrees for offer in offers.values()]
            factors = layout.buckets.factors(sum(offer.weight for offer in offers.values()))
            member.run(gradient_backend.job(lambda transport: reducer.reduce(transport, subtrees, holdings, factors)))
            return offers, reducer.totals

        offers, totals = member.commit(f"the agreement on {purpose}", attempt)
        used = 0
        for offer in offers.values():
            used |= offer.used
        layout.buckets.install(totals, used)
        layout.buckets.recycle(layout.sums.subtrees.popitem()[1])
        layout.sums.subtrees.clear()
        self._layout, self._used, self._weight = None, 0, 0
        return {slot: offer.notes for slot, offer in offers.items()}

    def _current_layout(self) -> _Layout:
        module = self._context.module
        parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            # One that was frozen since its backward pass is still updated. Under manual optimisation, it is toggled.
            if parameter.requires_grad or (parameter.grad is not None and module.automatic_optimization)
        }
        key = tuple((id(p), p.shape, p.stride(), p.dtype) for p in parameters.values())
        layout = self._layouts.pop(key, None)
        if layout is None:
            size, device = self._context.size, self._context.trainer.strategy.root_device
            # The backend's all-reduce wants few large tensors, and a GPU copies faster than it launches transfers.
            buckets = Buckets(parameters, size, device, pack_all=not self._ordered or device.type != "cpu")
            layout = _Layout(buckets, PartialSums(size))
        kept = 0 if module.automatic_optimization else _MOST_LAYOUTS - 1
        self._layouts = dict(list(self._layouts.items())[-kept:] if kept else []) | {key: layout}
        return layout
