"""With AsyncCheckpointIO, training goes on during a write, and the files end up as if nobody had been lost."""

import errno
import os
import signal

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_ft import Fault, FaultInjector, ReplicaFailed, Snapshot
from lightning_ft.plugin.failover import background
from lightning_ft.snapshots.drafts import Draft
from tests.harness import AwaitReplacements, KillIn, Once, read_events, wait_until
from tests.plugin.test_callbacks import fit_saving, leaders, saved, strike


class Gated(TorchCheckpointIO):
    """Writes a checkpoint from `first_step` on only once the gate is open, and notes each that it has written."""

    def __init__(self, root, first_step=0):
        self.gate, self.first_step, self.notes = Once(root), first_step, root / "written"

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        wait_until(lambda: checkpoint["global_step"] < self.first_step or self.gate.fired)
        super().save_checkpoint(checkpoint, path, storage_options)
        with self.notes.open("a") as file:
            print(checkpoint["global_step"], file=file)

    @property
    def written(self):
        return list(map(int, self.notes.read_text().split()))

    def opens_at_the_end(self):
        callback = Callback()
        callback.on_train_end = lambda *_: self.gate()
        return callback


class AwaitsTheWriter(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            trainer.strategy._replica.failover.background.wait()


@pytest.fixture(scope="module")
def unharmed(tmp_path_factory):
    return saved(fit_saving(tmp_path_factory.mktemp("synchronous"), devices=2))


def test_two_leaders_are_lost_with_writes_pending_and_the_third_is_a_joiner(tmp_path, unharmed):
    disk, faults = Gated(tmp_path), FaultInjector([Fault(0, 3), Fault(1, 5)])
    callbacks = faults, AwaitReplacements(4), disk.opens_at_the_end()
    run = fit_saving(tmp_path, *callbacks, plugins=[AsyncCheckpointIO(disk)])
    assert (run.events("view")[-1]["leader"], leaders(run)) == (0, 3)
    assert saved(run) == unharmed
    assert disk.written == [2, 4, 6, 8]


def test_a_writer_killed_in_mid_file_leaves_none_torn(tmp_path, unharmed, monkeypatch):
    strike(monkeypatch, Once(tmp_path), Draft, "publish", "before")
    run = fit_saving(tmp_path, plugins=[AsyncCheckpointIO()], devices=2)
    assert leaders(run) == 2
    assert saved(run) == unharmed


def test_what_is_confirmed_is_not_written_again_and_the_last_writer_may_die_waiting(tmp_path, unharmed):
    class Subclass(AsyncCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            was_used()
            super().save_checkpoint(*args, **kwargs)

    class DiesAfterTraining(Callback):
        def on_train_end(self, trainer, module):
            if trainer.global_rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            wait_until(lambda: read_events(tmp_path, "lost"))
            disk.gate()

    disk, was_used = Gated(tmp_path, first_step=8), Once(tmp_path)
    run = fit_saving(tmp_path, AwaitsTheWriter(7), DiesAfterTraining(), plugins=[Subclass(disk)], devices=2)
    assert saved(run) == unharmed
    assert disk.written == [2, 4, 6, 8]
    assert was_used.fired


def test_a_checkpoint_that_nobody_has_kept_is_reported_and_displaces_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(background, "_KEEPERS", 1)
    callbacks = AwaitsTheWriter(3), KillIn(tmp_path, 0, 5)
    options = {"saving": {"monitor": "score", "save_last": "link"}, "max_epochs": 3, "devices": 2}
    run = fit_saving(tmp_path, *callbacks, plugins=[AsyncCheckpointIO(Gated(tmp_path, first_step=4))], **options)
    assert [event["path"] for event in run.events("checkpoint_lost")] == [str(tmp_path / "saved/epoch=1-step=4.ckpt")]
    assert "epoch=1-step=4.ckpt is missing" in capfd.readouterr().err
    assert (tmp_path / "saved/last.ckpt").resolve(strict=True).name == "epoch=0-step=2.ckpt"


@pytest.mark.parametrize("who", ["the leader", "the run"])
def test_sigterm_waits_for_the_write(tmp_path, monkeypatch, who):
    class Signals(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 2 and trainer.is_global_zero and signalled():
                os.kill(os.getpid() if who == "the leader" else os.getppid(), signal.SIGTERM)
                member = trainer.strategy._replica.member
                wait_until(lambda: who == "the leader" or member.vitals.stop)

    def open_and_wait(writer):
        disk.gate()
        wait(writer)

    disk, signalled, wait = Gated(tmp_path), Once(tmp_path), background.BackgroundCheckpoints.wait
    monkeypatch.setattr(background.BackgroundCheckpoints, "wait", open_and_wait)
    monkeypatch.setattr(background, "_KEEPERS", 1)
    options = {"plugins": [AsyncCheckpointIO(disk)], "max_epochs": 2, "devices": 2}
    if who == "the leader":
        assert leaders(fit_saving(tmp_path, Signals(), **options)) == 2
    else:
        with pytest.raises(SystemExit, match="75"):
            fit_saving(tmp_path, Signals(), Snapshot(tmp_path / "snapshots"), **options)
    assert disk.written[0] == 2


def test_a_write_that_fails_ends_the_run_with_its_cause(tmp_path):
    class Full(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == 8:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            super().save_checkpoint(checkpoint, path, storage_options)

    with pytest.raises(ReplicaFailed, match=r"step=8.ckpt has failed in the background: .*No space left"):
        fit_saving(tmp_path, saving={"monitor": "score"}, plugins=[AsyncCheckpointIO(Full())], devices=2)
    assert os.listdir(tmp_path / "saved") == ["epoch=1-step=4.ckpt"]
