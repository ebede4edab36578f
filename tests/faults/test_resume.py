"""Snapshots under the strategy: who writes them, and that a run goes on from one as if it had never stopped."""

import errno
import os
import resource
import signal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.snapshots import SnapshotFolder
from tests.faults.supervised import Gate, assert_weights, exit_code, is_gone, replica_pids, supervised
from tests.harness import (
    AwaitReplacements,
    KillIn,
    Net,
    Once,
    Points,
    Run,
    WithoutNoise,
    assert_bit_equal,
    fit,
    read_events,
    wait_until,
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshots"


@pytest.fixture(scope="module")
def every_step(tmp_path_factory):
    """A snapshot of each step of the reference run."""
    root = tmp_path_factory.mktemp("every step")
    run = fit(root, callbacks=[Snapshot(root / "snapshots", every_n_steps=1, keep=99)])
    return {event["step"]: event["path"] for event in run.events("snapshot")}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class AwaitSnapshot(Callback):
    def __init__(self, root, step, at):
        self.root, self.step, self.at = root, step, at

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.at:
            wait_until(lambda: self.step in [event["step"] for event in read_events(self.root, "snapshot")])


@pytest.mark.parametrize("step", [1, 4, 6, 11, 12])
def test_resuming_is_exact_from_any_step(tmp_path, reference, every_step, step):
    run = fit(tmp_path, ckpt_path=every_step[step], seed=7)
    assert_bit_equal(run, reference)
    assert run.metrics == reference.metrics


def test_a_run_that_is_extended_equals_a_longer_one(tmp_path, folder, reference):
    for limits in ({"max_steps": 6}, {"max_epochs": 2}, {}):
        run = fit(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder), **limits)
    assert [event["step"] for event in run.events("snapshot")] == [6, 8, 12]
    assert_bit_equal(run, reference)


