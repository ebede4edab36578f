"""Puts back on the GPU what an earlier call's replicas left there, as it would still be on each of ddp's ranks.

The caller has it on the host, since it must not start CUDA.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_ft.attributes.inventory import Inventory, Path, follow
from lightning_ft.codec import is_plain_tensor

ON_GPU = "_lightning_ft_on_gpu"
"""On an owner: the paths from it to such tensors, and to attributes that are the GPU's `torch.device`."""


def notes(owners: Mapping[str, Any], now: Inventory, device: torch.device) -> list[tuple[Any, dict[str, Any]]]:
    """For the caller's owners."""
    paths: dict[str, list[Path]] = {name: [] for name in owners}
    for (name, *steps), value in now.followed():
        if is_plain_tensor(value) and value.device == device:
            paths[name].append(tuple(steps))
    for name, owner in owners.items():
        paths[name] += [(key,) for key, value in vars(owner).items() if type(value) is torch.device and value == device]
    return [(owner, {ON_GPU: paths[name]}) for name, owner in owners.items() if paths[name] or ON_GPU in vars(owner)]


def move(owners: Mapping[str, Any], device: torch.device) -> None:
    """In place, since others may refer to the tensors. Those that shared memory still do."""
    storages: dict[int, tuple[object, torch.UntypedStorage]] = {}
    for name, owner in owners.items():
        for steps in vars(owner).get(ON_GPU, ()):
            value = None
            with suppress(LookupError, TypeError):  # The caller has changed it since.
                value = follow(owners, (name, *steps))
            if type(value) is torch.device and value.type == "cuda":
                vars(owner).update({steps[0]: device} if len(steps) == 1 else {})
            elif isinstance(value, Tensor) and is_plain_tensor(value) and value.is_cpu:
                if (storage := value.untyped_storage())._cdata not in storages:
                    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                    storages[storage._cdata] = storage, whole.to(device).untyped_storage()
                with torch.inference_mode(value.is_inference()):
                    moved = torch.empty(0, dtype=value.dtype, device=device)
                    value.data = moved.set_(
                        storages[storage._cdata][1], value.storage_offset(), value.shape, value.stride()
                    )
