"""A LightningCLI program that selects the strategy from its YAML."""

import os
import signal
import sys
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader

from lightning_ft import ConfigurationError, FaultTolerantStrategy, GuardedDDPStrategy, latest_snapshot
from tests.harness import Net, Points, Run, assert_bit_equal, fit

pytest.importorskip("jsonargparse")
from lightning.pytorch.cli import LightningCLI

CONFIG = """
seed_everything: 0
model: {dropout: 0.2}
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  strategy:
    class_path: lightning_ft.FaultTolerantStrategy
    init_args: {min_replicas: 1, init_sync: false, heartbeat_timeout: 30, reduction: ordered}
"""


class Model(Net):
    def __init__(self, dropout: float = 0.0):
        super().__init__(dropout)
        self.save_hyperparameters()


class Data(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Points(), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(24, seed=1), batch_size=4)


class Strike(Callback):
    """Once: SIGKILLs `slot` in a set-up hook. The callback's `setup` runs before the configuration is saved."""

    def __init__(self, marker: str, slot: int, hook: str):
        self.marker, self.slot = Path(marker), slot
        setattr(self, hook, self._strike)

    def _strike(self, trainer, *args, **kwargs):
        if trainer.global_rank == self.slot and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def program(tmp_path, monkeypatch):
    def run(*arguments, faults=(), callbacks=(), command="fit", **trainer):
        config = yaml.safe_load(CONFIG)
        snapshot = {"dirpath": str(tmp_path / "snapshots"), "every_n_steps": 5}
        config["trainer"] |= trainer | {"default_root_dir": str(tmp_path)}
        config["trainer"]["callbacks"] = [
            {"class_path": "lightning_ft.Snapshot", "init_args": snapshot},
            {"class_path": "lightning_ft.FaultInjector", "init_args": {"faults": list(faults)}},
            *callbacks,
        ]
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        subcommand = [command] if command else []
        monkeypatch.setattr(sys, "argv", ["main.py", *subcommand, f"--config={tmp_path / 'run.yaml'}", *arguments])
        cli = LightningCLI(Model, Data, run=bool(command))
        return Run(cli.trainer, cli.model, tmp_path)

    return run


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    options = {"devices": 2, "max_epochs": 2, "accumulate_grad_batches": 1, "gradient_clip_val": None}
    return fit(tmp_path_factory.mktemp("reference"), lambda: Model(0.2), datamodule=Data(), **options)


def lost(run):
    return sorted(event["replica"] for event in run.events("lost"))


def saved_configs(root):
    return {path.name: yaml.safe_load(path.read_text()) for path in root.rglob("config*.yaml")}


@pytest.mark.parametrize("slots", [[0], [1], [0, 1]], ids=["leader", "follower", "all"])
def test_a_cli_program_trains_through_kills(program, reference, slots):
    run = program(faults=[{"replica": slot, "step": 7, "kind": "kill"} for slot in slots])
    assert isinstance(run.trainer.strategy, FaultTolerantStrategy)
    assert lost(run) == slots
    assert_bit_equal(run, reference)
    (saved,) = saved_configs(run.root).values()
    assert saved["trainer"]["strategy"]["init_args"]["heartbeat_timeout"] == 30


@pytest.mark.parametrize("hook", ["setup", "on_fit_start"])
@pytest.mark.parametrize("slot", [0, 1])
def test_a_kill_in_set_up_keeps_the_config(program, reference, tmp_path, slot, hook):
    arguments = {"marker": str(tmp_path / "struck"), "slot": slot, "hook": hook}
    run = program(callbacks=[{"class_path": f"{__name__}.Strike", "init_args": arguments}], logger=True)
    assert lost(run) == [slot]
    assert_bit_equal(run, reference)
    run.trainer.validate(run.model, datamodule=Data(), verbose=False)
    assert list(tmp_path.rglob("config*.yaml")) == [tmp_path / "lightning_logs/version_0/config.yaml"]


@pytest.mark.parametrize("slot", [0, 1])
def test_a_cli_program_resumes_in_the_same_folder(program, reference, tmp_path, slot):
    program("--trainer.max_steps=8")
    run = program(f"--ckpt_path={latest_snapshot(tmp_path / 'snapshots')}", faults=[{"replica": slot, "step": 10}])
    assert lost(run) == [slot]
    assert_bit_equal(run, reference)
    steps = {name: config["trainer"]["max_steps"] for name, config in saved_configs(tmp_path).items()}
    assert steps == {"config.yaml": 8, "config.1.yaml": -1}


def test_only_another_runs_config_is_refused(program, tmp_path):
    program(command="validate")
    program(command="validate")
    with pytest.raises(ConfigurationError, match=r"config\.yaml holds the configuration of another run"):
        program("--model.dropout=0.5", command="validate")
    assert saved_configs(tmp_path)["config.yaml"]["model"]["dropout"] == 0.2


def test_strategies_can_be_selected_by_name_or_class(program):
    assert isinstance(program(command=None, strategy="fault_tolerant").trainer.strategy, FaultTolerantStrategy)
    arguments = {"init_sync": "auto", "pre_barrier_timeout": 5, "start_method": "fork"}
    guarded = {"class_path": "lightning_ft.GuardedDDPStrategy", "init_args": arguments}
    assert isinstance(program(command=None, strategy=guarded).trainer.strategy, GuardedDDPStrategy)
