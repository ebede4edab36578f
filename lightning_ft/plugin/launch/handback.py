"""Brings the outcome of a call back into the objects that the caller holds, as if it had been ddp's rank 0.

Objects that both had at the start travel as their paths, so that whatever was made since (layers from `setup`,
optimizers, loaders) arrives pointing at the caller's own.
"""

import inspect
import io
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from lightning_ft.attributes.inventory import Change, Inventory, follow
from lightning_ft.attributes.walk import comes_from
from lightning_ft.codec.shards import is_sharded
from lightning_ft.data.shards import WorkerStart
from lightning_ft.errors import ConfigurationError
from lightning_ft.ipc import parcel
from lightning_ft.plugin.accessors import callbacks_of, is_stock
from lightning_ft.plugin.failover import pins
from lightning_ft.plugin.failover.rank_zero import Pins
from lightning_ft.plugin.launch import back_on_gpu
from lightning_ft.plugin.launch.set_up_again import NOTE, SetUpAgain
from lightning_ft.plugin.launch.set_up_traces import SetUpTraces
from lightning_ft.plugin.metrics.torchmetrics_states import SHARD_RECORD
from lightning_ft.plugin.patches import Patch, is_replacement
from lightning_ft.plugin.sharding import kept, marks
from lightning_ft.plugin.sharding.sizes import shards_its_model
from lightning_ft.plugin.state.progress import clear_restart_flags
from lightning_ft.transport.digests import fingerprint

_STRUCTURE = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_PLAIN: tuple[Any, ...] = (dict, OrderedDict, set)
_OF_ONE_PROCESS = frozenset(
    {
        "_trainer",
        "_current_fx_name",
        "_device",
        "_metric_attributes",
        SHARD_RECORD,
        NOTE,
        kept.NOTE,
        marks.MARK,
        "_device_mesh",
        back_on_gpu.ON_GPU,
        *_STRUCTURE,
    }
)
_CONSOLES = ("tqdm", "rich")
_CONNECTIONS = ("wandb", "mlflow", "tensorboard", "fsspec", "botocore", "requests", "urllib3", *_CONSOLES)
_LOOPS_RESULTS = ("max_batches", "_max_batches", "_predictions", "epoch_batch_indices", "current_batch_indices")
_MOST_OF_THE_FREE_MEMORY = 0.5
_MOST_NAMED = 8


def roots(trainer: Trainer, arguments: dict[str, Any]) -> dict[str, Any]:
    """By names that are the same in each process of the program."""
    module = trainer.lightning_module
    named: dict[str, Any] = {f"argument {name}": value for name, value in arguments.items()}
    named |= {"trainer": trainer, "strategy": trainer.strategy, **_loops(trainer)}
    if not shards_its_model(trainer):  # A worker must let go of the whole weights once it has its part.
        named |= {f"parameter {name}": parameter for name, parameter in module.named_parameters()}
    named |= module.named_modules(prefix="model")
    if (datamodule := getattr(trainer, "datamodule", None)) is not None:
        named["datamodule"] = datamodule
    counts: Counter[str] = Counter()
    for kind, owners in (("callback", callbacks_of(trainer)), ("logger", trainer.loggers)):
        for owner in owners:
            counts[name := f"{kind} {type(owner).__name__}"] += 1
            named[name if counts[name] == 1 else f"{name} {counts[name]}"] = owner
    return named


