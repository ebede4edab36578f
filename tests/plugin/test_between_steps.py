"""What hooks and loaders change between steps outlives kills and a resume, or the run says that it has not."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, Subset, default_collate

from lightning_ft import Fault, FaultInjector, Snapshot
from lightning_ft.errors import SnapshotError
from tests.harness import KillIn, Once, Points, assert_bit_equal
from tests.plugin.oracles import (
    Outage,
    Plain,
    built_in_a_hook,
    exact_through_kills,
    like_ddp,
    loader,
    policies,
    run,
    verdict,
)
from tests.plugin.test_own_state import Graded


def program(make_model, make_loader=loader, **options):
    """3 epochs of 8 steps."""
    return lambda: {"make_model": make_model, "train": make_loader(), "accumulate_grad_batches": 1} | options


def keeps_its_bits(root, make, *, follower=9, leader=18, resume=12):
    healthy = run(root / "healthy", make, Snapshot(root / "snapshots", every_n_steps=resume, keep=9))
    faulty = exact_through_kills(root, make, healthy, follower=follower, leader=leader)
    resumed = run(root / "resumed", make, ckpt_path=next(root.glob(f"snapshots/step-{resume:08}*")))
    assert_bit_equal(resumed, healthy)
    assert [verdict(each) for each in (healthy, faulty, resumed)] == [None] * 3
    return faulty


# Datasets


class SetsTheLevel(Plain):
    def on_train_batch_end(self, *args):
        self.trainer.train_dataloader.dataset.level += 0.1


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_keep_the_numbers_that_they_started_with_and_steps_are_taken_over(tmp_path, persistent):
    make = program(SetsTheLevel, lambda: loader(Graded(), num_workers=1, persistent_workers=persistent))
    like_ddp(tmp_path / "oracles", make)
    assert policies(keeps_its_bits(tmp_path, make)) == ["fixed"]


def test_a_counter_in_the_loaders_workers(tmp_path):
    class Counts:
        def __init__(self):
            self.calls = self.size = 0

        def __call__(self, samples):
            self.calls, self.size = self.calls + 1, self.size or len(samples)
            return default_collate(samples)

    ours = run(tmp_path, program(Plain, lambda: loader(num_workers=1, collate_fn=Counts()), max_epochs=1))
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

    assert policies(keeps_its_bits(tmp_path, program(Raises, lambda: loader(Flagged())))) == ["fixed"]
    opened = run(tmp_path / "opened", program(Opens, lambda: loader(Flagged())), Outage(tmp_path, 1, [9, 10]))
    assert verdict(opened).startswith("replica 1 could not be given back dataset.")


# Loaders that are built anew


def reloaded(make_model):
    return program(make_model, lambda: None, datamodule=None, train=False, reload_dataloaders_every_n_epochs=1)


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


# Layers, functions and optimizers


class SwapsALayer(Plain):
    def on_train_epoch_end(self):
        self.backbone[2] = nn.ReLU()


class SwapsAFunction(Plain):
    def __init__(self):
        super().__init__()
        self.squash = lambda loss: loss.sqrt()

    def training_step(self, batch, batch_idx):
        return self.squash(super().training_step(batch, batch_idx))

    def on_train_epoch_end(self):
        self.squash = lambda loss: loss.square()


@pytest.mark.parametrize(("model", "name"), [(SwapsALayer, "self.backbone.2"), (SwapsAFunction, "self.squash")])
def test_code_that_is_swapped_survives_only_from_a_start_hook(tmp_path, model, name):
    class AtTheStart(model):
        def on_train_epoch_start(self):
            if self.current_epoch:
                super().on_train_epoch_end()

        def on_train_epoch_end(self):
            pass

    faulty = run(tmp_path / "end", program(model), Outage(tmp_path / "end", 1, [9, 10]))
    assert verdict(faulty) == f"replica 1 could not be given back {name}"
    assert policies(keeps_its_bits(tmp_path, program(AtTheStart))) == ["fixed"]


class Unfreezes(Plain):
    def __init__(self):
        super().__init__()
        self.middle.requires_grad_(False)

    def on_train_epoch_end(self):
        if not self.current_epoch:
            self.middle.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.middle.parameters(), "lr": 0.01})


def test_a_parameter_group_that_is_added_at_an_epochs_end(tmp_path):
    keeps_its_bits(tmp_path, program(Unfreezes))


def test_an_optimizer_that_is_replaced_at_an_epochs_end_is_named(tmp_path):
    class Switches(Plain):
        def on_train_epoch_end(self):
            self.trainer.optimizers = [torch.optim.Adam(self.parameters())]

    run(tmp_path, program(Switches), Snapshot(tmp_path / "snapshots", every_n_steps=12, keep=9))
    with pytest.raises(SnapshotError, match=r"\['Adam'\], but .* \['SGD'\]\. .* on_train_epoch_start"):
        run(tmp_path / "resumed", program(Switches), ckpt_path=next(tmp_path.glob("snapshots/step-00000012*")))


# Many tensors


class Averages(Plain):
    """Its dict is too large for a record, though no tensor in it is."""

    def __init__(self):
        super().__init__()
        self.average = {f"part.{index}": torch.zeros(600_000, dtype=torch.float64) for index in range(2)}

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + self.average["part.1"][0].item())

    def on_train_batch_end(self, *args):
        for part in self.average.values():
            part.data.lerp_(self.head.bias.detach()[0], 0.3)


class AveragesInTheStep(Averages):
    def training_step(self, batch, batch_idx):
        for name, part in self.average.items():
            self.average[name] = part.lerp(self.head.bias.detach()[0], 0.3)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("model", [Averages, AveragesInTheStep])
def test_a_dict_of_tensors_that_is_large_only_in_all(tmp_path, model):
    keeps_its_bits(tmp_path, program(model, max_epochs=1), follower=2, leader=5, resume=4)


# What one replica collects


def test_state_that_is_written_now_and_then_and_cleared_with_the_epoch(tmp_path):
    class Remembers(Plain):
        worst = 0.0

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 4:
                self.worst = loss.item()
            return loss * (1 + self.worst)

        def on_train_epoch_end(self):
            self.worst = 0.0

    faulty = run(tmp_path, program(Remembers, max_epochs=2), Outage(tmp_path, 1, [7, 9]))
    assert verdict(faulty) == "self.worst has changed without replica 1, whose own value is unknown"


class SetsTheRate(Callback):
    def __init__(self):
        self.total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.total += outputs["loss"].item()

    def on_train_epoch_end(self, trainer, module):
        total, self.total = torch.tensor(self.total), 0.0
        dist.all_reduce(total)
        trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * total.item()


def test_a_callback_that_pools_what_it_has_collected(tmp_path):
    def make():
        return program(Plain, callbacks=[SetsTheRate()])()

    early = run(tmp_path / "early", make, Outage(tmp_path / "early", 1, [4, 5]))
    assert verdict(early) == "callback SetsTheRate.total has changed without replica 1, whose own value is unknown"
    faulty = run(tmp_path / "late", make, KillIn(tmp_path, 1, 12, "on_train_batch_end"), FaultInjector([Fault(0, 18)]))
    assert_bit_equal(faulty, run(tmp_path / "healthy", make))
    assert verdict(faulty) is None and len(faulty.events("healed")) == 2


class Collects(Plain):
    def __init__(self):
        super().__init__()
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.use(torch.stack(self.losses).max())
        self.losses.clear()

    def use(self, worst):
        self.log("worst", self.all_gather(worst).mean())


class OnAPlateau(Collects):
    def use(self, worst):
        self.log("worst", worst)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "worst"}}


class Reweights(Collects):
    weight = 1.0

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.weight

    def use(self, worst):
        self.weight = self.all_gather(worst).mean().item()


def validated(model, **options):
    return program(model, val=loader(Points(24, seed=1)), **options)


@pytest.mark.parametrize("model", [OnAPlateau, Reweights])
def test_a_validation_that_steers_training_by_what_each_replica_has_seen(tmp_path, model):
    assert policies(keeps_its_bits(tmp_path, validated(model), follower=7, leader=15)) == ["wait"]
    outage = Outage(tmp_path / "unchecked", 1, [7, 9])
    outage.on_validation_end = lambda *args: outage.over.touch()
    faulty = run(tmp_path / "unchecked", validated(model, num_sanity_val_steps=0), outage)
    assert "steers training by" in verdict(faulty) and faulty.events("inexact")[0]["step"] == 8


def test_a_validation_that_only_reports_needs_no_waiting(tmp_path):
    faulty = run(tmp_path, validated(Collects), Outage(tmp_path, 1, [7, 9]))
    assert policies(faulty) == ["fixed"] and verdict(faulty) is None


def test_a_mean_that_is_logged_at_an_epochs_end_is_rank_zeros_in_its_own_precision(tmp_path):
    class Logs(Plain):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("mean", loss, on_step=False, on_epoch=True, batch_size=1)
            return loss

        def on_train_epoch_end(self):
            self.log("own", torch.tensor(self.global_rank + 1.0))
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.trainer.callback_metrics["mean"].item() / 9

    assert keeps_its_bits(tmp_path, program(Logs)).metrics["own"] == 1


def test_a_hook_that_edits_the_batch_behind_torchs_back(tmp_path):
    class Edits(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].numpy()[:] *= 2

    keeps_its_bits(tmp_path, program(Edits))


def test_lightnings_collectives_keep_to_their_group(tmp_path):
    class InPairs(Plain):
        def setup(self, stage):
            self.pair = [dist.new_group(ranks) for ranks in ([0, 1], [2])][self.global_rank // 2]

        def training_step(self, batch, batch_idx):
            own = torch.tensor(self.global_rank + 1.0)
            gathered = self.all_gather({"own": own}, group=self.pair)["own"]
            reduced = self.trainer.strategy.reduce(own.clone(), self.pair, "sum")
            return super().training_step(batch, batch_idx) * (gathered.sum() + reduced) / 10

    like_ddp(tmp_path, program(InPairs, devices=3, max_epochs=1))
