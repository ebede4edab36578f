"""When snapshots are taken and by whom, and how a restarted program finds the newest."""

import os
import secrets
import time
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from typing_extensions import override

from lightning_ft.durations import Duration, to_seconds
from lightning_ft.errors import ConfigurationError, FaultToleranceError, SnapshotError
from lightning_ft.snapshots import SnapshotFolder
from lightning_ft.snapshots.format import MAX_DIGITS, RUN_PATTERN

T = TypeVar("T")

_DEFAULT_INTERVAL_S = 600.0

_Count = Annotated[int, msgspec.Meta(ge=0, lt=10**MAX_DIGITS)]


class _State(msgspec.Struct):
    run: Annotated[str, msgspec.Meta(pattern=rf"\A{RUN_PATTERN}\Z")] | None
    generation: _Count
    last_step: _Count
    revision: _Count = 0


def latest_snapshot(dirpath: str | os.PathLike[str], *, broadcast: bool = False) -> str | None:
    """Returns the path of the newest whole snapshot in `dirpath`, or `None`: a value for `fit(ckpt_path=...)`.

    It involves no other process, so one rank alone may call it. With `broadcast=True` and a default process group,
    every rank must call it: rank 0 looks, and all get its answer or its error.
    """

    def look() -> str | None:
        entry = SnapshotFolder(dirpath).latest()
        return None if entry is None else str(entry.path)

    if broadcast and dist.is_available() and dist.is_initialized():
        return _on_rank_zero(look, dist.get_rank() == 0, _broadcast_in_default_group)
    return look()


