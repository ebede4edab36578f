"""Hands rank zero's duties to a replica when it becomes the leader."""

from lightning.pytorch import Trainer

from lightning_ft.loop.context import Context, set_logging_rank


def pin_loggers(trainer: Trainer) -> None:
    """Runs in the supervisor before any replica starts, so that whoever leads logs to the same place."""
    for logger in trainer.loggers:
        _ = logger.version


class Leadership:
    def __init__(self, context: Context, *, continues_logs: bool) -> None:
        """`continues_logs`: the loggers' folders may hold rows of this very run, from before this replica's time."""
        self._context = context
        self._continues_logs = continues_logs
        self._leads = False
        # Not the slot: a follower in slot 0 must not pass for rank zero.
        set_logging_rank(context.slot or context.size)
        context.member.on_view = self._on_view

    def between_steps(self) -> None:
        """Runs at each step boundary."""

    def flush(self, status: str) -> None:
        """Runs when this replica leaves, or the run is stopped."""
        if self._leads:
            for logger in self._context.trainer.loggers:
                logger.finalize(status)

    def _on_view(self) -> None:
        if self._context.member.leads and not self._leads:
            self._leads = True
            set_logging_rank(0)
