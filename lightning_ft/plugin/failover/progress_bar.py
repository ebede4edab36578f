"""Shows the progress bar of a replica that was a follower when Lightning set the bar up, and so disabled it."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.trainer.states import TrainerFn

_EVALUATIONS = {
    TrainerFn.VALIDATING: ("on_validation_start", "_val_progress_bar"),
    TrainerFn.TESTING: ("on_test_start", "_test_progress_bar"),
    TrainerFn.PREDICTING: ("on_predict_start", "_predict_progress_bar"),
}


class ProgressBarFailover:
    """Runs the hooks that the bar has missed, once this replica leads."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        bar = trainer.progress_bar_callback
        self._bar = bar if getattr(bar, "is_enabled", True) else None
        self._due = False

    def lead(self) -> None:
        trainer, bar = self._trainer, self._bar
        if bar is None or getattr(bar, "_trainer", None) is None or trainer.state.finished:
            return
        if trainer.state.fn not in _EVALUATIONS:
            # Only between steps is it certain which of the bar's hooks have run.
            self._due = True
            return
        start_hook, attribute = _EVALUATIONS[trainer.state.fn]
        bar.enable()
        bar.reset_dataloader_idx_tracker()
        if not isinstance(bar, TQDMProgressBar) or getattr(bar, attribute) is not None:
            getattr(bar, start_hook)(trainer, trainer.lightning_module)

    def between_steps(self) -> None:
        trainer, bar = self._trainer, self._bar
        if bar is None or not self._due:
            return
        self._due = False
        bar.enable()
        # With `leave`, TQDM's epoch hook makes the bar, and a second would stay on the screen.
        if not (isinstance(bar, TQDMProgressBar) and getattr(bar, "_leave", False)):
            bar.on_train_start(trainer, trainer.lightning_module)
        bar.on_train_epoch_start(trainer, trainer.lightning_module)
        if isinstance(bar, TQDMProgressBar):
            # The rate counts from `initial`.
            done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
            bar.train_progress_bar.initial = bar.train_progress_bar.n = done

    def leave(self) -> None:
        """Rich hides the terminal's cursor until its bar is torn down."""
        if self._bar is not None and self._trainer.state.fn is not None:
            self._bar.teardown(self._trainer, self._trainer.lightning_module, self._trainer.state.fn)
