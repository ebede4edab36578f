"""Saves the last committed step from wherever a replica stood when it learnt that no view is coming."""

from lightning_ft.events import say
from lightning_ft.loop.collectives import Collectives
from lightning_ft.loop.context import Context
from lightning_ft.loop.progress import move_within_epoch, settle_progress
from lightning_ft.loop.restoring import Restorer
from lightning_ft.loop.snapshotting import Snapshots
from lightning_ft.loop.state import SECTION
from lightning_ft.loop.steps import Steps

CUT_SHORT = "cut_short"
CUT_SHORT_NOTICE = (
    "the snapshot was written while a validation or an epoch's hooks waited for a lost replica; those are not "
    "repeated, so a schedule or a callback that depends on them may differ from an uninterrupted run's"
)


def save_last_commit(
    context: Context,
    collectives: Collectives,
    steps: Steps,
    restorer: Restorer,
    snapshots: Snapshots,
    *,
    at_boundary: bool,
) -> None:
    """It deletes nothing, since the others may be training on."""
    trainer, step = context.trainer, context.vitals.step
    if trainer.global_step != step:
        say(f"step {step}: no snapshot is written, because a batch has been cut short between two optimizers' updates")
        return
    if trainer.validating:
        trainer.fit_loop.epoch_loop.val_loop._on_evaluation_model_train()
        trainer.training = True
    if steps.window:
        settle_progress(trainer)
        move_within_epoch(trainer, steps.window[0])
    snapshots.finish_writing()
    snapshots.callback.mark_saved(step)
    with collectives.replaying(), steps.with_agreed_buffers():
        checkpoint = restorer.for_file(final=False)
        checkpoint[SECTION][CUT_SHORT] = not (at_boundary or steps.window)
        path = snapshots.callback.write(checkpoint, step, prune=False)
    context.event("snapshot", step=step, path=str(path), out_of_quorum=True)
