import os
import pickle
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import FSDPStrategy, SingleDeviceStrategy
from torch.utils.data import DataLoader

from lightning_ft.errors import ConfigurationError, SnapshotError
from lightning_ft.plugin.callbacks.snapshot import Snapshot, latest_snapshot
from lightning_ft.snapshots import schedule
from tests.snapshots.processes import Child, gloo_ranks, in_child

BATCHES = 8


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.batches_seen = 0

    def training_step(self, batch):
        self.batches_seen += 1
        return (self.layer(batch) - 1).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, BATCHES * 4).reshape(BATCHES, 4))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class RecordingSnapshot(Snapshot):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.steps, self.batches = [], []

    def write(self, checkpoint, step):
        assert checkpoint["global_step"] == step
        self.steps.append(step)
        self.batches.append(checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"])
        return super().write(checkpoint, step)


class AtBatchStart(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_start(self, trainer, *_):
        self.action(trainer)


def fit(*callbacks, model=None, ckpt_path=None, **options):
    model = model or Model()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", devices=1, callbacks=list(callbacks), **quiet, **options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


# Arguments


@pytest.mark.parametrize(
    ("name", "value"),
    [("every_n_steps", value) for value in (0, -1, 1.5, True, "10")]
    + [("keep", value) for value in (0, -1, None)]
    + [("train_time_interval", value) for value in (0, timedelta(0), "1h")]
    + [("dirpath", "ftp://host/run")],
)
def test_bad_arguments_are_refused_by_name(tmp_path, name, value):
    with pytest.raises(ConfigurationError, match=f"{name}="):
        Snapshot(**{"dirpath": tmp_path, name: value})


def test_it_is_a_plain_callback_that_pickles_and_touches_nothing_before_training(tmp_path):
    snapshot = pickle.loads(pickle.dumps(Snapshot(tmp_path / "new", every_n_steps=5)))

    assert not isinstance(snapshot, Checkpoint)
    assert snapshot.state_key == Snapshot(tmp_path, keep=1).state_key == "lightning_ft.Snapshot"
    assert not snapshot.folder.path.exists()


def test_a_sharded_strategy_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="FSDPStrategy"):
        Snapshot(tmp_path).setup(SimpleNamespace(strategy=FSDPStrategy()), Model(), "fit")


# One device


def test_it_saves_every_n_steps_and_at_the_end_and_keeps_the_newest(tmp_path):
    snapshot = RecordingSnapshot(tmp_path, every_n_steps=3, keep=2)
    model = fit(snapshot, max_steps=10)

    assert snapshot.steps == [3, 6, 9, 10]
    assert sorted(torch.load(path, weights_only=True)["global_step"] for path in tmp_path.iterdir()) == [9, 10]
    assert torch.equal(Model.load_from_checkpoint(latest_snapshot(tmp_path)).layer.weight, model.layer.weight)


def test_the_final_snapshot_replaces_a_periodic_one_of_the_same_step(tmp_path):
    fit(Snapshot(tmp_path, every_n_steps=4, keep=2), max_epochs=1)

    assert len(contents(tmp_path)) == 2
    progress = torch.load(latest_snapshot(tmp_path))["loops"]["fit_loop"]["epoch_progress"]
    assert progress["total"]["completed"] == 1


@pytest.mark.parametrize(
    ("schedule", "steps", "batches"),
    [
        ({"every_n_steps": 2}, [2, 4, 6, 6], [6, 11, 16, 16]),
        ({"train_time_interval": 1e-9}, [1, 2, 3, 4, 5, 6, 6], [3, 6, 8, 11, 14, 16, 16]),
    ],
)
def test_under_accumulation_it_saves_only_just_after_an_optimizer_step(tmp_path, schedule, steps, batches):
    snapshot = RecordingSnapshot(tmp_path, **schedule)
    fit(snapshot, max_epochs=2, accumulate_grad_batches=3)

    assert (snapshot.steps, snapshot.batches) == (steps, batches)


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({}, [3, 6, 8]),
        ({"train_time_interval": timedelta(minutes=20)}, [5, 8]),
        ({"every_n_steps": 7}, [7, 8]),
        ({"every_n_steps": 4, "train_time_interval": 600}, [3, 4, 7, 8, 8]),
    ],
)
def test_schedules_when_a_step_takes_four_minutes(tmp_path, clock, schedule, steps):
    def tick(_):
        clock.now += 240

    snapshot = RecordingSnapshot(tmp_path, **schedule)
    fit(snapshot, AtBatchStart(tick), max_steps=8)

    assert snapshot.steps == steps