class Handback:
    """Packs a replica's outcome for `unpack`. Make it before anything runs there."""

    def __init__(self, trainer: Trainer, arguments: dict[str, Any]) -> None:
        self._trainer = trainer
        named = roots(trainer, arguments)
        # A sharded model's layers and weights stay behind, with all else that its set-up has done to it.
        whole = {} if shards_its_model(trainer) else named
        self._layers = [(each, type(each)) for name, each in whole.items() if name.startswith("model")]
        self._parameters = [each for name, each in whole.items() if name.startswith("parameter")]
        self._traces: SetUpTraces | None = None
        self._returning: set[str] = set()
        self._owners = {name: each for name, each in named.items() if _is_followed(name, each)}
        given = {name: each for name, each in named.items() if name.startswith("argument")}
        self._others = others = {name: each for name, each in named.items() if name not in given}
        self._inventory = Inventory(self._owners, others, given, _is_ignored, _is_sealed)
        self.set_up = SetUpAgain(self._owners, self._inventory)

    def before_set_up(self) -> None:
        if (device := self._trainer.strategy.root_device).type == "cuda":
            back_on_gpu.move(self._owners, device)
        self.set_up.before_set_up()

    def check(self) -> None:
        """Fails now, rather than after the training, if the model could not be sent back."""
        if shards_its_model(self._trainer):
            self._traces = SetUpTraces(self._owners, self._inventory, _is_sealed)
        try:
            parcel.Packer(self._inventory.path_of, _reduce).add("", self._structure())
        except Exception as error:
            raise ConfigurationError(
                f"A layer that was made in a hook cannot be sent back to the process that called fit: {error}. "
                "Make it in the module's __init__."
            ) from error

    def pack(
        self, result: object, logger_pins: Pins, on_progress: Callable[[], None], kept_at: Path | None = None
    ) -> Iterator[bytes]:
        """`kept_at`: where the workers of a sharded model have left it."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        groups, lost = _changes_of_loops(trainer), dict[str, str]()
        with _noting_loss(lost, "the attributes"):
            changes = self._inventory.changes(on_progress)
            staying, self._returning = self._traces.sort(changes, lost) if self._traces else (set(), set())
            groups = {name: each for name, each in changes.items() if name not in staying} | groups
        packer = parcel.Packer(self._inventory.path_of, _reduce, on_progress)
        essential = {
            "result": result,
            "structure": self._structure(),
            "weights": [(parameter, parameter.detach(), parameter.requires_grad) for parameter in self._parameters],
            "state": trainer.state,
            "ckpt_path": trainer.ckpt_path,
            "metrics": (connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics),
            "progress": {name: loop.state_dict() for name, loop in _loops(trainer).items() if "." not in name},
            "logger_pins": logger_pins.loggers,
            "precision": trainer.precision_plugin.state_dict(),
            "next_hook": RemovableHandle.next_id,
            "kept": kept_at and kept.receipt(trainer.lightning_module, kept_at),
        }
        packer.add("", essential)
        if trainer.state.fn == TrainerFn.FITTING and not shards_its_model(trainer):
            optimizers = trainer.optimizers, trainer.lr_scheduler_configs
            groups = {"the optimizers": [(_set_optimizers, trainer.strategy, optimizers)], **groups}
        # Last, since these are loaded only where the attributes have not brought all of it.
        for name, owner in self._owners.items():
            with _noting_loss(lost, f"the state of {name}"):
                if name.startswith(("callback", "datamodule")) and (state := owner.state_dict()):
                    groups[f"the state of {name}"] = [(_load_state, owner, state)]
        packer.add("lost", self._add_each(packer, groups, lost))
        return packer.parts()

    def _add_each(self, packer: parcel.Packer, groups: dict[str, list[Change]], lost: dict[str, str]) -> dict[str, str]:
        """Returns all that is left behind, each with the reason."""
        room = packer.bytes + psutil.virtual_memory().available * _MOST_OF_THE_FREE_MEMORY
        assigned = {f"{owner}.{key}": value for owner, key, value in self._inventory.assigned()}
        for name in groups:
            with _noting_loss(lost, name):
                packer.add(name, groups[name], most_bytes=None if name == "the optimizers" else room)
        with _noting_loss(lost, "what set-up has to make again"):
            notes = self.set_up.notes(lost.keys() | self._returning)
            packer.add("the notes on set-up", [(_update, *note) for note in notes])
        if (device := self._trainer.strategy.root_device).type == "cuda":
            with _noting_loss(lost, "which tensors were on the GPU"):
                now = Inventory(self._owners, self._others, {}, _is_ignored, _is_sealed, signs=False)
                packer.add(
                    "the notes on the GPU", [(_update, *n) for n in back_on_gpu.notes(self._owners, now, device)]
                )
        return {name: reason for name, reason in lost.items() if not _is_closed(assigned.get(name))}

    def _structure(self) -> list[tuple[nn.Module, type | None, dict[str, Any]]]:
        """A parametrization gives its layer another class."""
        return [
            (
                layer,
                None if type(layer) is kind else type(layer),
                {n: parts.copy() for n in _STRUCTURE if type(parts := vars(layer).get(n, ())) in _PLAIN},
            )
            for layer, kind in self._layers
        ]


def unpack(
    trainer: Trainer, arguments: dict[str, Any], parts: Iterator[bytes], *, quietly: bool = False, again: bool = False
) -> Any:
    """Returns what the trainer's function returned in the replica. `again`: later replicas may unpack it too."""
    named = roots(trainer, arguments)
    # All are read before anything is changed, since paths lead through the objects as they were.
    (_, outcome), *groups, (_, lost) = parcel.unpack(parts, lambda path: follow(named, path))
    if isinstance(outcome, parcel.Unreadable):
        raise outcome.error
    _take_essentials(trainer, outcome)
    for name, changes in groups:
        with _noting_loss(lost, name):
            if isinstance(changes, parcel.Unreadable):
                raise changes.error
            for apply, target, news in changes:
                apply(target, news)
    if outcome["kept"]:
        kept.take(trainer, outcome["kept"], is_caller=not quietly, is_repeated=again)
    pins.take_back(trainer.loggers, outcome["logger_pins"])
    if lost and not quietly:
        names = [f"{name} ({reason[:200]})" for name, reason in lost.items()]
        more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        warnings.warn(
            f"Cannot send back to the process that called the trainer: {'; '.join(names[:_MOST_NAMED])}{more}. "
            "There they are as before the call.",
            stacklevel=1,
        )
    return outcome["result"]


