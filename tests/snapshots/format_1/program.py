"""The program that wrote the snapshot beside it. Both stand for what users hold, so change neither.

It was run once, from the repository's root, as `python -m tests.snapshots.format_1.program`.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ft import FaultTolerantStrategy, Snapshot, latest_snapshot

SAMPLES, STEPS_PER_EPOCH, EPOCHS = 32, 4, 3
SAVED_STEP = 6


class Line(LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.layers(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.rate, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(root):
    """Starts, or resumes from `root / "snapshots"`."""
    seed_everything(1, verbose=False)
    numbers = torch.arange(SAMPLES, dtype=torch.float32)[:, None]
    data = TensorDataset(torch.cat([numbers.sin(), numbers.cos()], 1), numbers / SAMPLES)
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=FaultTolerantStrategy(),
        callbacks=[Snapshot(root / "snapshots", every_n_steps=SAVED_STEP)],
        max_epochs=EPOCHS,
        default_root_dir=root,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Line(), DataLoader(data, batch_size=4, shuffle=True), ckpt_path=latest_snapshot(root / "snapshots"))
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch))
        (snapshot,) = Path(scratch, "snapshots").glob(f"step-{SAVED_STEP:08d}-*")
        shutil.copy(snapshot, Path(__file__).parent)
