"""Hooks that steer training by what each replica has collected."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

from lightning_ft import Fault, FaultInjector
from tests.harness import KillIn, Points, assert_bit_equal
from tests.plugin.oracles import (
    Outage,
    Plain,
    keeps_its_bits,
    loader,
    policies,
    run,
    stepwise,
    verdict,
)


def test_state_that_is_written_now_and_then_and_cleared_with_the_epoch(tmp_path):
    class Remembers(Plain):
        worst = 0.0

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 4:
                self.worst = loss.item()
            return loss * (1 + self.worst)

        def on_train_epoch_end(self):
            self.worst = 0.0

    faulty = run(tmp_path, stepwise(Remembers, max_epochs=2), Outage(tmp_path, 1, [7, 9]))
    assert verdict(faulty) == "self.worst has changed without replica 1, whose own value is unknown"


class SetsTheRate(Callback):
    def __init__(self):
        self.total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.total += outputs["loss"].item()

    def on_train_epoch_end(self, trainer, module):
        total, self.total = torch.tensor(self.total), 0.0
        dist.all_reduce(total)
        trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * total.item()


def test_a_callback_that_pools_what_it_has_collected(tmp_path):
    def make():
        return stepwise(Plain, callbacks=[SetsTheRate()])()

    early = run(tmp_path / "early", make, Outage(tmp_path / "early", 1, [4, 5]))
    assert verdict(early) == "callback SetsTheRate.total has changed without replica 1, whose own value is unknown"
    faulty = run(tmp_path / "late", make, KillIn(tmp_path, 1, 12, "on_train_batch_end"), FaultInjector([Fault(0, 18)]))
    assert_bit_equal(faulty, run(tmp_path / "healthy", make))
    assert verdict(faulty) is None and len(faulty.events("healed")) == 2


class Collects(Plain):
    def __init__(self):
        super().__init__()
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.use(torch.stack(self.losses).max())
        self.losses.clear()

    def use(self, worst):
        self.log("worst", self.all_gather(worst).mean())


class OnAPlateau(Collects):
    def use(self, worst):
        self.log("worst", worst)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "worst"}}


class Reweights(Collects):
    weight = 1.0

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.weight

    def use(self, worst):
        self.weight = self.all_gather(worst).mean().item()


def validated(model, **options):
    return stepwise(model, val=loader(Points(24, seed=1)), **options)


@pytest.mark.parametrize("model", [OnAPlateau, Reweights])
def test_a_validation_that_steers_training_by_what_each_replica_has_seen(tmp_path, model):
    assert policies(keeps_its_bits(tmp_path, validated(model), follower=7, leader=15)) == ["wait"]
    outage = Outage(tmp_path / "unchecked", 1, [7, 9])
    outage.on_validation_end = lambda *args: outage.over.touch()
    faulty = run(tmp_path / "unchecked", validated(model, num_sanity_val_steps=0), outage)
    assert "steers training by" in verdict(faulty) and faulty.events("inexact")[0]["step"] == 8


def test_a_validation_that_only_reports_needs_no_waiting(tmp_path):
    faulty = run(tmp_path, validated(Collects), Outage(tmp_path, 1, [7, 9]))
    assert policies(faulty) == ["fixed"] and verdict(faulty) is None


def test_a_mean_that_is_logged_at_an_epochs_end_is_rank_zeros_in_its_own_precision(tmp_path):
    class Logs(Plain):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("mean", loss, on_step=False, on_epoch=True, batch_size=1)
            return loss

        def on_train_epoch_end(self):
            self.log("own", torch.tensor(self.global_rank + 1.0))
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.trainer.callback_metrics["mean"].item() / 9

    assert keeps_its_bits(tmp_path, stepwise(Logs)).metrics["own"] == 1


def test_a_callback_is_not_blamed_for_the_modules_collective(tmp_path):
    class Sums(SetsTheRate):
        def on_train_epoch_end(self, *args):
            pass

    class Counts(Plain):
        def on_train_epoch_end(self):
            self.log("replicas", self.all_gather(torch.ones(())).sum())

    assert verdict(run(tmp_path, stepwise(Counts), Sums(), Outage(tmp_path, 1, [3, 4]))) is None


def test_early_stopping_on_a_metric_that_a_lone_survivor_computes(tmp_path):
    class Measures(Plain):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, batch, batch_idx):
            self.mean.update(cross_entropy(self(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.log("val_loss", self.mean.compute())
            self.mean.reset()

        def on_train_epoch_end(self):
            self.log("val", float(self.global_rank))

    make = validated(Measures, num_sanity_val_steps=0)
    faulty = run(tmp_path, make, EarlyStopping("val_loss", patience=9), Outage(tmp_path, 1, [7, 9]))
    assert policies(faulty) == ["fixed"] and verdict(faulty) is None


def test_a_score_that_only_the_leader_computes(tmp_path):
    class Scores(Plain):
        def on_train_epoch_end(self):
            self.log("score", 1 / (1 + self.current_epoch) if self.trainer.is_global_zero else 0.0)

    reported = run(tmp_path, stepwise(Scores), Outage(tmp_path, 0, [3, 4]))
    assert reported.metrics["score"] == pytest.approx(1 / 3) and verdict(reported) is None
    monitor = EarlyStopping("score", patience=9)
    monitored = run(tmp_path / "monitored", stepwise(Scores), monitor, Outage(tmp_path / "monitored", 0, [3, 4]))
    assert verdict(monitored) == "self.log('score') is monitored, and is_global_zero has moved to rank 1"
