"""Programs whose results a release has recorded. They use public names only, and stand for users' own: change none.

Their arithmetic is elementwise and rounds alike on every processor, so that recorded bits hold on any machine.
"""

import hashlib
import random
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler
from torchmetrics import MeanMetric

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy, Snapshot

WIDTH = 8
SAVED_STEP = 4
"""In the middle of the second epoch, of three steps each."""


def noise():
    """From all three global generators."""
    return (torch.randint(1000, (WIDTH,)) + np.random.randint(1000) + random.getrandbits(8)) / torch.tensor(7.0)


class Noisy(Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return noise() + index


class NoisyStream(IterableDataset):
    def __init__(self, trainer=None):
        self.trainer = trainer

    def __iter__(self):
        return (noise() + (self.trainer.global_rank if self.trainer else 0) for _ in range(6))


class Automatic(LightningModule):
    def __init__(self, **hyperparameters):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.weight = torch.nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("seen", torch.zeros(WIDTH))
        self.score = hyperparameters.get("score", MeanMetric())

    def loss(self, batch):
        self.seen += batch[0]
        return (self.weight * (batch[0] + noise() + self.weight.detach() / 4)).sum()

    def training_step(self, batch, batch_idx):
        self.log("first", batch[0, 0], on_step=False, on_epoch=True, sync_dist=True)
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.weight.grad += noise()

    def validation_step(self, batch, batch_idx):
        self.score(batch[0, 0] + noise()[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125, momentum=0.5)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()


def train(root, kind="automatic", *, callbacks=(), model=None, logger=False, max_epochs=3, **arguments):
    seed_everything(1, verbose=False)
    model = model or (Manual() if kind == "manual" else Automatic())
    trainer = Trainer(
        accelerator="cpu",
        devices=3,
        strategy=FaultTolerantStrategy(),
        callbacks=list(callbacks),
        max_epochs=max_epochs,
        accumulate_grad_batches=2 if kind == "automatic" else 1,
        default_root_dir=root,
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if kind == "stream":
        loaders = DataLoader(NoisyStream(trainer)), DataLoader(NoisyStream())
    elif kind == "sampler":
        loaders = DataLoader(Noisy(), sampler=RandomSampler(Noisy(), replacement=True)), DataLoader(Noisy())
    else:
        loaders = DataLoader(Noisy(), shuffle=True), DataLoader(Noisy(), batch_size=3)
    trainer.fit(model, *loaders, **arguments)
    return trainer


KINDS = ("automatic", "manual", "sampler", "stream")


def outcome(trainer):
    model, momentum = trainer.lightning_module, trainer.optimizers[0].state_dict()["state"][0]["momentum_buffer"]
    bits = torch.cat([model.weight.detach(), model.seen, momentum]).numpy().tobytes()
    return {"step": trainer.global_step, "hash": hashlib.sha256(bits).hexdigest()}


class SeedsInHooks(Callback):
    """Replica 1 lists the seed under which each hook runs."""

    HOOKS = (
        *("on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_end"),
        *("on_train_epoch_start", "on_train_epoch_end", "on_train_batch_start", "on_train_batch_end"),
        *("on_before_backward", "on_after_backward", "on_before_optimizer_step"),
        *("on_validation_start", "on_validation_batch_start", "on_validation_epoch_end", "on_validation_end"),
    )

    def __init__(self, root):
        self.file = Path(root, "seeds")
        for hook in self.HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook, **__: self.note(trainer, hook))

    def note(self, trainer, hook):
        if trainer.global_rank == 1:
            with self.file.open("a") as file:
                file.write(f"{hook} {torch.initial_seed()}\n")


def seeds(root, kind):
    recorder = SeedsInHooks(root)
    train(root, kind, callbacks=[recorder], max_epochs=1)
    return recorder.file.read_text().splitlines()


def train_through_a_kill(root, **arguments):
    snapshot = Snapshot(Path(root, "snapshots"), every_n_steps=SAVED_STEP)
    return train(root, callbacks=[snapshot, FaultInjector([Fault(0, 1)])], **arguments)


def train_with_objects(root, **arguments):
    """Its hyperparameters put the import paths of our classes, public and private, into its snapshots."""
    logger, faults = CSVLogger(root), FaultInjector([Fault(0, 100)])
    snapshot = Snapshot(Path(root, "snapshots"), every_n_steps=SAVED_STEP)
    model = Automatic(log=logger, faults=faults, snapshot=snapshot, score=MeanMetric())
    return train(root, callbacks=[snapshot, faults], model=model, logger=logger, **arguments)
