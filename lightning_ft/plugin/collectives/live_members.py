"""`barrier`, `broadcast`, `reduce` and `all_gather` for Lightning and for the user's hooks, among the live members."""

import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities.apply_func import convert_to_tensors
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.errors import ConfigurationError, ReplicaFailed
from lightning_ft.plugin.patches import Patch

T = TypeVar("T")

Transcript = dict[tuple[str, str, int], dict[int, Any]]
"""Outcomes by (stage of the program, purpose, how many of that purpose came before in the stage)."""

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "avg": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}


class ShardsLost(BaseException):
    """A member that evaluated some shards was lost before the score was complete.

    Not an `Exception`, so that it passes through the user's handlers.
    """


class Collectives:
    """Makes each call one round. A joiner, which runs set-up and past hooks alone, is told the founders' outcomes."""

    def __init__(self, trainer: Trainer, member: Member, log: ReplicaLog, transcript: Transcript) -> None:
        self.transcript = transcript
        self.guard: Callable[[str], None] | None = None
        """Set while a shard is computed, when members make different numbers of calls. It raises, or allows one."""
        self.after_guard: list[Callable[[], None]] = []
        self.required: Counter[int] = Counter()
        """The members without which an outcome would be partial, and how many shards each has evaluated."""
        self.expected: set[int] = set()
        """The same members, once it is too late to evaluate their shards again."""
        self.trainer = trainer
        self.member = member
        self._log = log
        self._replaying = False
        self._stage: str | None = None
        self._counts: Counter[str] = Counter()

    @property
    def alone(self) -> bool:
        return self._replaying or not self.member.healed

    def enter_stage(self, stage: str | None) -> None:
        """Outcomes are recorded for joiners while there is a stage."""
        self._stage, self._counts = stage, Counter()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        self._replaying = True
        try:
            yield
        finally:
            self._replaying = False
            self.enter_stage(None)

    @contextmanager
    def guarded(self, guard: Callable[[str], None]) -> Iterator[None]:
        self.guard = guard
        try:
            yield
        finally:
            self.guard = None
            while self.after_guard:
                self.after_guard.pop()()

    def gather(self, call: str, contribute: Callable[[], T]) -> dict[int, T]:
        hook = self.trainer.lightning_module._current_fx_name
        purpose = f"{call} in {hook}" if hook else call
        if self.guard is not None:
            self.guard(purpose)
        key = (self._stage or "", purpose, self._counts[purpose])
        if self._stage:
            self._counts[purpose] += 1
        codec = self.member.codec
        if self.alone:
            recorded = self.transcript.get(key)
            return codec.loads(codec.dumps(recorded)) if recorded else {self.member.slot: contribute()}
        outcome = self.member.gather(purpose, contribute)
        self.require_all_in(outcome)
        if self._stage:
            # A copy, since the caller may change what it is given.
            self.transcript[key] = codec.loads(codec.dumps(outcome))
        return outcome

    def require_all_in(self, outcome: dict[int, Any]) -> None:
        if not self.required.keys() <= outcome.keys():
            raise ShardsLost

    def barrier(self, name: str | None) -> None:
        if not self.alone and self.guard is None:
            self.require_all_in(self.member.gather("a barrier", lambda: name))

    def leader_does(self, purpose: str, action: Callable[[], object]) -> None:
        if self.alone:
            return
        if self.guard is None:
            self.member.leader_does(purpose, action)
        elif self.member.leads:
            action()

    def broadcast(self, value: T, source: int) -> T:
        """Source 0 stands for the leader. If that has only None, slot 0 speaks: the code may go by `global_rank`."""
        led, slot = self.member.leads, self.member.slot

        def contribute() -> tuple[bool, bool, T] | None:
            leads = source == 0 and self.member.leads
            return (leads, led, value) if leads or slot == source else None

        offers = [offer for offer in self.gather("broadcast", contribute).values() if offer is not None]
        if not offers and not self.alone:
            raise ReplicaFailed(
                f"broadcast(src={source}) has no source, because replica {source} is lost. Broadcast from 0, which "
                "stands for whichever replica leads."
            )
        if not offers:
            return value
        leads, has_led, result = max(offers, key=lambda offer: (offer[2] is not None, offer[0]))
        if leads and not has_led and result is None:
            self._log.announce("the leader was lost during a broadcast, and its successor had only None to send")
        return result

    def reduce(self, tensor: Tensor, operation: ReduceOp | str | None) -> Tensor:
        name = _operation_name(operation)
        values = self._parts(f"reduce({name})", tensor.detach())
        total = functools.reduce(_FOLDS[name], values)
        with torch.no_grad():
            return tensor.copy_(total / len(values) if name in ("mean", "avg") else total)

    def all_gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        if sync_grads and torch.is_grad_enabled():
            return _AllGatherWithGradients.apply(tensor, self)  # type: ignore[no-any-return,no-untyped-call,unused-ignore]
        return join_tensors(self._parts("all_gather", tensor.detach()))

    def gather_collections_whole(self) -> None:
        """Lightning gathers tensor by tensor, which cannot pair lists of unequal length. This takes one round."""
        stock = LightningModule.all_gather

        def all_gather(module: LightningModule, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
            if module is not self.trainer.lightning_module or (sync_grads and torch.is_grad_enabled()):
                return stock(module, data, group, sync_grads)
            data = convert_to_tensors(data, device=module.device)
            return join_collections(data, self._parts("all_gather", data))

        Patch.ALL_GATHER.replace(all_gather)

    def _parts(self, call: str, own: T) -> list[T]:
        outcome = self.gather(call, lambda: own)
        if missing := sorted(self.expected - outcome.keys()):
            self.expected = set()
            self._log.announce(
                f"{call} in {self.trainer.lightning_module._current_fx_name} lacks "
                f"what the lost replicas {missing} had collected. Gather in the epoch's end hook, which is repeated "
                "after a loss"
            )
        return list(outcome.values())


class _AllGatherWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collectives: Collectives) -> Tensor:
        parts = collectives.gather("all_gather", tensor.detach)
        ctx.collectives, ctx.shape = collectives, tensor.shape
        earlier = [part for slot, part in parts.items() if slot < collectives.member.slot]
        ctx.offset = sum(part.numel() for part in earlier)
        return join_tensors(list(parts.values()))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        parts = ctx.collectives.gather("all_gather's backward", gradients[0].detach)
        total = functools.reduce(torch.add, parts.values()).flatten()
        return total[ctx.offset : ctx.offset + ctx.shape.numel()].reshape(ctx.shape), None


def _operation_name(operation: ReduceOp | str | None) -> str:
    if isinstance(operation, str) and operation.lower() in _FOLDS:
        return operation.lower()
    for name in ("sum", "avg", "min", "max", "product"):
        if not isinstance(operation, str) and (operation is None or operation == getattr(ReduceOp, name.upper())):
            return name
    raise ConfigurationError(f"reduce_op={operation!r}: expected one of {', '.join(_FOLDS)}.")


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
