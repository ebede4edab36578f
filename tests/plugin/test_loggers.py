"""CSV and TensorBoard logs hold the same rows whoever led, and whenever a leader was killed."""

import csv
import os
import pickle
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, Snapshot
from lightning_ft.engine.member import Member
from lightning_ft.plugin.failover.csv_log import SharedWriter
from lightning_ft.transport.channel import GroupBroken
from tests.harness import AwaitReplacements, KillIn, Net, Once, Points, fit, is_the_users, wait_until

event_file_loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")


class Tuned(Net):
    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.save_hyperparameters()

    def test_step(self, batch, batch_idx):
        self.log("test_score", self(batch[0]).mean(), sync_dist=True, batch_size=len(batch[0]))


def fit_logged(root, *callbacks, version=None, model=Tuned, loggers=None, **options):
    loggers = loggers or [CSVLogger(root, "csv", version), TensorBoardLogger(root, "board", version)]
    # With accumulation, the monitor rightly logs the same row twice at each step.
    callbacks = [LearningRateMonitor("step"), *callbacks]
    return fit(root, model, logger=loggers, log_every_n_steps=1, callbacks=callbacks, **options)


def rows(root):
    (folder,) = (root / "csv").iterdir()
    with (folder / "metrics.csv").open(newline="") as file:
        return [
            {key: float(value) for key, value in row.items() if value != "" and is_the_users(key)}
            for row in csv.DictReader(file)
        ]


def scalars(root):
    (folder,) = (root / "board").iterdir()
    loaders = [event_file_loader.LegacyEventFileLoader(str(path)) for path in folder.glob("*tfevents*")]
    values = [(event.step, value) for loader in loaders for event in loader.Load() for value in event.summary.value]
    simple = [(step, value.tag, value.simple_value) for step, value in values if value.HasField("simple_value")]
    return sorted(scalar for scalar in simple if is_the_users(scalar[1]))


def hparams(root):
    return [yaml.safe_load((root / name / "version_0" / "hparams.yaml").read_text()) for name in ("csv", "board")]


def assert_same_logs(run, reference, lost):
    assert sorted(event["replica"] for event in run.events("lost")) == sorted(lost)
    assert rows(run.root) == rows(reference)
    assert scalars(run.root) == scalars(reference)
    assert hparams(run.root) == hparams(reference)
    assert not list(run.root.rglob(".*")), "a draft or a marks file was left behind"


@pytest.fixture(scope="module")
def unharmed(tmp_path_factory):
    return fit_logged(tmp_path_factory.mktemp("unharmed")).root


def test_logs_equal_those_of_ddp(tmp_path, unharmed):
    fit_logged(tmp_path, strategy="ddp_fork")
    # The first bias feeds BatchNorm, so Adam magnifies its rounding noise, which shows in validation.
    assert rows(unharmed) == [pytest.approx(row, rel=0.05 if "val_loss" in row else 1e-4) for row in rows(tmp_path)]
    assert [scalar[:2] for scalar in scalars(unharmed)] == [scalar[:2] for scalar in scalars(tmp_path)]
    assert hparams(unharmed) == hparams(tmp_path) == [{"dropout": 0.0}] * 2


def test_logs_survive_each_replica_in_turn(tmp_path, unharmed):
    faults = FaultInjector([Fault(0, 1), Fault(2, 4), Fault(1, 8)])
    assert_same_logs(fit_logged(tmp_path, faults, AwaitReplacements(2, 5, 9)), unharmed, lost=[0, 1, 2])


@pytest.mark.parametrize(
    ("hook", "step"),
    [
        ("setup", 0),
        ("on_fit_start", 0),
        ("on_train_start", 0),
        ("on_train_batch_end", 5),
        ("on_validation_batch_end", 4),
        ("on_validation_end", 4),
        ("on_train_epoch_start", 4),
        ("teardown", 12),
    ],
)
def test_logs_survive_a_leader_killed_in_a_hook(tmp_path, unharmed, hook, step):
    assert_same_logs(fit_logged(tmp_path, KillIn(tmp_path, 0, step, hook)), unharmed, lost=[0])


