"""torchmetrics without a default process group: states are combined over the live members, or over the shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_ft.healing.digests import digest
from lightning_ft.loop.collectives import Collectives
from lightning_ft.loop.context import Context

State = tuple[int, dict[str, Any]]
"""How often a metric was updated, and its states by name."""

_WHOLE = "_lightning_ft_digest_of_whole_state"


def sync_over_live_members(collectives: Collectives) -> None:
    """Replaces `Metric.sync` in this process, which reaches metrics wherever and whenever they are made."""
    stock_sync = Metric.sync

    def sync(
        metric: Metric,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        if dist_sync_fn is not None or metric._is_synced or not should_sync:
            stock_sync(metric, dist_sync_fn, process_group, should_sync, distributed_available)
            return
        if collectives.guard is not None or collectives.alone:
            return
        # One round for all states: a death between two would give a numerator and a denominator that do not match.
        purpose = f"{type(metric).__name__}.compute()"
        member, own, is_whole = collectives.member, state_of(metric), _is_whole(metric)
        wholes = [slot for slot, whole in member.gather(purpose, lambda: is_whole).items() if whole]
        if len(wholes) == len(member.wishes):
            return
        states = member.gather(purpose, lambda: own)
        holders = [states[slot] for slot in wholes if slot in states]
        if not holders:
            collectives.require_all_in(states)
        metric._cache = own[1]
        _install(metric, (own[0], (holders[0] if holders else merge(metric, list(states.values())))[1]))
        metric._is_synced = True

    Metric.sync = sync  # type: ignore[method-assign,assignment]


def state_of(metric: Metric) -> State:
    return metric._update_count, _copied({name: getattr(metric, name) for name in metric._defaults})


def merge(metric: Metric, states: Sequence[State]) -> State:
    states = [state for state in states if state[0]] or states[:1]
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


class ShardMetrics:
    """Keeps each evaluation shard's updates apart, so that the score does not depend on who computed it."""

    def __init__(self, context: Context) -> None:
        self._metrics = {name: metric for name, metric in _find_metrics(context) if _can_go_on_after_merging(metric)}
        self._at_start = self._states()

    @contextmanager
    def recording(self, shard: int, updates: dict[str, State]) -> Iterator[None]:
        """Shard 0 carries on from the current states, the others start empty. Afterwards all is as before."""
        before = self._states()
        for name, metric in self._metrics.items():
            _install(metric, before[name] if shard == 0 else (0, metric._defaults))
        yield
        for name, metric in self._metrics.items():
            if metric._update_count != (before[name][0] if shard == 0 else 0):
                updates[name] = state_of(metric)
            _install(metric, before[name])

    def apply(self, shards: Sequence[Mapping[str, State]]) -> None:
        for name, metric in self._metrics.items():
            if any(name in updates for updates in shards):
                states = [shards[0].get(name) or state_of(metric), *(u[name] for u in shards[1:] if name in u)]
                _install(metric, merge(metric, states))
                setattr(metric, _WHOLE, _digest(metric))

    def rewind(self) -> None:
        for name, metric in self._metrics.items():
            _install(metric, self._at_start[name])

    def _states(self) -> dict[str, State]:
        return {name: state_of(metric) for name, metric in self._metrics.items()}


def _find_metrics(context: Context) -> Iterator[tuple[str, Metric]]:
    """Under names that are the same on every member."""
    owners = {"module": context.module} | {f"callback {i}": c for i, c in enumerate(context.user_callbacks)}
    roots: dict[str, nn.Module] = {"module": context.module}
    for owner_name, owner in owners.items():
        for attribute, value in vars(owner).items():
            if attribute != "_modules":
                modules = [leaf for leaf in tree_leaves(value) if isinstance(leaf, nn.Module)]
                roots |= {f"{owner_name}.{attribute}[{i}]": module for i, module in enumerate(modules)}
    seen: set[nn.Module] = set()
    for root_name, root in roots.items():
        for name, module in root.named_modules(memo=seen, prefix=root_name):
            if isinstance(module, Metric):
                yield name, module


def _can_go_on_after_merging(metric: Metric) -> bool:
    """Tensor states with no reduction are stacked, and cannot be updated after that."""
    mergeable = (isinstance(metric._defaults[name], list) or callable(fx) for name, fx in metric._reductions.items())
    return metric.sync_on_compute and metric.dist_sync_fn is None and all(mergeable)


def _install(metric: Metric, state: State) -> None:
    metric._update_count, metric._computed = state[0], None
    for name, value in _copied(state[1]).items():
        setattr(metric, name, value)


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v.detach().clone() if isinstance(v, Tensor) else list(v) for name, v in values.items()}


def _is_whole(metric: Metric) -> bool:
    """Whether the state still is what all shards gave together, which must not be summed again."""
    return hasattr(metric, _WHOLE) and getattr(metric, _WHOLE) == _digest(metric)


def _digest(metric: Metric) -> str:
    leaves = tree_leaves([getattr(metric, name) for name in metric._defaults])
    return f"{metric._update_count}/{digest(leaf for leaf in leaves if isinstance(leaf, Tensor))}"
