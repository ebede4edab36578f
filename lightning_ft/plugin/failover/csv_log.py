"""CSVLogger's files, written so that any process can carry on with them after any other was killed."""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import yaml
from lightning.fabric.loggers.csv_logs import _ExperimentWriter
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol, get_filesystem
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from lightning_ft.plugin.failover.continuation import Overlap, Row, Verdict, tells_rows_apart
from lightning_ft.plugin.patches import Patch
from lightning_ft.storage import append_whole, storage_problem

_END_OF_ROW = b"\r\n"
_MOST_UNSAVED_ROWS = 100_000


def pin(logger: CSVLogger, *, creates: bool) -> None:
    """Gives the logger a writer that replicas inherit. A full disk is left for the first leader to report."""
    try:
        _pin(logger, creates=creates)
    except OSError as error:
        if not storage_problem(error):
            raise
        if logger._experiment is None:
            _pin(logger, creates=False)
        else:
            logger._experiment.metrics = []


def _pin(logger: CSVLogger, *, creates: bool) -> None:
    if logger._experiment is None and not creates:
        if type(logger).experiment is CSVLogger.experiment:  # Or else its own writer is made when it first leads.
            logger._experiment = SharedWriter(logger.log_dir)
        return
    opened = logger._experiment is not None
    # Lightning's writer deletes metrics.csv when it is made, and a subclass of the logger may make its own.
    with Patch.CSV_DELETION.replaced(lambda writer: None):
        writer: Any = logger._experiment or logger.experiment
    kind = SharedWriter if type(writer) is ExperimentWriter else type(writer)
    Patch.CSV_WRITER.change_class(writer, kind, follows_another_run=not opened)
    if creates and writer.hparams:  # Lightning 2.4 keeps them in memory until it saves.
        writer.log_hparams(dict(writer.hparams))
    writer.save()  # Or else every leader would write the rows that the caller has logged so far.


def unpin(logger: object) -> None:
    """Gives the caller Lightning's own writer back, which trusts its memory, and so is told what the files hold."""
    if (writer := logger._experiment if isinstance(logger, CSVLogger) else None) is not None:
        vars(writer).pop("follows_another_run", None)
    if isinstance(writer, SharedWriter):
        with suppress(OSError):  # It must not hide how the run has ended.
            writer.recall()
        Patch.CSV_WRITER.change_class(writer, ExperimentWriter)


class _Unbuilt:
    """A Python object in hparams.yaml. Building it could run any code, so it is only ever written back as it was."""

    def __init__(self, node: yaml.Node) -> None:
        self.node = node


class _Loader(yaml.SafeLoader):
    """Reads plain values, and takes any other for `_Unbuilt`."""


_Loader.add_multi_constructor("", lambda loader, tag, node: _Unbuilt(node))
yaml.add_representer(_Unbuilt, lambda dumper, value: value.node)


