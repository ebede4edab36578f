"""Lightning's own callbacks decide and save as they do without a fault."""

import os
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer, model_checkpoint, timer
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_ft import Fault, FaultInjector, Snapshot
from lightning_ft.plugin.failover import checkpoints
from lightning_ft.snapshots.drafts import Draft
from tests.harness import AwaitReplacements, KillIn, Net, Once, assert_bit_equal, fit, wait_until

SCORES = [5.0, 3.0, 4.0, 1.0, 6.0, 7.0, 8.0, 9.0]


class Scored(Net):
    def on_validation_epoch_end(self):
        self.log("score", SCORES[self.current_epoch], sync_dist=True)


def fit_saving(root, *callbacks, saving=None, **options):
    """Epochs of two steps. The fixed file name has Lightning look for a free one at each save."""
    saving = saving or {"monitor": "score", "save_top_k": 2, "save_last": "link", "filename": "best"}
    callbacks = [*callbacks, ModelCheckpoint(root / "saved", **saving)]
    options = {"max_epochs": 4, "limit_train_batches": 4, "enable_checkpointing": True} | options
    return fit(root, Scored, callbacks=callbacks, **options)


def saved(run):
    """Every file, hidden ones too, with the step that it holds and where it links to; and the caller's best path."""
    files = {
        path.name: (torch.load(path)["global_step"], path.is_symlink() and os.readlink(path))
        for path in (run.root / "saved").iterdir()
    }
    best = Path(run.trainer.checkpoint_callback.best_model_path)
    assert best.exists()
    return files, best.name


def leaders(run):
    return len({(view["leader"], view["incarnation"]) for view in run.events("view")})


@pytest.fixture(scope="module")
def top_two(tmp_path_factory):
    return saved(fit_saving(tmp_path_factory.mktemp("ddp"), strategy="ddp_fork"))


@pytest.fixture
def step_clock(monkeypatch):
    """A callback under which a second passes with each step, for Timer and ModelCheckpoint."""
    trainers = []
    clock = SimpleNamespace(monotonic=lambda: float(trainers[-1].global_step) if trainers else 0.0)
    monkeypatch.setattr(timer, "time", clock)
    monkeypatch.setattr(model_checkpoint, "time", clock)

    class StepClock(Callback):
        def setup(self, trainer, module, stage):
            trainers.append(trainer)

    return StepClock()


def test_top_k_and_a_link_to_the_last(tmp_path, top_two):
    assert saved(fit_saving(tmp_path / "unharmed")) == top_two
    run = fit_saving(tmp_path, FaultInjector([Fault(2, 1), Fault(0, 4)]), AwaitReplacements(2, 5))
    assert len(run.events("healed")) == 2
    assert saved(run) == top_two
    assert run.trainer.checkpoint_callback.best_model_score == 1.0


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (checkpoints.CheckpointFailover, "_redoes", "before"),
        (checkpoints.WholeFileIO, "save_checkpoint", "before"),
        (Draft, "publish", "before"),
        (Draft, "publish", "after"),
        (checkpoints, "_replace_link", "before"),
        (Path, "symlink_to", "after"),
    ],
    ids=["looking for a name", "before a write", "in a write", "after a write", "before a link", "in a link"],
)
def test_checkpoints_survive_a_leader_killed_while_saving(tmp_path, top_two, monkeypatch, owner, name, when):
    strike(monkeypatch, Once(tmp_path), owner, name, when)
    run = fit_saving(tmp_path)
    assert leaders(run) == 2
    assert saved(run) == top_two


def strike(monkeypatch, once, owner, name, when):
    stock = getattr(owner, name)

    def struck(*args, **kwargs):
        if when == "after":
            stock(*args, **kwargs)
        once.kill()
        return stock(*args, **kwargs) if when == "before" else None

    monkeypatch.setattr(owner, name, struck)


