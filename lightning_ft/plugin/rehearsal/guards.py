"""In place before a rehearsed program builds anything: its `fit` never returns, and its loggers are diverted.

These patches are made on import, in a rehearsed program alone, which ends with them. They are of public names only.
"""

import functools
import multiprocessing
import traceback
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.loggers import Logger

from lightning_ft.errors import FaultToleranceError, ReplicasDiverged
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.model_parallel import FaultTolerantModelParallelStrategy
from lightning_ft.plugin.rehearsal import checkpoints, loggers, staging
from lightning_ft.plugin.strategy import FaultTolerantStrategy
from lightning_ft.rehearsal.stage import Stage


def install_if_rehearsed() -> None:
    if (stage := Stage.of_this_process()) is None:
        return
    _wrap(Trainer, "fit", functools.partial(_fit, stage))
    for kind in loggers.DIVERTED:
        _wrap(kind, "__init__", functools.partial(_build_logger, stage))
    # Folders of shards do not pass through the strategy's `checkpoint_io`, where all other checkpoints are diverted.
    _wrap(FaultTolerantModelParallelStrategy, "save_checkpoint", functools.partial(_save_shards, stage))
    _wrap(FaultTolerantModelParallelStrategy, "remove_checkpoint", functools.partial(_remove_shards, stage))

    def new_logger(kind: type, /, *args: object, **kwargs: object) -> object:
        return loggers.StandIn(kind, str(stage.files)) if loggers.needs_stand_in(kind) else object.__new__(kind)

    Logger.__new__ = staticmethod(new_logger)  # type: ignore[assignment]
    # A DataLoader's workers keep their sockets there, and a folder within ours could make their paths too long.
    vars(multiprocessing.current_process())["_config"].setdefault("tempdir", str(stage.folder))


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)  # LightningCLI reads the signature.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, wrapper)


def _build_logger(stage: Stage, stock: Callable[..., None], logger: Logger, /, *args: Any, **kwargs: Any) -> None:
    stock(logger, *args, **kwargs)
    loggers.divert(logger, stage)


def _save_shards(
    stage: Stage,
    stock: Callable[..., None],
    strategy: object,
    checkpoint: Any,
    filepath: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock(strategy, checkpoint, checkpoints.diverted_path(stage, filepath), *args, **kwargs)


def _remove_shards(stage: Stage, stock: Callable[..., None], strategy: object, filepath: Any) -> None:
    stock(strategy, checkpoints.diverted_path(stage, filepath))


def _fit(stage: Stage, stock: Callable[..., None], trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    if not isinstance(trainer.strategy, FaultTolerantStrategy):
        if not any(isinstance(callback, BatchSizeFinder | LearningRateFinder) for callback in callbacks_of(trainer)):
            used = type(trainer.strategy).__name__
            ours = f"FaultTolerant{used}" if used == "ModelParallelStrategy" else "FaultTolerantStrategy"
            stage.give_up(
                f"The program's first fit uses {used}, and not {ours}. Pass strategy={ours}() to the Trainer."
            )
        staging.divert(trainer, stage)
        return stock(trainer, *args, **kwargs)  # A Tuner's, which leads up to the real one.
    try:
        stock(trainer, *args, **kwargs)
    except FaultToleranceError as error:
        stage.give_up(f"fit raised {type(error).__name__}: {error}", diverged=isinstance(error, ReplicasDiverged))
    except BaseException as error:
        traceback.print_exc()
        stage.give_up(f"fit raised {error!r}. See the traceback above, and make the program run on its own first.")
    stage.give_up("fit had no step to make, which is too short. Raise max_steps or max_epochs, or do not resume.")
