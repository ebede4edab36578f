"""A full disk under a log is reported once, costs no replica and no bit, and leaves the log readable."""

import csv
import errno
import json
import os
import signal
import sqlite3
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_ft import Snapshot
from lightning_ft.events import EventLog, say
from lightning_ft.plugin.failover.checkpoints import WholeFileIO
from lightning_ft.plugin.failover.outages import Outages
from lightning_ft.storage import storage_problem
from tests.harness import KillIn, Net, assert_bit_equal, fit
from tests.plugin.test_loggers import rows, scalars
from tests.small_disk import on_a_small_disk


class Wordy(Net):
    """Three steps' rows are longer than a page, so one write to a full disk is a partial one."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.save_hyperparameters()

    def on_train_batch_start(self, batch, batch_idx):
        self.log_dict({f"figure_{number}": 1 / (3 + number + self.global_step) for number in range(self.figures)})

    figures = 70


class Terse(Wordy):
    figures = 0


class Fills(Callback):
    """At the start of those steps. Step -1 is before anything is logged."""

    def __init__(self, disk, full_at, room_at=None):
        self.disk, self.full_at, self.room_at = disk, full_at, room_at

    def setup(self, trainer, module, stage):
        if trainer.is_global_zero and self.full_at < 0:
            self.disk.fill()

    def on_train_batch_start(self, trainer, *args):
        if trainer.is_global_zero and trainer.global_step == self.full_at:
            self.disk.fill()
        elif trainer.is_global_zero and trainer.global_step == self.room_at:
            self.disk.make_room()


class Diary(Logger):
    name, version = "diary", 0

    def __init__(self, path):
        super().__init__()
        self.path = path

    @rank_zero_only
    def note(self, *args, **kwargs):
        with open(self.path, "a") as file:
            file.write("x" * 5000)

    log_hyperparams = log_metrics = save = finalize = after_save_checkpoint = note


def fit_logged(root, *callbacks, model=Wordy, loggers=(), **options):
    loggers = [CSVLogger(root, "csv"), TensorBoardLogger(root, "board"), *loggers]
    options = {"devices": 2, "max_epochs": 2, "limit_train_batches": 4, "accumulate_grad_batches": 1} | options
    return fit(root, model, logger=loggers, log_every_n_steps=1, callbacks=list(callbacks), **options)


def reports(run, event):
    return sorted(each["log"] for each in run.events(event))


@pytest.fixture(scope="module")
def unharmed(tmp_path_factory):
    return fit_logged(tmp_path_factory.mktemp("unharmed"))


def test_logs_are_whole_once_there_is_room_again(tmp_path, unharmed, capfd):
    class WritesItself(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.loggers[1].experiment.add_text("note", "text", trainer.global_step)
            if trainer.is_global_zero:
                print("x" * 5000, file=notes)

    def check(disk):
        nonlocal notes
        notes = open(disk.path / "notes", "w", buffering=1 << 16)  # noqa: SIM115
        sys.stdout = open(disk.path / "console", "w", buffering=1)  # noqa: SIM115
        callbacks = Fills(disk, -1, 5), WritesItself(), TQDMProgressBar()
        run = fit_logged(disk.path, *callbacks, loggers=[Diary(disk.path / "diary")], enable_progress_bar=True)
        assert not run.events("lost")
        assert_bit_equal(run, unharmed)
        assert (rows(disk.path), scalars(disk.path)) == (rows(unharmed.root), scalars(unharmed.root))
        for name in ("csv", "board"):
            assert yaml.safe_load((disk.path / name / "version_0/hparams.yaml").read_text()) == {"dropout": 0.0}
        assert (disk.path / "notes").stat().st_size == 8 * 5001
        assert not list(disk.path.rglob(".*"))
        logs = ["CSVLogger", "Diary", "TensorBoard", "a file that the program has opened"]
        for event in ("log_failed", "log_recovered"):
            assert [log for log in reports(run, event) if log != "the console"] == logs

    notes = None
    on_a_small_disk(tmp_path / "disk", check)
    console = capfd.readouterr().err
    assert console.count("CSVLogger cannot write: No space left on device") == 1
    assert console.count("CSVLogger can write again") == 1


def test_a_new_leader_takes_over_on_a_full_disk(tmp_path, unharmed):
    def check(disk):
        run = fit_logged(disk.path, Fills(disk, 1, 7), KillIn(tmp_path, 0, 5))
        assert [event["cause"] for event in run.events("lost")] == ["killed by SIGKILL"]
        assert_bit_equal(run, unharmed)
        # What the first leader was holding back is lost with it.
        logged = rows(disk.path)
        assert logged == [row for row in rows(unharmed.root) if row in logged or not 1 <= row["step"] < 5]
        missing = Counter(scalars(unharmed.root))
        missing.subtract(scalars(disk.path))
        assert not -missing
        assert {step for step, *_ in +missing} <= {1, 2, 3, 4}

    on_a_small_disk(tmp_path / "disk", check)


def test_a_disk_that_stays_full_changes_no_ending(tmp_path, mlflow):
    class Prints(Callback):
        def on_train_batch_end(self, trainer, *args):
            print("x" * 5000)
            if trainer.is_global_zero and trainer.global_step == stop_at:
                os.kill(os.getppid(), signal.SIGTERM)

    def check(disk):
        nonlocal stop_at
        sys.stdout = open("/dev/full", "w", buffering=1)  # noqa: SIM115
        tracker = MLFlowLogger(tracking_uri=f"file:{disk.path}/store")
        options = {"model": Terse, "enable_checkpointing": False}
        run = fit_logged(disk.path, Fills(disk, 2), Prints(), loggers=[tracker, Diary("/dev/full")], **options)
        assert run.trainer.global_step == 8
        # The validation's first figure has found no room for a file of its own.
        stored = tracker.experiment.get_run(tracker.run_id).data
        assert stored.params == {"dropout": "0.0"}
        assert "train_loss_step" in stored.metrics and "val_loss" not in stored.metrics
        with open(disk.path / "csv/version_0/metrics.csv", newline="") as file:
            assert len({len(row) for row in csv.reader(file)}) == 1

        stop_at = 1
        with pytest.raises(SystemExit, match="75"):
            callbacks = Prints(), Snapshot(tmp_path / "snapshots")
            fit_logged(disk.path, *callbacks, loggers=[Diary("/dev/full")], **options, max_epochs=1000)

    stop_at = None
    on_a_small_disk(tmp_path / "disk", check)


def test_a_bug_in_a_logger_still_ends_the_run(tmp_path):
    with pytest.raises(IsADirectoryError):
        fit(tmp_path, logger=Diary(tmp_path), devices=1)


def test_the_event_log_keeps_its_events_and_speaks_once(tmp_path, capfd):
    def check(disk):
        events = EventLog.create(disk.path)
        for step in range(6):
            disk.fill() if step in (1, 2, 3) else disk.make_room()
            events.write("note", replica=0, incarnation=0, step=step, text="x" * 3000)
            assert events.path.read_text().endswith("\n")
        assert [json.loads(line)["step"] for line in events.path.read_text().splitlines()] == list(range(6))

    on_a_small_disk(tmp_path / "disk", check)
    first, second = capfd.readouterr().err.splitlines()
    assert "No space left on device" in first and "again" in second


def test_a_line_that_found_no_room_does_not_fail_pythons_exit(monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stderr", full)
        say("a line")
        full.flush()
        assert os.path.samestat(os.fstat(full.fileno()), os.stat("/dev/full"))


def test_a_checkpoint_on_a_full_disk_raises_the_disks_error(tmp_path):
    def check(disk):
        with pytest.raises(OSError, match="No space left on device"):
            WholeFileIO().save_checkpoint({"weights": torch.zeros(2 << 20)}, disk.path / "large.ckpt")
        assert not list(disk.path.iterdir())

    on_a_small_disk(tmp_path / "disk", check)


def test_a_log_that_fails_and_works_by_turns_is_not_reported_each_time():
    events = []
    outages = Outages(SimpleNamespace(say=lambda line: None, event=lambda name, **_: events.append(name)))
    for _ in range(100):
        outages.failed("log", "save", OSError(errno.EDQUOT, "over quota"))
        outages.worked("log", "save")
    assert events == ["log_failed", "log_recovered", "log_failed"]


def test_sqlite_tells_of_a_full_disk_in_its_own_way():
    database = sqlite3.connect(":memory:")
    database.execute("pragma max_page_count = 1")
    for statement, problem in (("create table t(x)", "database or disk is full"), ("select x from absent", None)):
        with pytest.raises(sqlite3.OperationalError) as raised:
            database.execute(statement)
        assert storage_problem(raised.value) == problem
    database.close()