def test_checkpoints_survive_a_leader_killed_while_removing(tmp_path, monkeypatch):
    saving = {"monitor": "score", "save_last": True}
    expected = saved(fit_saving(tmp_path / "ddp", saving=saving, strategy="ddp_fork"))
    strike(monkeypatch, Once(tmp_path), TorchCheckpointIO, "remove_checkpoint", "after")
    strike(monkeypatch, Once(tmp_path), TorchCheckpointIO, "remove_checkpoint", "before")
    run = fit_saving(tmp_path, saving=saving)
    assert leaders(run) == 3
    assert saved(run) == expected


def test_checkpoints_keep_their_names_after_the_loss_of_all_replicas(tmp_path):
    class AwaitsTheSnapshot(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 6:
                wait_until(lambda: list((tmp_path / "snapshots").glob("*.ckpt")))

    options = {"saving": {"monitor": "score", "save_last": True}, "max_epochs": 5}
    expected = saved(fit_saving(tmp_path / "unharmed", **options))
    faults = FaultInjector([Fault(slot, 9) for slot in range(3)])
    run = fit_saving(
        tmp_path, Snapshot(tmp_path / "snapshots", every_n_steps=5), AwaitsTheSnapshot(), faults, **options
    )
    assert [event["step"] for event in run.events("generation")] == [5]
    assert saved(run) == expected


def test_the_checkpoint_that_a_run_resumed_from_is_kept(tmp_path):
    saving = {"monitor": "score"}
    start = fit_saving(tmp_path, saving=saving, max_epochs=2).trainer.checkpoint_callback.best_model_path
    run = fit_saving(tmp_path, KillIn(tmp_path, 0, 4), AwaitReplacements(5), saving=saving, ckpt_path=start)
    assert run.events("healed")
    assert set(saved(run)[0]) == {"epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt"}


def test_timed_checkpoints(tmp_path, step_clock):
    saving = {"train_time_interval": timedelta(seconds=3), "save_top_k": -1}
    expected = saved(fit_saving(tmp_path / "ddp", step_clock, saving=saving, strategy="ddp_fork"))
    assert sorted(step for step, _ in expected[0].values()) == [3, 6]
    assert saved(fit_saving(tmp_path / "unharmed", step_clock, saving=saving)) == expected
    kills = [KillIn(tmp_path, 2, 1), KillIn(tmp_path, 0, 3, "on_train_batch_end"), AwaitReplacements(2)]
    run = fit_saving(tmp_path, step_clock, *kills, saving=saving)
    assert len(run.events("lost")) == 2
    assert saved(run) == expected


def test_early_stopping(tmp_path):
    def stopped(root, *callbacks, **options):
        stopper = EarlyStopping("score", patience=2)
        return fit_saving(root, *callbacks, stopper, max_epochs=8, **options), stopper

    ddp, _ = stopped(tmp_path / "ddp", strategy="ddp_fork", saving={"save_top_k": 1})
    unharmed, _ = stopped(tmp_path / "unharmed", saving={"save_top_k": 1})
    assert saved(unharmed) == saved(ddp)
    # The replica that decides last has joined in the middle of the patience.
    kills = [KillIn(tmp_path, 2, 2), KillIn(tmp_path, 0, 9), KillIn(tmp_path, 1, 12, "on_validation_end")]
    run, stopper = stopped(tmp_path, *kills, AwaitReplacements(3, 10))
    assert leaders(run) == 3
    assert_bit_equal(run, unharmed)
    assert (stopper.stopped_epoch, stopper.best_score) == (5, 1.0)


def test_max_time(tmp_path, step_clock):
    options = {"max_time": timedelta(seconds=7), "saving": {"every_n_train_steps": 1}}
    expected = saved(fit_saving(tmp_path / "ddp", step_clock, strategy="ddp_fork", **options))
    assert saved(fit_saving(tmp_path / "unharmed", step_clock, **options)) == expected
    faults = FaultInjector([Fault(0, 1), Fault(2, 3), Fault(1, 5)])
    run = fit_saving(tmp_path, step_clock, faults, AwaitReplacements(2, 4), **options)
    assert leaders(run) == 3
    assert saved(run) == expected
    assert run.trainer.global_step == 7
    assert next(c for c in run.trainer.callbacks if isinstance(c, Timer)).time_elapsed() == 7
