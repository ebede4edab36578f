"""Programs that import `pytorch_lightning`, wholly or in part."""

import importlib
import sys

import pytest
from lightning.pytorch.demos.boring_classes import BoringModel

import lightning_ft
from lightning_ft import ConfigurationError, FaultTolerantStrategy, GuardedDDPStrategy, Snapshot, latest_snapshot
from tests.harness import make_trainer
from tests.programs import run_python

ADVICE = r"Change `pytorch_lightning` to `lightning\.pytorch` in your imports"


@pytest.fixture
def old():
    pytest.importorskip("pytorch_lightning.demos.boring_classes")
    return sys.modules["pytorch_lightning"]


@pytest.mark.parametrize("strategy", [FaultTolerantStrategy, GuardedDDPStrategy])
def test_the_old_trainer_names_the_import(old, strategy):
    with pytest.raises(ValueError, match=ADVICE):
        old.Trainer(accelerator="cpu", devices=2, strategy=strategy())


@pytest.mark.parametrize("name", ["fault_tolerant", "guarded_ddp"])
def test_the_old_trainer_names_the_import_for_a_strategy_name(old, name):
    importlib.reload(lightning_ft)  # as if it were imported second
    with pytest.raises(ConfigurationError, match=ADVICE):
        old.Trainer(accelerator="cpu", devices=2, strategy=name)


def test_an_old_module_names_the_import(old, tmp_path):
    with pytest.raises(TypeError, match=r"`pytorch_lightning` object \(BoringModel\) to a `lightning.pytorch` Trainer"):
        make_trainer(tmp_path).fit(old.demos.boring_classes.BoringModel())


@pytest.mark.parametrize("part", ["callback", "stock callback", "logger", "datamodule", "datamodule as loader"])
def test_old_parts_name_the_import_before_any_replica_starts(old, tmp_path, part):
    class Mine(old.Callback):
        pass

    data = old.demos.boring_classes.BoringDataModule()
    options, arguments = {
        "callback": ({"callbacks": [Mine()]}, {}),
        "stock callback": ({"callbacks": [old.callbacks.EarlyStopping("loss")]}, {}),
        "logger": ({"logger": old.loggers.CSVLogger(tmp_path)}, {}),
        "datamodule": ({}, {"datamodule": data}),
        "datamodule as loader": ({}, {"train_dataloaders": data}),
    }[part]
    try:
        make_trainer(tmp_path, strategy="auto", devices=1, **options)
    except (TypeError, ValueError):
        pytest.skip("this Lightning's Trainer rejects it by itself, under any strategy")
    with pytest.raises(ConfigurationError, match=f"is built on pytorch_lightning's .*{ADVICE}"):
        make_trainer(tmp_path, devices=1, max_steps=1, **options).fit(BoringModel(), **arguments)
    assert not (tmp_path / "ft_events").exists()


def test_snapshots_work_under_the_old_trainer(old, tmp_path):
    def train(steps):
        options = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
        trainer = old.Trainer(accelerator="cpu", max_steps=steps, callbacks=[Snapshot(tmp_path / "s")], **options)
        trainer.fit(old.demos.boring_classes.BoringModel(), ckpt_path=latest_snapshot(tmp_path / "s"))
        return trainer

    train(2)
    first = latest_snapshot(tmp_path / "s")
    assert train(4).ckpt_path == first != latest_snapshot(tmp_path / "s")


def test_we_never_import_the_old_package(tmp_path):
    run_python(tmp_path, "-c", "import sys, lightning_ft; assert 'pytorch_lightning' not in sys.modules")
