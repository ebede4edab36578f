"""Writers that are killed or frozen by real signals."""

import itertools
import random
import time

import pytest
import torch
from lightning.pytorch import LightningModule, __version__

from lightning_ft.snapshots import SnapshotFolder
from tests.snapshots.processes import Child, stop_before_file_operation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # no damaged file may ever bear a snapshot's name


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(250_000))


def write(path, step, *, generation=1, revision=0, size=1):
    checkpoint = {"pytorch-lightning_version": __version__, "state_dict": {"weight": torch.full((size,), float(step))}}
    return SnapshotFolder(path).write(checkpoint, run="a", generation=generation, step=step, revision=revision, keep=1)


def writers_frozen_at_every_point(tmp_path):
    """Yields (folder, child) for each file operation of a write of step 20 that prunes step 10."""
    for point in itertools.count():
        path = tmp_path / str(point)
        write(path, 10)

        def frozen_write(_, path=path, point=point):
            with stop_before_file_operation(point):
                return write(path, 20)

        with Child(frozen_write) as child:
            if not child.stops():
                child.receive()
                assert point > 15, "the freezes did not fire"
                return
            yield path, child


def test_sigkill_at_50_random_moments_of_saving_always_leaves_a_snapshot_that_loads(tmp_path):
    moments = random.Random(0)
    step = kills_in_mid_file = 0

    def save_for_ever(child):
        for next_step in itertools.count(step + 1):
            started = time.monotonic()
            write(tmp_path, next_step, size=250_000)
            child.send((next_step, time.monotonic() - started))

    for _ in range(50):
        with Child(save_for_ever) as child:
            acknowledged, write_s = child.receive()
            time.sleep(moments.uniform(0, write_s))  # draws the moment; nothing depends on how long it takes
            child.kill()

        entry = SnapshotFolder(tmp_path).latest()
        step = entry.step
        assert step >= acknowledged
        assert Model.load_from_checkpoint(entry.path, weights_only=True).weight.eq(step).all()
        drafts = list(tmp_path.glob(".*"))
        assert len(drafts) <= 1, "each writer clears away what the one before left"
        kills_in_mid_file += len(drafts)

    assert kills_in_mid_file > 0


def test_sigkill_at_every_point_leaves_a_snapshot_and_the_next_write_tidies_up(tmp_path):
    steps_found = set()
    for path, child in writers_frozen_at_every_point(tmp_path):
        child.kill()

        steps_found.add(SnapshotFolder(path).latest().step)
        new = write(path, 30)
        assert list(path.iterdir()) == [new]
    assert steps_found == {10, 20}


@pytest.mark.parametrize(
    "successor",
    [{"step": 30}, {"step": 20, "revision": 1}, {"step": 15, "generation": 2}],
    ids=["a later step", "the final snapshot of the same step", "a new generation that fell back"],
)
def test_a_writer_woken_at_any_point_cannot_harm_its_successors_snapshot(tmp_path, successor):
    for path, child in writers_frozen_at_every_point(tmp_path):
        new = write(path, **successor)
        content = new.read_bytes()

        child.wake()
        child.receive()  # and the successor has not harmed the sleeper: its write succeeds

        assert new.read_bytes() == content
        assert SnapshotFolder(path).latest(min_generation=successor.get("generation", 1)).path == new
        assert not list(path.glob(".*"))


def test_two_writers_of_the_same_snapshot_never_prune_each_other_away(tmp_path):
    for path, child in writers_frozen_at_every_point(tmp_path):
        write(path, 20, size=2)

        child.wake()
        child.receive()

        assert SnapshotFolder(path).latest().step == 20


def test_a_frozen_writers_draft_is_left_alone_and_its_generation_is_not_reused(tmp_path):
    class Freeze:
        def __reduce__(self):
            with stop_before_file_operation(0):
                tmp_path.stat()
            return (int, ())

    folder = SnapshotFolder(tmp_path)
    with Child(lambda _: folder.write({"x": Freeze()}, run="a", generation=7, step=1, keep=1)) as child:
        assert child.stops()
        (draft,) = tmp_path.iterdir()

        folder.probe()

        assert list(tmp_path.iterdir()) == [draft]
        assert not draft.match("*.ckpt")
        assert folder.highest_generation() == 7
        child.wake()
        assert child.receive() == folder.latest().path
