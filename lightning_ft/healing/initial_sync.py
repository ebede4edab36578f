"""Makes the founders start from the same weights, sending as little as `init_sync` allows."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ft.errors import InitMismatch
from lightning_ft.healing.digests import digest
from lightning_ft.quorum.member import Member
from lightning_ft.settings import InitSync

Fingerprints = dict[str, tuple[str, str]]
"""By tensor name: its dtype and shape, and the digest of its values."""


@dataclass(frozen=True)
class SyncReport:
    bytes: int
    receivers: list[int]


def fingerprints(tensors: Mapping[str, Tensor]) -> Fingerprints:
    return {name: (f"{t.dtype} {tuple(t.shape)}", digest([t])) for name, t in tensors.items()}


def plan_sync(prints: Mapping[int, Fingerprints], source: int, mode: InitSync) -> dict[int, list[str]]:
    """The names of the tensors that each rank needs from `source`. Raises if sending cannot or may not help."""
    reference = prints[source]
    needs: dict[int, list[str]] = {}
    for rank, own in prints.items():
        for name in [*reference, *own]:
            theirs, ours = (p.get(name, ("absent", ""))[0] for p in (own, reference))
            if theirs != ours:
                raise InitMismatch(
                    f"Rank {rank} has another model than rank {source}: {name!r} is {theirs} there, not {ours}. "
                    "Build the same model on every rank."
                )
        names = [name for name in reference if mode is True or own[name] != reference[name]]
        if rank != source and names:
            needs[rank] = names
    if needs and mode is False:
        first = next(name for name in reference if any(name in names for names in needs.values()))
        raise InitMismatch(
            f"init_sync=False, but the initial weights of ranks {sorted(needs)} differ from those of rank {source}, "
            f"first in {first!r}. Seed every rank alike before the model is built, or use init_sync='auto'."
        )
    return needs


def sync_initial_state(member: Member, tensors: Mapping[str, Tensor], mode: InitSync) -> SyncReport:
    own = fingerprints(tensors)

    def send_what_differs() -> tuple[dict[int, list[str]], dict[str, Tensor]]:
        view = member.view
        needs = plan_sync(member.exchange("the initial weights' digests", own), view.leader, mode)
        inbox = {
            name: torch.empty_like(tensors[name], memory_format=torch.contiguous_format)
            for name in needs.get(member.seat.slot, [])
        }
        receives = [(view.rank_of(view.leader), tensor) for tensor in inbox.values()]
        sends = [
            (view.rank_of(slot), tensors[name].detach().contiguous())
            for slot, names in (needs.items() if member.leads else [])
            for name in names
        ]
        member.run(lambda channel: channel.transfer(sends, receives))
        return needs, inbox

    needs, inbox = member.commit("the initial sync", send_what_differs)
    with torch.no_grad():
        for name, value in inbox.items():
            if fingerprints({name: value})[name] != own[name]:
                tensors[name].copy_(value)
    return SyncReport(sum(tensors[name].nbytes for names in needs.values() for name in names), sorted(needs))
