"""The list of patches is whole, is checked at the start, and leaves the caller's process as it was."""

import csv
import importlib.util
import inspect
import sys
from pathlib import Path

import lightning
import pytest
import torchmetrics
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.plugins import AsyncCheckpointIO, Precision
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, Strategy

from lightning_ft import ConfigurationError, FaultTolerantStrategy, GuardedDDPStrategy, ReplicaFailed
from lightning_ft.plugin.launch.launcher import _parts_of
from lightning_ft.plugin.patches import Patch, check_patches
from tests.harness import Net, fit, make_trainer

INSTALLED = [patch for patch in Patch if importlib.util.find_spec(patch.module_name.partition(".")[0])]
NAMES = [(patch, name) for patch in INSTALLED for name in patch.names]
current_lightning = pytest.mark.skipif(
    lightning.__version__.startswith(("2.4.", "2.5.")), reason="it lacks some of the names"
)


@pytest.fixture
def parts(tmp_path, wandb, mlflow):
    """An instance of every owner that has names on its instances."""
    for patch in INSTALLED:
        importlib.import_module(patch.module_name)
    trainer, model = make_trainer(tmp_path, enable_checkpointing=True, enable_progress_bar=True), Net()
    model.score = torchmetrics.MeanMetric()
    trainer.strategy.connect(model)
    trackers = [WandbLogger(save_dir=tmp_path, offline=True), MLFlowLogger(tracking_uri=f"file:{tmp_path}")]
    return [
        *_parts_of(trainer),
        CSVLogger(tmp_path),
        TensorBoardLogger(tmp_path),
        ModelPruning("l1_unstructured"),
        AsyncCheckpointIO(),
        *trackers,
    ]


@current_lightning
def test_each_target_is_there_and_is_missed_when_it_is_not(parts, monkeypatch):
    check_patches(parts)
    for patch, name in NAMES:
        if patch is Patch.GRADIENT:
            continue  # It is inherited from a class written in C, from which nothing can be deleted.
        holders = [part for part in parts if isinstance(part, patch.owner)] if name.startswith(".") else [patch.owner]
        attribute = name.lstrip(".")
        with monkeypatch.context() as renamed:
            for holder in (base for each in holders for base in getattr(each, "__mro__", [each])):
                if attribute in vars(holder) and inspect.isclass(holder):
                    renamed.delattr(holder, attribute)
                elif attribute in vars(holder):
                    renamed.delitem(vars(holder), attribute)
            with pytest.raises(ConfigurationError, match=f"has no {attribute}, which lightning-ft needs to"):
                check_patches(parts)


def test_a_renamed_method_is_an_error_before_any_replica_starts(tmp_path, monkeypatch):
    monkeypatch.delattr(Precision, "_after_closure")
    with pytest.raises(ConfigurationError, match="Precision has no _after_closure"):
        fit(tmp_path)
    assert not (tmp_path / "ft_events").exists()


def test_a_renamed_attribute_is_too(tmp_path):
    with pytest.raises(ConfigurationError, match="has no _first_loop_iter"):
        fit(tmp_path, before=lambda trainer, _: delattr(trainer._logger_connector, "_first_loop_iter"))


@pytest.mark.parametrize(
    ("strategy", "hook"), [(FaultTolerantStrategy, "_configure_launcher"), (GuardedDDPStrategy, "_setup_model")]
)
def test_a_strategy_whose_own_hook_would_not_be_called_cannot_be_made(monkeypatch, strategy, hook):
    for base in (Strategy, ParallelStrategy, DDPStrategy):
        if hook in vars(base):
            monkeypatch.delattr(base, hook)
    with pytest.raises(ConfigurationError, match=f"has no {hook}"):
        strategy()


def test_all_that_our_subclasses_of_private_classes_override_is_listed():
    subclassed = (Patch.FIT_LOOP, Patch.EPOCH_LOOP, Patch.AUTOMATIC, Patch.MANUAL, Patch.EVALUATION_LOOP)
    for patch in (*subclassed, Patch.PREDICTION_LOOP, Patch.RESULTS, Patch.CSV_WRITER):
        (ours,) = (kind for kind in patch.owner.__subclasses__() if kind.__module__.startswith("lightning_ft."))
        overridden = {name for name in vars(ours) if not name.startswith("__") and hasattr(patch.owner, name)}
        assert overridden - {"_abc_impl"} <= set(patch.names)


