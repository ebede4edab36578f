"""A progress bar for terminals that turns into plain lines in a pipe or a log file."""

import sys
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from examples.mingpt.errors import BadInput
from examples.mingpt.report import describe_validation

_WIDTH = 16  # keeps the bar shorter than the fault messages that are written over it
_ERASE_LINE = "\x1b[K"


class Progress(Callback):
    """Counts optimizer steps up to `max_steps`. It opens nothing, so whichever replica leads can draw the next one."""

    def __init__(self, every_n_steps: int = 20) -> None:
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise BadInput(f"every_n_steps={every_n_steps!r}: expected a whole number, 1 or more.")
        self.every_n_steps = every_n_steps
        self._first: tuple[int, float] | None = None  # the first step that this process saw, and when
        self._last_step = 0

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Every replica reads the metrics, since reading may start a reduction.
        loss = trainer.callback_metrics.get("train/loss")
        step, total = trainer.global_step, trainer.max_steps
        if step == self._last_step:  # gradients are still being accumulated
            return
        self._last_step = step
        rate = self._rate(step)
        if not trainer.is_global_zero or loss is None:
            return
        line = f"step {step}"
        if total > 0:
            line += f"/{total} [{'#' * (_WIDTH * step // total):-<{_WIDTH}}]"
        line += f" loss {float(loss):.3f}{rate}"
        if step % self.every_n_steps == 0 or step == total:
            _print_line(line)
        elif sys.stdout.isatty():
            print(_ERASE_LINE + line, end="\r", flush=True)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        if trainer.is_global_zero and not trainer.sanity_checking:
            _print_line(f"step {trainer.global_step}: {describe_validation(metrics)}")

    def _rate(self, step: int) -> str:
        if self._first is None:
            self._first = step, time.perf_counter()
            return ""
        first_step, first_time = self._first
        return f", {(step - first_step) / (time.perf_counter() - first_time):.1f} steps/s"


def _print_line(line: str) -> None:
    # One write, so that another replica's message cannot land in the middle.
    print(f"{_ERASE_LINE if sys.stdout.isatty() else ''}{line}\n", end="", flush=True)
