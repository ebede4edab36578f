"""Hands rank zero's work to a replica when it becomes the leader."""

import secrets
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.context import Context, set_logging_rank
from lightning_ft.plugin.failover import loggers, pins
from lightning_ft.plugin.failover.checkpoints import CheckpointFailover, WholeFileIO
from lightning_ft.plugin.failover.progress_bar import ProgressBarFailover
from lightning_ft.plugin.failover.saved_config import guard_saved_config

Pins = dict[str, Any]

_PINS = "_lightning_ft_pins"


def pin_loggers(trainer: Trainer, *, creates: bool = True) -> None:
    """Runs in the supervisor before any replica starts, so that whoever leads logs to the same place.

    Only one of a run's supervisors `creates` folders and trackers' runs. The others stop being rank zero for
    `rank_zero_only`, as under ddp: merely pickling a WandbLogger there would start a run.
    """
    set_logging_rank(0 if creates else 1)
    vars(trainer)[_PINS] = {
        "run": secrets.token_hex(6),
        "launched_at_ns": time.time_ns(),
        "loggers": pins.settle(trainer.loggers, creates=creates),
    }


def logger_pins(trainer: Trainer) -> Pins:
    """Plain data: the pins that this process has adopted, or else those of its supervisor."""
    return vars(trainer)[_PINS]


def take_back_loggers(trainer: Trainer, shared: Pins) -> None:
    """Runs in each supervisor after the run, with the pins that its replicas went by."""
    vars(trainer)[_PINS] = shared
    pins.take_back(trainer.loggers, shared["loggers"])


class RankZeroFailover:
    def __init__(self, context: Context, *, continues_logs: bool) -> None:
        """`continues_logs`: the loggers' folders may hold rows of this very run, from before this replica's time."""
        trainer, member = context.trainer, context.member
        self._context = context
        self._continues_logs = continues_logs
        self._leads = self._resumed = self._pinned = False
        self._first_round: int | None = None
        # Not the slot: a follower in slot 0 must not pass for rank zero.
        set_logging_rank(context.slot or context.size)
        self._loggers = [
            loggers.LoggerFailover(logger, lambda: self._collectives().alone) for logger in trainer.loggers
        ]
        self._progress_bar = ProgressBarFailover(trainer)
        self._checkpoints = [callback for callback in context.callbacks if isinstance(callback, ModelCheckpoint)]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeFileIO()
        member.on_view, member.before_round, member.after_round = self._on_view, self._before_round, self._after_round

    def adopt_pins(self, shared: Pins) -> None:
        """Runs once, before set-up, with the same pins in all of a run's replicas. Nobody logs until then."""
        trainer, member = self._context.trainer, self._context.member
        vars(trainer)[_PINS] = shared
        pins.point_at(trainer.loggers, shared["loggers"])
        self._pinned, self._first_round = True, member.rounds if member.healed else None
        for callback in self._checkpoints:
            CheckpointFailover(callback, self._collectives, shared["launched_at_ns"] / 1e9).install()
        guard_saved_config(trainer, self._collectives, resumes=self._continues_logs)
        self._on_view()

    def between_steps(self) -> None:
        """Runs at each step boundary."""
        self._progress_bar.between_steps()

    def flush(self, status: str) -> None:
        """Runs when this replica leaves, or the run is stopped."""
        if self._leads:
            self._progress_bar.leave()
            for logger in self._loggers:
                logger.leave(status)

    def _on_view(self) -> None:
        context, member = self._context, self._context.member
        if self._leads or not self._pinned or not member.leads:
            return
        self._leads = True
        set_logging_rank(0)
        generation, rounds = member.view.generation, member.rounds
        first = not generation and rounds == self._first_round
        folder, run = Path(context.events.path).parent, logger_pins(context.trainer)["run"]
        for stale in folder.glob(f".{run}.{generation - 1}.*.marks"):
            stale.unlink(missing_ok=True)
        for index, logger in enumerate(self._loggers):
            marks = folder / f".{run}.{generation}.{index}.marks"
            logger.take_over(marks, rounds, self._checkpoints, fresh=first and not self._continues_logs, first=first)
        self._progress_bar.take_over()

    def _before_round(self) -> None:
        if self._leads:
            rounds, step = self._context.member.rounds, self._context.trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in self._loggers:
                if self._resumes() and not self._resumed:
                    logger.expect_repeats()
                logger.before_round(rounds, step)

    def _after_round(self) -> None:
        self._resumed = self._resumes()
        for logger in self._loggers:
            logger.after_round()

    def _resumes(self) -> bool:
        """Known only once Lightning has looked for the checkpoint, which it does after the first rounds."""
        trainer = self._context.trainer
        return trainer.ckpt_path is not None and trainer.state.fn == TrainerFn.FITTING

    def _collectives(self) -> Collectives:
        """The replica is still being made when this object is."""
        return vars(self._context.trainer.strategy)["_replica"].collectives
