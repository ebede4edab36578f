"""The program that wrote the stored snapshot. It must not change, so it shares nothing with other tests."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_ft import FaultTolerantModelParallelStrategy

SAVED_STEP = 3


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)
        with torch.no_grad():
            self.layer.weight.copy_(torch.arange(6.0).view(3, 2) / 7)
            self.layer.bias.zero_()

    def configure_model(self):
        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def train(root, ckpt_path=None, callbacks=()):
    """Two epochs of four steps."""
    model = Line()
    Trainer(
        accelerator="cpu",
        devices=2,
        strategy=FaultTolerantModelParallelStrategy(2, 1),
        max_epochs=2,
        callbacks=list(callbacks),
        default_root_dir=root,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(torch.arange(32.0).view(16, 2).sin(), batch_size=2), ckpt_path=ckpt_path)
    return model