@contextmanager
def _noting_loss(lost: dict[str, str], name: str) -> Iterator[None]:
    """No attribute is worth the trained weights."""
    try:
        yield
    except Exception as error:
        lost[name] = str(error) or repr(error)


def _take_essentials(trainer: Trainer, outcome: dict[str, Any]) -> None:
    for parameter, value, requires_grad in outcome["weights"]:
        parameter.data, parameter.grad = value, None
        parameter.requires_grad_(requires_grad)
    for layer, kind, structure in outcome["structure"]:
        Patch.LAYER.change_class(layer, kind or type(layer))
        for name, parts in structure.items():
            vars(layer)[name].clear()
            vars(layer)[name].update(parts)
    trainer.state, connector = outcome["state"], trainer._logger_connector
    connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics = outcome["metrics"]
    trainer._checkpoint_connector._ckpt_path = outcome["ckpt_path"]
    for name, progress in outcome["progress"].items():
        getattr(trainer, name).load_state_dict(progress)
        clear_restart_flags(getattr(trainer, name))
    if outcome["precision"]:
        trainer.precision_plugin.load_state_dict(outcome["precision"])
    RemovableHandle.next_id = max(RemovableHandle.next_id, outcome["next_hook"])


def _loops(trainer: Trainer) -> dict[str, Any]:
    loops = {name: getattr(trainer, name) for name in ("fit_loop", "validate_loop", "test_loop", "predict_loop")}
    epochs = trainer.fit_loop.epoch_loop
    return loops | {"fit_loop.epoch_loop": epochs, "fit_loop.epoch_loop.val_loop": epochs.val_loop}


def _changes_of_loops(trainer: Trainer) -> dict[str, list[Change]]:
    """What the trainer's public properties read."""
    groups: dict[str, list[Change]] = {}
    for name, loop in _loops(trainer).items():
        keys = (*_LOOPS_RESULTS, "min_epochs", "max_epochs", "min_steps", "max_steps")
        groups[f"trainer.{name}"] = [(_update, loop, {key: vars(loop)[key] for key in keys if key in vars(loop)})]
        if hasattr(loop, "_combined_loader"):
            combined = loop._combined_loader
            groups[f"the loaders of trainer.{name}"] = [
                (_set_loaders, loop, None if combined is None else (combined.iterables, combined._mode))
            ]
    return groups


def _update(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)


def _set_loaders(loop: Any, loaders: tuple[Any, Any] | None) -> None:
    loop._combined_loader = loaders and CombinedLoader(*loaders)


def _set_optimizers(strategy: Any, optimizers: tuple[Any, Any]) -> None:
    strategy.optimizers, strategy.lr_scheduler_configs = optimizers


def _load_state(owner: Any, state: dict[str, Any]) -> None:
    own = None
    with suppress(Exception):  # It needs something that has stayed behind.
        own = fingerprint(owner.state_dict())
    if own is None or own != fingerprint(state):
        owner.load_state_dict(state)


def _is_followed(name: str, owner: object) -> bool:
    if name.startswith("logger"):
        return not is_stock(type(owner))
    return name in ("trainer", "datamodule") or name.startswith(("model", "callback"))


def _is_ignored(owner: object, key: str, value: Any) -> bool:
    if key in _OF_ONE_PROCESS or is_replacement(value) or comes_from(value, _CONSOLES):
        return True
    if isinstance(owner, Trainer) or (
        isinstance(owner, Callback) and type(owner).__module__.startswith("lightning_ft")
    ):
        return key.startswith("_") or key in ("state", "callbacks")
    if isinstance(owner, Logger):  # What Lightning's own have is pinned instead.
        inits = (vars(base).get("__init__") for base in type(owner).__mro__ if is_stock(base))
        return any(key in inspect.unwrap(init).__code__.co_names for init in inits if init)
    is_set_by_lightning = key in ("log", "log_dict") or (key == "_enabled" and isinstance(owner, ProgressBar))
    return is_set_by_lightning and isinstance(owner, Callback)


def _is_sealed(value: Any) -> bool:
    is_data = isinstance(value, dict | CombinedLoader | nn.Module)
    return comes_from(value, _CONNECTIONS) or (is_stock(type(value)) and not is_data)


def _is_closed(value: object) -> bool:
    return isinstance(value, io.IOBase) and value.closed


def _reduce(item: Any) -> Any:
    """Leaves out what a replica has put into loaders."""
    if is_sharded(item):
        raise TypeError("it holds a sharded tensor")
    if isinstance(item, WorkerStart | _BaseDataLoaderIter):
        return _same, (getattr(item, "user_function", None),)
    return NotImplemented


def _same(value: Any) -> Any:
    return value
