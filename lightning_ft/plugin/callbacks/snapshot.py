"""When snapshots are taken and by whom, and how a restarted program finds the newest."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerStatus
from typing_extensions import override

from lightning_ft.engine.finite import FiniteWeights
from lightning_ft.errors import ConfigurationError, FaultToleranceError, SnapshotError
from lightning_ft.events import say
from lightning_ft.plugin.state.reading_io import ReadingIO
from lightning_ft.snapshots import SnapshotFolder, answers
from lightning_ft.snapshots.holders import job_known_by
from lightning_ft.snapshots.keeper import LeaseKeeper
from lightning_ft.snapshots.last_write import describe_loss, insist
from lightning_ft.snapshots.schedule import SnapshotSchedule

T = TypeVar("T")

_SHARDED = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")
"""By name, which is the same in both of Lightning's packages."""

_LEASES: weakref.WeakKeyDictionary[Trainer, dict[int, weakref.finalize]] = weakref.WeakKeyDictionary()
"""What gives each up, by the callback's id. Not in the callback, which may be pickled."""


def latest_snapshot(dirpath: str | os.PathLike[str], *, broadcast: bool = False) -> str | None:
    """Returns the path of the newest whole snapshot in `dirpath`, or `None`: a value for `fit(ckpt_path=...)`.

    It involves no other process, so one rank alone may call it. With `broadcast=True` and a default process group,
    every rank must call it: rank 0 looks, and all get its answer or its error.
    """

    def look() -> str | None:
        return answers.latest_in(SnapshotFolder(dirpath))

    if broadcast and dist.is_available() and dist.is_initialized():
        return _on_rank_zero(look, dist.get_rank() == 0, _broadcast_in_default_group)
    return look()


class Snapshot(SnapshotSchedule, Callback):
    """Writes Lightning checkpoints that are whole or absent, from one process, and at the end of training.

    Args:
        dirpath: A local or mounted folder, or an `s3://`, `gs://` or `abfs://` URL, with no other run's snapshots.
            While `fit` runs, another job that is given the same folder is refused.
        every_n_steps: Save at each multiple of this many optimizer steps.
        train_time_interval: Save after the first optimizer step that ends this long after the last snapshot; seconds
            or a `timedelta`. 10 minutes if `every_n_steps` is not given either.
        keep: How many steps' snapshots to keep.

    A strategy that sets `schedules_snapshots` silences the hooks, and follows the schedule itself.
    """

    _step_before_batch = 0
    _finite = FiniteWeights()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        sharded = any(base.__name__ in _SHARDED for base in type(trainer.strategy).__mro__)
        if sharded and stage == "fit" and _hooks_are_on(trainer):
            raise ConfigurationError(
                f"Snapshot writes one file from one process, which may not hold the whole model under "
                f"{type(trainer.strategy).__name__}. Use ModelCheckpoint, or FaultTolerantModelParallelStrategy."
            )
        if _hooks_are_on(trainer) and not sharded:
            ReadingIO.install(trainer)
        if stage == "fit" and _hooks_are_on(trainer):
            _on_rank_zero(lambda: self._take_lease(trainer), trainer.is_global_zero, trainer.strategy.broadcast)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        ReadingIO.uninstall(trainer)
        _give_up_leases(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _give_up_leases(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not `on_fit_start`: Lightning restores `global_step` after that.
        if not _hooks_are_on(trainer):
            return

        def begin() -> dict[str, Any]:
            self.begin(trainer.global_step)
            return self.state_dict()

        self.load_state_dict(_on_rank_zero(begin, trainer.is_global_zero, trainer.strategy.broadcast))
        ReadingIO.of(trainer).reader.note_classes()
        self._finite = FiniteWeights(pl_module)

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
            self._save(trainer, is_last=False)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _hooks_are_on(trainer):
            self._save(trainer, is_last=True)

    def _take_lease(self, trainer: Trainer) -> None:
        # A subclass, or an error in another callback's hook, may have kept an earlier fit from giving its lease up.
        for other in [other for other in _LEASES if other.state.status != TrainerStatus.RUNNING]:
            _give_up_leases(other)
        leases, keeper = _LEASES.setdefault(trainer, {}), LeaseKeeper(self.folder, job_known_by([]))
        if id(self) in leases:
            leases[id(self)]()
        leases[id(self)] = weakref.finalize(trainer, keeper.close)
        keeper.take()
        if update := answers.update_for(self.folder):
            raise SnapshotError(
                f"Another job was using {self.folder.path} when latest_snapshot looked, and has since written "
                f"{update.newest}. That job has ended. Run the same command again, to resume from there."
            )

    def _save(self, trainer: Trainer, *, is_last: bool) -> None:
        step = trainer.global_step
        self.mark_saved(step)
        checkpoint = _dump_checkpoint(trainer)

        def write() -> None:
            if checkpoint is None:
                raise SnapshotError(
                    f"{type(trainer.strategy).__name__} does not save through its checkpoint_io, so Snapshot cannot "
                    "get at the checkpoint. Use ModelCheckpoint."
                )
            if name := self._finite.look(trainer.lightning_module):
                loss = describe_loss(self.folder, step, f"the weights are not finite ({name})")
                if is_last:
                    raise SnapshotError(loss)
                return say(loss)
            ReadingIO.of(trainer).reader.review(checkpoint)
            try:
                insist(lambda: self.write(checkpoint, step))  # Any failure ends the run.
            except SnapshotError as error:
                raise SnapshotError(describe_loss(self.folder, step, error)) from error.__cause__

        _on_rank_zero(write, trainer.is_global_zero, trainer.strategy.broadcast)
        # Or else a write that outlasts the interval would be followed by another after every step.
        self._clock_started = self._now()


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


def _give_up_leases(trainer: Trainer) -> None:
    for give_up in _LEASES.pop(trainer, {}).values():
        give_up()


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
