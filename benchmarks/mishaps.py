"""The program of the accidents' soak, and the switches in shared memory that make it go wrong."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from benchmarks.soak_programs import Program
from examples.mingpt.report import weights_sha256
from lightning_ft import FaultTolerantStrategy, Snapshot, latest_snapshot
from lightning_ft.snapshots.local import LocalStore

REPLICAS = 4
HOOKS = ("on_before_backward", "on_validation_batch_end", "on_train_epoch_end")
"""Where a bug may be. From these, a resume is exact for any program."""


class Board(ctypes.Structure):
    """The soak's switches, and what the replicas report."""

    bug_in: int
    """1 + an index of `HOOKS`, or 0."""
    leaders_raise: int
    leaders_die: int
    full_log_disk: int
    full_checkpoint_disk: int
    failing_snapshots: int
    """How many writes are still to fail."""
    poisoned_slot: int
    """1 + the slot, or 0."""
    refused_rows: int
    step: int
    """The furthest that a replica has reached."""
    redone_from: int
    """The earliest step that has been computed again since the soak last looked, or -1."""
    validations: int
    whole_steps: int
    """Counts those with every replica."""


Board._fields_ = tuple((name, ctypes.c_int64) for name in Board.__annotations__)
BOARD: Board = multiprocessing.RawValue(Board)


def train(make: Callable[[], Program], folder: Path, max_steps: int) -> None:
    """The same command, however often it is run."""
    signal.alarm(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _let_snapshots_fail()
    seed_everything(0, verbose=False)
    model, data = make()
    checkpoints = ModelCheckpoint(folder / "checkpoints", save_on_train_epoch_end=False)
    trainer = Trainer(
        accelerator="cpu",
        devices=REPLICAS,
        strategy=FaultTolerantStrategy(max_respawns=3),
        callbacks=[Snapshot(folder / "snapshots", every_n_steps=40), _Saboteur(), checkpoints],
        plugins=[_CheckpointDisk()],
        logger=_LogDisk(folder, version=0),
        log_every_n_steps=1,
        default_root_dir=folder,
        max_steps=max_steps,
        max_epochs=-1,
        limit_train_batches=30,
        gradient_clip_val=1.0,
        val_check_interval=12,
        check_val_every_n_epoch=None,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule=data, ckpt_path=latest_snapshot(folder / "snapshots"))
    (folder / "hash").write_text(weights_sha256(model))


def _meet_a_full_disk() -> None:
    Path("/dev/full").write_text(".")


def _let_snapshots_fail() -> None:
    publish = LocalStore.publish

    def flaky(*args: Any) -> str:
        if BOARD.failing_snapshots:
            BOARD.failing_snapshots -= 1
            _meet_a_full_disk()
        return publish(*args)

    LocalStore.publish = flaky  # type: ignore[method-assign,assignment]


class _LogDisk(CSVLogger):
    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        if BOARD.full_log_disk:
            BOARD.refused_rows += 1
            _meet_a_full_disk()
        super().log_metrics(*args, **kwargs)


class _CheckpointDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if BOARD.full_checkpoint_disk:
            _meet_a_full_disk()
        super().save_checkpoint(*args, **kwargs)


class _Saboteur(Callback):
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        slot = trainer.global_rank
        weight = next(weight for weight in module.parameters() if weight.requires_grad)
        weight.register_hook(lambda gradient: gradient * torch.nan if BOARD.poisoned_slot == slot + 1 else gradient)

    def on_before_backward(self, trainer: Trainer, *_: object) -> None:
        member, step = trainer.strategy._replica.member, trainer.global_step  # type: ignore[attr-defined]
        if step < BOARD.step and BOARD.redone_from < 0:
            BOARD.redone_from = step
        BOARD.whole_steps += member.leads and len(member.live) == REPLICAS
        self._reach(trainer, "on_before_backward")
        if member.leads and BOARD.leaders_raise:
            raise MemoryError
        if member.leads and 0 < BOARD.leaders_die <= step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_validation_batch_end(self, trainer: Trainer, *_: object) -> None:
        BOARD.validations += not trainer.sanity_checking
        if not trainer.sanity_checking:
            self._reach(trainer, "on_validation_batch_end")

    def on_train_epoch_end(self, trainer: Trainer, *_: object) -> None:
        self._reach(trainer, "on_train_epoch_end")

    @staticmethod
    def _reach(trainer: Trainer, hook: str) -> None:
        BOARD.step = max(BOARD.step, trainer.global_step)
        if BOARD.bug_in == 1 + HOOKS.index(hook):
            raise ZeroDivisionError("a bug")
