"""torchmetrics without a default process group: states are combined over the live members, or over the shards.

As under DDP, a metric holds what its own member has computed. After an evaluation it also keeps every shard's
state, so that its score depends neither on who computed which shard nor on who is still alive.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType, NoneType
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.wrappers import Running

from lightning_ft.plugin.accessors import user_callbacks
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.metrics.torchmetrics_states import (
    State,
    empty_state,
    fingerprint,
    install,
    is_extremum,
    keep_shard_states,
    merge,
    shard_states,
    stacks,
    state_of,
)
from lightning_ft.plugin.patches import Patch

_IN_LOGGED_RESULTS = (Tensor, torch.device, torch.dtype, dict, OrderedDict, set, bool, int, str, NoneType, FunctionType)


def sync_over_live_members(collectives: Collectives) -> None:
    """Replaces `Metric.sync` in this process, which reaches metrics wherever and whenever they are made."""
    stock_sync, stock_reset = Metric.sync, Metric.reset

    def sync(
        metric: Metric,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        available = distributed_available or metric.distributed_available_fn
        if available is not jit_distributed_available or metric._is_synced or not should_sync:
            stock_sync(metric, dist_sync_fn, process_group, should_sync, distributed_available)
            return
        own = state_of(metric)
        if collectives.guard is not None:
            # A later `compute` must not take this member's own value from the cache.
            collectives.after_guard.append(lambda: setattr(metric, "_computed", None))
        elif metric._defaults and not collectives.alone:
            states = _combined(metric, own, collectives)[1]
            collectives.note_metric_was_computed()
            lists = {name for name, f in metric._reductions.items() if f is dim_zero_cat and len(states[name])}
            install(metric, (own[0], states | {name: dim_zero_cat(states[name]) for name in lists}))
            if is_extremum(metric):
                own = (own[0], states)
        metric._cache, metric._is_synced = own[1], True

    def reset(metric: Metric) -> None:
        keep_shard_states(metric, None)
        stock_reset(metric)

    Patch.METRIC_SYNC.replace(sync)
    Patch.METRIC_RESET.replace(reset)


def _combined(metric: Metric, own: State, collectives: Collectives) -> State:
    purpose, member, shards = f"{type(metric).__name__}.compute()", collectives.member, shard_states(metric)
    if all(member.gather(purpose, lambda: shards is not None).values()) and shards is not None:
        return merge(metric, shards.values())
    # One round for all states: a death between two would give a numerator and a denominator that do not match.
    states = member.gather(purpose, lambda: own)
    collectives.require_all_in(states)
    return merge(metric, states.values())


class ShardMetrics:
    """Keeps each evaluation shard's updates apart."""

    def __init__(self, trainer: Trainer) -> None:
        self._slot = trainer.global_rank
        self._metrics = {name: metric for name, metric in _find_metrics(trainer) if _is_shared(metric)}
        self._at_start = self._current()

    @contextmanager
    def recording(self, shard: int, updates: dict[str, State]) -> Iterator[None]:
        """The shard carries on from its own earlier state. Afterwards all is as before."""
        before, prints = self._current(), {}
        for name, metric in self._metrics.items():
            own, shards = before[name]
            install(metric, ({self._slot: own} if shards is None else shards).get(shard, empty_state(metric)))
            prints[name] = fingerprint(metric)
        yield
        updates |= {name: state_of(m) for name, m in self._metrics.items() if fingerprint(m) != prints[name]}
        self._return_to(before)

    def apply(self, updates: Sequence[Mapping[str, State]], own_shards: Sequence[int]) -> None:
        for name, metric in self._metrics.items():
            if updated := {shard: states[name] for shard, states in enumerate(updates) if name in states}:
                shards = {**(shard_states(metric) or {}), **updated}
                own = [shards[shard] for shard in own_shards if shard in shards]
                install(metric, merge(metric, own[:1] if stacks(metric) else own))
                keep_shard_states(metric, shards)

    def rewind(self) -> None:
        self._return_to(self._at_start)

    def _current(self) -> dict[str, tuple[State, Mapping[int, State] | None]]:
        return {name: (state_of(metric), shard_states(metric)) for name, metric in self._metrics.items()}

    def _return_to(self, states: dict[str, tuple[State, Mapping[int, State] | None]]) -> None:
        for name, (own, shards) in states.items():
            install(self._metrics[name], own)
            keep_shard_states(self._metrics[name], shards)