def test_a_successor_that_is_a_round_behind_doubles_no_row(tmp_path, unharmed, monkeypatch):
    """The leader completes a step and logs it, while its successor misses that round's last message."""
    misses, passed, all_gather = Once(tmp_path), Once(tmp_path), Member._all_gather
    kill = KillIn(tmp_path, 0, 6)

    def split(member, purpose, contribution):
        outcome = all_gather(member, purpose, contribution)
        if purpose == "the agreement on the step of epoch 1, batch 3":
            if member.id.slot == 0:
                wait_until(lambda: misses.fired and passed.fired)
            elif member.id.slot == 2:
                passed()
            elif misses():
                wait_until(lambda: kill.once.fired)
                raise GroupBroken("the peer died")
        return outcome

    monkeypatch.setattr(Member, "_all_gather", split)
    assert_same_logs(fit_logged(tmp_path, kill), unharmed, lost=[0])
    assert misses.fired


def test_csv_survives_a_kill_in_the_header_rewrite_and_a_torn_row(tmp_path, unharmed, monkeypatch):
    in_rewrite, in_append, writerows, save = Once(tmp_path), Once(tmp_path), csv.DictWriter.writerows, SharedWriter.save

    def die_in_rewrite(writer, new_rows):
        if "val_loss" in writer.fieldnames:
            in_rewrite.kill()
        writerows(writer, new_rows)

    def tear(writer):
        torn = any(row["step"] == 6 and "train_loss_step" in row for row in writer.metrics) and not in_append.fired
        save(writer)
        if torn:
            os.truncate(writer.metrics_file_path, os.path.getsize(writer.metrics_file_path) - 9)
            in_append.kill()

    monkeypatch.setattr(csv.DictWriter, "writerows", die_in_rewrite)
    monkeypatch.setattr(SharedWriter, "save", tear)
    assert_same_logs(fit_logged(tmp_path), unharmed, lost=[0, 1])


