"""Hands rank zero's work to a replica when it becomes the leader."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.plugin.accessors import callbacks_of, set_logging_rank
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.failover import csv_log, loggers, pins
from lightning_ft.plugin.failover.background import BackgroundCheckpoints, layers_of
from lightning_ft.plugin.failover.checkpoints import CheckpointFailover, write_whole_files
from lightning_ft.plugin.failover.console import guard_console
from lightning_ft.plugin.failover.event_files import guard_event_files
from lightning_ft.plugin.failover.outages import Outages
from lightning_ft.plugin.failover.progress_bar import ProgressBarFailover
from lightning_ft.plugin.failover.saved_config import guard_saved_config
from lightning_ft.supervisor.starting.files import OpenFiles

_OPEN_FILES = "a file that the program has opened"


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
    except BaseException:
        for logger in trainer.loggers:
            loggers.guard_last_call(logger)
        raise
    finally:
        for logger in trainer.loggers:
            csv_log.unpin(logger)


class RankZeroFailover:
    """Makes this replica rank zero for loggers, checkpoints and the progress bar, from the view in which it leads."""

    def __init__(self, collectives: Collectives, files: OpenFiles, log: ReplicaLog, *, continues_logs: bool) -> None:
        """`continues_logs`: the logs may hold this run's rows from before this replica."""
        self._trainer = trainer = collectives.trainer
        self._collectives = collectives
        self._member = member = collectives.member
        self._files = files
        self._events = log.events
        self._continues_logs = continues_logs
        self._leads = self._resumed = False
        self._run: str | None = None
        self._first_round: int | None = None
        # Not the slot: a follower in slot 0 must not pass for rank zero.
        set_logging_rank(member.slot or member.size)
        self._outages = outages = Outages(log)
        guard_console(outages)
        guard_event_files(outages)
        self._loggers = [loggers.LoggerFailover(each, outages, lambda: collectives.alone) for each in trainer.loggers]
        self._progress_bar = ProgressBarFailover(trainer)
        self._checkpoints = [callback for callback in callbacks_of(trainer) if isinstance(callback, ModelCheckpoint)]
        write_whole_files(trainer.strategy)
        plugin = trainer.strategy.checkpoint_io
        is_asynchronous = any(isinstance(layer, AsyncCheckpointIO) for layer in layers_of(plugin))
        self.background = BackgroundCheckpoints(collectives, log, plugin) if is_asynchronous else None
        member.on_view, member.before_round, member.after_round = self._on_view, self._before_round, self._after_round

    def adopt_pins(self, shared: Pins) -> None:
        """Runs once, before set-up, with the same pins in all of a run's replicas. Nobody logs until then."""
        pins.point_at(self._trainer.loggers, shared.loggers)
        self._run, self._first_round = shared.run, self._member.rounds if self._member.healed else None
        for callback in self._checkpoints:
            CheckpointFailover(callback, self._collectives, self.background, shared.launched_at).install()
        if background := self.background:
            other_flags = self._member.own_flags
            self._member.own_flags = lambda: other_flags() | background.flags()
        guard_saved_config(self._trainer, self._collectives, resumes=self._continues_logs)
        self._on_view()

    def between_steps(self) -> None:
        self._progress_bar.between_steps()
        if self.background:
            self.background.check()

    def flush(self, status: str, *, together: bool) -> None:
        """Runs when this replica leaves, or when all stop `together`."""
        if self.background and together:
            self.background.finish_together()
        elif self.background:
            self.background.wait()  # If that fails, the next writer tries again.
        if self._leads:
            self._progress_bar.leave()
            for logger in self._loggers:
                logger.leave(status)

    def flush_files(self) -> None:
        """Runs when this replica's work is over, for whatever reason."""
        if self.background:
            self.background.wait()
            if self._leads and self._trainer.state.finished:
                self.background.report_missing(self._promised_checkpoints())
        self._files.flush_all()
        self._events.catch_up()

    def _promised_checkpoints(self) -> list[str]:
        groups = ((*each.best_k_models, each.best_model_path, each.last_model_path) for each in self._checkpoints)
        return [path for paths in groups for path in paths if path]

    def _on_view(self) -> None:
        member, folder, run = self._member, self._events.path.parent, self._run
        if self.background:
            self.background.take_over()
        if self._leads or run is None or not member.leads:
            return
        self._leads = True
        self._files.skip_to_ends()
        set_logging_rank(0)
        generation, rounds = member.view.generation, member.rounds
        first = not generation and rounds == self._first_round
        for stale in folder.glob(f".{run}.{generation - 1}.*.marks"):
            with suppress(OSError):
                stale.unlink()
        for index, logger in enumerate(self._loggers):
            marks = folder / f".{run}.{generation}.{index}.marks"
            logger.lead(marks, rounds, self._checkpoints, fresh=first and not self._continues_logs, first=first)
        self._progress_bar.lead()

    def _before_round(self) -> None:
        if self.background:
            self.background.before_round()
        # What the program has written is not to be lost with this replica.
        if error := self._files.flush():
            self._outages.failed(_OPEN_FILES, "flush", error)
        else:
            self._outages.worked(_OPEN_FILES, "flush")
        self._events.catch_up()
        if self._leads:
            rounds, step = self._member.rounds, self._trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in self._loggers:
                if self._resumes() and not self._resumed:
                    logger.expect_repeats()
                logger.before_round(rounds, step)

    def _after_round(self) -> None:
        self._resumed = self._resumes()
        if self.background:
            self.background.after_round()
        for logger in self._loggers:
            logger.after_round()

    def _resumes(self) -> bool:
        """Known only once Lightning has looked for the checkpoint, which it does after the first rounds."""
        trainer = self._trainer
        return trainer.ckpt_path is not None and trainer.state.fn == TrainerFn.FITTING
