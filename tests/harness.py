"""A small but awkward training program, and ways to run it and to strike it with real signals."""

import json
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.fabric.plugins.environments import lightning as lightning_environment
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_ft import FaultTolerantStrategy
from tests.as_script import may_run_as_a_script
from tests.gpu import simulated
from tests.ports import reserve_port

# Lightning lets go of the port that it finds for ddp, and another test may take it before rank 0 listens.
lightning_environment.find_free_network_port = reserve_port

SAMPLES = 94
"""Not a multiple of 2 * 4 or 3 * 4, so epochs have padding or a short batch."""


class Points(Dataset):
    def __init__(self, size=SAMPLES, seed=0, noise=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(size, 6, generator=generator)
        self.targets = (self.inputs[:, :3].sum(1) > 0).long()
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index] + self.noise * torch.randn(6) if self.noise else self.inputs[index]
        return inputs, self.targets[index], index


class Net(LightningModule):
    """Dropout, BatchNorm and a warm-up schedule. `commits` counts how often each sample's gradient was applied."""

    def __init__(self, dropout=0.2, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 2)
        )
        self.ledger = nn.Parameter(torch.zeros(SAMPLES))
        self.register_buffer("commits", torch.zeros(SAMPLES, dtype=torch.long))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        inputs, targets, indices = batch
        loss = nn.functional.cross_entropy(self(inputs), targets)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(inputs))
        return loss + self.ledger[indices].sum()

    def on_before_optimizer_step(self, optimizer):
        # Read from the reduced gradient, so it is what the step really contains. The elastic policy rescales it.
        counts = self.ledger.grad / self.ledger.grad[self.ledger.grad > 0].min()
        self.commits += counts.round().long()
        self.ledger.grad = None

    def validation_step(self, batch, batch_idx):
        inputs, targets, _ = batch
        self.log("val_loss", nn.functional.cross_entropy(self(inputs), targets), sync_dist=True, batch_size=len(inputs))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 8))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


class WithoutNoise(Net):
    """No dropout, and no bias before BatchNorm, whose gradient is pure rounding noise."""

    def __init__(self):
        super().__init__(dropout=0)
        self.layers[0] = nn.Linear(6, 16, bias=False)


@dataclass
class Run:
    trainer: Trainer
    model: LightningModule
    root: Path

    def events(self, name=None):
        return read_events(self.root, name)

    @property
    def metrics(self):
        return {name: float(value) for name, value in self.trainer.callback_metrics.items()}


def make_trainer(root, *, strategy=None, devices=3, **options):
    """`strategy`: a dict of arguments for ours (the default), or anything that Trainer takes, such as "ddp_fork"."""
    if strategy is None or isinstance(strategy, dict):
        strategy = FaultTolerantStrategy(**(strategy or {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "enable_checkpointing": False}
    device = {"accelerator": "cuda", "deterministic": True} if simulated.IS_ON else {"accelerator": "cpu"}
    options = quiet | defaults | device | options
    return Trainer(devices=devices, strategy=strategy, default_root_dir=root, **options)


@may_run_as_a_script
def fit(root, make_model=Net, *, train=None, val=None, datamodule=None, ckpt_path=None, seed=0, before=None, **options):
    """With 3 replicas and the defaults: 3 epochs of 8 batches, 4 steps each. False leaves a loader out."""
    seed_everything(seed, verbose=False)
    model, trainer = make_model(), make_trainer(root, **options)
    if before is not None:
        before(trainer, model)
    if datamodule is not None:
        trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
    else:
        train = DataLoader(Points(), batch_size=4, shuffle=True) if train is None else train
        val = DataLoader(Points(24, seed=1), batch_size=4) if val is None else val
        trainer.fit(model, None if train is False else train, val or None, ckpt_path=ckpt_path)
    return Run(trainer, model, Path(root))


def read_events(root, name=None):
    lines = [
        line for file in sorted(Path(root).glob("ft_events/*.jsonl")) for line in file.read_text().split("\n")[:-1]
    ]
    events = sorted(map(json.loads, lines), key=lambda event: event["time"])
    return [event for event in events if name in (None, event["event"])]


def assert_bit_equal(run, reference):
    """Weights, buffers, optimizer state, schedule and step count."""

    def everything(r):
        return {
            "model": r.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in r.trainer.optimizers],
            "rates": [group["lr"] for optimizer in r.trainer.optimizers for group in optimizer.param_groups],
            "step": r.trainer.global_step,
        }

    torch.testing.assert_close(everything(run), everything(reference), rtol=0, atol=0, equal_nan=True)


def is_the_users(key):
    """False for the figures that the strategy adds to a log, which differ from run to run."""
    return not key.startswith("ft/")


def wait_until(condition, timeout=60):
    """Polls for an event, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not hold within {timeout} s"
        time.sleep(0.005)
    return value


class Once:
    """True for the first caller among all processes."""

    def __init__(self, root):
        Path(root).mkdir(parents=True, exist_ok=True)
        self.marker = Path(tempfile.mkdtemp(dir=root, prefix="once")) / "fired"

    def __call__(self):
        try:
            self.marker.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @property
    def fired(self):
        return self.marker.exists()

    def kill(self, signum=signal.SIGKILL):
        if self():
            os.kill(os.getpid(), signum)


class KillIn(Callback):
    """SIGKILLs the replica in `slot`, once, at the first call of `hook` with `step` or more steps committed."""

    def __init__(self, root, slot, step=0, hook="on_train_batch_start", signum=signal.SIGKILL):
        self.once, self.slot, self.step, self.signum = Once(root), slot, step, signum
        setattr(self, hook, self._strike)

    def _strike(self, trainer, *args, **kwargs):
        if trainer.global_rank == self.slot and trainer.global_step >= self.step and not trainer.sanity_checking:
            self.once.kill(self.signum)


class AwaitReplacements(Callback):
    """Tiny steps would end the run before a replacement is up. This holds the given steps until one has asked to join.

    It is then healed at the end of that step, unless that is the run's last.
    """

    def __init__(self, *steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, *args):
        member = trainer.strategy._replica.member
        if trainer.global_step in self.steps and len(member.flags) < trainer.world_size:
            wait_until(lambda: member.vitals.joiners_waiting)
