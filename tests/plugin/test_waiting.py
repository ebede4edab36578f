"""Programs whose steps a survivor cannot take over. The oracles are ddp, and the same run without faults."""

import os
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from lightning.pytorch import Callback
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset
from torchmetrics import MeanMetric

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from tests.harness import KillIn, Net, Once, Points, assert_bit_equal, fit, wait_until
from tests.plugin.oracles import Outage, Plain, assert_both_replaced, like_ddp, loader, policies, run, verdict
from tests.programs import run_on_machines


def program(model, **options):
    return lambda: {"make_model": model, "max_epochs": 2} | options


def assert_exact(faulty, healthy, losses):
    assert len(faulty.events("lost")) == len(faulty.events("healed")) == losses
    assert_bit_equal(faulty, healthy)
    assert verdict(faulty) is None and policies(faulty)[-1] == "wait"


class Contrastive(Plain):
    """Its targets are offset by its rank, as in SimCLR."""

    def training_step(self, batch, batch_idx):
        outputs = self(batch[0])
        everyones = torch.cat(differentiable.all_gather(outputs))
        return cross_entropy(outputs @ everyones.T, torch.arange(len(outputs)) + dist.get_rank() * len(outputs))


class Swallows(Plain):
    def training_step(self, batch, batch_idx):
        centre = batch[0].mean(0)
        try:
            dist.all_reduce(centre)
        except BaseException as error:
            if self.global_rank:
                raise RuntimeError("wrapped") from error
        return super().training_step((batch[0] - centre, batch[1]), batch_idx)


class ReadsRank(Plain):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + int(os.environ.get("RANK", self.global_rank)))


