"""Callbacks, arguments and habits of ddp programs."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ModelPruning
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, IterableDataset

from lightning_ft import ConfigurationError, FaultTolerantStrategy, GuardedDDPStrategy, ReplicaFailed, Snapshot
from tests.harness import Net, assert_bit_equal, fit, make_trainer
from tests.plugin.oracles import Plain, keeps_its_bits, kills, like_ddp, like_ddp_and_exact, loader, run, stepwise


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make_pruning_permanent": False, "use_lottery_ticket_hypothesis": False, "use_global_unstructured": False},
    ],
    ids=["by default", "layer by layer and with masks"],
)
def test_pruning_follows_ddp_and_keeps_its_bits(tmp_path, options):
    def program():
        return stepwise(Plain, callbacks=[ModelPruning("l1_unstructured", amount=0.2, **options)])()

    if not options:  # The caller of "ddp_fork" gets no masks.
        like_ddp(tmp_path / "beside ddp", program)
    ours = keeps_its_bits(tmp_path, program)
    assert (ours.model.middle.weight == 0).any() and hasattr(ours.model.middle, "weight_mask") == bool(options)


def test_a_lambda_callback_edits_the_batches_that_are_taken_over(tmp_path):
    edits = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batch[0].mul_(0.5))
    like_ddp_and_exact(tmp_path, lambda: {"make_model": Plain, "callbacks": [edits]})


def test_none_from_one_replicas_step_under_a_scaler_is_lightnings_error(tmp_path):
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            return None if (self.global_rank, batch_idx) == (1, 3) else super().training_step(batch, batch_idx)

    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
    with pytest.raises(ReplicaFailed, match="returning None in distributed training"):
        fit(tmp_path, Skips, plugins=plugins, devices=2)


class Noise(IterableDataset):
    def __init__(self, draw):
        self.draw, self.generator = draw, np.random.default_rng(0)

    def __iter__(self):
        for _ in range(48):
            yield torch.tensor([self.draw(self) for _ in range(6)]), 0


@pytest.mark.parametrize(
    ("draw", "workers"),
    [(lambda _: np.random.rand(), 0), (lambda _: random.random(), 1), (lambda self: self.generator.random(), 0)],
    ids=["numpy", "random in a worker", "its own generator"],
)
def test_an_unseeded_stream_differs_by_rank_and_keeps_its_bits(tmp_path, draw, workers):
    class Compares(Plain):
        def training_step(self, batch, batch_idx):
            assert len(self.all_gather(batch[0][0, 0]).unique()) == 2
            return super().training_step(batch, batch_idx)

    def stream():
        return DataLoader(Noise(draw), batch_size=6, num_workers=workers)

    keeps_its_bits(tmp_path, stepwise(Compares, stream, before=lambda *_: os.environ.pop("PL_GLOBAL_SEED")))


class Announces(Callback):
    def __init__(self, path, broadcasts):
        self.path, self.broadcasts = path, broadcasts

    def on_train_epoch_start(self, trainer, module):
        if trainer.is_global_zero:
            with open(self.path, "a") as file:
                file.write(f"{trainer.current_epoch} ")
        if self.broadcasts:
            module.begun = [*getattr(module, "begun", []), trainer.current_epoch]
            module.scale = trainer.strategy.broadcast(trainer.current_epoch + 1 if trainer.is_global_zero else None) / 2


@pytest.mark.parametrize("source", ["a snapshot", "a checkpoint"])
def test_replayed_hooks_repeat_nothing_as_rank_zero(tmp_path, source):
    def train(name, *more, **options):
        hooks = Announces(tmp_path / f"{name} plain", False), Announces(tmp_path / f"{name} broadcasting", True)
        return run(tmp_path, lambda: {"make_model": Plain}, *hooks, *more, enable_checkpointing=True, **options)

    saver = Snapshot(tmp_path / "saved") if source == "a snapshot" else ModelCheckpoint(tmp_path / "saved")
    train("first", saver, *kills(), max_epochs=3)
    assert (tmp_path / "first plain").read_text() == (tmp_path / "first broadcasting").read_text() == "0 1 2 "
    resumed = train("second", ckpt_path=max((tmp_path / "saved").glob("*.ckpt")), max_epochs=4)
    assert (tmp_path / "second plain").read_text() == "3 " and resumed.model.scale == 2
    assert resumed.model.begun == [0, 1, 2, 3]
    # Only a snapshot knows what was broadcast.
    assert (tmp_path / "second broadcasting").read_text() == ("3 " if source == "a snapshot" else "0 1 2 3 ")


def test_ddps_tuning_makes_no_difference(tmp_path):
    tuning = {"static_graph": True, "gradient_as_bucket_view": True, "bucket_cap_mb": 1, "timeout": 5}
    ours = fit(tmp_path, strategy=tuning | {"broadcast_buffers": True, "ddp_comm_hook": None}, max_steps=2)
    assert_bit_equal(ours, fit(tmp_path, max_steps=2))
    assert FaultTolerantStrategy(start_method="popen")._settings.start_method == "script"


@pytest.mark.parametrize(
    "argument", [{"broadcast_buffers": False}, {"ddp_comm_hook": print}, {"model_averaging_period": 4}]
)
def test_ddps_arguments_that_change_the_result_are_refused(argument):
    with pytest.raises(ConfigurationError, match=next(iter(argument))):
        FaultTolerantStrategy(**argument)


def test_a_misspelt_argument_is_an_error():
    with pytest.raises(TypeError, match="min_replica"):
        FaultTolerantStrategy(min_replica=2)


def test_variables_give_the_settings_that_no_argument_gives(tmp_path):
    given = {"MIN_REPLICAS": "\ufeff2\r\n", "PRE_BARRIER": "FALSE", "STOP_SIGNAL": "sigusr2", "BATCH_POLICY": "Wait"}
    given |= {"STALL_TIMEOUT": "1e3", "VERIFY_EVERY": "None", "QUORUM_TIMEOUT": "", "COORDINATOR": "tcp://a:1/Run"}
    os.environ.update({f"LIGHTNING_FT_{name}": text for name, text in given.items()})
    strategy = make_trainer(tmp_path, strategy="ddp_fault_tolerant").strategy
    expected = {"min_replicas": 2, "pre_barrier": False, "stop_signal": signal.SIGUSR2, "batch_policy": "wait"}
    expected |= {"stall_timeout": 1000, "verify_every": None, "quorum_timeout": 600}
    assert expected.items() <= vars(strategy._settings).items() and strategy._coordinator == "tcp://a:1/Run"
    assert FaultTolerantStrategy(min_replicas=1)._settings.min_replicas == 1
    assert GuardedDDPStrategy()._pre_barrier is False


def test_a_wrong_or_misspelt_variable_is_named(capfd):
    os.environ.update(LIGHTNING_FT_MAX_RESPAWNS="many", LIGHTNING_FT_MIN_REPLICA="2")
    with pytest.raises(ConfigurationError, match=r"max_respawns='many'.*comes from LIGHTNING_FT_MAX_RESPAWNS"):
        FaultTolerantStrategy()
    assert "did you mean LIGHTNING_FT_MIN_REPLICAS?" in capfd.readouterr().err


def test_replicas_have_the_variables_of_their_rank(tmp_path):
    def check(trainer, module):
        names = ("RANK", "GLOBAL_RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")
        (tmp_path / " ".join(os.environ[name] for name in names)).touch()

    fit(tmp_path, callbacks=[LambdaCallback(on_train_end=check)], max_steps=1, devices=2, train=loader())
    assert sorted(path.name for path in tmp_path.glob("* *")) == ["0 0 0 0 2", "1 1 1 0 2"]
