"""Map-style data: the batches of ddp, and the same bits through kills."""

import itertools
import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from lightning_ft.errors import ConfigurationError
from tests.harness import Points
from tests.plugin.oracles import (
    Outage,
    Plain,
    Recorded,
    assert_both_replaced,
    built_in_a_hook,
    exact_through_kills,
    like_ddp,
    like_ddp_and_exact,
    loader,
    run,
)


def test_prepare_data_ends_once_before_any_setup(tmp_path):
    class Downloads(LightningDataModule):
        def prepare_data(self):
            self.file.parent.mkdir(exist_ok=True)
            with self.file.open("xb") as file:
                torch.save(Points().inputs * 2, file)

        def setup(self, stage):
            self.points = Points()
            self.points.inputs = torch.load(self.file)

        def train_dataloader(self):
            return loader(self.points)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, *batch[1:]

        @property
        def file(self):
            return tmp_path / self.trainer.default_root_dir / "inputs.pt"

    like_ddp_and_exact(tmp_path, lambda: {"make_model": Plain, "datamodule": Downloads()})


class Augmented(Points):
    def __getitem__(self, index):
        inputs, *rest = super().__getitem__(index)
        return inputs + torch.randn(6) + np.random.rand() + random.random(), *rest


@pytest.mark.parametrize("persistent", [False, True], ids=["workers", "persistent workers"])
def test_loader_workers(tmp_path, persistent):
    class InWorkers(Points):
        def __getitem__(self, index):
            assert self.opened_by == os.getpid() and torch.utils.data.get_worker_info().dataset is self
            return super().__getitem__(index)

    def open_dataset(worker_id):
        torch.utils.data.get_worker_info().dataset.opened_by = os.getpid()

    train = loader(InWorkers(), num_workers=1, persistent_workers=persistent, worker_init_fn=open_dataset)
    like_ddp_and_exact(tmp_path, lambda: {"make_model": Plain, "train": train})


def test_augmentation_depends_on_neither_workers_nor_faults(tmp_path):
    class NeverTheSame(Plain):
        noise = frozenset()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            drawn = self.all_gather(batch[0] - Points().inputs[batch[2]]).flatten().tolist()
            assert len(self.noise | set(drawn)) == len(self.noise) + len(drawn)
            self.noise |= set(drawn)

    healthy = run(tmp_path, lambda: {"make_model": NeverTheSame, "train": loader(Augmented())})
    train = loader(Augmented(), num_workers=2, persistent_workers=True)
    exact_through_kills(tmp_path, lambda: {"make_model": Plain, "train": train}, healthy)


@pytest.mark.parametrize("seeded", [False, True], ids=["global generator", "its own generator"])
def test_a_weighted_sampler(tmp_path, seeded):
    def program():
        weights = [0] * 10 + [1e6] * 20 + [1] * 64
        generator = torch.Generator().manual_seed(5) if seeded else None
        sampler = WeightedRandomSampler(weights, 48, replacement=False, generator=generator)
        return {"make_model": Recorded, "train": loader(sampler=sampler, batch_size=3)}

    updates = exact_through_kills(tmp_path, program).model.updates
    epochs = [Counter(sample for step in updates[start : start + 4] for sample in step) for start in (0, 4, 8)]
    for drawn in epochs:
        assert len(drawn) == drawn.total() == 48, "the shards are parts of one draw"
        assert drawn.keys() >= set(range(10, 30)) and min(drawn) == 10
    assert epochs[0] != epochs[1] != epochs[2]
    if seeded:
        like_ddp(tmp_path / "first epoch", lambda: program() | {"max_epochs": 1})


