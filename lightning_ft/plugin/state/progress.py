"""Brings Lightning's progress counters to a step boundary, from wherever a checkpoint was taken.

Lightning's own restart logic skips or repeats hooks, validations and samples depending on that place, so it is
switched off, and the loops go on as if they had never stopped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.loop import _Loop

from lightning_ft.engine.interfaces import Phase, Place
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.training.hooks import hooks_of


def settle_progress(trainer: Trainer) -> bool:
    """Call it after the loops' state is loaded. Returns whether the current epoch has begun."""
    fit_loop = trainer.fit_loop
    clear_restart_flags(fit_loop)
    epochs: Any = fit_loop.epoch_progress  # Lightning declares the trackers with two of their four counters.
    batches: Any = fit_loop.epoch_loop.batch_progress
    begun = max(epochs.current.started, epochs.current.processed)
    done = batches.current.processed
    ran_out = batches.is_last_batch and done == batches.current.ready
    in_epoch = begun > 0 and not ran_out and (done > 0 or begun > epochs.current.processed)
    set_epoch(trainer, begun - in_epoch, begun=in_epoch)
    for tracker in (batches.current, batches.total):
        tracker.ready = tracker.started = tracker.completed = tracker.processed
    if in_epoch:
        batches.is_last_batch = False
    if trainer.lightning_module.automatic_optimization:
        fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
    else:
        fit_loop.epoch_loop._batches_that_stepped = batches.total.processed
    return in_epoch


def set_epoch(trainer: Trainer, epoch: int, *, begun: bool) -> None:
    for tracker in (trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_progress.total):
        tracker.ready = tracker.started = epoch + begun  # type: ignore[attr-defined]
        tracker.processed = tracker.completed = epoch  # type: ignore[attr-defined]


def move_within_epoch(trainer: Trainer, position: int) -> None:
    batches = trainer.fit_loop.epoch_loop.batch_progress
    distance = position - batches.current.ready
    for tracker in (batches.current, batches.total):
        for counter in ("ready", "started", "processed", "completed"):
            setattr(tracker, counter, getattr(tracker, counter) + distance)


@contextmanager
def back_at_batch(trainer: Trainer, position: int) -> Iterator[None]:
    """While another replica's earlier batch is computed, `is_last_batch` and the counters read as they did there."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    ready, is_last = batches.current.ready, batches.is_last_batch
    move_within_epoch(trainer, position + 1)
    batches.is_last_batch = is_last and position + 1 == ready
    try:
        yield
    finally:
        move_within_epoch(trainer, ready)
        batches.is_last_batch = is_last


def validates_within_step(trainer: Trainer) -> bool:
    """Whether a validation will fall between the next step's batches, so that a stop would have to take them back."""
    every, batches = trainer.val_check_batch, trainer.fit_loop.epoch_loop.batch_progress
    if trainer.accumulate_grad_batches == 1 or not trainer.enable_validation:
        return False
    done = batches.total.ready if trainer.check_val_every_n_epoch is None else batches.current.ready
    return isinstance(every, int) and every > 0 and every - done % every < trainer.accumulate_grad_batches


def pass_the_update(trainer: Trainer, committed_step: int) -> Place:
    """Leaves out whatever has not yet run between a step's update and the next phase."""
    loop = trainer.fit_loop.epoch_loop
    batches: Any = loop.batch_progress
    schedulers = loop.scheduler_progress.total
    has_scheduled = batches.current.processed == batches.current.ready and schedulers.completed == schedulers.ready
    has_ended = batches.current.completed == batches.current.ready
    averages = any(type(each).__module__.endswith(".weight_averaging") for each in callbacks_of(trainer))
    is_exact = has_ended or (has_scheduled and not (averages or hooks_of(trainer, "on_train_batch_end")))
    updates = loop.automatic_optimization.optim_progress.optimizer.step
    if trainer.lightning_module.automatic_optimization and trainer.global_step < committed_step:
        updates.increment_completed()  # The program's own `optimizer_step` has raised after the update.
    for tracker in (batches.current, batches.total):
        tracker.processed = tracker.completed = tracker.ready
    if loop._should_check_val_fx(trainer.fit_loop._data_fetcher):  # type: ignore[arg-type]
        return Place(Phase.VALIDATION, is_exact)
    loop._batches_that_stepped += 1
    is_exact &= not any(each.reduce_on_plateau and each.interval == "step" for each in trainer.lr_scheduler_configs)
    return Place(Phase.EPOCH_END if loop.done else Phase.STEP, is_exact)


def clear_restart_flags(loop: _Loop) -> None:
    # The public `restarting = False` stays True when max_steps is set.
    loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
    if hasattr(loop, "reset_restart_stage"):
        loop.reset_restart_stage()
    for inner in vars(loop).values():
        if isinstance(inner, _Loop):
            clear_restart_flags(inner)
