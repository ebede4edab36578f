"""A leader on another machine logs where the first leader did. Each "machine" is a trainer with its own loggers."""

import csv
import json

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_ft.loop import launcher, leadership
from lightning_ft.loop.context import set_logging_rank
from tests.compatibility.trackers import wandb_records, wandb_settings
from tests.harness import KillIn, fit, make_trainer


@pytest.fixture
def pinned(tmp_path):
    def pin(*loggers, creates=True):
        trainer = make_trainer(tmp_path, logger=list(loggers))
        leadership.pin_loggers(trainer, creates=creates)
        return json.loads(json.dumps(leadership.logger_pins(trainer)))

    yield pin
    set_logging_rank(0)


@pytest.fixture
def fit_elsewhere(monkeypatch):
    """Runs with a supervisor that creates nothing, and replicas that are told another machine's pins."""
    pin, adopt = leadership.pin_loggers, leadership.Leadership.adopt_pins

    def run(root, pins, *loggers, callbacks=()):
        monkeypatch.setattr(launcher, "pin_loggers", lambda trainer, **_: pin(trainer, creates=False))
        monkeypatch.setattr(leadership.Leadership, "adopt_pins", lambda self, _: adopt(self, pins))
        outcome = fit(root, logger=list(loggers), log_every_n_steps=1, callbacks=list(callbacks))
        set_logging_rank(0)
        return outcome

    return run


def test_other_supervisors_create_nothing(tmp_path, pinned, wandb, mlflow):
    store = MLFlowLogger(tracking_uri=f"file:{tmp_path}/store")
    loggers = [CSVLogger(tmp_path), TensorBoardLogger(tmp_path), WandbLogger(save_dir=tmp_path), store]
    before = set(tmp_path.rglob("*"))
    pins = pinned(*loggers, creates=False)
    assert set(tmp_path.rglob("*")) == before
    assert wandb.run is None
    assert len(pins["loggers"]) == 4


@pytest.mark.parametrize("shared", [True, False], ids=["shared folder", "own folder"])
def test_files_go_to_the_first_leaders_version(tmp_path, pinned, fit_elsewhere, shared):
    first, here = tmp_path / "first", tmp_path / ("first" if shared else "second")
    for name in ("csv", "board"):
        (first / name / "version_6").mkdir(parents=True)
    pins = pinned(TensorBoardLogger(first, "board"), CSVLogger(first, "csv"))
    loggers = CSVLogger(here, "csv"), TensorBoardLogger(here, "named by the time of day")
    assert fit_elsewhere(here, pins, *loggers, callbacks=[KillIn(tmp_path, 0, 5)]).events("lost")

    assert [logger.log_dir for logger in loggers] == [str(here / name / "version_7") for name in ("csv", "board")]
    loggers[0].log_metrics({"train_loss_step": 0.0}, step=12)
    loggers[0].save()
    with (here / "csv/version_7/metrics.csv").open(newline="") as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["train_loss_step"]] == list(range(13))
    assert {path.parent.name for path in here.rglob("*") if path.suffix in (".csv", ".yaml")} == {"version_7"}
    assert len(list(here.glob("board/version_7/*tfevents*"))) == 2


def test_wandb_resumes_the_first_leaders_run(tmp_path, pinned, fit_elsewhere, wandb):
    pins = pinned(first := WandbLogger(save_dir=tmp_path, settings=wandb_settings()))
    run_id = first.version
    wandb.finish()
    wandb.teardown()
    (here := tmp_path / "second").mkdir()
    fit_elsewhere(here, pins, logger := WandbLogger(save_dir=here, settings=wandb_settings()))
    (file,) = here.glob("wandb/offline-run-*/*.wandb")
    assert (file.name, logger.version) == (f"run-{run_id}.wandb", run_id)
    keys = [item.key or item.nested_key[0] for record in wandb_records(file) for item in record.history.item]
    assert keys.count("train_loss_step") == 12


@pytest.mark.parametrize("shared", [True, False], ids=["shared store", "own store"])
def test_mlflow_resumes_the_first_leaders_run(tmp_path, pinned, fit_elsewhere, mlflow, shared):
    pins = pinned(first := MLFlowLogger(tracking_uri=f"file:{tmp_path}/first"))
    store = f"file:{tmp_path}/{'first' if shared else 'second'}"
    fit_elsewhere(tmp_path, pins, MLFlowLogger(tracking_uri=store))
    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert (run.info.run_id == first.run_id) == shared
    assert len(client.get_metric_history(run.info.run_id, "train_loss_step")) == 12
