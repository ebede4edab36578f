"""What several parts need to find in a trainer."""

import math
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn

from lightning_ft.attributes.walk import FRAMEWORK
from lightning_ft.plugin.callbacks.snapshot import Snapshot


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def is_stock(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in FRAMEWORK


def user_callbacks(trainer: Trainer) -> list[Callback]:
    return [c for c in callbacks_of(trainer) if not is_stock(type(c)) or isinstance(c, LambdaCallback)]


def parameter_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def weights_of(owners: list[object]) -> list[nn.Parameter]:
    parts = (part for owner in owners for part in (owner, *getattr(owner, "__dict__", {}).values()))
    return list({id(p): p for part in parts if isinstance(part, nn.Module) for p in part.parameters()}.values())


def optimizer_settings(trainer: Trainer) -> list[dict[str, Any]]:
    """Without flags, such as the mode that a schedule-free optimizer is put in for each validation."""
    return [{k: v for k, v in settings_of(g).items() if type(v) is not bool} for g in parameter_groups(trainer)]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Its numbers and tuples of numbers. A tensor counts by its value, on whichever device it is."""
    return {key: number for key, value in group.items() if (number := _as_number(value)) is not None}


def set_optimizer_setting(group: dict[str, Any], key: str, value: Any) -> None:
    """Takes a value of `settings_of`. A tensor is changed in place, as torch's schedulers do it."""
    group[key] = _holding(group.get(key), value)


def _as_number(value: Any) -> Any:
    if type(value) is tuple:
        items = tuple(map(_as_number, value))
        return None if None in items else items
    if isinstance(value, Tensor | np.number):
        value = value.item() if math.prod(value.shape) == 1 else None
    return value if type(value) in (bool, int, float) else None


def _holding(held: Any, value: Any) -> Any:
    if type(held) is tuple and type(value) is tuple and len(held) == len(value):
        return tuple(map(_holding, held, value))
    if isinstance(held, Tensor):
        held.data.fill_(value)
        return held
    return value


def monitored_keys(trainer: Trainer) -> list[str]:
    """The logged values that a learning rate, or the end of training, depends on."""
    plateaus = [config.monitor for config in trainer.lr_scheduler_configs if config.monitor]
    return plateaus + [callback.monitor for callback in callbacks_of(trainer) if isinstance(callback, EarlyStopping)]


def snapshot_callback(trainer: Trainer) -> Snapshot | None:
    # The real run must not resume from a `fast_dev_run`.
    if trainer.state.fn != TrainerFn.FITTING or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Snapshot)), None)


def set_logging_rank(rank: int) -> int:
    """Sets the rank that `rank_zero_only`, and so every logger, goes by. Returns the one before."""
    before: int = vars(rank_zero_only)["rank"]
    vars(rank_zero_only).update(rank=rank)
    return before
