"""A lost shard's accumulated batches, spread over the survivors. The oracle is the same run without faults."""

import functools
import os
import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ft import Fault, FaultInjector
from lightning_ft.engine import takeover
from tests.harness import Net, Once, Points, assert_bit_equal, fit
from tests.plugin.oracles import verdict

DATA = Points(94)
LOST = 1
ITS_SAMPLES = frozenset(DistributedSampler(DATA, 4, LOST))


def note(path, *words):
    with open(path, "a") as file:
        print(os.getpid(), *words, file=file)


def batches_by_process(root, step):
    rows = [line.split() for line in (root / "computed").read_text().splitlines()]
    return sorted(Counter(pid for pid, at in rows if int(at) == step).values())


class Noted(Net):
    """Has gradients of -0.0, whose signs it keeps, and logs what rounds by the order of its sum."""

    def __init__(self):
        super().__init__()
        self.in_one_batch, self.in_other_shards = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.register_buffer("signs", torch.zeros(2))

    def training_step(self, batch, batch_idx):
        note(f"{self.trainer.default_root_dir}/computed", self.global_step)
        loss = super().training_step(batch, batch_idx)
        large = 1e3 ** (batch_idx % 5)
        for factor in (large, 1 / 3, -large):
            self.log("sum", loss.double() * factor, on_epoch=True, sync_dist=True, reduce_fx="sum")
        if batch_idx % 5 == 3:
            loss = loss + (self.in_one_batch * -0.0).sum()
        return loss if int(batch[2][0]) in ITS_SAMPLES else loss + (self.in_other_shards * -0.0).sum()

    def on_before_optimizer_step(self, optimizer):
        for index, parameter in enumerate((self.in_one_batch, self.in_other_shards)):
            self.signs[index] += 0 if parameter.grad is None else parameter.grad.signbit().sum()


class Opened(Points):
    """Notes each process that reads from it."""

    def __init__(self, root):
        super().__init__(94)
        self.path = root / "read"

    def __getitem__(self, index):
        note(self.path)
        return super().__getitem__(index)


def test_batch_norm_keeps_a_shard_whole_in_a_program_that_has_compiled_anything(tmp_path, capfd):
    """It comes first, so that the tests below fail if what one test has compiled outlasts it."""
    torch.compile(lambda tensor: tensor.sin(), backend="eager")(torch.ones(1))
    options = {"strategy": {"max_respawns": 0}, "callbacks": [FaultInjector([Fault(LOST, 0)])]}
    fit(tmp_path, Noted, max_steps=6, val=False, **options)
    assert batches_by_process(tmp_path, 2) == [2, 4]
    assert "has BatchNorm layers and the program has used torch.compile" in capfd.readouterr().err


def test_the_survivors_share_the_batches_evenly_and_keep_the_bits(tmp_path, capfd):
    """12 batches an epoch, in steps of 5, 5 and 2. A second replica dies within its part of the lost shard."""
    once = Once(tmp_path)

    class Dies(Noted):
        def training_step(self, batch, batch_idx):
            is_a_later_part = type(self.layers[1].running_mean) is not torch.Tensor  # It is being watched.
            if self.global_step == 4 and batch_idx == 9 and is_a_later_part:
                once.kill()
            return super().training_step(batch, batch_idx)

    options = {"devices": 4, "accumulate_grad_batches": 5, "max_epochs": 2, "val": False, "precision": "64-true"}
    healthy = fit(tmp_path / "healthy", Noted, train=DataLoader(DATA, 2), **options)
    options |= {"strategy": {"max_respawns": 0}, "callbacks": [FaultInjector([Fault(LOST, 0)])]}
    faulty = fit(tmp_path / "faulty", Dies, train=DataLoader(DATA, 2), **options)
    assert len(faulty.events("lost")) == 2 and verdict(faulty) is None
    assert_bit_equal(faulty, healthy)
    assert faulty.metrics["sum_epoch"] == healthy.metrics["sum_epoch"]
    assert faulty.model.signs[0] > 0
    assert [batches_by_process(faulty.root, step) for step in (1, 2, 5)] == [[6, 7, 7], [2, 3, 3], [4, 4]]
    assert capfd.readouterr().err.count("replica 1 stays away, so each step takes about 1.4 times as long") == 1


