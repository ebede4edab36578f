"""Runs on GPUs, real or simulated. Replicas get one each where there are enough, and otherwise take turns on them."""

import os
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.gpu_runs import AsSeparateHosts
from lightning_ft import FaultTolerantStrategy
from lightning_ft.plugin.launch import refusals
from tests.gpu import simulated
from tests.harness import Net, Points, Run, WithoutNoise

GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="needs a CUDA device, or `make test-simulated-gpu`")
needs_simulated_gpus = pytest.mark.skipif(not simulated.IS_ON, reason="`make test-simulated-gpu` runs it")
on_each_backend = pytest.mark.parametrize("backend", ["gloo", "nccl"])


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


def ddp(**arguments):
    return DDPStrategy(**{"start_method": "fork", "find_unused_parameters": True} | arguments)


def make_trainer(root, backend, *, replicas=3, strategy=FaultTolerantStrategy, **options):
    """`strategy` makes one from the devices and the backend."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    devices = [torch.device("cuda", slot % GPUS) for slot in range(replicas)]
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = Trainer(
        accelerator="cuda",
        devices=min(replicas, GPUS),
        strategy=strategy(process_group_backend=backend, parallel_devices=devices),
        default_root_dir=root,
        **quiet | {"max_epochs": 2, "deterministic": True} | options,
    )
    if replicas > GPUS:
        trainer.strategy.accelerator = AsSeparateHosts()
    return trainer


def sharing_allowed():
    return mock.patch.object(refusals, "check_devices")


def fit(root, backend, make_model=Noisy, *, train=None, ckpt_path=None, **options):
    """With 3 replicas: 2 epochs of 8 steps."""
    seed_everything(0, verbose=False)
    model, trainer = make_model(), make_trainer(root, backend, **options)
    train = train or DataLoader(Points(), batch_size=4, shuffle=True)
    with sharing_allowed():
        trainer.fit(model, train, DataLoader(Points(24, seed=1), batch_size=4), ckpt_path=ckpt_path)
    return Run(trainer, model, root)
