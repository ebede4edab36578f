"""Saves the last committed step from wherever a replica stood when it learnt that no view is coming."""

from lightning.pytorch import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ft.engine.snapshotting import Snapshots
from lightning_ft.engine.step import Steps
from lightning_ft.events import say
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.context import Context
from lightning_ft.plugin.state.checkpoint import SECTION
from lightning_ft.plugin.state.progress import move_within_epoch, settle_progress
from lightning_ft.plugin.state.restoring import Restorer
from lightning_ft.plugin.state.start_edits import Edits

CUT_SHORT = "cut_short"
CUT_SHORT_NOTICE = (
    "the snapshot was written while replicas waited for a lost one. A waiting step's batch hooks run again, and a "
    "waiting validation or epoch's hook does not, so what depends on those may differ from an uninterrupted run's"
)


def save_last_commit(
    context: Context,
    collectives: Collectives,
    steps: Steps,
    restorer: Restorer,
    snapshots: Snapshots,
    *,
    start_edits: Edits,
    at_boundary: bool,
) -> bool:
    """Returns whether it could. It deletes nothing, since the others may be training on."""
    trainer, step = context.trainer, context.vitals.step
    if trainer.global_step != step:
        say(f"step {step}: no snapshot is written, because the replicas stand in the middle of an update")
        return False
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
        is_exact = at_boundary or (bool(steps.window) and not _has_batch_hooks(context))
        checkpoint[SECTION].update({CUT_SHORT: not is_exact, "start_edits": start_edits})
        path = snapshots.callback.write(checkpoint, step, prune=False)
    context.event("snapshot", step=step, path=str(path), out_of_quorum=True)
    return True


def _has_batch_hooks(context: Context) -> bool:
    return any(
        is_overridden(hook, context.module) or any(is_overridden(hook, c, Callback) for c in context.user_callbacks)
        for hook in ("on_train_batch_start", "on_train_batch_end")
    )
