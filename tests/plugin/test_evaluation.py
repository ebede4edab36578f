"""Validation and test count each sample once, whoever computes it. The oracle is a single process."""

import lightning
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from packaging.version import Version
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from lightning_ft import Fault, FaultInjector
from tests.harness import AwaitReplacements, KillIn, Net, Once, Points, assert_bit_equal, fit, make_trainer, read_events


def lost(root):
    return sorted(event["replica"] for event in read_events(root, "lost"))


class Tracker:
    def __init__(self):
        self.count = torch.zeros(())


class Scorer(LightningModule):
    """Scores by logging, by lists, and by a helper's tensor that is changed in place."""

    def __init__(self, between_gathers=None):
        super().__init__()
        self.layer = nn.Linear(6, 2)
        self.indices, self.outputs, self.tracker, self.ends = [], [], Tracker(), 0
        self.between_gathers = between_gathers

    def on_test_epoch_start(self):
        self.log("at_the_start", 7.0)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        inputs, targets, indices = batch
        losses = nn.functional.cross_entropy(self.layer(inputs), targets, reduction="none")
        self.log("loss", losses.mean(), sync_dist=True, batch_size=len(inputs))
        self.log("index_sum", indices.sum().float(), sync_dist=True, reduce_fx="sum")
        self.indices.append(indices)
        self.outputs.append({"losses": losses})
        self.tracker.count += len(indices)

    def on_test_epoch_end(self):
        self.ends += 1
        indices = self.all_gather(torch.cat(self.indices) if self.indices else torch.tensor([])).flatten()
        count = self.all_gather(self.tracker.count).sum()
        self.indices.clear()
        self.tracker.count.zero_()
        if self.between_gathers:
            self.between_gathers(self)
        losses = torch.cat([output["losses"].flatten() for output in self.all_gather(self.outputs)])
        self.outputs = []
        self.log_dict({"squares": indices.square().sum().float(), "count": count, "ends": float(self.ends)})
        if self.trainer.is_global_zero:
            self.log("median", losses.median(), rank_zero_only=True)


def score(root, loaders, between_gathers=None, **options):
    seed_everything(0, verbose=False)
    return make_trainer(root, **options).test(Scorer(between_gathers), loaders, verbose=False)


def assert_scores(scores, oracle):
    assert scores == [pytest.approx(expected, rel=1e-5) for expected in oracle]


class Whole(IterableDataset):
    def __init__(self, seed=0):
        self.seed = seed

    def __iter__(self):
        return iter(Points(17, self.seed))


def several_loaders():
    own_sampler = DistributedSampler(Points(13), num_replicas=3, rank=0)
    return [
        DataLoader(Points(25), batch_size=4),
        DataLoader(Points(2), batch_size=4),
        DataLoader(Whole(), batch_size=3),
        DataLoader(Points(11), batch_size=2, sampler=WeightedRandomSampler(torch.arange(1.0, 12), 11, False)),
        DataLoader(Points(13), batch_size=2, sampler=own_sampler),
    ]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    loaders = [*several_loaders()[:-1], DataLoader(Points(13), batch_size=2)]
    return score(tmp_path_factory.mktemp("oracle"), loaders, strategy="auto", devices=1)


def test_each_sample_counts_once(tmp_path, oracle):
    assert_scores(score(tmp_path, several_loaders()), oracle)


@pytest.mark.parametrize(
    "hooks",
    [
        ("on_test_batch_end", "on_test_epoch_end"),
        ("on_test_epoch_end", "on_test_start"),
        ("on_test_end", "on_test_batch_start"),
    ],
    ids=" and ".join,
)
def test_each_sample_counts_once_through_kills(tmp_path, oracle, hooks):
    kills = [KillIn(tmp_path, 0, hook=hooks[0]), KillIn(tmp_path, 2, hook=hooks[1])]
    assert_scores(score(tmp_path, several_loaders(), callbacks=kills), oracle)
    assert lost(tmp_path) == [0, 2]


def test_kills_between_the_gathers_of_an_end_hook(tmp_path, oracle):
    """The second kill comes in the repeat, when the first victim's shard has a new holder."""
    first, second = Once(tmp_path), Once(tmp_path)

    def strike(module):
        module.trainer.strategy.barrier()
        if module.global_rank == 1:
            first.kill()
        elif module.global_rank == 0 and len(module.trainer.strategy._replica.member.flags) == 2:
            second.kill()

    assert_scores(score(tmp_path, several_loaders(), strike), oracle)
    assert lost(tmp_path) == [0, 1]


def test_the_leaders_own_part_of_an_end_hook_is_redone(tmp_path):
    once = Once(tmp_path)

    class Reports(Net):
        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                once.kill()
                self.log("report", 1.0, rank_zero_only=True)

    (scores,) = make_trainer(tmp_path).validate(Reports(), DataLoader(Points(9)), verbose=False)
    assert scores["report"] == 1
    assert lost(tmp_path) == [0]


def test_all_replicas_killed_during_test(tmp_path, oracle):
    kills = [KillIn(tmp_path, slot, hook="on_test_batch_end") for slot in range(3)]
    assert_scores(score(tmp_path, several_loaders(), callbacks=kills), oracle)
    assert lost(tmp_path) == [0, 1, 2]