class Teacher(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(8, 2, dtype=torch.float64).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for own, student in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
            own.data.lerp_(student.data, 0.1)
        hidden = self.middle(self.backbone(batch[0]))
        return super().training_step(batch, batch_idx) + (self.head(hidden) - self.teacher(hidden)).square().mean()


class Running:
    mean = 0.0


class KeepsThings(Plain):
    """Each in a plain attribute, and each a little different on every rank."""

    def __init__(self):
        super().__init__()
        self.count, self.queue, self.helper, self.losses = 0, torch.zeros(3, 2, dtype=torch.float64), Running(), []
        self.score = MeanMetric()

    def setup(self, stage):
        rank = self.global_rank
        self.generators = torch.Generator().manual_seed(rank), np.random.default_rng(rank), random.Random(rank)

    def training_step(self, batch, batch_idx):
        first, second, third = self.generators
        noise = torch.rand((), generator=first) + second.random() + third.random()
        outputs = self(batch[0] + noise / 10) + self.queue.mean(0) + self.helper.mean
        self.queue[self.count % 3] = outputs[0].detach() / 4
        self.count += 1
        self.helper.mean = 0.5 * self.helper.mean + outputs[0, 0].item() / 8
        self.previous = getattr(self, "previous", 0) / 2 + outputs.detach().mean()
        loss = cross_entropy(outputs, batch[1]) * (1 + sum(self.losses) / 10 + self.previous / 10)
        self.losses.append(loss.detach())
        self.score(loss)
        self.log("score", self.score, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.losses.clear()


class Augmented(Dataset):
    def __init__(self):
        self.points, self.generator = Points(), np.random.RandomState(0)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, *rest = self.points[index]
        return inputs + self.generator.rand(), *rest


HABITS = {
    "a gather with gradients": (program(Contrastive), "all_gather in training_step"),
    "a swallowed exception": (program(Swallows), "all_reduce in training_step"),
    "the rank": (program(ReadsRank), "training_step reads its rank"),
    "a teacher": (program(Teacher), "training_step changes self.teacher.bias"),
    "attributes": (program(KeepsThings), "self.generators[0] differs"),
    "a dataset's generator": (lambda: program(Plain, train=loader(Augmented()))(), "dataset.generator"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_seen_and_keeps_its_bits_through_kills_and_a_resume(tmp_path, habit):
    make, reason = HABITS[habit]
    healthy = like_ddp(tmp_path, make)
    assert reason in healthy.events("policy")[-1]["reason"]
    snapshots = Snapshot(tmp_path / "snapshots", every_n_steps=3, keep=9)
    # In the very first step, between two accumulated batches, and on the leader.
    kills = FaultInjector([Fault(1, 0), Fault(0, 5)]), KillIn(tmp_path, 1, 2, "on_train_batch_end")
    faulty = run(tmp_path / "faulty", make, snapshots, *kills)
    assert_exact(faulty, healthy, losses=3)
    assert faulty.metrics == healthy.metrics
    resumed = run(tmp_path / "resumed", make, ckpt_path=next(tmp_path.glob("snapshots/step-00000003*")))
    assert_bit_equal(resumed, healthy)
    assert resumed.metrics == healthy.metrics and verdict(resumed) is None


class TalksEverywhere(Plain):
    """Every hook makes a collective, whose result goes into the weights."""

    def __init__(self, root=None, deaths=()):
        super().__init__()
        self.deaths = {death: Once(root) for death in deaths}
        self.shift, self.own = 0.0, 0.0

    def talk(self, hook):
        self.own = (self.own + self.global_rank + 1) / 3
        if once := self.deaths.get((hook, self.global_rank, self.global_step)):
            once.kill()
        total = torch.tensor(self.own)
        dist.all_reduce(total)
        self.shift = self.shift / 2 + total.item() / 10

    def setup(self, stage):
        self.pair, box = dist.new_group([0, 1]), [self.global_rank + 7]
        dist.broadcast_object_list(box, src=2)
        self.scale = torch.tensor([box[0] + self.global_rank / 2])
        if self.global_rank < 2:
            dist.all_reduce(self.scale, group=self.pair)

    def training_step(self, batch, batch_idx):
        inputs = batch[0] + self.shift
        if self.global_rank < 2:
            dist.all_reduce(inputs, op=dist.ReduceOp.MAX, group=self.pair)
        self.talk("training_step")
        return super().training_step((inputs, batch[1]), batch_idx) * self.scale[0] / 10

    def validation_step(self, batch, batch_idx):
        self.talk("validation_step")
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]) + self.shift, sync_dist=True)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


HOOKS = ("on_train_epoch_start", "on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end")
for name in (*HOOKS, "on_validation_epoch_end", "on_train_epoch_end"):
    setattr(TalksEverywhere, name, lambda self, *_, name=name, **__: self.talk(name))


def test_collectives_in_every_hook_and_a_kill_in_each(tmp_path):
    """3 epochs of 3 steps. The validation set has to be padded."""
    options = {
        "devices": 3,
        "val": loader(Points(20, seed=1), batch_size=4),
        "num_sanity_val_steps": 0,
        "max_epochs": 3,
    }
    healthy = run(tmp_path / "healthy", program(TalksEverywhere, **options))
    deaths = [
        ("training_step", 2, 1),
        ("on_before_optimizer_step", 1, 1),
        ("on_train_batch_end", 0, 3),
        ("validation_step", 1, 3),
        ("on_train_epoch_end", 2, 3),
        ("on_train_epoch_start", 1, 3),
        ("on_train_batch_start", 0, 4),
        ("on_validation_epoch_end", 2, 9),
        ("on_train_epoch_end", 1, 9),
    ]
    faulty = run(tmp_path / "faulty", program(lambda: TalksEverywhere(tmp_path, deaths), **options))
    assert_exact(faulty, healthy, losses=len(deaths))
    assert faulty.metrics == healthy.metrics and faulty.model.shift == healthy.model.shift
    assert len({event["place"] for event in faulty.events("abandoned")}) == 4
    like_ddp(tmp_path / "even", program(TalksEverywhere, **options | {"val": loader(Points(24), batch_size=4)}))


def test_machines_that_share_no_secret_exchange_their_own_states(tmp_path):
    class Both(KeepsThings):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + Contrastive.training_step(self, batch, batch_idx)

    def machine(node):
        faulty = run(tmp_path / "faulty", program(Both, devices=1, num_nodes=2), kill)
        assert_bit_equal(faulty, healthy)

    healthy, kill = run(tmp_path / "healthy", program(Both)), KillIn(tmp_path, 0, 2)
    statuses, outputs = run_on_machines([tmp_path / "first", tmp_path / "second"], machine)
    assert statuses == [0, 0] and kill.once.fired and "verdict: bit-exact: yes" in outputs[1]


def test_a_plain_program_is_still_taken_over(tmp_path, capfd):
    class Counts(Plain):
        """What hooks change alike everywhere is no reason to wait, and a replacement gets it."""

        batches = 0

        def on_train_batch_start(self, batch, batch_idx):
            self.batches += 1

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / self.batches

    make = program(Counts, accumulate_grad_batches=1)
    faulty = run(tmp_path / "faulty", make, Outage(tmp_path, 1, [1, 3]), Outage(tmp_path, 0, [6, 9]))
    lines = capfd.readouterr().err.splitlines()
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, run(tmp_path / "healthy", make))
    assert policies(faulty) == ["fixed"] and verdict(faulty) is None and not faulty.events("abandoned")
    assert any("batch policy: fixed; reduction: ordered; bit-exact: yes (checked: " in line for line in lines)
    assert lines[-1] == "step 16: verdict: bit-exact: yes"


