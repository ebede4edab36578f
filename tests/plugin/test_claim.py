"""What ends exactness is said at once, with its step and cause."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.utils.data import IterableDataset

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from lightning_ft.errors import ReplicasDiverged
from tests.harness import KillIn, Once, Points, assert_bit_equal
from tests.plugin.oracles import Outage, Plain, loader, policies, run, verdict
from tests.plugin.test_waiting import Augmented, ReadsRank, Teacher, program


class Flips(Callback):
    def __init__(self, root, slot, step):
        self.once, self.place = Once(root), (slot, step)

    def on_train_batch_end(self, trainer, module, *args):
        if (trainer.global_rank, trainer.global_step) == self.place and self.once():
            module.head.weight.data[0, 0] += 1e-3


def test_a_corrupt_leader_heals_nobody_and_the_verdict_survives_a_resume(tmp_path, capfd):
    make, snapshots = program(Plain, devices=4, accumulate_grad_batches=1), tmp_path / "snapshots"
    faulty = run(tmp_path, make, Flips(tmp_path, 0, 2), Outage(tmp_path, 3, [3, 4]), Snapshot(snapshots))
    assert [(event["replica"], event["step"]) for event in faulty.events("diverged")] == [(0, 5)]
    assert {event["donor"] for event in faulty.events("healed")} == {1}
    assert "step 5: bit-exact: no, because replica 0 has diverged, and its gradients" in capfd.readouterr().err
    resumed = run(tmp_path / "resumed", make, ckpt_path=latest_snapshot(snapshots), max_epochs=3)
    assert [(event["cause"], event["since"]) for event in resumed.events("verdict")] == [(verdict(faulty), 5)]


def test_two_survivors_that_differ_heal_nobody(tmp_path):
    with pytest.raises(ReplicasDiverged, match=r"At step 3 .* \[0\] against \[1\]"):
        run(tmp_path, program(Plain, devices=3), Flips(tmp_path, 0, 1), Outage(tmp_path, 2, [1, 2]))


def test_a_generator_in_the_loaders_workers(tmp_path, capfd):
    ours = run(tmp_path, program(Plain, train=loader(Augmented(), num_workers=1), max_epochs=1))
    assert "workers draw from dataset.generator" in verdict(ours)
    assert "bit-exact: yes" not in capfd.readouterr().err


def test_a_dataset_that_reads_the_rank_in_a_worker_waits(tmp_path):
    class Shifted(Points):
        def __getitem__(self, index):
            inputs, *rest = super().__getitem__(index)
            return inputs + dist.get_rank(), *rest

    ours = run(tmp_path, program(Plain, train=loader(Shifted(), num_workers=1), max_epochs=1))
    assert [event["reason"] for event in ours.events("policy")] == ["loading a batch reads its rank"]


def test_a_stream_that_a_replacement_cannot_repeat(tmp_path):
    class Unseeded(IterableDataset):
        def __iter__(self):
            generator = torch.Generator()
            generator.seed()
            return (Points()[index] for index in torch.randperm(48, generator=generator).tolist())

    ours = run(tmp_path, program(Plain, train=loader(Unseeded()), max_epochs=1), FaultInjector([Fault(1, 2)]))
    assert "stream" in verdict(ours) and ours.events("inexact")[0]["step"] == 2


def test_the_fixed_policy_still_takes_over_and_says_what_that_costs(tmp_path):
    fixed = {"strategy": {"batch_policy": "fixed"}}
    ranked = run(tmp_path / "ranked", program(ReadsRank, **fixed), Outage(tmp_path / "ranked", 1, [1, 3]))
    assert policies(ranked) == ["fixed"] and "reads its rank, and batch_policy='fixed'" in verdict(ranked)
    taught = run(tmp_path / "taught", program(Teacher, **fixed), Outage(tmp_path / "taught", 1, [0, 3]))
    assert verdict(taught) is None and not taught.events("abandoned")
    assert_bit_equal(taught, run(tmp_path / "healthy", program(Teacher)))


@pytest.mark.parametrize("what", ["count", "teacher"])
def test_a_change_that_first_comes_in_a_takeover(tmp_path, what):
    class Rarely(Teacher):
        count = 0

        def training_step(self, batch, batch_idx):
            if self.global_step == 5 and what == "count":
                self.count += 1
            is_due = self.global_step == 5 and what == "teacher"
            return (Teacher if is_due else Plain).training_step(self, batch, batch_idx)

    faulty = run(tmp_path, program(Rarely), Outage(tmp_path, 1, [4, 6]))
    assert f"a lost replica's batch has changed self.{what}" in verdict(faulty)
    assert faulty.events("inexact")[0]["step"] == 5


def test_an_object_that_cannot_be_sent_to_a_replacement(tmp_path):
    class Lazy(Plain):
        is_ready = False

        def training_step(self, batch, batch_idx):
            if not self.is_ready:
                self.is_ready, self.limits = True, torch.finfo()
            return super().training_step(batch, batch_idx) / self.limits.bits

    faulty = run(tmp_path, program(Lazy), FaultInjector([Fault(1, 2)]))
    assert verdict(faulty) == "replica 1 could not be given back self.limits" and len(faulty.events("lost")) == 1


def test_a_first_collective_in_a_hook_that_finds_a_rank_missing(tmp_path):
    class Averages(Plain):
        def on_train_epoch_end(self):
            total = torch.tensor([self.global_rank + 1.0])
            dist.all_reduce(total)
            self.totals = [*getattr(self, "totals", ()), total.item()]

    faulty = run(tmp_path, program(Averages), KillIn(tmp_path, 1, 4, "on_train_epoch_end"))
    assert verdict(faulty) == "all_reduce in on_train_epoch_end lacks the part of rank 1"
    assert faulty.model.totals == [2, 3] and policies(faulty) == ["fixed", "wait"]


def test_objects_that_the_leader_sends_from_rank_zero(tmp_path):
    class Tells(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            box = [batch_idx + 1 if self.trainer.is_global_zero else None]
            dist.broadcast_object_list(box, src=0)
            assert box == [batch_idx + 1]

    faulty = run(tmp_path, program(Tells), FaultInjector([Fault(0, 2)]))
    assert "is_global_zero has moved to rank 1" in verdict(faulty) and len(faulty.events("lost")) == 1