def test_the_same_program_resumes_after_a_crash_and_ends_with_the_same_weights(tmp_path):
    def crash(trainer):
        if trainer.global_step == BATCHES + 3:
            raise ZeroDivisionError

    def program(*extra):
        snapshot = Snapshot(tmp_path, every_n_steps=BATCHES)
        return fit(snapshot, *extra, max_epochs=3, ckpt_path=latest_snapshot(tmp_path)), snapshot

    with pytest.raises(ZeroDivisionError):
        program(AtBatchStart(crash))
    before = Snapshot(tmp_path).folder.latest()
    resumed, snapshot = program()

    assert resumed.batches_seen == 2 * BATCHES
    assert torch.equal(resumed.layer.weight, fit(max_epochs=3).layer.weight)
    assert (snapshot.run, snapshot.generation) == (before.run, before.generation + 1)

    finished = contents(tmp_path)
    assert program()[0].batches_seen == 0
    assert contents(tmp_path) == finished


@pytest.mark.parametrize("how", ["fresh", "fresh with the same callback object", "resumed from elsewhere"])
def test_another_runs_folder_is_an_error_before_training_that_harms_nothing(tmp_path, how):
    first = Snapshot(tmp_path / "a", every_n_steps=1)
    fit(first, max_steps=3)
    fit(Snapshot(tmp_path / "b"), max_steps=1)
    before, model = contents(tmp_path / "a"), Model()
    second = first if "same" in how else Snapshot(tmp_path / "a", every_n_steps=1, keep=1)
    ckpt_path = latest_snapshot(tmp_path / "b") if "resumed" in how else None

    with pytest.raises(SnapshotError, match=r"ckpt_path=latest_snapshot\(.*another folder"):
        fit(second, model=model, max_steps=5, ckpt_path=ckpt_path)

    assert model.batches_seen == 0
    assert contents(tmp_path / "a") == before


def test_a_folder_with_only_damaged_snapshots_starts_afresh_and_keeps_them(tmp_path):
    fit(Snapshot(tmp_path), max_steps=1)
    damaged = Path(latest_snapshot(tmp_path))
    damaged.write_bytes(b"torn")
    snapshot = Snapshot(tmp_path, keep=1)

    with pytest.warns(UserWarning, match="corrupt"):
        fit(snapshot, max_steps=2, ckpt_path=latest_snapshot(tmp_path))

    assert snapshot.generation == 2
    assert damaged.read_bytes() == b"torn"


@pytest.mark.parametrize("obstacle", ["no room", "below a file", "read-only"])
def test_an_unwritable_folder_is_an_error_before_training_that_harms_nothing(tmp_path, obstacle):
    if obstacle == "read-only" and os.geteuid() == 0:
        pytest.skip("permissions do not bind root")
    fit(Snapshot(tmp_path), max_steps=1)
    before, newest = contents(tmp_path), latest_snapshot(tmp_path)

    def resume():
        if obstacle == "no room":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        elif obstacle == "read-only":
            tmp_path.chmod(0o500)
        model, dirpath = Model(), f"{newest}/sub" if obstacle == "below a file" else tmp_path
        with pytest.raises(SnapshotError, match="choose another folder"):
            fit(Snapshot(dirpath), model=model, max_steps=5, ckpt_path=newest)
        return model.batches_seen

    assert in_child(resume) == 0
    assert contents(tmp_path) == before


