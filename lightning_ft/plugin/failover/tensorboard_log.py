"""TensorBoardLogger's folder, to which each leader adds an event file of its own."""

import importlib
import os
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from lightning.fabric.loggers.tensorboard import _TENSORBOARD_AVAILABLE
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_ft.plugin.failover.continuation import Overlap, Row, Verdict, tells_rows_apart
from lightning_ft.plugin.failover.event_files import RECORD_FOOTER_SIZE, RECORD_HEADER
from lightning_ft.plugin.patches import Patch


def pin(logger: TensorBoardLogger) -> None:
    # Imported once here, and not by each new leader while the others wait.
    importlib.import_module("torch.utils.tensorboard" if _TENSORBOARD_AVAILABLE else "tensorboardX")
    if logger._experiment is not None:
        # A forked replica would wait for a writing thread that it lacks. The writer reopens when it is next used.
        logger._experiment.close()


class TensorBoardLog:
    """A position is a time of day, which each event carries. A row is one scalar."""

    def __init__(self, logger: TensorBoardLogger) -> None:
        self._logger = logger
        self._overlap = Overlap()

    def open(self, *, fresh: bool) -> None:
        logger, writer = self._logger, self._logger.experiment
        add_scalar = writer.add_scalar

        def add_unless_written(tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any) -> None:
            if self._overlap:
                row = _describe(int(global_step or 0), tag, float(scalar_value))
                if self._overlap.judge(row) is Verdict.WRITTEN:
                    return
            add_scalar(tag, scalar_value, global_step, *args, **kwargs)

        Patch.ADD_SCALAR.replace(add_unless_written, on=writer)
        # A leader that was killed while writing it left it empty, and Lightning writes it only if it is absent.
        hparams = os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE)
        if logger._fs.isfile(hparams) and not logger._fs.size(hparams):
            logger._fs.rm_file(hparams)

    def rows_after(self, position: float) -> Iterator[Row]:
        protocol = "tensorboard.compat.proto" if _TENSORBOARD_AVAILABLE else "tensorboardX.proto"
        parse, files = importlib.import_module(f"{protocol}.event_pb2").Event.FromString, self._logger._fs
        folder = self._logger.log_dir
        for path in files.ls(folder, detail=False) if files.isdir(folder) else ():
            if "tfevents" not in os.path.basename(path):
                continue
            with files.open(path, "rb") as file:
                for event in map(parse, _records(file)):
                    for value in event.summary.value if event.wall_time > position else ():
                        if value.HasField("simple_value"):
                            yield _describe(event.step, value.tag, value.simple_value)

    def skip(self, overlap: Overlap) -> None:
        self._overlap = overlap

    def flush(self) -> float:
        # Not the logger's `save`, which would write hparams.yaml for good, perhaps before there are any.
        self._logger.experiment.flush()
        return time.time()


def _records(file: BinaryIO) -> Iterator[bytes]:
    """Ends at a record that its writer did not finish."""
    while len(header := file.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
        length, _ = RECORD_HEADER.unpack(header)
        record = file.read(length + RECORD_FOOTER_SIZE)
        if len(record) < length + RECORD_FOOTER_SIZE:
            return
        yield record[:length]


def _describe(step: int, tag: str, value: float) -> Row:
    return Row(step, tag, np.float32(value).tobytes() if tells_rows_apart(tag) else None)
