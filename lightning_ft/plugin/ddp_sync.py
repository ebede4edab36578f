"""The initial sync over a `torch.distributed` group, for runs that keep plain DDP."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from lightning_ft.codec import bytes_of
from lightning_ft.engine.initial_sync import Fingerprints, SyncReport, fingerprints, plan_sync
from lightning_ft.settings import InitSync

T = TypeVar("T")


def sync_from_rank_zero(tensors: Mapping[str, Tensor], mode: InitSync, group: dist.ProcessGroup | None) -> SyncReport:
    """Every rank of `group` calls it, and all get the same report or the same `InitMismatch`."""
    own = _describe(tensors)
    # One digest for each rank comes first: the full lists grow with ranks times tensors.
    if len(set(_gather(hashlib.sha256(repr(own).encode()).hexdigest(), group))) > 1:
        prints = _gather(own, group)
    elif mode is True:
        prints = [own] * dist.get_world_size(group)
    else:
        return SyncReport(0, [])
    needs = {rank: set(names) for rank, names in plan_sync(dict(enumerate(prints)), 0, mode).items()}
    sent = 0
    for name in prints[0]:
        receivers = [rank for rank, names in needs.items() if name in names]
        if receivers and tensors[name].numel():
            _send(tensors[name].detach(), receivers, group)
            sent += tensors[name].nbytes * len(receivers)
    return SyncReport(sent, sorted(needs))


def _describe(tensors: Mapping[str, Tensor]) -> Fingerprints:
    prints: Fingerprints = {}
    gradients = 0
    for name, tensor in tensors.items():
        layout, digest = fingerprints({name: tensor.detach().cpu()})[name]
        if tensor.requires_grad:
            # DDP matches gradients by position and memory order, and checks those only when it syncs by itself.
            layout += f" (gradient {gradients}, strides {tensor.stride()})"
            gradients += 1
        prints[name] = layout, digest
    return prints


def _gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _send(tensor: Tensor, receivers: list[int], group: dist.ProcessGroup | None) -> None:
    rank = dist.get_rank(group)
    if rank != 0 and rank not in receivers:
        return
    # Gloo's send and recv take CPU memory only.
    staged = (tensor.cpu() if dist.get_backend(group) == "gloo" else tensor).contiguous()
    payload = bytes_of(staged)
    if len(receivers) == dist.get_world_size(group) - 1:
        dist.broadcast(payload, group=group, group_src=0)
    elif rank == 0:
        for receiver in receivers:
            dist.send(payload, group=group, group_dst=receiver)
    else:
        dist.recv(payload, group=group, group_src=0)
    if rank != 0 and payload.data_ptr() != tensor.data_ptr():
        tensor.copy_(payload.view(tensor.dtype).view(tensor.shape))