class Strided(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 90

    def __iter__(self):
        return iter([(7 * index + self.epoch) % 94 for index in range(90)])


class SortedBatches(BatchSampler):
    def __iter__(self):
        indices = sorted(self.sampler, key=lambda index: index % 5)
        return iter(BatchSampler(indices, self.batch_size, self.drop_last))


class Overstates(BatchSampler):
    def __len__(self):
        return super().__len__() + 1


class Halves(DistributedSampler):
    def __iter__(self):
        order = torch.randperm(94, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.chunk(self.num_replicas)[self.rank].tolist())


class WholeBatches(Points):
    def __getitems__(self, indices):
        return self.inputs[indices] * 2, self.targets[indices]


def with_ranks(trainer):
    return DistributedSampler(Points(), trainer.world_size, trainer.global_rank, seed=3, drop_last=True)


LOADERS = {
    "a custom sampler": lambda trainer: loader(sampler=Strided()),
    "DistributedSampler(dataset)": lambda trainer: loader(sampler=DistributedSampler(Points(), shuffle=False)),
    "a DistributedSampler with ranks": lambda trainer: loader(sampler=with_ranks(trainer), drop_last=True),
    "a subclass of DistributedSampler": lambda trainer: loader(sampler=Halves(Points())),
    "a batch sampler": lambda trainer: DataLoader(Points(), batch_sampler=SortedBatches(range(94), 6, False)),
    "__getitems__": lambda trainer: loader(WholeBatches(), collate_fn=tuple),
    "StatefulDataLoader": lambda trainer: StatefulDataLoader(Points(), batch_size=6),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_samplers(tmp_path, kind):
    like_ddp_and_exact(tmp_path, built_in_a_hook(LOADERS[kind]))


@pytest.mark.parametrize("own_sampler", [False, True], ids=["shuffle=True", "StatefulDistributedSampler"])
def test_a_stateful_loader_that_shuffles(tmp_path, own_sampler):
    def make_loader(trainer):
        order = {"sampler": StatefulDistributedSampler(Points(96))} if own_sampler else {"shuffle": True}
        return StatefulDataLoader(Points(96), batch_size=6, **order)

    updates = exact_through_kills(tmp_path, built_in_a_hook(make_loader, make_model=Recorded)).model.updates
    assert all(sorted(itertools.chain(*updates[start : start + 4])) == list(range(96)) for start in (0, 4, 8))
    assert updates[0] != updates[4] != updates[8]


def test_a_batch_sampler_around_the_users_distributed_sampler(tmp_path):
    def make_loader(trainer):
        return DataLoader(Points(), batch_sampler=SortedBatches(with_ranks(trainer), 6, False))

    like_ddp_and_exact(tmp_path, built_in_a_hook(make_loader, use_distributed_sampler=False))


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
def test_combined_training_loaders(tmp_path, mode):
    class Both(Plain):
        def training_step(self, batch, batch_idx):
            return sum(Plain.training_step(self, part, batch_idx) for part in batch.values() if part is not None)

    def make_loader(trainer):
        return CombinedLoader({"long": loader(), "short": loader(Points(40, seed=1), batch_size=4)}, mode)

    like_ddp_and_exact(tmp_path, built_in_a_hook(make_loader, make_model=Both))


@pytest.mark.parametrize(
    ("option", "value", "steps"),
    [("limit_train_batches", 5, 9), ("limit_train_batches", 0.75, 9), ("overfit_batches", 6, 9), ("max_steps", 10, 10)],
)
def test_training_limits(tmp_path, option, value, steps):
    assert like_ddp_and_exact(tmp_path, lambda: {"make_model": Plain, option: value}).trainer.global_step == steps


def test_an_epoch_that_a_hook_cuts_short(tmp_path):
    class Cuts(Recorded):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 7 else None

    assert like_ddp_and_exact(tmp_path, lambda: {"make_model": Cuts}).trainer.global_step == 9


@pytest.mark.parametrize("every", [1, 2])
def test_reloaded_loaders(tmp_path, every):
    def curriculum(trainer):
        epoch = trainer.current_epoch
        return loader(Points(48 + 20 * epoch, seed=epoch), batch_size=4 + epoch)

    program = built_in_a_hook(curriculum, reload_dataloaders_every_n_epochs=every, max_epochs=4)
    like_ddp_and_exact(tmp_path, program, follower=3, leader=8)


def test_a_dataset_that_a_hook_changes_each_epoch(tmp_path):
    class Grows(Plain):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.inputs *= 1.5

    like_ddp_and_exact(tmp_path, lambda: {"make_model": Grows})


def test_no_sample_is_loaded_twice_by_a_replacement_or_for_an_adopted_shard(tmp_path):
    class Logged(Points):
        def __getitem__(self, index):
            with (tmp_path / "loads").open("a") as file:
                print(index, file=file)
            return super().__getitem__(index)

    def program():
        return {"make_model": Plain, "train": loader(Logged(96)), "max_epochs": 1, "accumulate_grad_batches": 1}

    assert_both_replaced(run(tmp_path, program, Outage(tmp_path, 1, [2, 3]), Outage(tmp_path, 0, [5, 6])))
    loads = Counter(Counter((tmp_path / "loads").read_text().split()).values())
    assert loads == {1: 96 - 2 * 6, 2: 2 * 6}, "only the batches that the two died with are loaded again"


@pytest.mark.parametrize(
    ("make_loader", "message"),
    [
        (lambda trainer: loader(sampler=DistributedSampler(Points(), 1, 0)), "num_replicas=1, but the run has 2"),
        (lambda trainer: loader(Points(90 + trainer.global_rank)), "differ between the replicas"),
        (lambda trainer: DataLoader(Points(), batch_sampler=Overstates(range(94), 6, False)), r"len\(\) says 9"),
    ],
    ids=["a sampler for one rank", "unequal datasets", "fewer batches than its length"],
)
def test_data_that_is_not_split_among_the_replicas_is_refused(tmp_path, make_loader, message):
    with pytest.raises(ConfigurationError, match=message):
        run(tmp_path, built_in_a_hook(make_loader))


def test_a_sampler_that_asks_for_the_default_group(tmp_path):
    def make_loader(trainer):
        sampler = DistributedSampler(Points()) if dist.is_initialized() else None
        return loader(sampler=sampler, shuffle=sampler is None)

    like_ddp(tmp_path, built_in_a_hook(make_loader, use_distributed_sampler=False))
