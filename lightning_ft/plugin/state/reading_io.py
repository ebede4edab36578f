"""Brings the checks of `CheckpointReader` to strategies other than `FaultTolerantStrategy`."""

import functools
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from typing_extensions import override

from lightning_ft.plugin.state.reader import CheckpointReader
from lightning_ft.plugin.state.snapshot_file import checksum_in_name
from lightning_ft.snapshots import Entry


class ReadingIO(CheckpointIO):
    """Goes round the strategy's `checkpoint_io`, and leaves to that all but the loading of a snapshot."""

    reads_snapshots = True
    """Marks it in the plugin's twin too, where this class is another."""

    def __init__(self, trainer: Trainer) -> None:
        own: Any = trainer.strategy.checkpoint_io
        # A call that has raised leaves its own behind.
        self.inner: CheckpointIO = own.inner if hasattr(own, "reads_snapshots") else own
        self.reader = CheckpointReader(trainer)

    @staticmethod
    def of(trainer: Trainer) -> "ReadingIO":
        """The one that is installed, or else a new one."""
        own = trainer.strategy.checkpoint_io
        return own if hasattr(own, "reads_snapshots") else ReadingIO(trainer)  # type: ignore[return-value]

    @staticmethod
    def install(trainer: Trainer) -> None:
        trainer.strategy.checkpoint_io = ReadingIO(trainer)

    @staticmethod
    def uninstall(trainer: Trainer) -> None:
        trainer.strategy.checkpoint_io = ReadingIO.of(trainer).inner

    def __getattr__(self, name: str) -> Any:
        """For a program that uses its own `checkpoint_io` through the strategy."""
        return getattr(object.__getattribute__(self, "inner"), name)

    @override
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        stock = functools.partial(self.inner.load_checkpoint, path, *args, **kwargs)
        if checksum_in_name(str(path)) is None and Entry.at(str(path)) is None:
            return stock()
        return self.reader.load(path, self.inner, stock, kwargs.get("weights_only"))

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.inner.save_checkpoint(checkpoint, path, storage_options=storage_options)

    @override
    def remove_checkpoint(self, path: Any) -> None:
        self.inner.remove_checkpoint(path)

    @override
    def teardown(self) -> None:
        self.inner.teardown()
