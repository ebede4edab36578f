"""Hands rank zero's work to a replica when it becomes the leader."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.plugin.accessors import callbacks_of, set_logging_rank
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.failover import csv_log, loggers, pins
from lightning_ft.plugin.failover.checkpoints import CheckpointFailover, WholeFileIO
from lightning_ft.plugin.failover.progress_bar import ProgressBarFailover
from lightning_ft.plugin.failover.saved_config import guard_saved_config
from lightning_ft.supervisor.starting.files import OpenFiles


class Pins(NamedTuple):
    """Where a run logs, whoever leads."""

    run: str
    launched_at: float
    loggers: list[pins.Pin]


@contextmanager
def pinned_loggers(trainer: Trainer, *, creates: bool) -> Iterator[Pins]:
    """For the supervisor, around its replicas' lives.

    Only one of a run's supervisors `creates` folders and trackers' runs. The others stop being rank zero for
    `rank_zero_only`, as under ddp: merely pickling a WandbLogger there would start a run.
    """
    set_logging_rank(0 if creates else 1)
    try:
        yield Pins(secrets.token_hex(6), time.time(), pins.settle(trainer.loggers, creates=creates))
    finally:
        for logger in trainer.loggers:
            csv_log.unpin(logger)


class RankZeroFailover:
    """Makes this replica rank zero for loggers, checkpoints and the progress bar, from the view in which it leads."""

    def __init__(self, collectives: Collectives, files: OpenFiles, folder: Path, *, continues_logs: bool) -> None:
        """`folder` is for the marks. `continues_logs`: the logs may hold this run's rows from before this replica."""
        self._trainer = trainer = collectives.trainer
        self._collectives = collectives
        self._member = member = collectives.member
        self._files = files
        self._folder = folder
        self._continues_logs = continues_logs
        self._leads = self._resumed = False
        self._run: str | None = None
        self._first_round: int | None = None
        # Not the slot: a follower in slot 0 must not pass for rank zero.
        set_logging_rank(member.slot or member.size)
        self._loggers = [loggers.LoggerFailover(logger, lambda: collectives.alone) for logger in trainer.loggers]
        self.progress_bar = ProgressBarFailover(trainer)
        self._checkpoints = [callback for callback in callbacks_of(trainer) if isinstance(callback, ModelCheckpoint)]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeFileIO()
        member.on_view, member.before_round, member.after_round = self._on_view, self._before_round, self._after_round

    def adopt_pins(self, shared: Pins) -> None:
        """Runs once, before set-up, with the same pins in all of a run's replicas. Nobody logs until then."""
        pins.point_at(self._trainer.loggers, shared.loggers)
        self._run, self._first_round = shared.run, self._member.rounds if self._member.healed else None
        for callback in self._checkpoints:
            CheckpointFailover(callback, self._collectives, shared.launched_at).install()
        guard_saved_config(self._trainer, self._collectives, resumes=self._continues_logs)
        self._on_view()

    def flush(self, status: str) -> None:
        """Runs when this replica leaves, or the run is stopped."""
        if self._leads:
            self.progress_bar.leave()
            for logger in self._loggers:
                logger.leave(status)

    def _on_view(self) -> None:
        member, folder, run = self._member, self._folder, self._run
        if self._leads or run is None or not member.leads:
            return
        self._leads = True
        self._files.skip_to_ends()
        set_logging_rank(0)
        generation, rounds = member.view.generation, member.rounds
        first = not generation and rounds == self._first_round
        for stale in folder.glob(f".{run}.{generation - 1}.*.marks"):
            stale.unlink(missing_ok=True)
        for index, logger in enumerate(self._loggers):
            marks = folder / f".{run}.{generation}.{index}.marks"
            logger.lead(marks, rounds, self._checkpoints, fresh=first and not self._continues_logs, first=first)
        self.progress_bar.lead()

    def _before_round(self) -> None:
        self._files.flush()  # What the program has written is not to be lost with this replica.
        if self._leads:
            rounds, step = self._member.rounds, self._trainer.fit_loop.epoch_loop._batches_that_stepped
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
        trainer = self._trainer
        return trainer.ckpt_path is not None and trainer.state.fn == TrainerFn.FITTING
