"""Copies, merges and installs the states of torchmetrics objects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min

from lightning_ft.transport.digests import digest

State = tuple[int, dict[str, Any]]
"""How often a metric was updated, and its states by name."""

SHARD_RECORD = "_lightning_ft_shards"


@dataclass(frozen=True)
class _Record:
    shards: Mapping[int, State]
    updates: int
    fingerprint: str


def state_of(metric: Metric) -> State:
    return metric._update_count, _copied({name: getattr(metric, name) for name in metric._defaults})


def empty_state(metric: Metric) -> State:
    return 0, dict(metric._defaults)


def install(metric: Metric, state: State) -> None:
    metric._update_count, metric._computed = state[0], None
    metric._is_synced, metric._cache = False, None
    for name, value in _copied(state[1]).items():
        setattr(metric, name, value)


def merge(metric: Metric, states: Iterable[State]) -> State:
    states = list(states)
    states = [state for state in states if state[0]] or states
    if len(states) <= 1:
        return states[0] if states else empty_state(metric)
    merged: dict[str, Any] = {}
    for name, reduction in metric._reductions.items():
        values = [state[name] for _, state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif reduction is dim_zero_cat:
            merged[name] = dim_zero_cat(values)
        else:
            merged[name] = reduction(torch.stack(values)) if callable(reduction) else torch.stack(values)
    return max(count for count, _ in states), merged


def stacks(metric: Metric) -> bool:
    """Tensor states with no reduction are stacked by a merge, and cannot be updated after that."""
    return any(isinstance(metric._defaults[name], Tensor) and not callable(f) for name, f in metric._reductions.items())


def is_extremum(metric: Metric) -> bool:
    """Whether merging a state twice changes nothing, so that every member may hold everyone's."""
    return bool(metric._reductions) and all(f in (dim_zero_max, dim_zero_min) for f in metric._reductions.values())


def keep_shard_states(metric: Metric, shards: Mapping[int, State] | None) -> None:
    """Keeps every shard's state beside this member's own, for as long as that stays as it is now."""
    vars(metric).pop(SHARD_RECORD, None)
    if shards is not None:
        vars(metric)[SHARD_RECORD] = _Record(dict(sorted(shards.items())), metric._update_count, fingerprint(metric))


def shard_states(metric: Metric) -> Mapping[int, State] | None:
    record: _Record | None = vars(metric).get(SHARD_RECORD)
    is_current = record and record.updates == metric._update_count and record.fingerprint == fingerprint(metric)
    return record.shards if record and is_current else None


def seems_sharded_on_a_gpu(part: Any) -> bool:
    """Whether it is a metric that has `shard_states`, as far as can be told without waiting for its device."""
    record: _Record | None = vars(part).get(SHARD_RECORD)
    return record is not None and record.updates == part._update_count and part.device.type == "cuda"


def fingerprint(metric: Metric) -> str:
    leaves = tree_leaves([getattr(metric, name) for name in metric._defaults])
    return f"{metric._update_count}/{digest(leaf for leaf in leaves if isinstance(leaf, Tensor))}"


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: v.detach().clone() if isinstance(v, Tensor) else list(v) if isinstance(v, list) else v
        for name, v in values.items()
    }
