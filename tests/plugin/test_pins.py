"""A leader on another machine carries on the first leader's logs and checkpoints, with or without a shared disk."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.data import DataLoader

from tests.harness import KillIn, Points, fit
from tests.plugin.trackers import wandb_records, wandb_settings
from tests.programs import run_on_machines

STEPS = list(range(12))

either_disk = pytest.mark.parametrize("shared", [True, False], ids=["shared disk", "own disks"])


def hand_over(tmp_path, shared, make_loggers, *, callbacks=(), after=lambda run: None):
    """Two machines of one replica each. Machine 1 leads from step 5 on. Returns their folders."""
    folders = [tmp_path / "first", tmp_path / ("first" if shared else "second")]
    kill = KillIn(tmp_path, 0, 5)

    def program(node):
        options = {"devices": 1, "num_nodes": 2, "accumulate_grad_batches": 3, "enable_checkpointing": bool(callbacks)}
        after(fit(Path.cwd(), logger=make_loggers(node), log_every_n_steps=1, callbacks=[kill, *callbacks], **options))

    statuses, outputs = run_on_machines(folders, program)
    assert statuses == [0, 0], outputs
    assert kill.once.fired
    return folders


def logged_steps(folder):
    with (folder / "csv/version_7/metrics.csv").open(newline="") as file:
        return [int(row["step"]) for row in csv.DictReader(file) if row["train_loss_step"]]


@either_disk
def test_files_go_to_the_first_leaders_version(tmp_path, shared):
    pytest.importorskip("tensorboard")
    for name in ("csv", "board0"):
        (tmp_path / "first" / name / "version_6").mkdir(parents=True)

    def loggers(node):
        return [CSVLogger(".", "csv"), TensorBoardLogger(".", f"board{node}")]

    def log_once_more(run):
        assert [logger.log_dir for logger in run.trainer.loggers] == ["./csv/version_7", "./board0/version_7"]
        run.trainer.logger.log_metrics({"train_loss_step": 0.0}, step=12)
        run.trainer.logger.save()

    folders = dict.fromkeys(hand_over(tmp_path, shared, loggers, after=log_once_more))
    steps = sorted(step for folder in folders for step in logged_steps(folder))
    # The successor cannot see on its own disk that the last step before its time was logged.
    assert steps == sorted([*STEPS, 12] + ([] if shared else [4]))
    written = [path for path in tmp_path.rglob("*") if path.suffix in (".csv", ".yaml") or "tfevents" in path.name]
    assert {path.parent.parts[-2:] for path in written} == {("csv", "version_7"), ("board0", "version_7")}
    assert sum("tfevents" in path.name for path in written) == 2


def test_a_link_is_not_made_to_a_checkpoint_on_another_disk(tmp_path):
    class Relative(ModelCheckpoint):
        def setup(self, trainer, module, stage):
            self.dirpath = "saved"  # As one absolute path would, it names another folder on each machine.

    # The first epoch's file stays the best.
    saving = Relative(monitor="step", mode="min", save_last="link")
    first, second = hand_over(tmp_path, False, lambda node: False, callbacks=[saving])
    assert torch.load(first / "saved/last.ckpt")["global_step"] == 4
    assert not list(second.glob("saved/*"))


def test_wandb_resumes_the_first_leaders_run(tmp_path, wandb):
    def logger(node):
        return WandbLogger(save_dir=".", settings=wandb_settings())

    def finish(run):
        wandb.finish()
        wandb.teardown()

    hand_over(tmp_path, False, logger, after=finish)
    first, second = sorted(tmp_path.glob("*/wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    records = [*wandb_records(first), *wandb_records(second)]
    rows = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    assert {int(row["trainer/global_step"]) for row in rows if "train_loss_step" in row} == set(STEPS)


@either_disk
def test_mlflow_resumes_the_first_leaders_run(tmp_path, mlflow, shared):
    def logger(node):
        return MLFlowLogger(tracking_uri=f"file:{Path.cwd()}/store")

    def go_on(run):
        run.trainer.logger.log_metrics({"train_loss_step": 0.0}, step=12)
        run.trainer.validate(run.model, DataLoader(Points(24), batch_size=4))

    folders = hand_over(tmp_path, shared, logger, after=go_on)
    steps = set()
    for folder in set(folders):
        client = mlflow.MlflowClient(f"file:{folder}/store")
        (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        assert run.info.status == "FINISHED"
        steps |= {point.step for point in client.get_metric_history(run.info.run_id, "train_loss_step")}
    assert steps == {*STEPS, 12}
    assert ("logging to a new run" in (folders[1] / "1.out").read_text()) != shared
