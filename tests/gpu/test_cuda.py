"""Runs on real GPUs. Each test skips without as many as it needs, and none has ever been run."""

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy, Snapshot, latest_snapshot
from tests.harness import AwaitReplacements, Net, Points, Run, WithoutNoise, assert_bit_equal


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} or more CUDA devices")


SHARED = pytest.param("gloo", [0, 0, 0], marks=needs_gpus(1), id="three replicas on one GPU")
TWO = pytest.param("nccl", [0, 1], marks=needs_gpus(2), id="NCCL on two")
THREE = pytest.param("nccl", [0, 1, 2], marks=needs_gpus(3), id="NCCL on three")


class DeterministicLoss:
    """Avoids `nll_loss`, which torch may refuse on CUDA under `deterministic=True`."""

    def training_step(self, batch, batch_idx):
        inputs, targets, indices = batch
        loss = nn.functional.mse_loss(self(inputs)[:, 0].float(), targets.float())
        self.log("train_loss", loss, on_epoch=True, sync_dist=True, batch_size=len(inputs))
        return loss + self.ledger[indices].sum()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch[0]).float().square().mean(), sync_dist=True, batch_size=len(batch[0]))

    def on_train_epoch_end(self):
        assert self.all_gather(self.commits).device == self.device


class Noisy(DeterministicLoss, Net):
    pass


class Quiet(DeterministicLoss, WithoutNoise):
    pass


def fit(root, backend, gpus, model=Noisy, *, strategy=None, ckpt_path=None, **options):
    seed_everything(0, verbose=False)
    if not isinstance(strategy, str):
        devices = [torch.device("cuda", index) for index in gpus]
        strategy = FaultTolerantStrategy(process_group_backend=backend, parallel_devices=devices, **(strategy or {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    options = quiet | {"max_epochs": 2, "deterministic": True, "devices": sorted(set(gpus))} | options
    model, trainer = model(), Trainer(accelerator="cuda", strategy=strategy, default_root_dir=root, **options)
    loaders = DataLoader(Points(), batch_size=4, shuffle=True), DataLoader(Points(24, seed=1), batch_size=4)
    trainer.fit(model, *loaders, ckpt_path=ckpt_path)
    return Run(trainer, model, root)


@pytest.mark.parametrize(("backend", "gpus"), [SHARED, TWO, THREE])
@pytest.mark.parametrize("kind", ["kill", "freeze"])
def test_a_lost_leader_changes_no_bit(tmp_path, backend, gpus, kind):
    run = fit(tmp_path / "faults", backend, gpus, callbacks=[FaultInjector([Fault(0, 3, kind)]), AwaitReplacements(6)])
    assert [event["replica"] for event in run.events("lost")] == [0] and len(run.events("healed")) == 1
    assert_bit_equal(run, fit(tmp_path / "reference", backend, gpus))


@pytest.mark.parametrize(("backend", "gpus"), [SHARED, TWO])
def test_a_resumed_run_changes_no_bit(tmp_path, backend, gpus):
    folder = tmp_path / "snapshots"
    fit(tmp_path / "first", backend, gpus, callbacks=[Snapshot(folder, every_n_steps=2)], max_steps=5)
    run = fit(tmp_path / "second", backend, gpus, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder))
    assert_bit_equal(run, fit(tmp_path / "reference", backend, gpus))


class Waits(Noisy):
    def __init__(self):
        super().__init__()
        self.teacher, self.centre = nn.Linear(16, 2).requires_grad_(False), None

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.layers[-1].weight.data, 0.1)
        total = batch[0].mean(0)
        torch.distributed.all_reduce(total)
        self.centre = batch[0].mean(0) if self.centre is None else (self.centre + total) / 4
        return super().training_step((batch[0] - self.centre, *batch[1:]), batch_idx) * self.teacher.weight.norm()


@pytest.mark.parametrize(("backend", "gpus"), [SHARED, TWO])
def test_a_step_that_waits_changes_no_bit(tmp_path, backend, gpus):
    run = fit(tmp_path / "faults", backend, gpus, Waits, callbacks=[FaultInjector([Fault(1, 0), Fault(0, 3)])])
    assert len(run.events("healed")) == 2 and run.events("verdict")[0]["exact"]
    assert_bit_equal(run, fit(tmp_path / "reference", backend, gpus, Waits))


@needs_gpus(2)
def test_nccls_own_all_reduce_follows_ddp_through_a_kill(tmp_path):
    faults = [FaultInjector([Fault(1, 3)]), AwaitReplacements(6)]
    run = fit(tmp_path / "ours", "nccl", [0, 1], Quiet, strategy={"reduction": "native"}, callbacks=faults)
    reference = fit(tmp_path / "ddp", None, [0, 1], Quiet, strategy="ddp_spawn")
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict(), rtol=1e-3, atol=1e-4)