class Habits(Noted):
    """Each step has another way in which a batch depends on the shard's earlier ones."""

    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(6, 6)
        self.register_buffer("carried", torch.zeros(6))

    def forward(self, inputs):
        step, norm = self.global_step, self.layers[1]
        if step == 1:
            for _ in range(2):
                inputs = checkpoint(self.twice, inputs.requires_grad_(), use_reentrant=True)
        if step == 2:
            inputs = inputs + self.carried.add_(inputs.mean(0))
        if step == 3:
            inputs = inputs + norm.running_mean[:6]
        if step == 4:
            inputs = (
                inputs + nn.functional.batch_norm(self.layers[0](inputs), norm.running_mean, norm.running_var)[:, :6]
            )
        return super().forward(inputs)

    def on_before_backward(self, loss):
        if self.global_step == 6 and self.trainer.fit_loop.batch_idx % 4:
            self.log("so far", self.layers[0].weight.grad.norm())

    def on_after_backward(self):
        if self.global_step == 5:
            self.layers[0].weight.grad.data.mul_(0.9)
        if self.global_step == 6 and self.trainer.fit_loop.batch_idx % 4 == 3:
            self.layers[0].weight.grad.neg_()


def test_one_survivor_takes_the_whole_shard_if_its_batches_depend_on_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(takeover, "_STEPS_IN_DOUBT", 1)
    program = functools.partial(fit, make_model=Habits, accumulate_grad_batches=4, max_epochs=4, val=False)
    healthy = program(tmp_path / "healthy")
    faulty = program(tmp_path / "faulty", strategy={"max_respawns": 0}, callbacks=[FaultInjector([Fault(LOST, 0)])])
    assert verdict(faulty) is None
    assert_bit_equal(faulty, healthy)
    assert [batches_by_process(faulty.root, step) for step in range(1, 8)] == [[6, 10]] * 6 + [[6, 6]]


def test_a_hook_that_edits_gradients_between_batches_has_the_run_wait(tmp_path):
    """Such hooks do not run for a lost replica's batches."""

    class Damps(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.layers[0].weight.grad.data.mul_(0.9)

    (event,) = fit(tmp_path, Damps, devices=2, max_steps=2, val=False).events("policy")
    assert (event["policy"], event["reason"]) == ("wait", "a hook changes gradients between accumulated batches")


def test_such_a_hook_ends_the_claim_if_it_begins_while_a_replica_is_away(tmp_path):
    class DampsLater(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 4:
                self.layers[0].weight.grad.data.mul_(0.9)

    options = {
        "strategy": {"max_respawns": 0, "replacement_timeout": 1},
        "callbacks": [FaultInjector([Fault(LOST, 3)])],
    }
    faulty = fit(tmp_path, DampsLater, train=DataLoader(DATA, 2), max_steps=5, val=False, **options)
    assert "a hook changes gradients" in verdict(faulty)


@pytest.mark.parametrize(
    ("arguments", "batches", "line"),
    [
        ({}, 1, r"about 2 times as long. A spare.*accumulated batches, evenly if there are 2; .*'elastic'.* 1.5 times"),
        ({}, 2, r"about 2 times as long. A spare.*because BatchNorm's statistics follow shard 0"),
        ({"batch_policy": "elastic"}, 1, r"about 1.5 times as long on average"),
    ],
    ids=["no accumulation", "shard 0", "elastic"],
)
def test_the_console_says_once_what_an_absence_costs(tmp_path, capfd, arguments, batches, line):
    options = {"strategy": {"max_respawns": 0} | arguments, "accumulate_grad_batches": batches, "max_steps": 7}
    fit(tmp_path, callbacks=[FaultInjector([Fault(0, 1)])], val=False, **options)
    (said,) = [each for each in capfd.readouterr().err.splitlines() if "replica 0 stays away" in each]
    assert re.search(line, said)


def test_workers_load_a_survivors_share_ahead_without_starting_anew(tmp_path):
    def run(root, **options):
        root.mkdir()
        return fit(root, train=DataLoader(Opened(root), 2, num_workers=1), max_epochs=1, val=False, **options)

    faulty = run(tmp_path / "faulty", strategy={"max_respawns": 0}, callbacks=[FaultInjector([Fault(LOST, 1)])])
    assert_bit_equal(faulty, run(tmp_path / "healthy"))
    assert len(set((faulty.root / "read").read_text().split())) == 3 + 2
