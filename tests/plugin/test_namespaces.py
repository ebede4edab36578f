"""Programs that import `pytorch_lightning`, wholly or in part. `make test-old-name` runs the core tests with it."""

import copy
import pickle

import lightning.pytorch as new
import pytest
import torch

from lightning_ft import ConfigurationError, FaultTolerantStrategy, GuardedDDPStrategy, Snapshot, latest_snapshot
from tests.harness import Net, assert_bit_equal, fit, make_trainer
from tests.plugin import oracles
from tests.ports import reserve_port
from tests.programs import run_python


@pytest.fixture
def old(monkeypatch):
    package = pytest.importorskip("pytorch_lightning")
    monkeypatch.setattr("lightning_fabric.plugins.environments.lightning.find_free_network_port", reserve_port)
    return package


def in_the_old_name(old, root, monkeypatch, **options):
    """The harness's own run."""
    methods = {name: value for name, value in vars(Net).items() if not name.startswith("_")}

    class Model(old.LightningModule):
        def __init__(self):
            super().__init__()
            twin = Net()
            self.layers, self.ledger, self.commits = twin.layers, twin.ledger, torch.nn.Buffer(twin.commits)

    with monkeypatch.context() as patches:
        patches.setattr("tests.harness.Trainer", old.Trainer)
        patches.setattr("tests.harness.Callback", old.Callback)
        return fit(root, type("Old", (Model,), methods), devices=2, **options)


class Subclass(FaultTolerantStrategy):
    def setup(self, trainer):
        super().setup(trainer)
        trainer.lightning_module.set_up_by = type(self).__name__


@pytest.mark.parametrize("strategy", [FaultTolerantStrategy, Subclass, lambda: "ddp_fault_tolerant"])
def test_the_old_trainer_gives_the_same_bits_through_kills(old, tmp_path, monkeypatch, strategy):
    faults, waiter = oracles.kills()
    waits = old.callbacks.LambdaCallback(on_train_batch_start=waiter.on_train_batch_start)
    ours = in_the_old_name(old, tmp_path, monkeypatch, strategy=strategy(), callbacks=[faults, waits])
    oracles.assert_both_replaced(ours)
    assert_bit_equal(ours, fit(tmp_path / "new", devices=2))
    assert isinstance(ours.trainer.strategy, FaultTolerantStrategy)
    assert getattr(ours.model, "set_up_by", None) == ("Subclass" if strategy is Subclass else None)


def test_guarded_ddp_is_the_old_trainers_ddp(old, tmp_path, monkeypatch):
    ours = in_the_old_name(old, tmp_path, monkeypatch, strategy=GuardedDDPStrategy(start_method="fork"))
    oracle = in_the_old_name(old, tmp_path / "ddp", monkeypatch, strategy="ddp_fork")
    oracles.assert_same_weights(ours, oracle, atol=0)
    assert ours.events("init_sync")


def test_a_strategy_can_be_copied_and_given_to_the_other_trainer(old):
    strategy = old.Trainer(accelerator="cpu", strategy=FaultTolerantStrategy(min_replicas=2), logger=False).strategy
    for duplicate in (copy.deepcopy(strategy), pickle.loads(pickle.dumps(strategy))):
        assert type(duplicate) is type(strategy) and duplicate._settings.min_replicas == 2
    strategy.accelerator = strategy.precision_plugin = None
    assert type(new.Trainer(strategy=strategy, logger=False).strategy) is FaultTolerantStrategy


def test_parts_of_the_other_package_are_refused_before_any_replica_starts(old, tmp_path):
    trainer = make_trainer(tmp_path, devices=1, max_steps=1, logger=old.loggers.CSVLogger(tmp_path))
    with pytest.raises(ConfigurationError, match=r"built on pytorch_lightning's CSVLogger.*same one of the two"):
        trainer.fit(Net(), oracles.loader())
    assert not (tmp_path / "ft_events").exists()


def test_snapshots_work_under_the_old_trainers_own_strategies(old, tmp_path, monkeypatch):
    def train(steps):
        options = {"strategy": "ddp_fork", "max_steps": steps, "ckpt_path": latest_snapshot(tmp_path / "s")}
        in_the_old_name(old, tmp_path, monkeypatch, callbacks=Snapshot(tmp_path / "s"), **options)
        return torch.load(latest_snapshot(tmp_path / "s"))["global_step"]

    assert [train(2), train(4)] == [2, 4]


def test_we_never_import_the_old_package_and_serve_it_when_it_comes(old, tmp_path):
    program = "import sys, lightning_ft, lightning; assert 'pytorch_lightning' not in sys.modules\n"
    run_python(tmp_path, "-c", program + "import pytorch_lightning as pl; pl.Trainer(strategy='fault_tolerant')")
