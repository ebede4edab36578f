"""Steps that go ahead without a lost replica's batches. The oracle is one process that is given the same steps."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DistributedSampler

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from lightning_ft.errors import ConfigurationError
from tests.harness import Points, assert_bit_equal
from tests.plugin.oracles import (
    Outage,
    Plain,
    Recorded,
    assert_both_replaced,
    assert_like_one_process,
    like_ddp,
    loader,
    run,
)

DATA = Points(96)
WINDOW = 2
"""Samples that a shard owes to a step: two accumulated batches of one."""


def program(**strategy):
    """2 epochs of 16 steps."""
    options = {"make_model": Recorded, "train": loader(DATA, batch_size=1), "devices": 3, "max_epochs": 2}
    return lambda: options | {"strategy": {"batch_policy": "elastic"} | strategy}


def windows(faulty):
    return [len(samples) // WINDOW for samples in faulty.model.updates]


def seen(updates):
    return Counter(sample for samples in updates for sample in samples)


def reported_samples(faulty):
    samples = []
    for event in faulty.events("dropped"):
        assert event["batches"] == sum(len(positions) for _, positions in event["windows"])
        for shard, positions in event["windows"]:
            sampler = DistributedSampler(DATA, 3, shard)
            sampler.set_epoch(event["epoch"])
            samples += [list(sampler)[position] for position in positions]
    return samples


def test_without_a_fault_it_is_ddp(tmp_path, capfd):
    like_ddp(tmp_path, lambda: {"make_model": Plain, "strategy": {"batch_policy": "elastic"}})
    assert "bit-exact: no, because the elastic policy" in capfd.readouterr().err


@pytest.mark.parametrize("slot", [0, 2], ids=["leader", "follower"])
def test_missed_batches_are_saved_up_until_each_member_can_take_one(tmp_path, slot):
    faulty = run(tmp_path, program(), Outage(tmp_path, slot, range(1, 5)))
    updates, sizes = faulty.model.updates, windows(faulty)
    assert len(updates) == faulty.trainer.global_step == 32
    assert seen(updates[:16]) == seen(updates[16:]) == Counter(range(96))
    assert not faulty.events("dropped")
    assert sizes[:6] == [3, 2, 2, 2 + 2, 2, 3 + 2] and set(sizes[6:]) == {3}
    assert_like_one_process(faulty, DATA)


def test_a_replica_that_dies_while_it_makes_up_a_batch(tmp_path):
    second = Outage(tmp_path, 0, [None, 13])
    own = set(DistributedSampler(DATA, 3, 0))

    class Dies(Recorded):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 0 and int(batch[2]) not in own and self.current_epoch == 0:
                second.kill.kill()
            return super().training_step(batch, batch_idx)

    faulty = run(tmp_path, program(), Outage(tmp_path, 1, range(1, 7)), second, make_model=Dies)
    assert_both_replaced(faulty)
    assert seen(faulty.model.updates) == Counter(2 * list(range(96)))
    assert_like_one_process(faulty, DATA)


def test_what_the_epochs_last_step_misses_is_reported(tmp_path, capfd):
    faulty = run(tmp_path, program(max_respawns=0), FaultInjector([Fault(0, 10)]))
    dropped = reported_samples(faulty)
    assert [(e["epoch"], e["windows"]) for e in faulty.events("dropped")] == [(e, [[0, [30, 31]]]) for e in (0, 1)]
    assert seen(faulty.model.updates) + Counter(dropped) == Counter(2 * list(range(96)))
    assert "4 batches of lost replicas were dropped" in capfd.readouterr().err
    assert_like_one_process(faulty, DATA)


def test_missed_batches_are_made_up_before_max_steps(tmp_path):
    faulty = run(tmp_path, program(), Outage(tmp_path, 1, range(1, 4)), max_steps=7)
    assert sum(windows(faulty)) == 7 * 3 and not faulty.events("dropped")


def test_the_backlog_survives_a_resume(tmp_path):
    snapshots = tmp_path / "snapshots"
    whole = run(tmp_path, program(), Outage(tmp_path, 1, range(1, 6)), Snapshot(snapshots, every_n_steps=6, keep=10))
    assert sum(windows(whole)[:6]) < 6 * 3
    for later in sorted(snapshots.glob("*.ckpt"))[1:]:
        later.unlink()
    assert_bit_equal(run(tmp_path / "resumed", program(), ckpt_path=latest_snapshot(snapshots)), whole)


class Contrastive(Recorded):
    def training_step(self, batch, batch_idx):
        outputs = self.all_gather(self(batch[0]), sync_grads=True).flatten(0, 1)
        inputs = self.all_gather(batch[0]).flatten(0, 1)
        loss = cross_entropy(outputs @ inputs[:, :2].T, torch.arange(len(inputs)))
        return loss + self.ledger[batch[2]].sum()


def test_a_collective_in_the_training_step(tmp_path, capfd):
    def contrastive():
        options = {"make_model": Contrastive, "train": loader(DATA), "accumulate_grad_batches": 1, "max_epochs": 2}
        return options | {"strategy": {"batch_policy": "elastic"}}

    like_ddp(tmp_path, contrastive)
    assert "batch policy: elastic" in capfd.readouterr().err
    faulty = run(tmp_path / "faulty", contrastive, Outage(tmp_path, 1, [1, 2]), Outage(tmp_path, 0, [6, 7]))
    assert_both_replaced(faulty)
    assert sum(event["batches"] for event in faulty.events("dropped")) == 4
    steps = loader(DATA, batch_size=1, batch_sampler=faulty.model.updates)
    alone = {"devices": 1, "max_epochs": 1, "use_distributed_sampler": False}
    single = run(tmp_path / "single", contrastive, train=steps, strategy="ddp_fork", **alone)
    torch.testing.assert_close(faulty.model.state_dict(), single.model.state_dict(), rtol=0, atol=1e-9)
    with pytest.raises(ConfigurationError, match=r"cannot with all_gather in training_step.*'elastic'"):
        run(tmp_path / "fixed", contrastive, strategy={"batch_policy": "fixed"})
