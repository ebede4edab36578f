"""`self.log`, with the same outcome on every member whoever computed which shard.

Values logged while a shard is computed are tallied for that shard, travel with its gradient or its evaluation, and are
combined in shard order. So every member holds the whole epoch's sums, and none are lost with a replica.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric
from torch import Tensor

from lightning_ft.codec.readback import Readback, upload
from lightning_ft.plugin.accessors import monitored_keys
from lightning_ft.plugin.collectives.live_members import Collectives

_FOLDS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": sum,
    "sum": sum,
    # Python's own would hide a NaN, depending on its place.
    "min": lambda values: math.nan if any(map(math.isnan, values)) else min(values),
    "max": lambda values: math.nan if any(map(math.isnan, values)) else max(values),
}
_KERNELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}
_SUFFIXES = r"(_step|_epoch)?(/dataloader_idx_\d+)?"
"""Those that Lightning adds to a logged name."""


class Logged(TypedDict):
    """One key's values from one source. Plain types only, since snapshots store it.

    Until its tally has been `read`, the numbers may be tensors on a GPU.
    """

    call: dict[str, Any]
    synced: bool
    total: Any
    weight: Any
    last: Any


Tally = dict[str, Logged]


_Origin = tuple[bool, bool]
"""Whether a hook has logged a value after finding that it leads, and whether after computing a metric."""


class _Agreement(str):
    """The purpose of a round on logged values. Any two match, since members may log different keys."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Agreement)

    def __ne__(self, other: object) -> bool:
        return not self == other