def test_a_loader_without_an_injected_sampler(tmp_path):
    def loader():
        return DataLoader(Points(25), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(1))

    expected = score(tmp_path / "oracle", loader(), strategy="auto", devices=1)
    kills = [KillIn(tmp_path, slot, hook="on_test_batch_end") for slot in (0, 2)]
    assert_scores(score(tmp_path, loader(), use_distributed_sampler=False, callbacks=kills), expected)
    assert lost(tmp_path) == [0, 2]


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_combined_loader(tmp_path, mode):
    class Both(Net):
        def validation_step(self, batch, batch_idx):
            self.log("sum", batch["long"][2].sum().float(), reduce_fx="sum", sync_dist=True)

    short = Points(6 if mode == "min_size" else 2)
    loader = CombinedLoader({"long": DataLoader(Points(14)), "short": DataLoader(short)}, mode)
    trainer = make_trainer(tmp_path, callbacks=[KillIn(tmp_path, 0, hook="on_validation_batch_end")])
    assert trainer.validate(Both(), loader, verbose=False) == [{"sum": sum(range(6 if mode == "min_size" else 14))}]
    assert lost(tmp_path) == [0]


class History(Callback):
    """When validation ran and what it scored. It is state, so that a joiner has it too."""

    def __init__(self):
        self.rows = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.rows.append((trainer.global_step, float(trainer.callback_metrics["val_loss"])))

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = list(state["rows"])

    def on_fit_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(self.rows, f"{trainer.default_root_dir}/history.pt")


def history(root, callbacks=(), **options):
    root.mkdir(exist_ok=True)
    fit(root, lambda: Net(dropout=0.0), callbacks=[History(), *callbacks], precision="64-true", **options)
    return torch.load(root / "history.pt")


def kills_in_validation(root):
    first, second = KillIn(root, 0, 1, "on_validation_batch_end"), KillIn(root, 2, 7, "on_validation_batch_end")
    return [first, second, AwaitReplacements(5, 6, 9)]


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 0.5, "limit_val_batches": 1},
        {"val_check_interval": 6, "limit_val_batches": 0.5, "num_sanity_val_steps": 0},
        {"val_check_interval": 10, "check_val_every_n_epoch": None, "num_sanity_val_steps": -1},
        {"check_val_every_n_epoch": 2, "max_epochs": 6},
    ],
    ids=["fraction", "batches", "across epochs", "epochs"],
)
def test_validation_intervals_and_limits(tmp_path, options):
    expected = history(tmp_path / "ddp", strategy="ddp_fork", **options)
    rows = history(tmp_path, kills_in_validation(tmp_path), **options)
    assert [step for step, _ in rows] == [step for step, _ in expected]
    assert [loss for _, loss in rows] == pytest.approx([loss for _, loss in expected], abs=1e-6)
    assert lost(tmp_path) == [0, 2]
    assert read_events(tmp_path, "healed")


def test_validation_inside_an_accumulation_window(tmp_path):
    """Each replica's BatchNorm has seen a batch of its own by then, which must not reach the score."""
    rows = history(tmp_path, kills_in_validation(tmp_path), val_check_interval=3)
    assert rows == history(tmp_path / "reference", val_check_interval=3)
    assert lost(tmp_path) == [0, 2]


@pytest.mark.skipif(Version(lightning.__version__) < Version("2.6"), reason="Lightning validates by time from 2.6 on")
def test_validation_by_time(tmp_path):
    class Clock(Callback):
        """Each replica's clock runs out at another batch."""

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 1 + 2 * trainer.global_rank:
                trainer._last_val_time -= 7200

    rows = history(tmp_path, [Clock(), *kills_in_validation(tmp_path)], val_check_interval={"hours": 1})
    assert [step for step, _ in rows][:2] == [1, 2]
    assert lost(tmp_path) == [0, 2]


class Swaps(Callback):
    """Validates with other weights, as weight averaging does."""

    def _swap(self, trainer, module):
        module.layers[0].weight.data.neg_()

    on_validation_epoch_start = on_validation_epoch_end = _swap


class Gathering(Net):
    def on_validation_epoch_end(self):
        self.trainer.strategy.barrier()


def test_kills_in_the_sanity_check_and_around_swapped_weights(tmp_path):
    once = Once(tmp_path)

    class InSanityCheck(Callback):
        def on_validation_batch_end(self, trainer, *args):
            if trainer.sanity_checking and trainer.global_rank == 0:
                once.kill()

    reference = fit(tmp_path / "reference", Gathering, callbacks=[Swaps()])
    kills = [InSanityCheck(), KillIn(tmp_path, 2, 12, "on_validation_epoch_end"), AwaitReplacements(2)]
    run = fit(tmp_path, Gathering, callbacks=[Swaps(), *kills])
    assert_bit_equal(run, reference)
    assert run.metrics == reference.metrics
    assert lost(tmp_path) == [0, 2]


def test_validate_the_best_checkpoint_and_fit_again(tmp_path):
    def program(root, *faults):
        best = ModelCheckpoint(root / "checkpoints", monitor="val_loss", mode="max")
        run = fit(root, max_epochs=2, enable_checkpointing=True, callbacks=[best, *faults])
        loader = DataLoader(Points(24, seed=1), batch_size=4)
        (last,) = run.trainer.validate(run.model, loader, verbose=False)
        run.trainer.fit_loop.max_epochs = 3
        run.trainer.fit(run.model, DataLoader(Points(), batch_size=4), loader)
        (scores,) = run.trainer.validate(dataloaders=loader, ckpt_path="best", verbose=False)
        assert scores["val_loss"] == best.best_model_score != last["val_loss"]
        assert run.trainer.global_step == 12
        return last, scores, run.metrics

    faults = FaultInjector([Fault(0, 2)]), KillIn(tmp_path, 1, 12, "on_validation_batch_end")
    assert program(tmp_path, *faults) == program(tmp_path / "reference")
    assert lost(tmp_path) == [0, 1]
