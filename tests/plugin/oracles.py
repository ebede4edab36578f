"""Runs one program under ddp, under our strategy, and through the loss of every replica in turn."""

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, Snapshot
from tests.harness import AwaitReplacements, Once, Points, assert_bit_equal, fit, wait_until


class Plain(LightningModule):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.middle, self.head = nn.Linear(8, 8), nn.Linear(8, 2)
        self.to(dtype)

    def forward(self, inputs):
        return self.head(self.middle(self.backbone(inputs)).tanh())

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trainable, lr=0.1, momentum=0.9, weight_decay=0.01)


class Recorded(Plain):
    """Notes which samples each update contains, so that a single process can repeat a run whose steps vary."""

    def __init__(self):
        super().__init__()
        self.backbone[1] = nn.Identity()
        self.ledger = nn.Parameter(torch.zeros(100, dtype=torch.float64))
        self.register_buffer("contents", torch.zeros(60, 100, dtype=torch.bool))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.ledger[batch[2]].sum()

    def on_before_optimizer_step(self, optimizer):
        self.contents[self.global_step], self.ledger.grad = self.ledger.grad > 0, None

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]

    @property
    def updates(self):
        return [row.nonzero().flatten().tolist() for row in self.contents if row.any()]


def loader(dataset=None, **options):
    """On two replicas: 8 batches an epoch, the last one short."""
    return DataLoader(Points() if dataset is None else dataset, **({"batch_size": 6} | options))


class Module(LightningDataModule):
    """Builds its loader in each replica, from the trainer."""

    def __init__(self, make_loader):
        super().__init__()
        self.make_loader = make_loader

    def train_dataloader(self):
        return self.make_loader(self.trainer)


def built_in_a_hook(make_loader, **options):
    return lambda: {"make_model": Plain, "datamodule": Module(make_loader)} | options


def kills(follower=1, leader=6):
    """The follower dies and is healed, and then the leader, so that a replacement's state is what `fit` returns."""
    return [FaultInjector([Fault(1, follower), Fault(0, leader)]), AwaitReplacements(follower + 1, leader + 1)]


class Outage(Callback):
    """Kills the replica in `slot` as step `steps[0]` begins, and has its replacement healed after `steps[-1]`.

    With None for the first, the test calls `kill.kill()` where it wants.
    """

    def __init__(self, root, slot, steps):
        self.slot, self.steps, self.over = slot, steps, root / f"outage of {slot} from {steps[0]}"
        self.kill = Once(root)

    def on_train_start(self, trainer, module):
        if trainer.global_rank == self.slot and self.kill.fired:
            wait_until(self.over.exists)

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_rank == self.slot and trainer.global_step == self.steps[0]:
            self.kill.kill()
        if trainer.global_step == self.steps[-1]:
            self.over.touch()
            AwaitReplacements(self.steps[-1]).on_train_batch_start(trainer)


def run(root, program, *callbacks, **overrides):
    """`program()` gives fresh arguments for `fit`. By default: 2 replicas, 3 epochs of 4 steps, float64."""
    options = {"devices": 2, "precision": "64-true", "train": loader(), "val": False} | program() | overrides
    return fit(root, **options | {"callbacks": [*options.get("callbacks", ()), *callbacks]})


def verdict(ours):
    """Why the run says that it is not bit-exact."""
    (event,) = ours.events("verdict")
    assert event["exact"] == (not ours.events("inexact"))
    return event["cause"]


def policies(ours):
    return [event["policy"] for event in ours.events("policy")]


def assert_both_replaced(faulty):
    assert [(e["replica"], e["cause"]) for e in faulty.events("lost")] == [
        (slot, "killed by SIGKILL") for slot in (1, 0)
    ]
    assert [event["replica"] for event in faulty.events("healed")] == [1, 0]


def assert_same_weights(ours, oracle, atol=1e-9):
    torch.testing.assert_close(ours.model.state_dict(), oracle.model.state_dict(), rtol=0, atol=atol)


def like_ddp(root, program, *, atol=1e-9, ddp="ddp_fork"):
    # The caller's model receives ddp's weights, in its own dtype.
    oracle, ours = run(root / "ddp", program, strategy=ddp), run(root / "healthy", program)
    assert not ours.events("lost")
    assert_same_weights(ours, oracle, atol)
    return ours


def exact_through_kills(root, program, healthy=None, **steps):
    healthy = healthy or run(root / "healthy", program)
    faulty = run(root / "faulty", program, *kills(**steps))
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, healthy)
    return faulty


def stepwise(make_model, make_loader=loader, **options):
    """3 epochs of 8 steps."""
    return lambda: {"make_model": make_model, "train": make_loader(), "accumulate_grad_batches": 1} | options


def keeps_its_bits(root, make, *, follower=9, leader=18, resume=12):
    healthy = run(root / "healthy", make, Snapshot(root / "snapshots", every_n_steps=resume, keep=9))
    faulty = exact_through_kills(root, make, healthy, follower=follower, leader=leader)
    resumed = run(root / "resumed", make, ckpt_path=next(root.glob(f"snapshots/step-{resume:08}*")))
    assert_bit_equal(resumed, healthy)
    assert [verdict(each) for each in (healthy, faulty, resumed)] == [None] * 3
    return faulty


def like_ddp_and_exact(root, program, *, follower=1, leader=6, **comparison):
    return exact_through_kills(root, program, like_ddp(root, program, **comparison), follower=follower, leader=leader)


def assert_like_one_process(ours, dataset):
    """Each of a `Recorded` run's updates is the mean over its samples, at the learning rate of its step."""
    steps = DataLoader(dataset, batch_sampler=ours.model.updates)
    alone = {"strategy": "auto", "devices": 1, "max_epochs": 1, "accumulate_grad_batches": 1}
    assert_same_weights(ours, run(ours.root / "single", lambda: {"make_model": Recorded}, train=steps, **alone))
