"""The attributes of the module, the user's callbacks, the optimizers and the data, which no checkpoint need hold."""

import io
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.fabric import loggers as fabric_loggers
from lightning.pytorch import Callback, LightningModule, Trainer, loggers
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric
from xxhash import xxh3_64_hexdigest

from lightning_ft.attributes.records import Record, Records, is_large
from lightning_ft.attributes.tensors import LargeTensors
from lightning_ft.attributes.tracker import Tracker
from lightning_ft.attributes.walk import SCALARS, Cell, Walk, settings_in
from lightning_ft.codec import is_plain_tensor
from lightning_ft.codec.shards import local_of
from lightning_ft.plugin.accessors import parameter_groups, user_callbacks
from lightning_ft.plugin.metrics.torchmetrics_states import SHARD_RECORD, seems_sharded_on_a_gpu, shard_states
from lightning_ft.plugin.state.data_settings import DataSettings

_VALUES = "'s content"
_MOST_WATCHED_BYTES = 256 << 20
"""A larger attribute is taken for data."""
_YEAR_S = 365 * 86400
_LIGHTNINGS = frozenset(vars(LightningModule())) | {"_hparams_initial", "_hparams_name", "_metric_attributes"}
_METRICS_CACHES = frozenset({"_computed", "_forward_cache", "_cache", "_defaults", "_device", SHARD_RECORD})
_OPTIMIZERS = frozenset(vars(Optimizer([torch.zeros(1)], {}))) | {"step", "_opt_called", "_step_count"}
_LOGGING = (fabric_loggers.__name__, loggers.__name__, "torch.utils.tensorboard", "wandb", "mlflow")
_GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