def test_logs_survive_the_loss_of_all_replicas(tmp_path, unharmed):
    class KillsTheNextLeaderWhileItRepeats(Callback):
        once = Once(tmp_path)

        def on_train_batch_end(self, trainer, *args):
            if trainer.strategy._replica.member.view.generation and trainer.is_global_zero:
                self.once.kill()

    class AwaitsTheSnapshot(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 6:
                wait_until(lambda: list((tmp_path / "snapshots").glob("*.ckpt")))

    faults = FaultInjector([Fault(slot, 9) for slot in range(3)])
    snapshot = Snapshot(tmp_path / "snapshots", every_n_steps=5)
    run = fit_logged(tmp_path, snapshot, AwaitsTheSnapshot(), faults, KillsTheNextLeaderWhileItRepeats())
    assert [event["step"] for event in run.events("generation")] == [5]
    assert_same_logs(run, unharmed, lost=[0, 0, 1, 2])


class Timed(Tuned):
    def training_step(self, batch, batch_idx):
        self.log("clock", time.monotonic() % 1000)
        return super().training_step(batch, batch_idx)


def test_resuming_into_the_same_version_doubles_no_row(tmp_path, unharmed):
    fit_logged(tmp_path, Snapshot(tmp_path / "first", every_n_steps=5), version=0, model=Timed, max_steps=9)
    before, step_5 = rows(tmp_path), min((tmp_path / "first").glob("*.ckpt"))
    fit_logged(tmp_path, version=0, model=Timed, ckpt_path=step_5)

    def count(logged):
        # A run that stops in the middle of an epoch logs that epoch's mean so far.
        kept = [row for row in logged if not (row["step"] == 8 and row.keys() & {"train_loss_epoch", "val_loss"})]
        return Counter(tuple((key, value) for key, value in row.items() if key != "clock") for row in kept)

    assert count(rows(tmp_path)) == count(rows(unharmed))
    repeated = {row["step"] for row in before if row not in rows(tmp_path)}
    assert repeated == {5, 6, 7, 8}, "only the rows of repeated steps give way to those with new values"
    losses = [[s for s in scalars(root) if s[1] in ("train_loss_step", "lr-AdamW")] for root in (tmp_path, unharmed)]
    assert losses[0] == losses[1]


def test_a_new_run_in_a_used_version_starts_its_csv_afresh(tmp_path, unharmed):
    (tmp_path / "csv" / "version_0").mkdir(parents=True)
    (tmp_path / "csv" / "version_0" / "metrics.csv").write_text("other,step\n1,0\n")
    assert_same_logs(fit_logged(tmp_path, KillIn(tmp_path, 0, 0, "setup"), version=0), unharmed, lost=[0])


def test_logs_go_on_after_fit(tmp_path):
    def program(root, *callbacks, **options):
        loggers = [CSVLogger(root, "csv"), TensorBoardLogger(root, "board")]

        def note(**values):
            for logger in loggers:
                logger.log_metrics(values, step=0)
                logger.log_hyperparams(values)

        note(before=1.0)
        run = fit_logged(root, *callbacks, loggers=loggers, max_epochs=1, **options)
        note(between=2.0)
        for _ in range(2):
            run.trainer.test(run.model, DataLoader(Points(24), batch_size=4), verbose=False)
        run.trainer.fit_loop.max_epochs = 2
        run.trainer.fit(run.model, DataLoader(Points(), batch_size=4))
        note(after=3.0)
        for logger in loggers:
            logger.finalize("success")
        return run

    class KillsInTheSecondTest(Callback):
        first, second = Once(tmp_path), Once(tmp_path)

        def on_test_epoch_end(self, trainer, module):
            if trainer.global_rank == 0 and not self.first():
                self.second.kill()

    alone = program(tmp_path / "alone", strategy="auto", devices=1, accumulate_grad_batches=6)
    run = program(tmp_path / "ours", KillIn(tmp_path, 0, 2), KillsInTheSecondTest())
    assert len(run.events("lost")) == 2

    def outline(root):
        kept = [(row["step"], sorted(row)) for row in rows(root) if "lr-AdamW" not in row]
        return kept, [scalar[:2] for scalar in scalars(root) if scalar[1] != "lr-AdamW"], hparams(root)[0]

    assert outline(run.root) == outline(alone.root)


class Buffering(Logger):
    name, version = "buffering", 0

    def __init__(self, path):
        super().__init__()
        self.path, self.lines = Path(path), []

    @rank_zero_only
    def log_hyperparams(self, params):
        self.lines.append("hparams\n")

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        self.lines += [f"{step} {key} {value}\n" for key, value in metrics.items() if is_the_users(key)]

    @rank_zero_only
    def save(self):
        with self.path.open("a") as file:
            file.writelines(self.lines)
        self.lines = []


def test_any_other_logger_gets_each_row_at_least_once(tmp_path):
    class Pickles(Callback):
        def on_train_end(self, trainer, module):
            pickle.loads(pickle.dumps(trainer.logger)).log_metrics({}, 0)

    fit_logged(tmp_path, loggers=[Buffering(tmp_path / "unharmed")])
    kills = [KillIn(tmp_path, 0, 0, "on_fit_start"), KillIn(tmp_path, 1, 6, "on_train_batch_end")]
    run = fit_logged(tmp_path, *kills, Pickles(), loggers=[Buffering(tmp_path / "harmed")])
    assert len(run.events("lost")) == 2
    expected, logged = (Counter((tmp_path / name).read_text().splitlines()) for name in ("unharmed", "harmed"))
    assert logged.keys() == expected.keys()
    assert logged >= expected


def test_logs_survive_a_leader_that_leaves(tmp_path, unharmed):
    run = fit_logged(tmp_path, FaultInjector([Fault(0, 3, "leave")]))
    assert len({view["leader"] for view in run.events("view")}) == 2
    assert (rows(tmp_path), scalars(tmp_path)) == (rows(unharmed), scalars(unharmed))