def test_a_fast_dev_run_leaves_nothing_to_resume_from(tmp_path):
    fit(Snapshot(tmp_path, every_n_steps=1), fast_dev_run=True)
    assert not contents(tmp_path)


# Driven by a strategy


def test_the_hooks_do_nothing_under_a_strategy_that_schedules_snapshots(tmp_path):
    class Scheduling(SingleDeviceStrategy):
        schedules_snapshots = True

    snapshot = Snapshot(tmp_path / "new", every_n_steps=1)
    before = dict(vars(snapshot))
    fit(snapshot, strategy=Scheduling(), max_steps=2)

    assert before.items() <= vars(snapshot).items()
    assert not snapshot.folder.path.exists()


def test_replicas_agree_on_what_is_due(tmp_path, clock):
    leader, follower = (Snapshot(tmp_path, every_n_steps=10, train_time_interval=60) for _ in range(2))
    leader.begin(20)
    clock.now = 30
    follower.load_state_dict(leader.state_dict())
    clock.now = 60

    assert (leader.due_by_time(), follower.due_by_time()) == (True, False)
    for snapshot in (leader, follower):
        assert [snapshot.due_by_step(step) for step in (20, 29, 30, 31)] == [False, False, True, True]
        snapshot.mark_saved(30)
        assert not (snapshot.due_by_step(30) or snapshot.due_by_step(31) or snapshot.due_by_time())


def test_a_former_leaders_late_write_does_not_displace_the_final_snapshot(tmp_path):
    def dump(snapshot, kind):
        return {"kind": kind, "callbacks": {snapshot.state_key: snapshot.state_dict()}}

    former, leader = Snapshot(tmp_path, keep=1), Snapshot(tmp_path, keep=1)
    former.begin(0)
    former.mark_saved(5)
    leader.load_state_dict(former.state_dict())
    pending = dump(former, "periodic")
    leader.write(dump(leader, "periodic"), 5)
    leader.mark_saved(5)
    final = leader.write(dump(leader, "final"), 5)

    former.load_state_dict(leader.state_dict())  # healed in place while its write was still queued
    with ThreadPoolExecutor(1) as background:
        background.submit(former.write, pending, 5).result()

    assert latest_snapshot(tmp_path) == str(final)


# Several processes


@pytest.mark.parametrize("same_bytes", [True, False])
def test_replicas_out_of_quorum_write_one_step_at_once_and_delete_nothing(tmp_path, same_bytes):
    snapshot = Snapshot(tmp_path, keep=1)
    snapshot.begin(0)
    earlier = snapshot.write({"step": 1}, 1)
    abandoned = tmp_path / ".probe.0123456789abcdef.ft-draft"
    abandoned.touch()

    def write(child):
        child.receive()
        return snapshot.write({"step": 2, "writer": same_bytes or os.getpid()}, 2, prune=False)

    with ExitStack() as stack:
        writers = [stack.enter_context(Child(write)) for _ in range(6)]
        for writer in writers:
            writer.send("go")
        written = {writer.receive() for writer in writers}

    assert set(tmp_path.iterdir()) == {earlier, abandoned, *written}
    assert {torch.load(path)["step"] for path in written} == {2}
    assert Path(latest_snapshot(tmp_path)) in written


def fit_on_two_nodes(tmp_path, make_callbacks):
    """Returns each rank's (steps written, error, steps trained). Both ranks are their machine's local rank 0."""

    def node(rank, _):
        # The group exists already, so nothing listens on the port.
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        snapshot, *others = make_callbacks(rank)
        model, message = Model(), None
        try:
            fit(snapshot, *others, model=model, strategy="ddp", num_nodes=2, max_steps=5)
        except SnapshotError as error:
            message = str(error)
        assert (model.trainer.global_rank, model.trainer.local_rank) == (rank, 0)
        return snapshot.steps, message, model.trainer.global_step

    with gloo_ranks(2, tmp_path / "store", node) as children:
        return [child.receive() for child in children]


