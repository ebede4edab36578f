"""Brings the outcome of a run back into the objects that the caller of `fit` holds.

Replica and supervisor list the objects that both had at the start. Those travel as their index in that list, so that
whatever was made since (layers from `setup`, optimizers, schedulers) arrives pointing at the caller's own objects.
"""

import io
import pickle
import sys
import warnings
from typing import Any

import cloudpickle
import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.failover import pins
from lightning_ft.plugin.failover.rank_zero import Pins
from lightning_ft.plugin.state.checkpoint import checkpoint_callback_fields, set_checkpoint_callback_fields
from lightning_ft.plugin.state.progress import clear_restart_flags

_MOST_ITEMS_IN_AN_ATTRIBUTE = 1_000_000
_MODULE_STRUCTURE = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_dtype")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, np.generic)


def landmarks(trainer: Trainer) -> list[Any]:
    module = trainer.lightning_module
    owners = [trainer, trainer.strategy, getattr(trainer, "datamodule", None), *callbacks_of(trainer), *trainer.loggers]
    return [*(owner for owner in owners if owner is not None), *module.modules(), *module.parameters()]


class Handback:
    """Packs a replica's outcome for `unpack`. Make it before anything runs there."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._known = landmarks(trainer)
        self._indices = {id(known): index for index, known in enumerate(self._known)}

    def check(self) -> None:
        """Fails now, rather than after the training, if the model could not be sent back."""
        try:
            self._dumps(self._structure(), without_tensors=True)
        except Exception as error:
            raise ConfigurationError(
                f"A layer that was made in a hook cannot be sent back to the process that called fit: {error}. "
                "Make it in the module's __init__."
            ) from error

    def pack(self, result: object, logger_pins: Pins) -> bytes:
        trainer = self._trainer
        datamodule = getattr(trainer, "datamodule", None)
        owners = [*callbacks_of(trainer), datamodule, *(k for k in self._known if isinstance(k, nn.Module))]
        connector = trainer._logger_connector
        essential = {
            "result": result,
            "structure": self._structure(),
            "weights": [(k, k.detach(), k.requires_grad) for k in self._known if isinstance(k, nn.Parameter)],
            "attributes": [(owner, _plain_attributes(owner)) for owner in owners if owner is not None],
            "trainer": {"state": trainer.state, "should_stop": trainer.should_stop},
            "ckpt_path": trainer.ckpt_path,
            "metrics": (connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics),
            "fit_loop": (trainer.fit_loop.state_dict(), trainer.fit_loop.max_batches),
            "checkpoint_callbacks": checkpoint_callback_fields(trainer),
            "logger_pins": logger_pins.loggers,
            "precision": trainer.precision_plugin.state_dict(),
        }
        stateful = [owner for owner in (*callbacks_of(trainer), datamodule) if owner is not None]
        optional: dict[str, object] = {"the state of callbacks": [(owner, owner.state_dict()) for owner in stateful]}
        if trainer.state.fn == TrainerFn.FITTING:
            optional["the optimizers"] = (trainer.optimizers, trainer.lr_scheduler_configs)
        # In one pickle, so that optimizers point at the very parameters of layers that were made in hooks.
        for name in list(optional):
            try:
                self._dumps(optional[name], without_tensors=True)
            except Exception as error:
                warnings.warn(f"Cannot send {name} back to the process that called fit: {error}", stacklevel=1)
                del optional[name]
        return self._dumps(essential | optional)

    def _structure(self) -> list[tuple[nn.Module, dict[str, Any]]]:
        modules = (known for known in self._known if isinstance(known, nn.Module))
        return [(m, {name: vars(m)[name] for name in _MODULE_STRUCTURE if name in vars(m)}) for m in modules]

    def _dumps(self, value: object, *, without_tensors: bool = False) -> bytes:
        indices = self._indices

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, item: Any) -> int | str | None:
                if without_tensors and isinstance(item, Tensor):
                    return 0
                # By name, or the caller would get a copy of its own class.
                if isinstance(item, type) and item.__module__ == "__main__" and item.__qualname__.isidentifier():
                    return item.__qualname__
                return indices.get(id(item))

            def reducer_override(self, item: Any) -> Any:
                if type(item) is Tensor and (item.is_cuda or not item.is_leaf):
                    return item.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
                return super().reducer_override(item)

        buffer = io.BytesIO()
        Pickler(buffer).dump(value)
        return buffer.getvalue()


def unpack(trainer: Trainer, known: list[Any], payload: bytes) -> Any:
    """Returns what the trainer's function returned in the replica."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return known[reference] if isinstance(reference, int) else getattr(sys.modules["__main__"], reference)

    outcome = Unpickler(io.BytesIO(payload)).load()
    for parameter, value, requires_grad in outcome["weights"]:
        parameter.data, parameter.grad = value, None
        parameter.requires_grad_(requires_grad)
    for owner, attributes in (*outcome["structure"], *outcome["attributes"], (trainer, outcome["trainer"])):
        for name, value in attributes.items():
            _assign(vars(owner), name, value)
    connector = trainer._logger_connector
    connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics = outcome["metrics"]
    trainer._checkpoint_connector._ckpt_path = outcome["ckpt_path"]
    trainer.fit_loop.load_state_dict(outcome["fit_loop"][0])
    trainer.fit_loop.max_batches = outcome["fit_loop"][1]
    clear_restart_flags(trainer.fit_loop)
    if outcome["precision"]:
        trainer.precision_plugin.load_state_dict(outcome["precision"])
    if "the optimizers" in outcome:
        trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = outcome["the optimizers"]
    for owner, state in outcome.get("the state of callbacks", ()):
        try:
            if state:
                owner.load_state_dict(state)
        except Exception as error:  # It may need its `setup`, which ran in the replicas only.
            warnings.warn(f"{type(owner).__name__} did not take back its state after the run: {error!r}", stacklevel=1)
    set_checkpoint_callback_fields(trainer, outcome["checkpoint_callbacks"])
    pins.take_back(trainer.loggers, outcome["logger_pins"])
    return outcome["result"]


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """In place where it can be, since the caller may hold the same list under another name."""
    current = attributes.get(name)
    if isinstance(current, list) and type(value) is type(current):
        current[:] = value
    elif isinstance(current, dict | set) and type(value) is type(current):
        current.clear()
        current.update(value)
    else:
        attributes[name] = value


def _plain_attributes(owner: object) -> dict[str, Any]:
    """Public attributes that are data, such as a list of losses. A dataset that `setup` has loaded stays behind."""
    return {name: value for name, value in vars(owner).items() if not name.startswith("_") and _is_small_data(value)}


def _is_small_data(value: object) -> bool:
    pending, budget = [value], _MOST_ITEMS_IN_AN_ATTRIBUTE
    while pending and budget > 0:
        item = pending.pop()
        budget -= 1
        if type(item) is Tensor:
            budget -= item.numel()
        elif isinstance(item, np.ndarray) and item.dtype != object:
            budget -= item.size
        elif type(item).__module__ in ("builtins", "collections") and isinstance(item, dict | list | tuple | set):
            budget -= len(item)
            pending += [*item.keys(), *item.values()] if isinstance(item, dict) else item
        elif not isinstance(item, _SCALARS):
            return False
    return budget > 0
