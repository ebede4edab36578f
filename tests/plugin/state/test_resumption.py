"""A resume says what differs from the run that it continues, and a run that stopped early stays stopped."""

import copy
import math

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, Timer
from torch import optim
from torch.optim import lr_scheduler
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from lightning_ft import Snapshot, SnapshotError, latest_snapshot
from lightning_ft.plugin.state.dataset_digests import digests_of
from lightning_ft.plugin.state.optimizer_changes import check_optimizers, check_schedulers
from lightning_ft.plugin.state.stopping import settle_stop, stoppers_of
from tests.harness import make_trainer


class Noisy(Dataset):
    def __init__(self, size=8, seed=0):
        self.points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
        self.last_read = torch.zeros(size, 2)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        self.last_read[index] = self.points[index] + torch.randn(2)
        return self.last_read[index].clone()


class Line(LightningModule):
    """A scheduler moves its rate, and a hook its weight decay."""

    def __init__(self, rate=0.1, horizon=10, kind=optim.Adam):
        super().__init__()
        self.layer, self.rate, self.horizon, self.kind = torch.nn.Linear(2, 1), rate, horizon, kind

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def on_train_batch_end(self, *args):
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.001

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=self.rate)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, self.horizon)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(root, epochs, *callbacks, model=None, data=None, path=None):
    """Two steps an epoch."""
    callbacks = [*callbacks, Snapshot(root / "s")]
    trainer = make_trainer(root, devices=2, max_epochs=epochs, accumulate_grad_batches=1, callbacks=callbacks)
    trainer.fit(model or Line(), DataLoader(data or Noisy(), 2), ckpt_path=path or latest_snapshot(root / "s"))
    return trainer


@pytest.fixture(scope="module")
def first_epoch(tmp_path_factory):
    train(root := tmp_path_factory.mktemp("first"), 1)
    return latest_snapshot(root / "s")


def differences(capfd):
    lines = capfd.readouterr().err.splitlines()
    return [line.partition(": ")[2] for line in lines if "overrides" in line or "other data" in line]


def test_other_settings_and_data_are_named_and_the_first_ones_raise_no_alarm(tmp_path, first_epoch, capfd):
    train(tmp_path, 2, model=Line(0.02, 30), data=Noisy(seed=1), path=first_epoch)
    assert differences(capfd) == [
        "learning rate of optimizer 0, group 0 is 0.02 in this program, but the checkpoint's 0.1 overrides it",
        "T_max of scheduler 0 is 30 in this program, but the checkpoint's 10 overrides it",
        "the snapshot is from other data: dataset.points has other contents than it had then",
    ]
    train(tmp_path, 3, data=Noisy(seed=1))
    assert differences(capfd) == []


def test_a_snapshot_of_the_first_release_tells_what_it_can(tmp_path, first_epoch, capfd):
    checkpoint = torch.load(first_epoch)
    for key in ("configured", "stoppers", "contents"):
        del checkpoint["lightning_ft"][key]
    checkpoint["optimizer_states"][0]["param_groups"][0]["weight_decay"] = 0
    torch.save(checkpoint, tmp_path / "old.ckpt")
    train(tmp_path, 2, model=Line(0.02), data=Noisy(12), path=tmp_path / "old.ckpt")
    assert differences(capfd) == [
        "learning rate of optimizer 0, group 0 is 0.02 in this program, but the checkpoint's 0.1 overrides it",
        "the snapshot is from other data: datasets of [8] samples, and these have [12]",
    ]


def test_another_optimizer_is_refused_before_training(tmp_path, first_epoch):
    with pytest.raises(SnapshotError, match=r"step-00000002.* another optimizer \(Adam\).* SGD"):
        train(tmp_path, 2, model=Line(kind=optim.SGD), path=first_epoch)


def stepped(kind, count=1, **options):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(count)]
    optimizer = kind(weights, lr=0.1, **options)
    sum(weights).backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("is_named", [True, False])
def test_an_optimizer_is_refused_just_if_it_could_not_go_on(is_named):
    kinds = [optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.RAdam, optim.NAdam, optim.RMSprop, optim.Adagrad]
    for saved, own in ((saved, own) for saved in kinds for own in kinds):
        state, optimizer = stepped(saved).state_dict(), stepped(own)
        try:
            check_optimizers([optimizer], [state], [saved.__name__] * is_named, "a.ckpt")
        except SnapshotError:
            if saved is optim.NAdam:  # Others would go on, and ignore a part of its state.
                continue
            with pytest.raises(KeyError):
                optimizer.load_state_dict(state)
                optimizer.step()
        else:
            optimizer.load_state_dict(state)
            optimizer.step()
    with pytest.raises(SnapshotError, match=r"groups of \[2\] parameters"):
        check_optimizers([stepped(optim.SGD)], [stepped(optim.SGD, 2).state_dict()], ["SGD"], "a.ckpt")