class SharedWriter(ExperimentWriter):
    """Trusts the files and not its memory, since other processes write them too, though never at the same time."""

    overlap = Overlap()
    rows_saved = 0
    follows_another_run = True
    _superseded: frozenset[tuple[Any, ...]] = frozenset()

    def __init__(self, log_dir: str) -> None:
        """Unlike Lightning's, it creates and deletes nothing."""
        self.metrics, self.metrics_keys, self.hparams = [], [], {}
        self._fs, self.log_dir = get_filesystem(log_dir), log_dir
        self.metrics_file_path = os.path.join(log_dir, self.NAME_METRICS_FILE)

    @override
    def log_metrics(self, metrics_dict: dict[str, float], step: int | None = None) -> None:
        if len(self.metrics) >= _MOST_UNSAVED_ROWS:  # The disk has been full for long.
            return
        super().log_metrics(metrics_dict, step)
        if not self.overlap:
            return
        row = _describe(self.metrics[-1])
        verdict = self.overlap.judge(row)
        if verdict is Verdict.WRITTEN:
            self.metrics.pop()
        elif verdict is Verdict.CHANGED:
            self._superseded |= {row[:2]}

    @override
    def log_hparams(self, params: dict[str, Any]) -> None:
        path = os.path.join(self.log_dir, self.NAME_HPARAMS_FILE)
        self._recall_hparams()
        self.hparams.update(params)
        with self._replacing(path) as draft:
            save_hparams_to_yaml(draft, self.hparams)

    @override
    def save(self) -> None:
        """If it raises, the file is as before, and the rows are kept."""
        if not self.metrics:
            return
        header, whole = self._inspect()
        self.metrics_keys = sorted(set(header).union(*self.metrics))
        if whole and set(header) == set(self.metrics_keys) and not self._superseded:
            csv.DictWriter(text := io.StringIO(newline=""), header).writerows(self.metrics)
            self._append(text.getvalue().encode())
            self.rows_saved += len(self.metrics)
        else:
            rows: list[Any] = [row for row in _read(self) if _describe(row)[:2] not in self._superseded]
            with self._replacing(self.metrics_file_path) as draft, self._fs.open(draft, "w", newline="") as file:
                writer = csv.DictWriter(file, self.metrics_keys, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(rows + self.metrics)
            self.rows_saved = len(rows) + len(self.metrics)
        self.metrics, self._superseded = [], frozenset()

    def recall(self) -> None:
        self._recall_hparams()  # Or else the next save would overwrite what the replicas have logged.
        self.metrics_keys, _ = self._inspect()
        rank_zero_only(self._fs.makedirs)(self.log_dir, exist_ok=True)

    def _append(self, data: bytes) -> None:
        if _is_local_file_protocol(self.metrics_file_path):
            return append_whole(self._fs._strip_protocol(self.metrics_file_path), data)
        with self._fs.open(self.metrics_file_path, "ab") as file:
            file.write(data)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[str]:
        """Gives the path of a draft, which takes the file's place once it is whole."""
        draft = os.path.join(self.log_dir, f".draft.{os.path.basename(path)}")
        self._fs.makedirs(self.log_dir, exist_ok=True)
        try:
            yield draft
        except OSError:
            with suppress(OSError):
                self._fs.rm_file(draft)
            raise
        self._fs.mv(draft, path)

    def _recall_hparams(self) -> None:
        path = os.path.join(self.log_dir, self.NAME_HPARAMS_FILE)
        with suppress(Exception):  # It may be absent, or not be a mapping.
            self.hparams = {**self.hparams, **yaml.load(self._fs.cat_file(path), _Loader)}

    def _inspect(self) -> tuple[list[str], bool]:
        """The file's columns, and whether its last row is whole."""
        if not self._fs.isfile(self.metrics_file_path):
            return [], False
        with self._fs.open(self.metrics_file_path, "rb") as file:
            first = file.readline()
            if not first.endswith(b"\n"):
                return [], False
            file.seek(-1, os.SEEK_END)
            return next(csv.reader([first.decode()])), file.read() == b"\n"


class CsvLog:
    """A position is a number of rows."""

    def __init__(self, logger: CSVLogger) -> None:
        if logger._experiment is None:
            pin(logger, creates=True)
        self._writer: Any = logger._experiment

    def open(self, *, fresh: bool) -> None:
        writer = self._writer
        writer._fs.makedirs(writer.log_dir, exist_ok=True)
        if fresh and writer.follows_another_run:
            writer._check_log_dir_exists()  # Lightning's warning, and its deletion of the other run's rows.
            with suppress(FileNotFoundError):
                writer._fs.rm_file(os.path.join(writer.log_dir, ExperimentWriter.NAME_HPARAMS_FILE))
        rows = _read(writer)
        writer.rows_saved = len(rows)
        writer.metrics_keys = [key for key in rows[0] if key is not None] if rows else []

    def rows_after(self, position: float) -> list[Row]:
        return [_describe(row) for row in _read(self._writer)[int(position) :]]

    def skip(self, overlap: Overlap) -> None:
        self._writer.overlap = overlap

    def flush(self) -> float:
        self._writer.save()
        return float(self._writer.rows_saved)


def _read(writer: _ExperimentWriter) -> list[dict[str, str]]:
    """The whole rows. A writer that was killed may have left part of one."""
    if not writer._fs.isfile(writer.metrics_file_path):
        return []
    data = writer._fs.cat_file(writer.metrics_file_path)
    end = _END_OF_ROW if _END_OF_ROW in data else b"\n"
    return list(csv.DictReader(io.StringIO(data.rpartition(end)[0].decode(), newline="")))


def _describe(row: Mapping[str, Any]) -> Row:
    cells = sorted((str(key), str(value)) for key, value in row.items() if value is not None and str(value))
    try:
        step = float(row["step"])
    except (KeyError, TypeError, ValueError):
        step = -1
    return Row(step, tuple(key for key, _ in cells), tuple(value for key, value in cells if tells_rows_apart(key)))
