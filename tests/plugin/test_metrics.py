"""torchmetrics objects give the score of the whole data, with no change to the user's code."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, Metric, MetricCollection, PearsonCorrCoef, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score, BinaryRecall, MulticlassAccuracy
from torchmetrics.wrappers import ClasswiseWrapper, MinMaxMetric

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from tests.harness import AwaitReplacements, KillIn, Net, Points, fit, make_trainer, read_events
from tests.plugin.oracles import Outage


class Median(Metric):
    """Relies on a list state being one tensor once it is synced."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx="cat")

    def update(self, values):
        self.values.append(values)

    def compute(self):
        return (self.values if self._is_synced else torch.cat(self.values)).median()


class Measured(Net):
    """The scores depend on the data alone, so a single process is an exact oracle."""

    def __init__(self):
        super().__init__()
        self.auroc, self.pearson, self.median = BinaryAUROC(), PearsonCorrCoef(), Median()
        self.grouped = MetricCollection([BinaryAccuracy(), BinaryF1Score(), BinaryRecall()], prefix="logged_")
        self.by_hand = self.grouped.clone(prefix="by_hand_")
        self.classwise = ClasswiseWrapper(MulticlassAccuracy(2, average=None))
        self.range = MinMaxMetric(BinaryAccuracy())
        self.never_reset, self.best, self.trained = SumMetric(), MaxMetric(), SumMetric()

    def training_step(self, batch, batch_idx):
        self.trained(len(batch[2]))
        self.log("trained", self.trained, on_step=False, on_epoch=True, prog_bar=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        inputs, targets, indices = batch
        chances = inputs[:, 0].sigmoid()
        self.auroc(chances, targets)
        self.pearson.update(inputs[:, 0], inputs[:, :2].sum(1))
        self.median.update(chances)
        for metric in (self.grouped, self.by_hand, self.range):
            metric.update(chances, targets)
        self.classwise.update(chances.round().long(), targets)
        self.never_reset.update(indices.sum())
        self.log_dict({"auroc": self.auroc, "pearson": self.pearson, "median": self.median})
        self.log_dict(self.grouped)

    def on_validation_epoch_end(self):
        for metric in (self.by_hand, self.classwise, self.range):
            self.log_dict(metric.compute())
            metric.reset()
        self.log("never_reset", self.never_reset.compute())
        self.best(10.0 - self.current_epoch)
        self.log("best", self.best.compute(), sync_dist=True)

    def on_train_epoch_end(self):
        self.log("best_again", self.best.compute())


def measure(root, **options):
    options = {"num_sanity_val_steps": 0, "accumulate_grad_batches": 1, "enable_progress_bar": True} | options
    train, val = DataLoader(Points(24), batch_size=2), DataLoader(Points(26, seed=1), batch_size=4)
    run = fit(root, Measured, train=train, val=val, **options)
    return run, {key: value for key, value in run.metrics.items() if not key.startswith("train_loss")}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return measure(tmp_path_factory.mktemp("oracle"), strategy="auto", devices=1)[1]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return measure(tmp_path_factory.mktemp("healthy"))


def test_metrics_equal_a_single_process(healthy, oracle):
    assert healthy[1] == pytest.approx(oracle, rel=1e-5)


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_epoch_end"])
def test_metrics_through_kills_in_validation(tmp_path, healthy, hook):
    kills = [KillIn(tmp_path, 0, 4, hook), KillIn(tmp_path, 2, 12, hook), AwaitReplacements(5)]
    run, scores = measure(tmp_path, callbacks=kills)
    assert scores == healthy[1]
    assert len(run.events("lost")) == 2


def test_metrics_outlive_every_founder(tmp_path, healthy):
    """Nobody who has seen the best score is left by the next validation, which comes an epoch late."""

    class SkipsAnEpoch(Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.check_val_every_n_epoch = 3 if trainer.current_epoch else 1

    faults = FaultInjector([Fault(0, 4), Fault(1, 6), Fault(2, 6)])
    run, scores = measure(tmp_path, callbacks=[SkipsAnEpoch(), faults, AwaitReplacements(5, 7)])
    assert (scores["best"], scores["best_again"], scores["never_reset"]) == (10, 10, 2 * sum(range(26)))
    assert len(run.events("lost")) == 3


def test_metrics_outlive_the_loss_of_all_replicas(tmp_path, healthy):
    faults = FaultInjector([Fault(slot, 6) for slot in range(3)])
    run, scores = measure(tmp_path, callbacks=[Snapshot(tmp_path / "snapshots", every_n_steps=1), faults])
    assert scores == healthy[1]
    assert run.events("generation")
    assert torch.load(latest_snapshot(tmp_path / "snapshots"), weights_only=True)


@pytest.mark.parametrize(("policy", "lacking"), [("auto", 0), ("fixed", 2 * 2)])
def test_a_training_metric_lacks_the_dead_replicas_share_unless_the_run_waits(tmp_path, policy, lacking):
    fault = Outage(tmp_path, 0, [10, 99]) if policy == "fixed" else FaultInjector([Fault(0, 10)])
    run, scores = measure(tmp_path, callbacks=[fault], strategy={"batch_policy": policy})
    assert scores["trained"] == 24 - lacking
    assert len(run.events("lost")) == 1


def test_a_replacement_in_the_same_epoch_gets_no_survivors_share_of_a_training_metric(tmp_path):
    faults = [FaultInjector([Fault(0, 9)]), AwaitReplacements(10)]
    run, scores = measure(tmp_path, callbacks=faults, strategy={"batch_policy": "fixed"})
    assert run.events("healed")[0]["step"] < 12
    assert scores["trained"] == 24, "its predecessor's share is known from the epoch's first step, which is watched"


def test_compute_in_a_training_step_does_not_spoil_the_epochs(tmp_path):
    class Peeks(Net):
        def __init__(self):
            super().__init__()
            self.seen, self.synced = SumMetric(), SumMetric(dist_sync_on_step=True)

        def training_step(self, batch, batch_idx):
            self.seen.update(len(batch[2]))
            self.seen.compute()
            self.synced(len(batch[2]))
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.log_dict({"seen": self.seen.compute(), "synced": self.synced.compute()})

    metrics = fit(tmp_path, Peeks, val=False, max_epochs=1).metrics
    assert metrics["seen"] == metrics["synced"] == 96


def test_the_caller_gets_the_whole_state(tmp_path):
    class Sums(Net):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def test_step(self, batch, batch_idx):
            self.total.update(batch[2].sum())

    model, trainer = Sums(), make_trainer(tmp_path, callbacks=[KillIn(tmp_path, 0, hook="on_test_batch_end")])
    trainer.test(model, DataLoader(Points(10)), verbose=False)
    assert model.total.sum_value == 45
    trainer.test(model, DataLoader(Points(2)), verbose=False)
    assert model.total.compute() == 46
    assert len(read_events(tmp_path, "lost")) == 1


def test_a_metric_is_found_among_containers_that_hold_each_other(tmp_path):
    class Linked(Net):
        def __init__(self):
            super().__init__()
            self.tree = {"children": [], "total": SumMetric()}
            self.tree["children"].append({"parent": self.tree})

        def validation_step(self, batch, batch_idx):
            self.tree["total"].update(batch[2].sum())

        def on_validation_epoch_end(self):
            self.log("total", self.tree["total"].compute())
            self.tree["total"].reset()

    kill = KillIn(tmp_path, 1, step=1)
    run = fit(tmp_path, Linked, max_epochs=1, callbacks=[kill, AwaitReplacements(2)])
    assert run.metrics["total"] == sum(range(24))
    assert run.events("healed")