class OwnState:
    """Looks at them, and gives them a predecessor's values."""

    def __init__(
        self, trainer: Trainer, data: Callable[[], Iterable[Cell]], hooks_edit_batches: Callable[[], bool]
    ) -> None:
        self.tracker = Tracker()
        self.tensors = LargeTensors()
        self.unsavable: str | None = None
        """An attribute whose state nobody can read, and what it is."""
        self.settings = DataSettings(lambda: (*_settings_of_the_datamodule(trainer), *data()))
        self._talking: set[str] = set()
        self._trainer = trainer
        self._hooks_edit_batches = hooks_edit_batches
        self._holders: dict[str, Any] = {}
        self._large: dict[str, Cell] = {}
        self._has_begun = False
        self._by_sanity_check: set[str] = set()

    def matters(self, name: str) -> bool:
        """A callback's attributes reach the weights only if it gets the loss or the gradients, or edits batches."""
        callback = self.callback_of(name)
        hooks = (*_GRADIENT_HOOKS, *["on_train_batch_start"] * self._hooks_edit_batches())
        return callback is None or any(is_overridden(hook, callback, Callback) for hook in hooks)

    def is_pooled(self, name: str) -> bool:
        return name.partition(".")[0] in self._talking

    def note_collective(self, past_hook: str | None) -> None:
        """One is being made, or has been in `past_hook`. Lightning does not tell which callback is running."""
        callers = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None)}
        for name, callback in self._callbacks().items():
            had_hook = past_hook and hasattr(Callback, past_hook) and is_overridden(past_hook, callback, Callback)
            if had_hook or id(callback) in callers:
                self._talking.add(name)

    def is_metrics(self, name: str) -> bool:
        return "_reductions" in self._holders.get(name.rpartition(".")[0], ())

    def callback_of(self, name: str) -> Callback | None:
        return self._callbacks().get(name.partition(".")[0]) if name.startswith("callback ") else None

    @property
    def records(self) -> Records:
        digests, names = self.tensors.digests, self.tensors.made.union(self._shared)
        large = {name + _VALUES: (b"digest", digests[name].encode()) for name in names if name in digests}
        return Records(self.tracker.records.readings | large)

    @property
    def drawn(self) -> list[str]:
        """The data's generators that this process has drawn from."""
        return sorted(self.tracker.changed & self.settings.generators)

    def after_set_up(self) -> None:
        self.look(thorough=True)

    @contextmanager
    def sanity_checking(self) -> Iterator[None]:
        """A replacement skips it, and so has to be sent what it leaves."""
        self.look(thorough=True)
        sights = self.tracker.sights
        yield
        self.look(thorough=True)
        self._by_sanity_check = self.tracker.changed_since(sights)

    def begin(self) -> None:
        """Takes the baseline. A replacement has run the start hooks too, and keeps the scalars that they have set."""
        self.look(thorough=True)
        sights, self._has_begun = self.tracker.sights, True
        made = {name for name in self.tracker.changed if name.startswith("self")}
        self.tracker.rebase(self._by_sanity_check | {n for n in made if type(sights[n].cell.value) not in SCALARS})
        self.tensors.made = made & self._large.keys()
        self.tensors.review(self.untrained())

    def fingerprints(self) -> dict[str, str]:
        """Of the baseline, without the data's generators, which may never be drawn from."""
        idle = self.settings.generators
        sights = {name: sight for name, sight in self.tracker.sights.items() if name not in idle and self.matters(name)}
        prints = {name: xxh3_64_hexdigest(b"".join(sight.record)) for name, sight in sights.items()}
        return prints | {name: own for name, own in self.tensors.digests.items() if name in self._large}

    def keep_track_of(self, names: Iterable[str]) -> None:
        """Has these sent to a replacement. Not integers and text, which often name a process, a file or a host."""
        sights = self.tracker.sights
        self.tracker.changed |= {n for n in names if n in sights and type(sights[n].cell.value) not in (int, str)}

    def look(self, *, thorough: bool = False) -> set[str]:
        """Returns what has changed since the last look, apart from large tensors."""
        trainer = self._trainer
        busy = set() if thorough else {name.rpartition(".")[0] for name in self.tracker.changed}

        def skips(name: str, part: nn.Module) -> bool:
            is_idle = type(part).__module__.startswith("torch.nn.modules.") or seems_sharded_on_a_gpu(part)
            return not thorough and is_idle and name not in busy

        def enters_bulk(name: str) -> bool:
            return thorough or any(each.startswith(name) for each in (*self.tracker.changed, *self.tensors.changed))

        walk = Walk(trainer.lightning_module, _ignored, enters_bulk)
        owners = self._callbacks() | {f"optimizer {index}": each for index, each in enumerate(trainer.optimizers)}
        cells = [cell for cell in walk.cells(owners, skips) if not _is_incidental(cell.value)]
        self._holders = walk.holders
        large = {cell.name: cell for cell in cells if cell.is_weight or is_large(cell.value)}
        self._large = large if thorough else self._large | large
        if thorough:
            self.settings.search(has_begun=self._has_begun)
            self.unsavable = next(filter(None, map(self._why_unsavable, cells)), None)
        return self.tracker.look([*cells, *self.settings.now()], thorough=thorough)

    def weights(self) -> dict[str, Tensor]:
        return dict(self._trainer.lightning_module.named_parameters(prefix="self"))

    def untrained(self) -> dict[str, Tensor]:
        """The large tensors that no optimizer changes."""
        trained = {id(p) for group in parameter_groups(self._trainer) for p in group["params"]}
        frozen = {name: p for name, p in self.weights().items() if not (p.requires_grad and id(p) in trained)}
        others = {name: tensor for name, cell in self._large.items() if (tensor := _as_tensor(cell)) is not None}
        return frozen | others

    def everything(self) -> dict[str, Tensor]:
        return self.weights() | self.untrained()

    def export(self) -> dict[str, Any]:
        """The large ones that have changed go with this replica's values, since no other's are known."""
        tensors = self.untrained()
        values = {name: tensors[name].detach() for name in self._shared if name in tensors}
        return {"changed": sorted(self.tensors.changed), "values": values}

    def adopt(self, records: Mapping[str, Record], large: Mapping[str, Any]) -> list[str]:
        """Takes a predecessor's records, and what `export` gave. Returns the attributes that it could not restore."""
        if large["values"]:
            self.look(thorough=True)
        for name, value in large["values"].items():
            if value is not None:  # Lightning's consolidation leaves sharded ones out.
                self._take(name, value)
        small = {name: record for name, record in records.items() if not name.endswith(_VALUES)}
        lacking = self.adopt_small(small)
        self.tracker.rebase(small)
        self.tensors.review(self.untrained())
        self.tensors.changed, self.tensors.moved = set(large["changed"]), set(large["values"])
        self.tensors.made = {name.removesuffix(_VALUES) for name in records.keys() - small.keys()}
        own = self.records
        lacking += [name for name in records.keys() - small.keys() if own.get(name) != records[name]]
        return [name for name in lacking if self.matters(name)]

    def adopt_small(self, records: Mapping[str, Record]) -> list[str]:
        self.look(thorough=True)
        lacking = self.tracker.adopt({n: r for n, r in records.items() if not n.endswith(_VALUES)}, self._holders)
        if records:
            self.look(thorough=True)
        return lacking

    @property
    def _shared(self) -> list[str]:
        """Parameters are part of every heal anyway."""
        return sorted(self.tensors.moved & self._large.keys())

    def _take(self, name: str, saved: Tensor | Callable[[Tensor | None], Tensor]) -> None:
        """One from another layout may be a function, which reads it as the attribute is sharded."""
        own = _as_tensor(self._large[name]) if name in self._large else None
        owner, _, key = name.rpartition(".")
        can_be_set = owner in self._holders and key.isidentifier()
        if own is None and not can_be_set:
            return
        value = saved if isinstance(saved, Tensor) else saved(own)
        if own is not None and (own.shape, own.dtype) == (value.shape, value.dtype):
            own.detach().copy_(value)
        elif can_be_set:
            self._holders[owner][key] = value.clone()

    def _callbacks(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for index, callback in enumerate(user_callbacks(self._trainer)):
            name = f"callback {type(callback).__name__}"
            if not isinstance(callback, ProgressBar):  # Whoever leads shows it.
                named[f"{name} {index}" if name in named else name] = callback
        return named

    def _why_unsavable(self, cell: Cell) -> str | None:
        value = cell.value
        if type(value) in SCALARS or not cell.name.startswith("self"):
            return None
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not cell.is_opened:
            return f"{cell.name} is an iterator"
        is_inner = isinstance(value, Optimizer) and not isinstance(value, LightningOptimizer) and value.state
        if is_inner and not any(value.state is known.state for known in self._trainer.optimizers):
            return f"{cell.name} is an optimizer that the trainer does not know"
        return None


def _ignored(owner: object) -> Collection[str] | None:
    if isinstance(owner, Metric):
        # After an evaluation, every member has every shard's state.
        return _METRICS_CACHES if shard_states(owner) is None else None
    if isinstance(owner, Optimizer):
        return _OPTIMIZERS
    return _LIGHTNINGS if isinstance(owner, LightningModule) else ()


def _is_incidental(value: object) -> bool:
    """Times of day and loggers differ between any two processes, and are no reason to wait."""
    if type(value) in SCALARS:
        return type(value) is float and abs(value - time.time()) < _YEAR_S
    # A named tuple's class may be made on first use, and has nothing that training could depend on.
    return type(value).__module__.startswith(_LOGGING) or (isinstance(value, type) and issubclass(value, tuple))


def _settings_of_the_datamodule(trainer: Trainer) -> Iterator[Cell]:
    return settings_in("datamodule", getattr(trainer, "datamodule", None), set(), deepest=0)


def _as_tensor(cell: Cell) -> Tensor | None:
    value = cell.value
    if isinstance(value, np.ndarray):
        fits = value.flags.writeable and value.flags.c_contiguous and value.dtype.kind in "if" and value.dtype.isnative
        value = torch.from_numpy(value) if fits and not isinstance(value, np.memmap) else None
    local = local_of(value)
    return value if is_plain_tensor(local) and (cell.is_weight or local.nbytes <= _MOST_WATCHED_BYTES) else None