def test_the_leader_alone_writes_and_its_successor_takes_over(tmp_path, folder):
    faults = FaultInjector([Fault(0, 5)])
    callbacks = [Snapshot(folder, every_n_steps=2), AwaitSnapshot(tmp_path, 4, at=4), faults, AwaitReplacements(6)]
    run = fit(tmp_path, callbacks=callbacks)
    writers = [(event["step"], event["replica"]) for event in run.events("snapshot")]
    assert writers == [(2, 0), (4, 0), (6, 1), (8, 1), (10, 1), (12, 1)]
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("fatal_step", [6, 12], ids=["periodic", "final"])
def test_a_kill_during_a_snapshot(tmp_path, folder, reference, monkeypatch, fatal_step):
    once, write, fsync = Once(tmp_path), SnapshotFolder.write, os.fsync

    def die_before_the_rename(self, checkpoint, **options):
        if checkpoint["global_step"] == fatal_step:
            monkeypatch.setattr(os, "fsync", lambda descriptor: (once.kill(), fsync(descriptor)))
        return write(self, checkpoint, **options)

    class AwaitsTheKill(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == fatal_step:
                wait_until(lambda: once.fired)

    monkeypatch.setattr(SnapshotFolder, "write", die_before_the_rename)
    run = fit(tmp_path, callbacks=[Snapshot(folder, every_n_steps=6), AwaitsTheKill()])
    assert [event["replica"] for event in run.events("lost")] == [0]
    # The successor makes up for a periodic one at the first boundary that it can.
    assert [(e["step"], e["replica"]) for e in run.events("snapshot")] in (
        [[(6, 0), (12, 1)]] if fatal_step == 12 else [[(6, 1), (12, 1)], [(7, 1), (12, 1)], [(8, 1), (12, 1)]]
    )
    assert_bit_equal(run, reference)
    final = Net.load_from_checkpoint(latest_snapshot(folder), map_location="cpu")
    torch.testing.assert_close(final.state_dict(), reference.model.state_dict(), rtol=0, atol=0)


def test_a_kill_after_the_resumed_from_file_was_pruned(tmp_path, folder, reference):
    fit(tmp_path / "first", max_steps=2, callbacks=[Snapshot(folder)])
    start = latest_snapshot(folder)

    class AwaitsPruning(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 6:
                wait_until(lambda: not os.path.exists(start))

    faults = [AwaitsPruning(), FaultInjector([Fault(0, 6)]), AwaitReplacements(8)]
    run = fit(tmp_path, ckpt_path=start, callbacks=[Snapshot(folder, every_n_steps=2, keep=1), *faults])
    assert [event["replica"] for event in run.events("healed")] == [0]
    assert_bit_equal(run, reference)


@pytest.mark.parametrize(("at", "snapshot"), [(7, 5), (3, 0)], ids=["from a snapshot", "from the start"])
def test_all_killed_then_resumed_by_the_supervisor(tmp_path, folder, reference, at, snapshot, capfd):
    faults = FaultInjector([*(Fault(slot, at) for slot in range(3)), Fault(0, 9)])
    callbacks = [Snapshot(folder, every_n_steps=5), AwaitSnapshot(tmp_path, 5, at=6), faults, AwaitReplacements(10)]
    run = fit(tmp_path, callbacks=callbacks)
    assert [(event["step"], event["lost_steps"]) for event in run.events("generation")] == [(snapshot, at - snapshot)]
    assert len(run.events("healed")) == 1
    assert f"{at - snapshot} steps are redone" in capfd.readouterr().err
    assert_bit_equal(run, reference)
    assert run.metrics == reference.metrics


def test_all_killed_before_the_first_snapshot_and_again_after_it(tmp_path, folder, reference):
    faults = FaultInjector([Fault(slot, step) for step in (2, 7) for slot in range(3)])
    run = fit(tmp_path, callbacks=[Snapshot(folder, every_n_steps=5), AwaitSnapshot(tmp_path, 5, at=6), faults])
    assert [event["step"] for event in run.events("generation")] == [0, 5]
    assert_bit_equal(run, reference)


def test_on_train_start_can_change_the_learning_rate_of_a_resumed_run(tmp_path, folder):
    def starting_at(rate):
        class Decays(Net):
            def on_train_start(self):
                self.trainer.optimizers[0].param_groups[0]["lr"] = rate

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
                halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": halving, "interval": "step"}}

        return Decays

    def final_rate(rate, max_steps):
        options = {"callbacks": [Snapshot(folder)], "ckpt_path": latest_snapshot(folder), "max_steps": max_steps}
        return fit(tmp_path, starting_at(rate), **options).trainer.optimizers[0].param_groups[0]["lr"]

    assert final_rate(2**-4, max_steps=2) == 2**-6
    assert final_rate(2**-4, max_steps=4) == 2**-8, "the same program goes on as if it had never stopped"
    assert final_rate(2**-5, max_steps=6) == 2**-7
    assert final_rate(2**-5, max_steps=8) == 2**-9


def test_all_killed_after_the_final_snapshot(tmp_path, folder, reference):
    kills = [KillIn(tmp_path, slot, 12, "on_fit_end") for slot in range(3)]
    run = fit(tmp_path, callbacks=[Snapshot(folder), *kills])
    assert [event["lost_steps"] for event in run.events("generation")] == [0]
    assert_bit_equal(run, reference)


def test_all_killed_with_the_supervisor_then_resumed_by_the_user(tmp_path, folder, reference):
    gate = Gate(tmp_path, 7)
    with supervised(tmp_path, callbacks=[Snapshot(folder, every_n_steps=3), gate]) as supervisor:
        gate.wait()
        wait_until(lambda: len(read_events(tmp_path, "snapshot")) == 2)
        os.killpg(supervisor.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, replica_pids(tmp_path))))
    assert_bit_equal(fit(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder)), reference)