def test_a_plain_program_waits_if_told_to(tmp_path):
    faulty = run(tmp_path / "faulty", program(Plain, strategy={"batch_policy": "wait"}), FaultInjector([Fault(0, 2)]))
    assert_exact(faulty, run(tmp_path / "healthy", program(Plain)), losses=1)


def test_a_collective_that_first_comes_while_a_replica_is_missing(tmp_path):
    class Rarely(Swallows):
        def training_step(self, batch, batch_idx):
            if self.global_step == 6:
                (tmp_path / "outage of 1 from 4").touch()
                return super().training_step(batch, batch_idx)
            return Plain.training_step(self, batch, batch_idx)

    faulty = run(tmp_path / "faulty", program(Rarely), Outage(tmp_path, 1, [4, 99]))
    assert policies(faulty) == ["fixed", "wait"]
    assert_exact(faulty, run(tmp_path / "healthy", program(Rarely)), losses=1)


@pytest.mark.parametrize(("model", "cause"), [(Teacher, None), (ReadsRank, "although training_step reads its rank")])
def test_with_no_replacement_on_its_way_the_run_goes_on_as_well_as_it_can(tmp_path, capfd, model, cause):
    strategy = {"max_respawns": 0, "replacement_timeout": 0.3}
    faulty = run(tmp_path / "faulty", program(model, strategy=strategy), FaultInjector([Fault(1, 4)]))
    console = capfd.readouterr().err
    assert "(killed by SIGKILL) and is not replaced (max_respawns); waiting with 1 of 2" in console
    assert "step 4: no replacement has come for replicas [1]" in console
    (lost,), views = faulty.events("lost"), faulty.events("view")
    assert views[-1]["time"] - lost["time"] >= 0.3 and faulty.trainer.global_step == 8
    if cause:
        assert cause in verdict(faulty) and faulty.events("inexact")[0]["step"] == 4
    else:
        assert verdict(faulty) is None
        assert_bit_equal(faulty, run(tmp_path / "healthy", program(model)))


def test_a_replacement_that_is_on_its_way_is_awaited_beyond_the_timeout(tmp_path):
    class Slow(Callback):
        def setup(self, trainer, module, stage):
            if kill.once.fired:
                time.sleep(0.5)  # a slow set-up

    kill = KillIn(tmp_path, 1, 2)
    faulty = run(tmp_path / "faulty", program(ReadsRank, strategy={"replacement_timeout": 0.01}), kill, Slow())
    assert_exact(faulty, run(tmp_path / "healthy", program(ReadsRank)), losses=1)


@pytest.mark.parametrize("respawns", [0, 10], ids=["none can come", "none comes in time"])
def test_a_step_that_needs_every_rank_ends_in_a_snapshot_and_75(tmp_path, capfd, respawns):
    strategy = {"max_respawns": respawns, "replacement_timeout": 0.01, "quorum_timeout": 1.5}
    make, snapshots = program(Contrastive, strategy=strategy), tmp_path / "snapshots"
    with pytest.raises(SystemExit) as stop:
        run(tmp_path, make, Snapshot(snapshots, every_n_steps=100), Outage(tmp_path, 0, [3, 99]))
    assert stop.value.code == 75 and "The run needs every rank at step 3: replicas [0]" in capfd.readouterr().err
    assert "step-00000003" in latest_snapshot(snapshots)
    resumed = run(tmp_path / "resumed", make, ckpt_path=latest_snapshot(snapshots))
    assert_bit_equal(resumed, run(tmp_path / "healthy", make))


@pytest.mark.parametrize(("last", "passes"), [("f2", "f2"), ("b2", "f2 b2")], ids=["a backward pass", "a batch"])
def test_survivors_begin_no_more_of_a_step_that_is_lost(tmp_path, last, passes):
    once, notes = Once(tmp_path), tmp_path / "passes"

    class HearsOfTheLoss(Net):
        def training_step(self, batch, batch_idx):
            self.begins(f"f{batch_idx}")
            return super().training_step(batch, batch_idx)

        def on_before_backward(self, loss):
            self.begins(f"b{self.trainer.fit_loop.batch_idx}")

        def begins(self, name):
            if self.global_rank == 0 and self.global_step == 1:
                with notes.open("a") as file:
                    file.write(f"{name} ")
                wait_until(lambda: name != last or self.trainer.strategy._replica._link.interrupted_view >= 0)
            elif name == last:
                wait_until(lambda: notes.exists() and last in notes.read_text())
                once.kill()

    options = {"strategy": {"batch_policy": "wait"}, "devices": 2, "max_steps": 2, "val": False}
    assert_exact(fit(tmp_path / "faulty", HearsOfTheLoss, **options), fit(tmp_path / "healthy", **options), losses=1)
    assert notes.read_text() == f"{passes} f2 b2 f3 b3 "
