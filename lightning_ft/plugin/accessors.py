"""What several parts need to find in a trainer."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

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
    return [{k: v for k, v in group.items() if type(v) in (int, float)} for group in parameter_groups(trainer)]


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
