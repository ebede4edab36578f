"""Makes the founders start from the same weights, sending as little as `init_sync` allows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from lightning_ft.engine.member import Member
from lightning_ft.engine.twins import twins_of
from lightning_ft.errors import InitMismatch
from lightning_ft.settings import InitSync
from lightning_ft.transport.digests import digest
from lightning_ft.transport.multicast import Parcel, multicast

Fingerprints = dict[str, tuple[str, str]]
"""By tensor name: its dtype and shape, and the digest of its values."""


class SyncReport(NamedTuple):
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
    summary = xxhash.xxh3_128_hexdigest(repr(own).encode())

    def send_what_differs() -> tuple[dict[int, list[str]], dict[str, Tensor]]:
        twins = twins_of(member)
        view = twins.view
        # One digest for each replica comes first: the full lists grow with replicas times tensors.
        if set(twins.exchange("the initial weights' digest", summary).values()) == {summary}:
            prints = dict.fromkeys(view.slots, own)
        else:
            prints = twins.exchange("the initial weights' digests", own)
        needs = plan_sync(prints, view.leader, mode)
        receivers: dict[str, set[int]] = {name: set() for name in prints[view.leader]}
        for slot, names in needs.items():
            rank = view.rank_of(slot)
            for name in names:
                receivers[name].add(rank)
        source = view.rank_of(view.leader)
        parcels = [
            Parcel(tensors[name].dtype, tensors[name].numel(), source, frozenset(to)) for name, to in receivers.items()
        ]
        inbox = {name: tensors[name].new_empty(tensors[name].numel()) for name in needs.get(member.slot, [])}
        outbox = {name: tensors[name].detach().reshape(-1) for name, to in receivers.items() if to and twins.leads}
        held = inbox | outbox
        flats = {index: held[name] for index, name in enumerate(receivers) if name in held}
        if needs:
            twins.run(lambda channel: multicast(channel, parcels, flats))
        return needs, inbox

    needs, inbox = member.commit("the initial sync", send_what_differs)
    with torch.no_grad():
        for name, flat in inbox.items():
            value = flat.view(tensors[name].shape)
            if fingerprints({name: value})[name] != own[name]:
                tensors[name].copy_(value)
    return SyncReport(sum(tensors[name].nbytes for names in needs.values() for name in names), sorted(needs))
