"""What `all_gather` returns when the members hold unequal parts, as unpadded and adopted shards give."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_ft.errors import ConfigurationError


def join_tensors(parts: list[Tensor]) -> Tensor:
    """One row for each live member. Parts of unequal length share one row."""
    if all(part.shape == parts[0].shape for part in parts):
        return torch.stack(parts)
    filled = [part for part in parts if part.numel()] or parts[:1]
    if any(part.dim() == 0 or part.shape[1:] != filled[0].shape[1:] for part in filled):
        raise ConfigurationError(
            f"all_gather got tensors of shapes {[tuple(part.shape) for part in parts]}. They may differ in their "
            "first dimension only."
        )
    return torch.cat(filled).unsqueeze(0)


def join_collections(own: Any, parts: list[Any]) -> Any:
    """Lists of unequal length are chained, and each tensor in them gets one row. Other leaves stay this member's."""
    if isinstance(own, Tensor):
        return join_tensors(parts)
    if isinstance(own, MutableMapping):
        joined = copy.copy(own)
        for key in dict.fromkeys(key for part in parts for key in part):
            values = [part[key] for part in parts if key in part]
            joined[key] = join_collections(own.get(key, values[0]), values)
        return joined
    if isinstance(own, list | tuple):
        if all(len(part) == len(own) for part in parts):
            items = [join_collections(item, [part[i] for part in parts]) for i, item in enumerate(own)]
        else:
            items = [apply_to_collection(item, Tensor, torch.unsqueeze, 0) for part in parts for item in part]
        return type(own)(*items) if hasattr(own, "_fields") else type(own)(items)
    if dataclasses.is_dataclass(own) and not isinstance(own, type):
        duplicate = copy.copy(own)
        for name in (field.name for field in dataclasses.fields(own)):
            value = join_collections(getattr(own, name), [getattr(part, name) for part in parts])
            object.__setattr__(duplicate, name, value)
        return duplicate
    return own
