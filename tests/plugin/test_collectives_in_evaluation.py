"""Evaluation steps that make collectives. Then every rank takes part in each, on shards that are padded as ddp's."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_ft.errors import CollectiveMismatch
from tests.harness import KillIn, make_trainer, read_events
from tests.plugin.oracles import Plain, run


class Sums(Plain):
    def __init__(self):
        super().__init__()
        self.seen = []

    def test_step(self, batch, batch_idx):
        self.seen.append(len(batch))
        everyones = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, batch)
        assert torch.equal(torch.stack(everyones), self.all_gather(batch))
        self.log("sum", torch.cat(everyones).sum().float(), reduce_fx="sum")
        return batch

    def predict_step(self, batch, batch_idx):
        largest = batch.max()
        dist.all_reduce(largest, op=dist.ReduceOp.MAX)
        return largest.item()

    def on_test_epoch_end(self):
        counts = [None] * dist.get_world_size()
        dist.all_gather_object(counts, sum(self.seen))
        self.log("count", float(sum(counts)))


@pytest.mark.parametrize("samples", [2, 12, 13])
def test_scores_are_ddps(tmp_path, samples):
    data = DataLoader(range(1, samples + 1), batch_size=2)
    expected = make_trainer(tmp_path, strategy="ddp_fork").test(Sums(), data, verbose=False)
    assert make_trainer(tmp_path).test(Sums(), data, verbose=False) == expected
    assert expected[0]["count"] == -(-samples // 3) * 3


def test_after_a_loss_all_start_again(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[KillIn(tmp_path, 1, hook="on_test_batch_end")])
    assert trainer.test(Sums(), DataLoader(range(12), batch_size=2), verbose=False) == [{"sum": 66, "count": 12}]
    assert len(read_events(tmp_path, "generation")) == 1


def test_a_streams_last_turn_is_filled_up_with_repeats(tmp_path):
    class Counts(IterableDataset):
        def __iter__(self):
            return iter(range(1, 5))

    assert make_trainer(tmp_path).test(Sums(), DataLoader(Counts()), verbose=False) == [{"sum": 18, "count": 6}]


def test_predictions_hold_each_batch_once(tmp_path):
    assert make_trainer(tmp_path).predict(Sums(), DataLoader(range(8), batch_size=2)) == [5, 5, 5, 7]


def test_a_collective_of_one_rank_is_an_error_that_names_it(tmp_path):
    class Lonely(Plain):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1:
                dist.all_reduce(torch.ones(1))
            return super().training_step(batch, batch_idx)

    with pytest.raises(CollectiveMismatch, match="all_reduce"):
        run(tmp_path, lambda: {"make_model": Lonely})


def test_sync_batchnorm_converts_the_layers_for_the_fit_alone(tmp_path):
    class Checks(Plain):
        def training_step(self, batch, batch_idx):
            assert isinstance(self.backbone[1], torch.nn.SyncBatchNorm)
            self.backbone.eval()  # Its training kernels are the GPU's alone.
            return super().training_step(batch, batch_idx)

    ours = run(tmp_path, lambda: {"make_model": Checks, "sync_batchnorm": True, "max_epochs": 1})
    assert not isinstance(ours.model.backbone[1], torch.nn.SyncBatchNorm)
    assert not torch.equal(ours.model.backbone[1].weight, torch.ones(8, dtype=torch.float64))