class Snapshot(Callback):
    """Writes Lightning checkpoints that are whole or absent, from one process, and at the end of training.

    Args:
        dirpath: A local or mounted folder, or `s3://bucket/folder`, that holds no other run's snapshots.
        every_n_steps: Save at each multiple of this many optimizer steps.
        train_time_interval: Save after the first optimizer step that ends this long after the last snapshot; seconds
            or a `timedelta`. 10 minutes if `every_n_steps` is not given either.
        keep: How many steps' snapshots to keep.

    A strategy that sets `schedules_snapshots` silences the hooks, and calls `begin`, `due_by_step`, `due_by_time`,
    `mark_saved` and `write` itself. None of those involves another process.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        *,
        every_n_steps: int | None = None,
        train_time_interval: Duration | None = None,
        keep: int = 3,
    ) -> None:
        if every_n_steps is None and train_time_interval is None:
            train_time_interval = _DEFAULT_INTERVAL_S
        self.folder = SnapshotFolder(dirpath)
        self.every_n_steps = None if every_n_steps is None else _positive_int("every_n_steps", every_n_steps)
        self.interval_s = (
            None if train_time_interval is None else to_seconds("train_time_interval", train_time_interval)
        )
        self.keep = _positive_int("keep", keep)

        self.run: str | None = None
        self.generation = 0
        self.last_step = 0
        self._revision = 0
        self._clock_started: float | None = None
        self._step_before_batch = 0

    @property
    @override
    def state_key(self) -> str:
        # Without the arguments, so that a run stays the same run when its folder moves or its schedule changes.
        return "lightning_ft.Snapshot"

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"run": self.run, "generation": self.generation, "last_step": self.last_step, "revision": self._revision}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            state = msgspec.convert(state_dict, _State)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise SnapshotError(
                f"The checkpoint's record of the Snapshot callback is damaged: {error}. Resume from another snapshot."
            ) from error
        self.run, self.generation, self.last_step, self._revision = msgspec.structs.astuple(state)
        self._clock_started = time.monotonic()

    def begin(self, step: int) -> None:
        """Opens a new generation in the folder. Call it on the writer, once any checkpoint has been loaded."""
        # Back at step 0 after saving later ones: the object is being reused for a fresh run.
        run = None if step == 0 < self.last_step else self.run
        self._refuse_another_runs_folder(run)
        self.folder.probe()
        self.run = run or secrets.token_hex(4)  # not `random`, which the user has seeded
        self.generation = max(self.generation, self.folder.highest_generation()) + 1
        self.last_step = step
        self._revision = 0
        self._clock_started = time.monotonic()

    def due_by_step(self, step: int) -> bool:
        # "Has passed a multiple", since with several optimizers the step can jump over one.
        return self.every_n_steps is not None and step // self.every_n_steps > self.last_step // self.every_n_steps

    def due_by_time(self) -> bool:
        if self.interval_s is None or self._clock_started is None:
            return False
        return time.monotonic() - self._clock_started >= self.interval_s

    def mark_saved(self, step: int) -> None:
        """Call it on every replica before the checkpoint is dumped, so that the checkpoint records it."""
        self._revision = self._revision + 1 if step == self.last_step else 0
        self.last_step = step
        self._clock_started = time.monotonic()

    def write(self, checkpoint: dict[str, Any], step: int, prune: bool = True) -> Path | str:
        """Returns when the file is durable. One background thread may call it.

        With `prune=False` it deletes nothing, and any number of replicas may write the same step at once.
        """
        # Training may have moved on since the dump, so what the checkpoint says of itself comes first.
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state is None or (state["run"], state["last_step"]) != (self.run, step):
            state = self.state_dict()
        if state["run"] is None:
            raise SnapshotError("Cannot write a snapshot before the run has begun.")
        return self.folder.write(
            checkpoint,
            run=state["run"],
            generation=state["generation"],
            step=step,
            revision=state.get("revision", 0),
            keep=self.keep if prune else None,
        )

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        sharded = isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy)
        if sharded and stage == "fit" and _hooks_are_on(trainer):
            raise ConfigurationError(
                f"Snapshot writes one file from one process, which may not hold the whole model under "
                f"{type(trainer.strategy).__name__}. Use ModelCheckpoint."
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not `on_fit_start`: Lightning restores `global_step` after that.
        if not _hooks_are_on(trainer):
            return

        def begin() -> dict[str, Any]:
            self.begin(trainer.global_step)
            return self.state_dict()

        self.load_state_dict(_on_rank_zero(begin, trainer.is_global_zero, trainer.strategy.broadcast))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if _hooks_are_on(trainer):
            self._step_before_batch = trainer.global_step

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Inside an accumulation window, a checkpoint would count batches whose gradients it does not hold.
        if not _hooks_are_on(trainer) or trainer.global_step == self._step_before_batch:
            return
        if self.due_by_step(trainer.global_step) or (
            self.interval_s is not None and trainer.strategy.broadcast(self.due_by_time())
        ):
            self._save(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _hooks_are_on(trainer):
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        step = trainer.global_step
        self.mark_saved(step)
        checkpoint = _dump_checkpoint(trainer)

        def write() -> None:
            if checkpoint is None:
                raise SnapshotError(
                    f"{type(trainer.strategy).__name__} does not save through its checkpoint_io, so Snapshot cannot "
                    "get at the checkpoint. Use ModelCheckpoint."
                )
            self.write(checkpoint, step)

        _on_rank_zero(write, trainer.is_global_zero, trainer.strategy.broadcast)
        # Or else a write that outlasts the interval would be followed by another after every step.
        self._clock_started = time.monotonic()

    def _refuse_another_runs_folder(self, run: str | None) -> None:
        other = self.folder.latest_of_another_run(run)
        if other is None:
            return
        this = "is a fresh run" if run is None else f"is run {run}"
        raise SnapshotError(
            f"{self.folder.path} holds snapshots of run {other.run} (up to step {other.step}), and this {this}. "
            f"To resume, pass ckpt_path=latest_snapshot({str(self.folder.path)!r}) to fit. "
            "Otherwise choose another folder, or move those files away."
        )


class _CapturingIO(TorchCheckpointIO):
    checkpoint: dict[str, Any] | None = None

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.checkpoint = checkpoint


def _dump_checkpoint(trainer: Trainer) -> dict[str, Any] | None:
    """Gets the checkpoint on rank 0 by Lightning's public API alone. Every rank must call it."""
    original, capture = trainer.strategy.checkpoint_io, _CapturingIO()
    trainer.strategy.checkpoint_io = capture
    try:
        trainer.save_checkpoint("unused", weights_only=False)
    finally:
        trainer.strategy.checkpoint_io = original
    return capture.checkpoint


def _hooks_are_on(trainer: Trainer) -> bool:
    # The real run must not resume from a `fast_dev_run`.
    return not getattr(trainer.strategy, "schedules_snapshots", False) and not getattr(trainer, "fast_dev_run", False)


def _on_rank_zero(action: Callable[[], T], is_rank_zero: bool, broadcast: Callable[[Any], Any]) -> T:
    """Runs the action on rank 0. Every rank gets its result or its error, so that none is left waiting."""
    if not is_rank_zero:
        result, failure = broadcast(None)
        if failure is not None:
            raise failure
        return result
    try:
        result = action()
    except Exception as error:
        # Ours are sure to pickle; others may not.
        broadcast((None, error if isinstance(error, FaultToleranceError) else SnapshotError(f"On rank 0: {error!r}")))
        raise
    broadcast((result, None))
    return result


def _broadcast_in_default_group(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def _positive_int(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ConfigurationError(f"{name}={value!r}: expected a whole number, 1 or more.")
    return int(value)