def test_under_ddp_only_global_rank_0_writes(tmp_path):
    results = fit_on_two_nodes(tmp_path, lambda rank: [RecordingSnapshot(tmp_path / f"disk{rank}", every_n_steps=2)])

    assert results == [([2, 4, 5], None, 5), ([], None, 5)]
    assert len(contents(tmp_path / "disk0")) == 3
    assert not (tmp_path / "disk1").exists()
    Model.load_from_checkpoint(latest_snapshot(tmp_path / "disk0"))


def test_under_ddp_rank_0s_clock_decides(tmp_path, clock):
    def callbacks(rank):
        def tick(_):
            clock.now += (30, 1000)[rank]

        return [RecordingSnapshot(tmp_path / "snapshots", train_time_interval=60), AtBatchStart(tick)]

    assert fit_on_two_nodes(tmp_path, callbacks) == [([2, 4, 5], None, 5), ([], None, 5)]


def test_under_ddp_an_error_at_the_start_reaches_every_rank(tmp_path):
    fit(Snapshot(tmp_path / "disk0"), max_steps=1)

    for _, message, step in fit_on_two_nodes(tmp_path, lambda rank: [RecordingSnapshot(tmp_path / f"disk{rank}")]):
        assert "holds snapshots of run" in message
        assert step == 0


def test_under_ddp_a_failed_write_reaches_every_rank(tmp_path):
    def fill_the_disk(trainer):
        if trainer.global_step == 3 and trainer.is_global_zero:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    def callbacks(_):
        return [RecordingSnapshot(tmp_path / "snapshots", every_n_steps=2, keep=1), AtBatchStart(fill_the_disk)]

    for _, message, step in fit_on_two_nodes(tmp_path, callbacks):
        assert "File too large" in message
        assert step == 4
    assert [torch.load(path)["global_step"] for path in (tmp_path / "snapshots").iterdir()] == [2]


def write_one(path):
    return str(Snapshot(path).folder.write({}, run="a", generation=1, step=1, keep=1))


@pytest.mark.parametrize("caller", [0, 1])
def test_latest_snapshot_returns_at_once_when_one_rank_of_a_live_group_calls_it(tmp_path, caller):
    expected = write_one(tmp_path)

    def rank_main(rank, child):
        if rank == caller:
            started = time.monotonic()
            child.send((latest_snapshot(tmp_path), time.monotonic() - started))
        child.receive()  # the other rank does nothing until the answer is in
        assert dist.is_initialized()

    with gloo_ranks(2, tmp_path / "store", rank_main) as children:
        found, elapsed_s = children[caller].receive()
        for child in children:
            child.send("go on")
        for child in children:
            child.receive()

    assert found == expected
    assert elapsed_s < 2


def test_broadcast_gives_every_rank_the_answer_or_the_error_of_rank_0(tmp_path):
    expected = write_one(tmp_path / "has0")
    write_one(tmp_path / "lacks1")
    (tmp_path / "file0").touch()

    def rank_main(rank, _):
        with pytest.raises(SnapshotError, match="file0"):
            latest_snapshot(tmp_path / f"file{rank}", broadcast=True)
        return [latest_snapshot(tmp_path / f"{name}{rank}", broadcast=True) for name in ("has", "lacks")]

    with gloo_ranks(2, tmp_path / "store", rank_main) as children:
        assert [child.receive() for child in children] == [[expected, None]] * 2


def test_broadcast_without_a_group_just_looks(tmp_path):
    assert latest_snapshot(tmp_path, broadcast=True) is None
    assert write_one(tmp_path) == latest_snapshot(tmp_path, broadcast=True)