class SharedResults(_ResultCollection):
    """Takes the place of Lightning's collection of logged values, whose reductions need every rank."""

    def __init__(self, training: bool, collectives: Collectives) -> None:
        super().__init__(training)
        self._collectives = collectives
        self._module = collectives.trainer.lightning_module
        self._device = collectives.trainer.strategy.root_device
        self._tally: Tally | list[Tally] | None = None
        self._calls: dict[str, tuple[dict[str, Any], bool]] = {}
        self._hook_keys: set[str] = set()
        self._origins: dict[str, _Origin] = {}
        self._current: tuple[dict[str, Any], bool] | None = None

    @contextmanager
    def tallying(self, tally: Tally | list[Tally]) -> Iterator[None]:
        """A list gets a tally for each value, so that `joined` can add them to others in the order of their calls."""
        self._tally = tally
        try:
            yield
        finally:
            self._tally = None

    def read(self, tally: Tally) -> Callable[[], Tally]:
        """Returns a function that gives the tally as it is now, without anything on a GPU. Only that waits for it."""
        readback, read = Readback(), dict(tally)
        copies: list[tuple[Any, str, Tensor, bool]] = []
        for key, logged in tally.items() if torch.cuda.is_initialized() else ():
            read[key] = logged.copy()
            for field, value in logged.items():
                if isinstance(value, Tensor) and not value.is_cpu:
                    copies.append((read[key], field, readback.start(value), self[key].is_tensor))

        def finish() -> Tally:
            readback.wait()
            for logged, field, copy, is_number in copies:
                logged[field] = copy.item() if is_number else copy
            return read

        return finish

    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        synced = options.pop("sync_dist") and not options["rank_zero_only"]
        batch_size = options.pop("batch_size")
        del options["sync_dist_fn"], options["sync_dist_group"]
        if options["reduce_fx"] in (min, max, sum):
            # Entries that come from other members have torch's, and Lightning refuses a key logged in two ways.
            options["reduce_fx"] = options["reduce_fx"].__name__
        self._current = ({"fx": fx, "name": name, "dataloader_idx": self.dataloader_idx, **options}, synced)
        try:
            super().log(fx, name, value, batch_size=batch_size, **options)
        finally:
            self._current = None
        # The hook may go on to read the value, and so may the next callback.
        if fx.endswith("_epoch_end") and self._tally is None and (synced or not isinstance(value, Tensor)):
            key = f"{fx}.{name}"
            self._agree(f"self.log({name!r}) in {fx}", self._offer([key] if key in self else []), finished=False)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        super().reset(metrics, fx)
        self._hook_keys = {key for key in self._hook_keys if not self[key].has_reset}

    @staticmethod
    def _get_cache(result_metric: _ResultMetric, on_step: bool) -> Tensor | None:
        """Lightning would advise `sync_dist=True`, which `log` has taken off the call."""
        if not on_step and result_metric.meta.on_epoch and result_metric.is_tensor and result_metric._computed is None:
            result_metric.compute()
        return _ResultCollection._get_cache(result_metric, on_step)

    def remember(self) -> Callable[[], None]:
        """Returns a function that takes back all that is logged from now on."""
        saved, hook_keys = {key: dict(vars(result)) for key, result in self.items()}, set(self._hook_keys)

        def restore() -> None:
            for key in list(self):
                if key in saved:
                    vars(self[key]).update(saved[key])
                else:
                    del self[key]
                    self._calls.pop(key, None)
            self._hook_keys = set(hook_keys)

        return restore

    @torch.compiler.disable
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        if self._current is None:
            return
        result: _ResultMetric = self[key]
        if key not in self._calls:
            self._calls[key] = (self._current[0] | _kind_of(result, self._device), self._current[1])
        call, synced = self._calls[key]
        if self._tally is None or not result.is_tensor:
            super().update_metrics(key, value, batch_size)
        if isinstance(self._tally, list):
            self._tally.append({})
            self._add_to_tally(self._tally[-1], key, value, batch_size)
        elif self._tally is not None:
            self._add_to_tally(self._tally, key, value, batch_size)
        elif result.is_tensor:
            self._hook_keys.add(key)
            collectives = self._collectives
            as_leader = collectives.member.leads and collectives.hook_has_asked_who_leads
            self._origins[key] = as_leader, collectives.hook_has_computed_metric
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
                last = parts[0]["last"]
                result._forward_cache = None if last is None else upload(last, result.value.device)
                continue
            reduction = call["reduce_fx"]
            if call["on_epoch"]:
                totals = [_number(result.value), *(part["total"] for part in parts)]
                result.value = _like(result, _fold(reduction, totals))
                if reduction == "mean":
                    result.cumulated_batch_size = result.cumulated_batch_size + sum(part["weight"] for part in parts)
            if call["on_step"]:
                result._forward_cache = _like(result, _across(reduction, [part["last"] for part in parts]))

    def agree_on_hook_values(self, when: str) -> None:
        """Epoch values logged outside the shards: combined with `sync_dist`, otherwise the first slot's.

        A hook that reads `is_global_zero` may have computed its value on the leader alone, and then that one counts.
        Logged Metric objects are computed here too, or a progress bar would start their rounds on the leader alone.
        """
        while not self._agree(f"the logged values at {when}", self._offer(list(self._calls)), finished=True):
            pass

    def _offer(self, keys: Sequence[str]) -> Tally:
        return self._accumulated([key for key in keys if key in self._hook_keys]) | self._open_metrics(keys)

    def _open_metrics(self, keys: Sequence[str], *, or_computed: bool = False) -> Tally:
        offer: Tally = {}
        for key in keys:
            result, call = self[key], self._calls[key][0]
            is_due = call["on_epoch"] and not result.has_reset and (or_computed or result._computed is None)
            if is_due and not result.is_tensor:
                offer[key] = Logged(call=call, synced=False, total=0.0, weight=0, last=None)
        return offer

    def _agree(self, purpose: str, own: Tally, *, finished: bool) -> bool:
        """One round. Returns whether all have finished; until then they answer those who log further keys."""
        member = self._collectives.member
        origins = {key: self._origins.get(key, (False, False)) for key in own}
        outcome = member.gather(_Agreement(purpose), lambda: (finished, own, origins))
        for key in dict.fromkeys(key for _, tally, _ in outcome.values() for key in tally):
            offers = {slot: tally[key] for slot, (_, tally, _) in outcome.items() if key in tally}
            speaker = min(offers, key=lambda slot: (not outcome[slot][2][key][0], slot))
            first = offers[speaker]
            result = self._ensure(key, first)
            if not result.is_tensor:
                result.value._computed = None  # Or only some members might take part in its round.
                result.compute()
                continue
            self._note_steering(key, offers, speaker, outcome[speaker][2][key], list(outcome))
            parts = [(first, 1)]
            if first["synced"]:
                self._collectives.require_all_in(outcome)
                # A mean of what a member has collected stands for as many shards as it has evaluated.
                shares = self._collectives.required
                parts = [(offer, shares[slot] or 1) for slot, offer in offers.items()]
            if (reduction := first["call"]["reduce_fx"]) == "mean":
                weight = sum(part["weight"] * share for part, share in parts)
                value = sum(part["total"] * share for part, share in parts) / (weight or math.nan)
            else:
                value = _FOLDS[reduction]([part["total"] for part, _ in parts])
            result._computed = _like(result, value)  # type: ignore[assignment]
        return all(has_finished for has_finished, _, _ in outcome.values())

    def _note_steering(
        self, key: str, offers: dict[int, Logged], speaker: int, origin: _Origin, present: list[int]
    ) -> None:
        """A value that a hook makes of what its replica has collected depends on who has computed which shard."""
        collectives, call, alike = self._collectives, offers[speaker]["call"], self._collectives.logged_alike
        if not any(re.fullmatch(re.escape(call["name"]) + _SUFFIXES, m) for m in monitored_keys(collectives.trainer)):
            return
        as_leader, follows_metric = origin
        if len(offers) > 1:
            (alike.add if len({repr(offer["total"]) for offer in offers.values()}) == 1 else alike.discard)(key)
        # With nobody to compare with, a value is taken for the metric's, which has every shard's part.
        is_alike = key in alike or collectives.member.size == 1 or (len(offers) == 1 and follows_metric)
        purpose = f"self.log({call['name']!r})"
        if collectives.pooling or not is_alike:
            collectives.steer_by(purpose, present, call["fx"])
        if as_leader and speaker and not is_alike:
            collectives.on_shortfall(f"{purpose} is monitored, and is_global_zero has moved to rank {speaker}")

    def export(self) -> Tally:
        """The epoch so far, without what is this member's own share of a synced value."""
        keys, shares = list(self._calls), self.own_shares()
        tally = self._accumulated(keys) | self._open_metrics(keys, or_computed=True)
        return {key: logged for key, logged in tally.items() if key not in shares}

    def own_shares(self) -> Tally:
        return self._accumulated([key for key, (_, synced) in self._calls.items() if synced and key in self._hook_keys])

    def adopt_shares(self, shares: Tally) -> None:
        self.apply([shares])
        self._hook_keys |= shares.keys()

    def _accumulated(self, keys: Sequence[str]) -> Tally:
        tally: Tally = {}
        for key in keys:
            result, (call, synced) = self[key], self._calls[key]
            if result.is_tensor and call["on_epoch"] and not result.has_reset and result.update_called:
                weight = _number(result.cumulated_batch_size) if call["reduce_fx"] == "mean" else 0
                last = float("nan") if result._forward_cache is None else _number(result._forward_cache)
                tally[key] = Logged(call=call, synced=synced, total=_number(result.value), weight=weight, last=last)
        return self.read(tally)()

    def _add_to_tally(self, tally: Tally, key: str, value: Any, batch_size: int) -> None:
        result, (call, synced) = self[key], self._calls[key]
        if not result.is_tensor:
            last = result._forward_cache if call["on_step"] and isinstance(result._forward_cache, Tensor) else None
            last = None if last is None else last.detach()
            tally[key] = Logged(call=call, synced=False, total=0.0, weight=0, last=last)
            return
        number = float(value.detach()) if value.is_cpu else value.detach().double()
        total = number * batch_size if call["reduce_fx"] == "mean" else number
        _add(tally, key, Logged(call=call, synced=synced, total=total, weight=batch_size, last=number))
        if call["on_step"]:
            # Hooks that run before the shards are combined see this replica's own value.
            result._forward_cache = _like(result, number)
            result.has_reset = False

    def _ensure(self, key: str, logged: Logged) -> _ResultMetric:
        """The key's entry, made as Lightning makes it if only other members have logged it, and marked as updated."""
        if key not in self:
            options = dict(logged["call"])
            fx, name, attribute = options.pop("fx"), options.pop("name"), options["metric_attribute"]
            device = "cpu" if options.pop("stays_on_host", False) else self._device
            value = self._module.get_submodule(attribute) if attribute else torch.zeros((), device=device)
            is_double = options.pop("is_double", False)
            own_index, self.dataloader_idx = self.dataloader_idx, options.pop("dataloader_idx")
            super().log(fx, name, value, batch_size=1, **options)
            self.dataloader_idx = own_index
            if is_double:
                self[key].set_dtype(torch.float64)
            self._calls[key] = (logged["call"], logged["synced"])
        result: _ResultMetric = self[key]
        if not result.is_tensor and "value" not in vars(result):
            result.value = self._module.get_submodule(logged["call"]["metric_attribute"])
        result._update_count += 1
        result._computed = None
        result.has_reset = False
        return result


