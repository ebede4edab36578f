"""The ways to choose the strategy besides building it: its name and variables, LightningCLI, and the old package."""

import sys

import pytest
import torch

from lightning_ft import ConfigurationError, Fault, FaultInjector, FaultTolerantModelParallelStrategy
from tests.harness import make_trainer
from tests.sharding.programs import Layers, Sharded, fit

NAME = "fault_tolerant_model_parallel"


def test_variables_give_the_sizes_that_no_argument_gives(tmp_path, monkeypatch):
    for name, text in {"DATA_PARALLEL_SIZE": "2", "TENSOR_PARALLEL_SIZE": "3", "MIN_REPLICAS": "2"}.items():
        monkeypatch.setenv(f"LIGHTNING_FT_{name}", text)
    by_name = make_trainer(tmp_path, strategy=NAME, devices=12).strategy
    assert (by_name._sizes, by_name._settings.min_replicas) == ((2, 3), 2)
    for strategy in (FaultTolerantModelParallelStrategy(4), FaultTolerantModelParallelStrategy(data_parallel_size=4)):
        assert make_trainer(tmp_path, strategy=strategy, devices=12).strategy._sizes == (4, 3)


def test_a_wrong_or_misspelt_variable_is_named_once(monkeypatch, capfd):
    for name in ("TENSOR_PARALLEL_SIZE", "DATA_PARALEL_SIZE", "MIN_REPLICA"):
        monkeypatch.setenv(f"LIGHTNING_FT_{name}", "0")
    with pytest.raises(ConfigurationError, match=r"size=0.* It comes from LIGHTNING_FT_TENSOR_PARALLEL_SIZE\.$"):
        FaultTolerantModelParallelStrategy()
    hints = sorted(line.partition("did you mean ")[2] for line in capfd.readouterr().err.splitlines())
    assert hints == ["LIGHTNING_FT_DATA_PARALLEL_SIZE?", "LIGHTNING_FT_MIN_REPLICAS?"]


def test_lightning_cli_knows_the_arguments_of_both_strategies(monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    options = {"accelerator": "cpu", "devices": 4, "strategy": "lightning_ft.FaultTolerantModelParallelStrategy"}
    options |= {"strategy.data_parallel_size": 2, "strategy.tensor_parallel_size": 1, "strategy.min_replicas": 2}
    monkeypatch.setattr(sys, "argv", ["main.py", *(f"--trainer.{name}={value}" for name, value in options.items())])
    strategy = LightningCLI(Sharded, run=False, seed_everything_default=False).trainer.strategy
    assert (strategy._sizes, strategy._settings.min_replicas) == ((2, 1), 2)


def test_the_old_trainer_gives_the_same_bits_through_a_kill(tmp_path, monkeypatch, reference):
    old = pytest.importorskip("pytorch_lightning")

    class Model(old.LightningModule):
        def __init__(self):
            super().__init__()
            self.recompute, self.low_precision, self.shape, self.is_configured = False, False, {}, False
            self.layers = Layers()

    methods = {name: value for name, value in vars(Sharded).items() if not name.startswith("_")}
    monkeypatch.setattr("tests.harness.Trainer", old.Trainer)
    monkeypatch.setenv("LIGHTNING_FT_DATA_PARALLEL_SIZE", "2")
    monkeypatch.setenv("LIGHTNING_FT_TENSOR_PARALLEL_SIZE", "1")
    faults = [FaultInjector([Fault(1, 1)])]
    run = fit(tmp_path, make_model=type("Old", (Model,), methods), strategy=NAME, callbacks=faults)
    assert isinstance(run.trainer, old.Trainer) and len(run.events("healed")) == 1
    torch.testing.assert_close(run.state, reference.state, rtol=0, atol=0)