def test_a_snapshot_is_written_in_the_background_and_holds_exactly_its_step(tmp_path, folder, every_step, monkeypatch):
    trained_on, write = Once(tmp_path), SnapshotFolder.write

    def held_write(self, checkpoint, **options):
        wait_until(lambda: trained_on.fired)
        return write(self, checkpoint, **options)

    class TrainsOn(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 9:
                trained_on()

    monkeypatch.setattr(SnapshotFolder, "write", held_write)
    run = fit(tmp_path, callbacks=[Snapshot(folder, every_n_steps=6), TrainsOn()])
    late, prompt = torch.load(run.events("snapshot")[0]["path"]), torch.load(every_step[6])
    assert late["global_step"] == 6
    torch.testing.assert_close(late["state_dict"], prompt["state_dict"], rtol=0, atol=0)
    states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (late, prompt)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_snapshots_by_the_clock(tmp_path, folder, reference):
    class AwaitsTheClock(Callback):
        def on_train_batch_start(self, trainer, *args):
            wait_until(lambda: trainer.global_step != 4 or snapshot.due_by_time())

    snapshot = Snapshot(folder, train_time_interval=0.3, keep=99)
    run = fit(tmp_path, callbacks=[snapshot, AwaitsTheClock()])
    first, *_, last = run.events("snapshot")
    assert first["step"] <= 5
    assert last["step"] == 12
    assert_bit_equal(fit(tmp_path / "again", ckpt_path=first["path"]), reference)


def test_a_full_disk_costs_no_older_snapshot_and_ends_the_run_only_at_its_end(tmp_path, folder, reference, capfd):
    class FillsTheDisk(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 5:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    callbacks = [Snapshot(folder, every_n_steps=4, keep=1), AwaitSnapshot(tmp_path, 4, at=4), FillsTheDisk()]
    held = []
    with pytest.raises(SnapshotError, match=r"Step 12 is NOT saved.*good snapshot is .*step-0+4-"):
        fit(tmp_path, callbacks=callbacks, before=lambda *trainer_and_model: held.extend(trainer_and_model))
    run = Run(*held, tmp_path)
    assert [event["step"] for event in run.events("snapshot_failed")] == [8, 12]
    console = capfd.readouterr().err
    assert "step 8: SNAPSHOT FAILED" in console
    assert os.strerror(errno.EFBIG) in console
    assert [torch.load(file)["global_step"] for file in folder.iterdir()] == [4]
    assert_bit_equal(run, reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"make_model": lambda: Net(width=8)}, r"(?s)does not fit this model.*layers\.0\.weight"),
        ({"train": DataLoader(Points(80), batch_size=4)}, r"datasets of \[94\] samples, but these have \[80\]"),
        ({"ckpt_path": None}, "this is a fresh run"),
    ],
    ids=["another model", "other data", "a fresh run"],
)
def test_a_resume_that_does_not_fit_is_refused_and_harms_nothing(tmp_path, folder, change, message):
    fit(tmp_path / "first", max_steps=6, callbacks=[Snapshot(folder)])
    before, trained = contents(folder), Once(tmp_path)

    class Trains(Callback):
        def on_train_batch_start(self, *args):
            trained()

    with pytest.raises(SnapshotError, match=message):
        fit(tmp_path, **{"ckpt_path": latest_snapshot(folder), **change}, callbacks=[Snapshot(folder), Trains()])
    assert contents(folder) == before
    assert not trained.fired


def test_an_unwritable_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SnapshotError, match="file"):
        fit(tmp_path, callbacks=[Snapshot(tmp_path / "file" / "snapshots")])


def test_a_snapshot_of_a_newer_format_is_refused(tmp_path, every_step):
    checkpoint = torch.load(every_step[6])
    checkpoint["lightning_ft"]["format"] = 2
    torch.save(checkpoint, tmp_path / "newer.ckpt")
    with pytest.raises(SnapshotError, match="format 2"):
        fit(tmp_path, ckpt_path=tmp_path / "newer.ckpt")


@pytest.mark.parametrize("victim", [0, 2])
def test_sigterm_to_a_replica_makes_it_leave_between_steps(tmp_path, reference, victim):
    forwards = tmp_path / "forwards"

    class Counts(Net):
        def training_step(self, batch, batch_idx):
            with open(forwards, "a") as file:
                file.write(".")
            return super().training_step(batch, batch_idx)

    run = fit(tmp_path, Counts, callbacks=[FaultInjector([Fault(victim, 5, "leave")]), AwaitReplacements(7)])
    assert [(e["replica"], e["step"], e["cause"]) for e in run.events("lost")] == [(victim, 6, "left on SIGTERM")]
    assert len(run.events("healed")) == 1
    assert len(forwards.read_text()) == 3 * 3 * 8
    assert_bit_equal(run, reference)


def test_leaving_below_min_replicas_snapshots_first(tmp_path, folder, reference):
    callbacks = [Snapshot(folder), FaultInjector([Fault(0, 5, "leave")])]
    run = fit(tmp_path, strategy={"min_replicas": 3}, callbacks=callbacks)
    assert (run.events("snapshot")[0]["step"], run.events("snapshot")[0]["replica"]) == (6, 0)
    assert_bit_equal(run, reference)


