"""State that is in no checkpoint, and in no plain view either. A replacement and a resumed run get it all the same."""

import copy
import itertools
import time

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging

from lightning_ft import Fault, FaultInjector, Snapshot
from tests.harness import AwaitReplacements, KillIn, Points, assert_bit_equal
from tests.plugin.oracles import Plain, loader, policies, run, verdict
from tests.plugin.test_waiting import program


class Graded(Points):
    def __init__(self):
        super().__init__()
        self.level = 1.0

    def __getitem__(self, index):
        inputs, *rest = super().__getitem__(index)
        return inputs * self.level, *rest


class SetByHooks(Plain):
    """All replicas change these alike, so steps can still be taken over."""

    scale, beta = None, 1.0

    def on_validation_epoch_end(self):
        self.scale = self.scale or 0.5  # in the sanity check, which a replacement skips

    def on_train_start(self):
        self.anchor, self.began = self.head.weight.detach().clone(), time.time()
        self.schedule = torch.optim.lr_scheduler.StepLR(self.trainer.optimizers[0], 3, 0.5)

    def training_step(self, batch, batch_idx):
        pull = (self.head.weight - self.anchor).square().sum()
        return super().training_step(batch, batch_idx) * self.scale + self.beta * pull

    def validation_step(self, batch, batch_idx):
        pass

    def on_train_batch_end(self, *args):
        self.schedule.step()

    def on_train_epoch_end(self):
        self.beta *= 0.8
        self.trainer.train_dataloader.dataset.level += 0.5


def test_what_hooks_set_needs_no_waiting(tmp_path):
    def make():
        return program(SetByHooks, train=loader(Graded()), val=loader(Points(6)), accumulate_grad_batches=1)()

    healthy = run(tmp_path, make, Snapshot(tmp_path / "snapshots", every_n_steps=10, keep=9))
    faulty = run(tmp_path / "faulty", make, FaultInjector([Fault(1, 10)]), AwaitReplacements(11))
    resumed = run(tmp_path / "resumed", make, ckpt_path=next(tmp_path.glob("snapshots/step-00000010*")))
    assert len(faulty.events("healed")) == 1
    for ours in (faulty, resumed):
        assert_bit_equal(ours, healthy)
        assert policies(ours) == ["fixed"] and verdict(ours) is None


class LateMixup(Callback):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step >= 5:
            batch[0].mul_(self.generator.random())


class NormalisesTheLoss(Callback):
    average = 1.0

    def on_before_backward(self, trainer, module, loss):
        self.average = (self.average + loss.item()) / 2
        loss.div_(self.average)


class DecaysInTheStep(Plain):
    def training_step(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        return super().training_step(batch, batch_idx)


class ShrinksFromTheSecondEpoch(Plain):
    def training_step(self, batch, batch_idx):
        if self.current_epoch:
            self.head.weight.data.mul_(0.9)
        return super().training_step(batch, batch_idx)


class AsksWhoLeads(Plain):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + self.trainer.is_global_zero)


HABITS = {
    "callback LateMixup.generator": lambda: program(Plain, callbacks=[LateMixup()])(),
    "callback NormalisesTheLoss.average": lambda: program(Plain, callbacks=[NormalisesTheLoss()])(),
    "an optimizer's settings": program(DecaysInTheStep),
    "self.head.weight": program(ShrinksFromTheSecondEpoch),
    "reads its rank": program(AsksWhoLeads),
}


@pytest.mark.parametrize("reason", HABITS)
def test_what_reaches_the_gradient_makes_the_run_wait(tmp_path, reason):
    faulty = run(tmp_path / "faulty", HABITS[reason], KillIn(tmp_path, 1, 6, "on_train_batch_end"))
    assert_bit_equal(faulty, run(tmp_path / "healthy", HABITS[reason]))
    assert reason in faulty.events("policy")[-1]["reason"] and verdict(faulty) is None
    assert len(faulty.events("healed")) == 1


def test_lightnings_own_average_is_taken_back_with_an_epochs_start(tmp_path):
    def make():
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None)
        return program(Plain, callbacks=[averaging], strategy={"batch_policy": "wait"}, max_epochs=3)()

    faulty = run(tmp_path / "faulty", make, KillIn(tmp_path, 0, 4, "on_train_epoch_start"))
    assert_bit_equal(faulty, run(tmp_path / "healthy", make))
    assert len(faulty.events("abandoned")) == 1


def test_what_cannot_be_kept_is_said(tmp_path):
    class Cycles(Plain):
        def setup(self, stage):
            self.extra = itertools.cycle([1, 2])

    class Refers(Plain):
        def on_fit_start(self):
            self.reference = [copy.deepcopy(self.head)]

    assert verdict(run(tmp_path / "a", program(Cycles))) == "self.extra is an iterator, whose state cannot be saved"
    moved = run(tmp_path / "b", program(AsksWhoLeads), FaultInjector([Fault(0, 2)]))
    assert verdict(moved) == "training_step reads is_global_zero, which has moved to rank 1"
    assert verdict(run(tmp_path, program(Refers), Snapshot(tmp_path / "snapshots", every_n_steps=4, keep=9))) is None
    resumed = run(tmp_path / "c", program(Refers), ckpt_path=next(tmp_path.glob("snapshots/step-00000004*")))
    assert "could not be given back self.reference[0]" in verdict(resumed)