def code_in(trainer):
    """By owner and name, every function of the patched libraries, and each class or method of the trainer's parts."""
    patched = ("lightning.", "torchmetrics.metric", "torch.distributed.distributed_c10d")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(patched)]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    writers = [getattr(logger, "_experiment", None) for logger in trainer.loggers]
    parts = [part for part in (*_parts_of(trainer), trainer.precision_plugin, *writers) if hasattr(part, "__dict__")]
    found = {(id(part), "__class__"): type(part) for part in parts}
    for owner in (*modules, *classes, *parts):
        for name, value in list(vars(owner).items()):
            if type(value) is property or (callable(value) and not hasattr(type(value), "state_dict")):
                found[id(owner), name] = value
    return found


def changed(before, after):
    owners = {owner for owner, _ in before}
    return {
        name for (owner, name), value in after.items() if owner in owners and before.get((owner, name)) is not value
    }


def fit_and_compare(root, *callbacks, noted):
    def note(trainer, model):
        trainer.strategy.connect(model)
        for logger in trainer.loggers:
            _ = logger.experiment
        noted.update(trainer=trainer, before=code_in(trainer))

    loggers = [CSVLogger(root, "csv"), TensorBoardLogger(root, "board")]
    options = {"max_epochs": 1, "log_every_n_steps": 1, "enable_checkpointing": True}
    return fit(root, before=note, logger=loggers, callbacks=[ModelCheckpoint(), *callbacks], **options)


def test_all_that_a_replica_has_patched_is_listed(tmp_path):
    noted = {}

    class Compares(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.patched = sorted(changed(noted["before"], code_in(trainer)))

    fit_and_compare(tmp_path, compares := Compares(), noted=noted)
    some = {"all_gather", "sync", "_tensor_to_object", "_after_closure", "file_exists", "add_scalar"}
    assert some <= set(compares.patched)
    lightnings_own = {"_lightning_module", "log_dict", "__setattr__", "__delattr__"}
    assert set(compares.patched) - {name for _, name in NAMES} - lightnings_own == {"__class__"}


@pytest.mark.parametrize("fails", [False, True], ids=["finished", "failed"])
def test_no_patch_stays_in_the_callers_process(tmp_path, fails):
    class Raises(Callback):
        def on_train_epoch_end(self, trainer, module):
            assert not fails

    noted = {}
    try:
        fit_and_compare(tmp_path, Raises(), noted=noted)
    except ReplicaFailed:
        assert fails
    else:
        assert not fails
    trainer = noted["trainer"]
    assert not changed(noted["before"], code_in(trainer))
    assert type(trainer.logger.experiment) is ExperimentWriter
    set_by_fit = {"datamodule", "val_check_batch"}
    assert vars(trainer).keys() - set_by_fit == vars(Trainer(logger=False)).keys() - set_by_fit


def test_the_callers_own_csv_writer_goes_on_where_the_replicas_stopped(tmp_path):
    logger = fit_and_compare(tmp_path, noted={}).trainer.logger
    logger.log_metrics({"train_loss_step": 0.5}, step=4)
    logger.save()
    logger.log_metrics({"afterwards": 1.5}, step=5)
    logger.save()
    with open(f"{logger.log_dir}/metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows if row["train_loss_step"]] == [0, 1, 2, 3, 4]
    assert (rows[-2]["train_loss_step"], rows[-1]["afterwards"]) == ("0.5", "1.5")


def test_the_callers_own_csv_writer_keeps_all_hyperparameters(tmp_path):
    class WithAPath(Net):
        def __init__(self, data=tmp_path):
            super().__init__()
            self.save_hyperparameters()

    logger = CSVLogger(tmp_path)
    logger.log_hyperparams({"before": 1})
    fit(tmp_path, Net, logger=logger, max_epochs=1)
    assert "before: 1" in (file := Path(logger.log_dir, "hparams.yaml")).read_text()
    fit(tmp_path, WithAPath, logger=logger, max_epochs=1)
    logger.log_hyperparams({"after": 2})
    logger.save()
    assert all(part in file.read_text() for part in ("before: 1", tmp_path.name, "after: 2"))


def test_a_resume_keeps_the_tags_in_an_old_hparams_file_and_runs_none(tmp_path):
    fit(tmp_path, max_epochs=1).trainer.save_checkpoint(checkpoint := tmp_path / "first.ckpt")
    logger = CSVLogger(tmp_path, "csv", version=0)
    (file := Path(logger.log_dir, "hparams.yaml")).parent.mkdir(parents=True)
    file.write_text(f"plain: 1\ntagged: !!python/object/apply:os.mkdir ['{tmp_path}/made']\n")
    fit(tmp_path, logger=logger, max_epochs=2, ckpt_path=checkpoint)
    logger.log_hyperparams({"after": 2})
    logger.save()
    assert not (tmp_path / "made").exists()
    assert all(part in file.read_text() for part in ("plain: 1", "apply:os.mkdir", f"{tmp_path}/made", "after: 2"))