def hold_whole_states(trainer: Trainer) -> None:
    """At the end of a run, since the caller gets one member's objects and may `compute` them."""
    for _, metric in _find_metrics(trainer):
        if (shards := shard_states(metric)) is not None:
            install(metric, merge(metric, shards.values()))
            keep_shard_states(metric, shards)


def count_inherited_states_once(trainer: Trainer) -> None:
    """At the start of a run, when every replica has a copy of what the caller's metrics hold."""
    for _, metric in _find_metrics(trainer):
        count, states = state_of(metric)
        if _is_shared(metric) and not stacks(metric):
            install(metric, (0, states))
            inherited = fingerprint(metric)
            install(metric, empty_state(metric))
            is_empty = fingerprint(metric) == inherited
            install(metric, (count, states))
            keep_shard_states(metric, None if is_empty else {0: (count or 1, states)})


def look_for_metrics_ahead(trainer: Trainer) -> None:
    """Before forks. Python asks each of the many subclasses of `Metric` about a class, once in each process."""
    for kind in (*map(type, trainer.lightning_module.modules()), *_IN_LOGGED_RESULTS):
        issubclass(kind, Metric)


def export_common_states(trainer: Trainer) -> dict[str, Any]:
    """What all members hold alike, for a joiner or a snapshot. Plain types only."""
    common = {}
    for name, metric in _find_metrics(trainer):
        shards = shard_states(metric)
        # Members with a cached value skip the round in `compute`, so a joiner has to skip it too.
        cached = metric._computed if all(isinstance(leaf, Tensor) for leaf in tree_leaves(metric._computed)) else None
        state = state_of(metric) if is_extremum(metric) and metric.update_called else None
        if shards is not None or cached is not None or state is not None:
            common[name] = {"shards": shards, "cached": cached, "state": state}
    return common


def restore_common_states(trainer: Trainer, common: Mapping[str, Any]) -> None:
    for name, metric in _find_metrics(trainer):
        metric._computed = None
        # Older snapshots do not say where their tensors were.
        if entry := common.get(name) if metric.compute_on_cpu else move_data_to_device(common.get(name), metric.device):
            if (shards := entry["shards"]) is not None:
                install(metric, shards.get(trainer.global_rank, empty_state(metric)))
                keep_shard_states(metric, shards)
            elif entry["state"] is not None:
                install(metric, entry["state"])
            metric._computed = entry["cached"]


def _find_metrics(trainer: Trainer) -> Iterator[tuple[str, Metric]]:
    """Under names that are the same on every member."""
    owners = {"module": trainer.lightning_module} | {f"callback {i}": c for i, c in enumerate(user_callbacks(trainer))}
    roots: dict[str, nn.Module] = {"module": trainer.lightning_module}
    for owner_name, owner in owners.items():
        for attribute, value in vars(owner).items():
            if attribute != "_modules":
                modules = _modules_in(value)
                roots |= {f"{owner_name}.{attribute}[{i}]": module for i, module in enumerate(modules)}
    seen: set[nn.Module] = set()
    for root_name, root in roots.items():
        for name, module in root.named_modules(memo=seen, prefix=root_name):
            if isinstance(module, Metric):
                yield name, module


def _modules_in(value: object) -> list[nn.Module]:
    entered: set[int] = set()

    def was_entered(part: object) -> bool:  # Containers may hold each other.
        if not isinstance(part, dict | list):
            return False
        known = id(part) in entered
        entered.add(id(part))
        return known

    return [leaf for leaf in tree_leaves(value, is_leaf=was_entered) if isinstance(leaf, nn.Module)]


def _is_shared(metric: Metric) -> bool:
    """A running window is over a member's own last updates, whichever shards they are from."""
    syncs = metric.sync_on_compute and metric.distributed_available_fn is jit_distributed_available
    return syncs and bool(metric._defaults) and not isinstance(metric, Running)