def test_a_scheduler_that_cannot_take_the_state_is_refused():
    optimizer = stepped(optim.SGD)
    steps, function = lr_scheduler.StepLR(optimizer, 1), lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    chains = [lr_scheduler.ChainedScheduler(parts) for parts in ([steps], [function], [steps, steps])]
    for own, saved in ((function, steps), (chains[0], steps), (chains[1], chains[0]), (chains[0], chains[2])):
        check_schedulers([own], [own.state_dict()], "a.ckpt")
        with pytest.raises(SnapshotError, match="another scheduler"):
            check_schedulers([own], [saved.state_dict()], "a.ckpt")


class Files(Dataset):
    def __init__(self, folder, first):
        self.folder, self.files = folder, [(f"{folder}/{index}.png", 0) for index in range(first, first + 99)]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: TensorDataset(torch.arange(1 << 20).view(-1, 64) % 64 * n),
        lambda n: ConcatDataset([Subset(range(99), list(range(n, n + 50)))]),
        lambda n: [{"input": np.full(3, n)} for _ in range(99)],
        lambda n: np.array([f"text {n}"] * 5),
        lambda n: np.array([(f"text {n}", 0)] * 5, dtype=[("text", object), ("label", int)]),
        lambda n: np.array([(b"text", n * (row % 2)) for row in range(100)], dtype="S8,i8"),
        lambda n: np.array([(b"%d" % n, 0)] * 5, dtype="S8,i8"),
        lambda n: Files(f"/mount/{np.random.rand()}", n),
    ],
    ids=["large tensor", "split", "records", "strings", "table", "odd rows", "bytes", "moved files"],
)
def test_digests_tell_datasets_apart(make):
    assert digests_of([make(1)]) == digests_of([make(1)]) != digests_of([make(2)])


# Early stopping


def test_a_stopped_run_stays_stopped_until_its_patience_is_raised(tmp_path, capfd):
    def stop(patience):
        return train(tmp_path, 9, EarlyStopping("loss", 100, patience, check_on_train_epoch_end=True))

    first, again = stop(1), stop(1)
    assert (first.global_step, again.global_step) == (4, 4)
    torch.testing.assert_close(again.lightning_module.state_dict(), first.lightning_module.state_dict(), rtol=0, atol=0)
    assert "stays stopped: loss has not improved in 1 checks (patience=1)" in capfd.readouterr().err
    assert stop(3).global_step == 8


def stopper(**limits):
    return lambda: [EarlyStopping("loss", **limits)]


def timer(seconds):
    return lambda: [Timer({"seconds": seconds})]


@pytest.mark.parametrize(
    ("before", "score", "eased"),
    [
        (stopper(patience=1), 5.0, stopper(patience=2)),
        (stopper(stopping_threshold=1), 0.5, stopper(stopping_threshold=0.1)),
        (stopper(stopping_threshold=1, mode="max"), 2.0, stopper(stopping_threshold=3, mode="max")),
        (stopper(divergence_threshold=4), 5.0, stopper(divergence_threshold=6)),
        (stopper(), math.nan, stopper(check_finite=False)),
        (timer(10), 1.0, timer(20)),
    ],
    ids=["patience", "threshold", "threshold from below", "divergence", "not finite", "time"],
)
@pytest.mark.parametrize("is_recorded", [True, False], ids=["", "first release"])
def test_each_limit_holds_until_it_is_eased_or_removed(tmp_path, before, score, eased, is_recorded):
    def trainer_with(callbacks):
        return make_trainer(tmp_path, strategy="auto", devices=1, callbacks=callbacks)

    trainer = trainer_with(callbacks := before())
    if isinstance(callback := callbacks[0], Timer):
        callback._offset = 11
    else:
        callback.best_score = torch.tensor(1.0)
        assert callback._evaluate_stopping_criteria(torch.tensor(score))[0]
    section = {"should_stop": True, "final": True, "callback_metrics": {"loss": torch.tensor(score)}}
    section |= {"stoppers": stoppers_of(trainer)} if is_recorded else {}
    saved = {"callbacks": {callback.state_key: callback.state_dict()}, "lightning_ft": section}
    for make, stays in ((before, True), (eased, False), (list, False)):
        checkpoint, trainer = copy.deepcopy(saved), trainer_with(make())
        line = settle_stop(trainer, checkpoint, stoppers_of(trainer), after_losing_all=False)
        assert (checkpoint["lightning_ft"]["should_stop"], "stays stopped" in line) == (stays, stays)


@pytest.mark.parametrize(
    ("final", "restarted", "stays"), [(True, False, False), (True, True, True), (False, False, True)]
)
def test_the_programs_own_stop_lasts_until_the_run_has_ended(tmp_path, final, restarted, stays):
    section = {"should_stop": True, "final": final, "callback_metrics": {}, "stoppers": {}}
    settle_stop(make_trainer(tmp_path), {"lightning_ft": section}, {}, after_losing_all=restarted)
    assert section["should_stop"] == stays
