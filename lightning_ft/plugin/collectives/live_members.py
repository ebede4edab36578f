"""`barrier`, `broadcast`, `reduce` and `all_gather` for Lightning and for the user's hooks, among the live members."""

import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.fabric.utilities.apply_func import convert_to_tensors
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, get_world_size

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.errors import ConfigurationError, ReplicaFailed, UnrelatedFailure
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.sharding.sizes import sizes_of
from lightning_ft.transport.digests import fingerprint
from lightning_ft.transport.roll_call import format_ranks

T = TypeVar("T")

_Key = tuple[str, str, int]
"""A stage of the program, a purpose, and how many of that purpose came before in the stage."""
Transcript = dict[_Key, dict[int, bytes]]
"""By slot, as messages. So it takes no memory on a GPU, and is opened only once a joiner has its own."""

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


class NeedsRankZero(BaseException):
    """A hook that is replayed without a rank zero broadcasts, and no earlier outcome is known."""


class Call(NamedTuple):
    """A collective whose result the program goes on to use."""

    purpose: str
    has_all_ranks: bool = False
    """Whether its result has a part for each rank, alive or not, as those of `torch.distributed` do."""
    source: int | None = None
    hook: str | None = None
    """The one that has made it, if that is over."""


class Collectives:
    """Makes each call one round. A joiner, which runs set-up and past hooks alone, is told the founders' outcomes."""

    EVERYONE = -1
    """Stands for any slot in the transcript."""
    SET_UP = "set-up"
    """The first stage."""

    def __init__(self, trainer: Trainer, member: Member, log: ReplicaLog, transcript: Transcript) -> None:
        self.transcript = transcript
        self.guard: Callable[[Call], None] | None = None
        """Set while a shard is computed, when members make different numbers of calls. It raises, or allows one."""
        self.after_guard: list[Callable[[], None]] = []
        self.required: Counter[int] = Counter()
        """The members without which an outcome would be partial, and how many shards each has evaluated."""
        self.expected: set[int] = set()
        """The same members, once it is too late to evaluate their shards again."""
        self.is_training = False
        """Whether steps have begun, which would be lost if the replicas all started again."""
        self.began_whole = True
        self.has_just_resumed = False
        """Whether all members are founders that have resumed, and have not ended or lost a step since."""
        self.pooling: tuple[str, list[int], str] | None = None
        """The last call in which a validation's hook has combined the members' values, those members, and the hook."""
        self.on_pooling: Callable[[], None] | None = None
        """Set during a validation in `fit`."""
        self.logged_alike: set[str] = set()
        """The monitored keys for which the members' hooks were last seen to log the same value."""
        self.in_lockstep = False
        """Whether evaluation steps have been seen to make collectives."""
        self.stream_kinds: dict[int, int] = {}
        """What is known of the evaluation's streams, by loader."""
        self.lacks_rank_zero = False
        self._asked_who_leads: tuple[str | None, int] | None = None
        self._computed_metric: tuple[str | None, int] | None = None
        self.on_call: Callable[[Call], None] = lambda call: None
        self.on_shortfall: Callable[[str], None] = lambda cause: None
        self.on_leader_asked: Callable[[], None] = lambda: None
        """While a shard is computed."""
        self.on_scores: Callable[[], None] = lambda: None
        """An evaluation is complete, and loggers and monitoring callbacks come next."""
        self.trainer = trainer
        self.member = member
        self.sizes = sizes_of(trainer)
        self.data_shards = self.sizes.data_shards(member.size)
        self._log = log
        self._replaying = self._together = self._once = self.is_aside = False
        self._stage: str | None = None
        self._counts: Counter[str] = Counter()
        self._unshared: dict[_Key, bytes] = {}

    @property
    def alone(self) -> bool:
        return self._replaying or self.is_aside or not self.member.healed

    @property
    def since_set_up(self) -> Transcript:
        """What a joiner has not been started with."""
        return {key: outcome for key, outcome in self.transcript.items() if key[0] != self.SET_UP}

    def is_recalled(self, key: _Key) -> bool:
        """Whether a call is answered from the transcript, if at all."""
        return (self.alone and not self._together) or (self._once and key in self.transcript)

    def enter_stage(self, stage: str | None, *, once: bool = False) -> None:
        """Outcomes are recorded for joiners while there is a stage. `once`: a lost phase does not take it back."""
        self._stage, self._counts, self._once = stage, Counter(), once

    @contextmanager
    def replaying(self, *, together: bool = False) -> Iterator[None]:
        """For code that has run before, and must write nothing again. `together`: all members run it now."""
        self._replaying, self._together = True, together
        try:
            yield
        finally:
            self._replaying = self._together = False
            self.enter_stage(None)

    @contextmanager
    def without_rank_zero(self) -> Iterator[None]:
        """After `NeedsRankZero`, the same calls can be made anew."""
        counts, self.lacks_rank_zero = self._counts.copy(), True
        try:
            yield
        except NeedsRankZero:
            self._counts = counts
            raise
        finally:
            self.lacks_rank_zero = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For code that interrupts this replica alone. Its calls are answered here, and a leader still writes."""
        before, self.is_aside, guard, self.guard = self.is_aside, True, self.guard, None
        try:
            with self.off_the_record():
                yield
        finally:
            self.is_aside, self.guard = before, guard

    @contextmanager
    def off_the_record(self) -> Iterator[None]:
        stage, self._stage = self._stage, None
        try:
            yield
        finally:
            self._stage = stage

    @contextmanager
    def guarded(self, guard: Callable[[Call], None]) -> Iterator[None]:
        self.guard = guard
        try:
            yield
        finally:
            self.guard = None
            while self.after_guard:
                self.after_guard.pop()()

    def purpose_of(self, call: str) -> str:
        hook = self.trainer.lightning_module._current_fx_name
        return f"{call} in {hook}" if hook else call

    def announce(self, call: Call) -> None:
        """Before it is made. That may be too late for the phase under way, which is then lost."""
        if call.source is not None and self.lacks_rank_zero:
            raise NeedsRankZero
        if self.guard is not None:
            self.guard(call)
        self.on_call(call)

    def go_without(self, purpose: str, missing: list[int]) -> None:
        """For a call that ddp would have answered from every rank."""
        lack = f"{purpose} lacks the part of rank {format_ranks(missing)}"
        if self.is_training:
            self.on_shortfall(lack)
        elif self.began_whole:
            raise UnrelatedFailure(f"{lack}, so all start again")
        else:
            raise ConfigurationError(
                f"{lack}, which has not started. Such a program has to begin with all its replicas: leave "
                "initial_replicas at None, and start every machine."
            )

    def steer_by(self, call: str, present: list[int], hook: str) -> None:
        """Training depends on an outcome that would be another with other members."""
        purpose = f"{call} in {hook}"
        self.on_call(Call(purpose, hook=hook))
        if missing := [slot for slot in range(self.member.size) if slot not in present]:
            self.on_shortfall(f"a hook steers training by {purpose}, which lacked rank {format_ranks(missing)}")

    def note_who_leads_was_asked(self) -> None:
        self._asked_who_leads = self._place
        if self.guard is not None:
            self.on_leader_asked()

    def note_metric_was_computed(self) -> None:
        self._computed_metric = self._place

    @property
    def hook_has_asked_who_leads(self) -> bool:
        return self._asked_who_leads == self._place

    @property
    def hook_has_computed_metric(self) -> bool:
        return self._computed_metric == self._place

    def check_source(self, call: Call) -> None:
        """Code that picks the sender by `is_global_zero`, and sends from rank 0, relies on their being the same."""
        leader = self.member.view.leader
        if call.source == 0 != leader and self.hook_has_asked_who_leads:
            self.on_shortfall(f"{call.purpose} sends from rank 0, and is_global_zero has moved to rank {leader}")

    @property
    def _place(self) -> tuple[str | None, int]:
        return self.trainer.lightning_module._current_fx_name, self.trainer.global_step

    @property
    def _may_reach_weights(self) -> bool:
        """An evaluation's end hook has every shard's part, whoever is alive. Outside hooks, a call is Lightning's."""
        in_hook = self.trainer.lightning_module._current_fx_name is not None
        return in_hook and self.is_training and self.trainer.training and not self.alone

    def next_key(self, purpose: str) -> _Key:
        key = (self._stage or "", purpose, self._counts[purpose])
        if self._stage:
            self._counts[purpose] += 1
        return key

    def recall(self, key: _Key) -> dict[int, Any] | None:
        outcome = self.transcript.get(key)
        return None if outcome is None else {slot: self.member.codec.loads(part) for slot, part in outcome.items()}

    def keep(self, key: _Key, outcome: dict[int, Any]) -> None:
        self.transcript[key] = {slot: self.member.codec.dumps(part) for slot, part in outcome.items()}

    def record(self, key: _Key, result: object, *, is_common: bool) -> None:
        """For a result that only this member has, until `share_records`."""
        if self._stage and is_common:
            self.keep(key, {self.EVERYONE: result})
        elif self._stage:
            self._unshared[key] = self.member.codec.dumps(result)

    def share_records(self) -> None:
        """At the end of a stage."""
        own, self._unshared = self._unshared, {}
        for slot, results in self.member.gather(f"the end of {self._stage}", lambda: own).items():
            for key, result in results.items():
                self.transcript.setdefault(key, {})[slot] = result

    def gather(self, call: str, contribute: Callable[[], T]) -> dict[int, T]:
        purpose = self.purpose_of(call)
        if self.guard is not None:
            self.guard(Call(purpose))
        key = self.next_key(purpose)
        if self.is_recalled(key):
            return self.recall(key) or {self.member.slot: contribute()}
        outcome = self.member.gather(purpose, contribute)
        self.require_all_in(outcome)
        if self._stage:
            self.keep(key, outcome)
        return outcome

    def require_all_in(self, outcome: dict[int, Any]) -> None:
        if not self.required.keys() <= outcome.keys():
            raise ShardsLost

    def barrier(self, name: str | None) -> None:
        key = self.next_key("a barrier")
        if not (self.alone or self.is_recalled(key)) and self.guard is None:
            self.require_all_in(self.member.gather("a barrier", lambda: name))
            if self._once:
                self.transcript[key] = {}

    def leader_does(self, purpose: str, action: Callable[[], object]) -> None:
        if self.alone and not self.is_aside:
            return
        if self.guard is None and not self.is_aside:
            self.member.leader_does(purpose, action)
        elif self.member.leads:
            action()

    def broadcast(self, value: T, source: int) -> T:
        """Source 0 stands for the leader. If that has only None, slot 0 speaks: the code may go by `global_rank`."""
        if self.lacks_rank_zero and self._together:
            raise NeedsRankZero
        led, slot = self.member.leads, self.member.slot

        def contribute() -> tuple[bool, bool, T] | None:
            leads = source == 0 and self.member.leads
            return (leads, led, value) if leads or slot == source else None

        outcome = self.gather("broadcast", contribute)
        offers = [offer for offer in outcome.values() if offer is not None]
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
        # Lightning's timers send flags.
        if source == 0 and self._may_reach_weights and not isinstance(result, bool | None):
            own = outcome.get(0)
            if own is None or (
                own[2] is not None and own[2] is not result and fingerprint(own[2]) != fingerprint(result)
            ):
                self.on_shortfall(f"{self.purpose_of('broadcast')} has sent another rank's value than rank 0's")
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
            is_ours = module is self.trainer.lightning_module and not is_subgroup(group)
            if not is_ours or (sync_grads and torch.is_grad_enabled()):
                return stock(module, data, group, sync_grads)
            data = convert_to_tensors(data, device=module.device)
            return join_collections(data, self._parts("all_gather", data))

        Patch.ALL_GATHER.replace(all_gather)

    def _parts(self, call: str, own: T) -> list[T]:
        may_train = self._may_reach_weights and self.guard is None
        if may_train:
            self.on_call(Call(self.purpose_of(call)))
        outcome = self.gather(call, lambda: own)
        if may_train and (absent := [slot for slot in range(self.member.size) if slot not in outcome]):
            self.go_without(self.purpose_of(call), absent)
        if self.on_pooling and self.guard is None and (hook := self.trainer.lightning_module._current_fx_name):
            self.on_pooling()
            self.pooling = call, list(outcome), hook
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


def is_subgroup(group: Any) -> bool:
    return isinstance(group, ProcessGroup) and group.size() < get_world_size()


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
