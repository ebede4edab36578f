"""What hooks and loading change in the data outlives kills and a resume, or the run says that it has not."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, Subset, default_collate

from lightning_ft import Snapshot
from tests.harness import KillIn, Once, Points, assert_bit_equal
from tests.plugin.oracles import (
    Outage,
    Plain,
    built_in_a_hook,
    exact_through_kills,
    keeps_its_bits,
    like_ddp,
    loader,
    policies,
    run,
    stepwise,
    verdict,
)
from tests.plugin.test_own_state import Graded

# Datasets


class SetsTheLevel(Plain):
    def on_train_batch_end(self, *args):
        self.trainer.train_dataloader.dataset.level += 0.1


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_keep_the_numbers_that_they_started_with_and_steps_are_taken_over(tmp_path, persistent):
    make = stepwise(SetsTheLevel, lambda: loader(Graded(), num_workers=1, persistent_workers=persistent))
    like_ddp(tmp_path / "oracles", make)
    assert policies(keeps_its_bits(tmp_path, make)) == ["fixed"]


def test_a_counter_in_the_loaders_workers(tmp_path):
    class Counts:
        def __init__(self):
            self.calls = self.size = 0

        def __call__(self, samples):
            self.calls, self.size = self.calls + 1, self.size or len(samples)
            return default_collate(samples)

    ours = run(tmp_path, stepwise(Plain, lambda: loader(num_workers=1, collate_fn=Counts()), max_epochs=1))
    assert verdict(ours) == "the loader's workers change collate_fn.calls, which cannot be saved there"


def test_a_flag_that_a_hook_raises_is_sent_and_one_that_stands_for_an_open_file_is_not(tmp_path):
    files = {}

    class Flagged(Points):
        def __init__(self):
            super().__init__()
            self.is_doubled = self.is_open = self.has_table = False
            self.table = None

        def __getitem__(self, index):
            if not self.is_open:
                self.is_open, files["points"] = True, Points()
            inputs, *rest = files["points"][index]
            return inputs * self.factor(), *rest

        def factor(self):
            if self.is_doubled and not self.has_table:
                self.has_table, self.table = True, [2]
            return self.table[0] if self.is_doubled else 1

    class Raises(Plain):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.is_doubled = True

    class Opens(Raises):
        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            self.trainer.train_dataloader.dataset.factor()

    assert policies(keeps_its_bits(tmp_path, stepwise(Raises, lambda: loader(Flagged())))) == ["fixed"]
    opened = run(tmp_path / "opened", stepwise(Opens, lambda: loader(Flagged())), Outage(tmp_path, 1, [9, 10]))
    assert verdict(opened).startswith("replica 1 could not be given back dataset.")


class KeepsAFile(Points):
    def __init__(self):
        super().__init__()
        self.loaded, self.rows = -1, None

    def __getitem__(self, index):
        if index // 24 != self.loaded:
            self.loaded = index // 24
            self.rows = self.inputs[self.loaded * 24 :][:24].clone()
        return self.rows[index % 24], self.targets[index], index


@pytest.mark.parametrize("workers", [0, 1])
def test_the_number_of_a_cached_file_stays_with_its_process(tmp_path, workers):
    make = stepwise(Plain, lambda: loader(KeepsAFile(), num_workers=workers), max_epochs=1)
    assert policies(keeps_its_bits(tmp_path, make, follower=2, leader=5, resume=6)) == ["fixed"]


def test_a_validation_that_moves_the_cache_of_the_workers_dataset(tmp_path):
    class Validates(Plain):
        def validation_step(self, batch, batch_idx):
            pass

    def make():
        data = KeepsAFile()
        data[0]
        train, val = loader(Subset(data, range(24)), batch_size=2, num_workers=1), loader(Subset(data, range(24, 48)))
        return stepwise(Validates, lambda: train, val=val, val_check_interval=2, max_epochs=2, num_sanity_val_steps=0)()

    assert verdict(exact_through_kills(tmp_path, make, follower=2, leader=4)) is None


def test_a_lazy_dataset_that_workers_and_a_hook_read(tmp_path):
    class Lazy(Points):
        def __init__(self):
            super().__init__()
            self.is_loaded, self.cache = False, {}

        def __getitem__(self, index):
            if not self.is_loaded:
                self.is_loaded, self.cache["points"] = True, Points()
            return self.cache["points"][index]

    class Shows(Plain):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset[0]

    keeps_its_bits(tmp_path, stepwise(Shows, lambda: loader(Lazy(), num_workers=1), max_epochs=2), leader=12)


# Loaders that are built anew


def reloaded(make_model):
    return stepwise(make_model, lambda: None, datamodule=None, train=False, reload_dataloaders_every_n_epochs=1)


class Curriculum(Plain):
    first = second = third = 0

    def train_dataloader(self):
        start = self.first + self.second + self.third % 7
        return loader(Subset(Points(), range(start, start + 48)), batch_size=3)

    def on_train_epoch_start(self):
        self.first += 1

    def on_train_batch_end(self, *args):
        self.third += 1

    def on_train_epoch_end(self):
        self.second += 10


class ToldByTheLeader(Plain):
    def train_dataloader(self):
        box = [list(range(self.current_epoch, self.current_epoch + 48)) if self.trainer.is_global_zero else None]
        dist.broadcast_object_list(box, src=0)
        return loader(Subset(Points(), box[0]), batch_size=3)


class MinesHardSamples(Plain):
    def train_dataloader(self):
        points = Points()
        scores = points.inputs.double() @ self.backbone[0].weight.detach()[0]
        return loader(Subset(points, scores.argsort()[:48].tolist()), batch_size=3)


@pytest.mark.parametrize("model", [Curriculum, ToldByTheLeader])
def test_a_loader_is_built_again_from_what_it_was_first_built_from(tmp_path, model):
    keeps_its_bits(tmp_path, reloaded(model))


class Rotates(Plain):
    def setup(self, stage):
        self.sets = [Graded() for _ in range(3)]
        for index, dataset in enumerate(self.sets):
            dataset.level = index / 2

    def train_dataloader(self):
        return loader(self.sets[self.current_epoch])


class AdaptsToTheLastLoss(Rotates):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.level = float(self.trainer.callback_metrics.get("loss", 0.5))


@pytest.mark.parametrize("model", [Rotates, AdaptsToTheLastLoss])
def test_each_of_the_reloaded_datasets_keeps_its_own_numbers(tmp_path, model):
    keeps_its_bits(tmp_path, reloaded(model))


def test_a_loader_that_was_built_from_earlier_weights(tmp_path):
    make = reloaded(MinesHardSamples)
    healthy = run(tmp_path, make, Snapshot(tmp_path / "snapshots", every_n_steps=4, keep=9))
    at_start = run(tmp_path / "start", make, ckpt_path=next(tmp_path.glob("snapshots/step-00000008*")))
    assert_bit_equal(at_start, healthy)
    assert verdict(at_start) is None
    later = run(tmp_path / "later", make, ckpt_path=next(tmp_path.glob("snapshots/step-00000012*")))
    assert "has built the training loader again, and it gives other batches" in verdict(later)


class Agreed(IterableDataset):
    def __init__(self, trainer, before):
        self.agreeing = lambda: before(trainer)

    def __iter__(self):
        seed = torch.randint(1000, (1,)) + dist.get_rank()
        self.agreeing()
        dist.broadcast(seed, src=0)
        order = torch.randperm(48, generator=torch.Generator().manual_seed(seed.item()))
        yield from map(Points().__getitem__, order[dist.get_rank() :: 2].tolist())


def agreed(before=lambda trainer: None):
    return built_in_a_hook(lambda trainer: loader(Agreed(trainer, before), batch_size=3), accumulate_grad_batches=1)


def test_a_stream_that_agrees_on_its_seed(tmp_path):
    keeps_its_bits(tmp_path, agreed(), leader=16)


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_kill_while_streams_agree_on_their_seed(tmp_path, epoch):
    once = Once(tmp_path)
    faulty = run(tmp_path, agreed(lambda t: t.global_rank == 0 and t.current_epoch == epoch and once.kill()))
    assert_bit_equal(faulty, run(tmp_path / "healthy", agreed()))
    assert once.fired and verdict(faulty) is None


def test_a_replacement_skips_the_barrier_that_the_others_streams_have_passed(tmp_path):
    make = agreed(lambda trainer: dist.barrier())
    faulty = run(tmp_path, make, KillIn(tmp_path, 1, 8))
    assert_bit_equal(faulty, run(tmp_path / "healthy", make))
    assert len(faulty.events("lost")) == 1 and verdict(faulty) is None
