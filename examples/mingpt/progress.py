"""Sets up Lightning's progress bar for a run whose faults are printed beside it."""

import sys
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from typing_extensions import override

from examples.mingpt.errors import BadInput


class Progress(Callback):
    """Gives a trainer Lightning's bar, unless it has one.

    It is no bar itself, since configs name it beside `enable_progress_bar: false`, and Lightning would refuse that.
    """

    def __init__(self, every_n_steps: int = 20) -> None:
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise BadInput(f"every_n_steps={every_n_steps!r}: expected a whole number, 1 or more.")
        self.every_n_steps = every_n_steps

    def add_to(self, trainer: Any) -> None:
        """Call this before `fit`: only a bar that is there by then passes to a new leader."""
        if trainer.progress_bar_callback is None:
            trainer.callbacks.append(_Bar(refresh_rate=1 if sys.stdout.isatty() else self.every_n_steps))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.add_to(trainer)


class _Bar(TQDMProgressBar):
    # In a file nothing erases the bar, and a fault's line would be joined to its end.
    BAR_FORMAT = TQDMProgressBar.BAR_FORMAT + ("" if sys.stdout.isatty() else "\n")

    @property
    @override
    def total_train_batches(self) -> int | float:
        """Lightning's total leaves out the batches before a resume or a new leader, and its count does not."""
        trainer, batches = self.trainer, self.trainer.num_training_batches
        left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        return min(batches, done % batches + left) if left > 0 else batches

    @override
    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)  # a second bar moves the cursor, even in a file

    @override
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        losses = {name: float(value) for name, value in trainer.callback_metrics.items() if name.endswith("/loss")}
        return losses | trainer.progress_bar_metrics
