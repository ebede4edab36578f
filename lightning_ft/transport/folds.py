"""The collectives that combine the ranks' tensors.

Each element is folded in the order of the group's ranks, whoever does it, so its bits depend on no view.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ft.transport.exchanges import Exchange
from lightning_ft.transport.headers import EVERYONE, INLINE_BYTES, Header, describe_tensor
from lightning_ft.transport.peers import Peers

_FOLDS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}

_WHOLE_BYTES = 512 << 10
"""While a rank sends no more than this in all, it is faster for each to fold everything than to share the work."""

_ROUND_BYTES = 128 << 20
"""It only bounds the memory for the peers' shares: each further round costs more than the processor's cache saves."""


class AllReduce(Exchange):
    name = "all_reduce"
    is_alike = True

    def __init__(self, rank: int, ranks: Sequence[int], own: Tensor, op: str) -> None:
        """`op` is the name of a `ReduceOp`."""
        super().__init__(rank, ranks, own.device)
        _check(op, own.dtype)
        self._own, self._op = own, op
        self._target = EVERYONE

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        own, target = self._own, self._target
        what = f"({self._op}) of {describe_tensor(own.dtype, own.numel())}"
        header = self._header(what if target == EVERYONE else f"{what} to rank {target}")
        if own.nbytes > INLINE_BYTES and own.nbytes * len(peers.others) > _WHOLE_BYTES:
            total = self._fold_in_shares(peers, header)
            return [total] if self._is_for(self.rank) else []
        counts = dict.fromkeys(self.ranks, own.numel()) if self._is_for(self.rank) else {}
        parts = self._exchange(peers, header, {target: own}, counts, own.dtype)
        return [_fold(self._op, parts, peers.room(own.numel(), own.dtype))] if parts else []

    def _is_for(self, rank: int) -> bool:
        return self._target in (EVERYONE, rank)

    def _fold_in_shares(self, peers: Peers, header: Header) -> Tensor:
        """In each round a rank receives its share of every rank's tensor, folds it, and sends that to the others."""
        own, rank, size = self._own, self.rank, len(peers.present)
        rounds = -(-own.nbytes // _ROUND_BYTES)
        share = -(-own.numel() // (rounds * size))
        total = peers.room(own.numel(), own.dtype)
        # The first peer's share is used up by the first fold, unless it stands in, so it can arrive where that writes.
        direct = peers.others[:1] if size == len(self.ranks) else []
        staged = peers.others[len(direct) :]
        inboxes = dict(zip(staged, peers.rooms([share] * len(staged), own.dtype), strict=True))
        for first in range(0, rounds * size, size):
            cuts = {each: slice(n * share, (n + 1) * share) for n, each in enumerate(peers.present, first)}
            folded = total[cuts[rank]]
            parts = dict.fromkeys(direct, folded) | {peer: inbox[: folded.numel()] for peer, inbox in inboxes.items()}
            # Both now, so that gloo's word that we are ready travels with the header.
            scatter = peers.expect(list(parts.items()))
            gather = peers.expect([(peer, total[cuts[peer]]) for peer in peers.others if self._is_for(rank)])
            if not first:
                peers.meet(header)
            scatter([(peer, own[cuts[peer]]) for peer in peers.others])
            parts[rank] = own[cuts[rank]]
            _fold(self._op, [parts[peers.stand_in(each)] for each in self.ranks], folded)
            gather([(peer, folded) for peer in peers.others if self._is_for(peer)])
        if not self.is_alike:  # Otherwise the peers' folded shares have proved that they are done with the input.
            peers.confirm(peers.others)
        return total


class Reduce(AllReduce):
    """Only the root has a result."""

    name = "reduce"
    is_alike = False

    def __init__(self, rank: int, ranks: Sequence[int], own: Tensor, op: str, root: int) -> None:
        super().__init__(rank, ranks, own, op)
        self._target = root


class ReduceScatter(Exchange):
    name = "reduce_scatter"

    def __init__(self, rank: int, ranks: Sequence[int], parts: Sequence[Tensor], op: str) -> None:
        super().__init__(rank, ranks, parts[0].device)
        _check(op, parts[0].dtype)
        self._parts, self._op = dict(zip(ranks, parts, strict=True)), op

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        own, counts = self._parts[self.rank], [part.numel() for part in self._parts.values()]
        header = self._header(f"({self._op}) of {describe_tensor(own.dtype, *counts)}")
        expected = dict.fromkeys(self.ranks, own.numel())
        parts = self._exchange(peers, header, self._parts, expected, own.dtype)
        return [_fold(self._op, parts, peers.room(own.numel(), own.dtype))]


@functools.cache
def _check(op: str, dtype: torch.dtype) -> None:
    """Before any transfer: a rank that failed between two would leave the others waiting."""
    try:
        if op in _FOLDS and (op in ("SUM", "AVG") or not dtype.is_complex):
            one = torch.ones(1, dtype=dtype, device="cpu")
            _fold(op, [one, one], torch.empty_like(one))
            return
    except RuntimeError:
        pass
    raise RuntimeError(f"Cannot use ReduceOp.{op} with {dtype}.")


def _fold(op: str, parts: Sequence[Tensor], total: Tensor) -> Tensor:
    if total.is_complex():
        # Complex arithmetic would round, and spread NaNs, differently from one kernel to the next.
        _fold(op, [torch.view_as_real(part) for part in parts], torch.view_as_real(total))
        return total
    if len(parts) == 1:
        return total.copy_(parts[0])
    _FOLDS[op](parts[0], parts[1], out=total)
    for part in parts[2:]:
        _FOLDS[op](total, part, out=total)
    if op == "AVG":
        # Given a number, a GPU would multiply by its reciprocal, which rounds otherwise.
        count = len(parts) if total.is_cpu else torch.full((), len(parts), device=total.device)
        total.div_(count, rounding_mode=None if total.is_floating_point() else "trunc")
    return total