@pytest.mark.parametrize(
    ("signum", "whom"),
    [
        (signal.SIGTERM, "supervisor"),
        (signal.SIGTERM, "replicas"),
        (signal.SIGTERM, "group"),
        (signal.SIGUSR1, "supervisor"),
        (signal.SIGUSR1, "group"),
    ],
)
def test_pre_emption_snapshots_once_exits_with_75_and_resumes(tmp_path, folder, reference, signum, whom):
    gate = Gate(tmp_path, 5)

    class AwaitsTheSignal(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 5 and whom != "replicas":
                wait_until(lambda: trainer.strategy._replica.member.vitals.stop)

    train = DataLoader(Points(), batch_size=4, shuffle=True, num_workers=int(whom == "group"))
    with supervised(tmp_path, train=train, callbacks=[Snapshot(folder), gate, AwaitsTheSignal()]) as supervisor:
        gate.wait()
        targets = {"supervisor": [supervisor.pid], "group": [-supervisor.pid], "replicas": replica_pids(tmp_path)}
        for pid in targets[whom]:
            os.kill(pid, signum)
        gate.opened()
        assert exit_code(supervisor) == 75
    assert [event["step"] for event in read_events(tmp_path, "snapshot")] == [6]
    assert not read_events(tmp_path, "lost")
    with supervised(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder)) as supervisor:
        assert exit_code(supervisor) == 0
    assert_weights(tmp_path, reference)


# Lightning loads a checkpoint before it converts the model, which would round the weights.
EXACT = {"make_model": lambda: WithoutNoise().double(), "precision": "64-true"}


@pytest.fixture(scope="module")
def in_float64(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("float64"), **EXACT)


def assert_close(run, reference):
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("moment", [{"every_n_train_steps": 6}, {"every_n_epochs": 1}], ids=["mid-epoch", "epoch end"])
def test_a_checkpoint_from_ddp_resumes_exactly(tmp_path, in_float64, moment, capfd):
    saver = ModelCheckpoint(tmp_path / "ddp", save_top_k=-1, **moment)
    fit(tmp_path, strategy="ddp_fork", enable_checkpointing=True, callbacks=[saver], **EXACT)
    (path,) = (tmp_path / "ddp").glob("epoch=1-*.ckpt")
    faults = [FaultInjector([Fault(0, 9)]), AwaitReplacements(10)]
    run = fit(tmp_path, ckpt_path=path, callbacks=faults, **EXACT)
    assert run.events("healed")
    assert "not a snapshot of this strategy" in capfd.readouterr().err
    assert_close(run, in_float64)


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {}], ids=["final", "periodic"])
def test_a_snapshot_resumes_under_ddp(tmp_path, folder, in_float64, limit):
    ours = fit(tmp_path, callbacks=[Snapshot(folder, every_n_steps=8)], **limit, **EXACT)
    snapshot = ours.events("snapshot")[0]
    assert snapshot["step"] == 8
    saver = ModelCheckpoint(tmp_path / "ddp", filename="end")
    options = {"enable_checkpointing": True, "callbacks": [saver]}
    ddp = fit(tmp_path, strategy="ddp_fork", ckpt_path=snapshot["path"], **options, **EXACT)
    end = torch.load(tmp_path / "ddp" / "end.ckpt", map_location="cpu")
    assert end["global_step"] == 12
    assert_close(ddp, in_float64)


def test_a_snapshot_resumes_on_another_number_of_devices(tmp_path, every_step, capfd):
    run = fit(tmp_path, devices=2, ckpt_path=every_step[6])
    assert "the snapshot is from 3 replicas" in capfd.readouterr().err
    # Half of epoch 1 was left: 6 of 12 batches with two replicas, and then all of epoch 2.
    assert run.trainer.global_step == 6 + 3 + 6
    assert run.model.commits.min() == 3
    assert run.model.commits.sum() == 3 * 94 + 2, "only the first epoch, on three replicas, had padding"


def test_a_hook_that_cannot_save_before_the_first_step_leaves_no_trace(tmp_path, folder, reference):
    class NeedsAStep(Net):
        def on_save_checkpoint(self, checkpoint):
            self.eval()
            checkpoint["steps an epoch"] = self.current_epoch / self.global_step
            self.train()

    assert_bit_equal(fit(tmp_path, NeedsAStep, callbacks=[Snapshot(folder)]), reference)
