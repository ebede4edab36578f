"""Programs whose replicas have two workers each."""

import importlib

import pytest

from lightning_ft.rehearsal.comparison import first_divergence
from lightning_ft.rehearsal.runs import Run
from lightning_ft.rehearsal.stage import Record
from tests.sharding.programs import Sharded, fit

HIDDEN = []


@pytest.fixture(autouse=True)
def imports():
    importlib.import_module("torch.distributed.checkpoint")  # Once, and not in each worker.


class Saves(Sharded):
    def on_train_epoch_end(self):
        self.trainer.save_checkpoint(self.root / "own.ckpt")
        self.trainer.strategy.remove_checkpoint(self.root / "earlier.ckpt")


class Counts(Sharded):
    def loss_of(self, batch):
        HIDDEN.append(None)
        return super().loss_of(batch) * len(HIDDEN)


def test_the_same_bits_and_the_users_checkpoints_stay(tmp_path, rehearse):
    (tmp_path / "earlier.ckpt").mkdir()
    model = type("Model", (Saves,), {"root": tmp_path})
    status, said = rehearse(lambda: fit(tmp_path, make_model=lambda: model(built="meta"), limit_val_batches=1))
    assert status == 0 and "on 2 x 2 workers, at each step from 0 to 8" in said, said
    assert "follower (worker 3 of replica 1) was killed" in said and "leader (worker 0 of replica 0) was killed" in said
    assert [path.name for path in tmp_path.iterdir()] == ["earlier.ckpt"]


def test_state_that_a_replacement_lacks_is_found_in_the_shards(tmp_path, rehearse):
    options = {"limit_val_batches": 0, "accumulate_grad_batches": 1}
    status, said = rehearse(lambda: fit(tmp_path, make_model=Counts, **options))
    assert status == 3 and "first differ after step 2, in layers." in said and "on workers 0, 1, 2, 3" in said, said


def test_a_single_replica_is_refused(tmp_path, rehearse):
    status, said = rehearse(lambda: fit(tmp_path, replicas=1))
    assert status == 1 and "2 workers make one replica, so no worker has a twin" in said


@pytest.mark.parametrize(("parts", "apart"), [("abab", None), ("abac", [3])])
def test_only_twins_have_to_agree(parts, apart):
    records = [Record(0, 0, slot, 0, {"w": part}, {}, {}) for slot, part in enumerate(parts)]
    difference = first_divergence(Run(records, [], [], None, workers=2))
    assert (difference and difference.slots) == apart