def joined(tallies: Iterable[Tally]) -> Tally:
    """Of one shard, in the order in which they were logged."""
    whole: Tally = {}
    for tally in tallies:
        for key, logged in tally.items():
            _add(whole, key, logged.copy())
    return whole


def _add(tally: Tally, key: str, logged: Logged) -> None:
    if earlier := tally.get(key):
        logged["total"] = _fold(logged["call"]["reduce_fx"], [earlier["total"], logged["total"]])
        logged["weight"] = earlier["weight"] + logged["weight"]
    tally[key] = logged


def _kind_of(result: _ResultMetric, device: torch.device) -> dict[str, Any]:
    """Under `64-true`, an entry is double only if it is made within a step."""
    is_double = result.is_tensor and result.value.dtype == torch.float64
    kind = {"reduce_fx": result.meta.reduce_fx.__name__, "is_double": is_double}
    return kind | {"stays_on_host": True} if result.is_tensor and result.value.is_cpu and device.type != "cpu" else kind


def _number(value: Tensor) -> Any:
    """One on a GPU stays there, since reading it would wait for the device."""
    if value.is_cpu:
        return value.item()
    return value.detach().double() if value.is_floating_point() else value


def _fold(reduction: str, values: Sequence[Any]) -> Any:
    """Of `_number`s."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        return _FOLDS[reduction](values)
    if numbers := [value for value in values if not isinstance(value, Tensor)]:
        tensors.append(torch.full_like(tensors[0], _FOLDS[reduction](numbers)))
    return functools.reduce(_KERNELS[reduction], tensors)


def _across(reduction: str, values: Sequence[float]) -> float:
    return _FOLDS[reduction](values) / (len(values) if reduction == "mean" else 1)


def _like(result: _ResultMetric, number: float | Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.to(result.value.dtype)
    rounded = torch.tensor(number, dtype=result.value.dtype, device="cpu")
    return rounded if result.value.is_cpu else torch.full_like(result.value, rounded.item())
