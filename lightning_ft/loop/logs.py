"""`self.log`, with the same outcome on every member whoever computed which shard.

Values logged while a shard is computed are tallied for that shard, travel with its gradient or its evaluation, and are
combined in shard order. So every member holds the whole epoch's sums, and none are lost with a replica.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric
from torch import Tensor

from lightning_ft.loop.collectives import Collectives
from lightning_ft.loop.context import Context

_FOLDS: dict[str, Callable[[Sequence[float]], float]] = {"mean": sum, "sum": sum, "min": min, "max": max}


class Logged(TypedDict):
    """One key's values from one source. Plain types only, since snapshots store it."""

    call: dict[str, Any]
    synced: bool
    total: float
    weight: int
    last: Any


Tally = dict[str, Logged]


class SharedResults(_ResultCollection):
    def __init__(self, training: bool, context: Context, collectives: Collectives) -> None:
        super().__init__(training)
        self._context = context
        self._collectives = collectives
        self._tally: Tally | None = None
        self._calls: dict[str, tuple[dict[str, Any], bool]] = {}
        self._hook_keys: set[str] = set()
        self._current: tuple[dict[str, Any], bool] | None = None

    @contextmanager
    def tallying(self, tally: Tally) -> Iterator[None]:
        self._tally = tally
        try:
            yield
        finally:
            self._tally = None

    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        synced = options.pop("sync_dist") and not options["rank_zero_only"]
        batch_size = options.pop("batch_size")
        del options["sync_dist_fn"], options["sync_dist_group"]
        self._current = ({"fx": fx, "name": name, "dataloader_idx": self.dataloader_idx, **options}, synced)
        try:
            super().log(fx, name, value, batch_size=batch_size, **options)
        finally:
            self._current = None

    @torch.compiler.disable
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        if self._current is None:
            return
        result: _ResultMetric = self[key]
        if key not in self._calls:
            self._calls[key] = ({**self._current[0], "reduce_fx": result.meta.reduce_fx.__name__}, self._current[1])
        call, synced = self._calls[key]
        if self._tally is None or not result.is_tensor:
            super().update_metrics(key, value, batch_size)
        if self._tally is not None:
            self._add_to_tally(self._tally, key, value, batch_size)
        elif result.is_tensor:
            self._hook_keys.add(key)
            if synced and call["on_step"]:
                values = self._collectives.gather(f"self.log({call['name']!r}, sync_dist=True)", value.item)
                result._forward_cache = _like(result, _across(call["reduce_fx"], list(values.values())))

    def apply(self, tallies: Sequence[Tally]) -> None:
        """Takes in the shards' tallies. A key counts from those that logged it; without `sync_dist`, the first."""
        for key in dict.fromkeys(key for tally in tallies for key in tally):
            parts = [tally[key] for tally in tallies if key in tally]
            parts = parts if parts[0]["synced"] else parts[:1]
            call = parts[0]["call"]
            result = self._ensure(key, parts[0])
            if not result.is_tensor:
                result._forward_cache = parts[0]["last"]
                continue
            reduction = call["reduce_fx"]
            if call["on_epoch"]:
                totals = [result.value.item(), *(part["total"] for part in parts)]
                result.value = _like(result, _FOLDS[reduction](totals))
                if reduction == "mean":
                    result.cumulated_batch_size = result.cumulated_batch_size + sum(part["weight"] for part in parts)
            if call["on_step"]:
                result._forward_cache = _like(result, _across(reduction, [part["last"] for part in parts]))

    def agree_on_hook_values(self, when: str) -> None:
        """Epoch values logged outside the shards: combined with `sync_dist`, otherwise the leader's."""
        member = self._context.member
        own = {key: logged for key, logged in self._accumulated().items() if key in self._hook_keys}
        outcome = member.gather(when, lambda: (member.leads, own))
        tallies = [tally for _, tally in sorted(outcome.values(), key=lambda offer: not offer[0])]
        in_slot_order = [tally for _, tally in outcome.values()]
        for key in dict.fromkeys(key for tally in tallies for key in tally):
            first = next(tally[key] for tally in tallies if key in tally)
            parts = [tally[key] for tally in in_slot_order if key in tally] if first["synced"] else [first]
            if first["synced"]:
                self._collectives.require_all_in(outcome)
            value = _FOLDS[first["call"]["reduce_fx"]]([part["total"] for part in parts])
            if first["call"]["reduce_fx"] == "mean":
                value /= sum(part["weight"] for part in parts) or float("nan")
            result = self._ensure(key, first)
            result._computed = _like(result, value)  # type: ignore[assignment]

    def export(self) -> Tally:
        """The epoch so far, without what is this member's own share of a synced value."""
        accumulated = self._accumulated().items()
        return {key: logged for key, logged in accumulated if not (key in self._hook_keys and logged["synced"])}

    def _accumulated(self) -> Tally:
        tally: Tally = {}
        for key, (call, synced) in self._calls.items():
            result = self[key]
            if result.is_tensor and call["on_epoch"] and not result.has_reset and result.update_called:
                weight = int(result.cumulated_batch_size) if call["reduce_fx"] == "mean" else 0
                last = float("nan") if result._forward_cache is None else result._forward_cache.item()
                tally[key] = Logged(call=call, synced=synced, total=result.value.item(), weight=weight, last=last)
        return tally

    def _add_to_tally(self, tally: Tally, key: str, value: Any, batch_size: int) -> None:
        result, (call, synced) = self[key], self._calls[key]
        if not result.is_tensor:
            last = result._forward_cache if call["on_step"] and isinstance(result._forward_cache, Tensor) else None
            last = None if last is None else last.detach()
            tally[key] = Logged(call=call, synced=False, total=0.0, weight=0, last=last)
            return
        number = float(value.detach())
        total = number * batch_size if call["reduce_fx"] == "mean" else number
        weight = batch_size
        if earlier := tally.get(key):
            total, weight = _FOLDS[call["reduce_fx"]]([earlier["total"], total]), earlier["weight"] + weight
        tally[key] = Logged(call=call, synced=synced, total=total, weight=weight, last=number)
        if call["on_step"]:
            # Hooks that run before the shards are combined see this replica's own value.
            result._forward_cache = _like(result, number)
            result.has_reset = False

    def _ensure(self, key: str, logged: Logged) -> _ResultMetric:
        """The key's entry, made as Lightning makes it if only other members have logged it, and marked as updated."""
        if key not in self:
            options = dict(logged["call"])
            fx, name, attribute = options.pop("fx"), options.pop("name"), options["metric_attribute"]
            value = self._context.module.get_submodule(attribute) if attribute else torch.zeros(())
            own_index, self.dataloader_idx = self.dataloader_idx, options.pop("dataloader_idx")
            super().log(fx, name, value, batch_size=1, **options)
            self.dataloader_idx = own_index
            self._calls[key] = (logged["call"], logged["synced"])
            if attribute:
                self[key].value = value
        result: _ResultMetric = self[key]
        result._update_count += 1
        result._computed = None
        result.has_reset = False
        return result


def _across(reduction: str, values: Sequence[float]) -> float:
    return _FOLDS[reduction](values) / (len(values) if reduction == "mean" else 1)


def _like(result: _ResultMetric, number: float) -> Tensor:
    return torch.tensor(number, dtype=result.value.dtype)
