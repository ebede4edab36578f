"""`verify_every`, against a replica whose backward pass goes wrong without any error."""

import os
import socket

import pytest
from torchmetrics import SumMetric

from lightning_ft.errors import ConfigurationError, ReplicasDiverged
from tests.harness import Once, assert_bit_equal
from tests.plugin.oracles import Plain, run, verdict
from tests.plugin.test_manual_optimisation import WithClosure
from tests.plugin.test_waiting import Contrastive, ReadsRank, Teacher, program


def miscomputing(root, slot, step, *, own_batch=True, model=Plain):
    once = Once(root)

    class Miscomputes(model):
        def setup(self, stage):
            is_faulty, calls = self.global_rank == slot, []

            def corrupt(gradient):
                calls.append(self.global_step)
                is_due = self.global_step == step and calls.count(step) == (1 if own_batch else 3)
                return gradient * (1 + 1e-12) if is_faulty and is_due and once() else gradient

            self.head.weight.register_hook(corrupt)

    return Miscomputes


class Busy(Teacher):
    def __init__(self):
        super().__init__()
        self.seen = SumMetric()

    def training_step(self, batch, batch_idx):
        self.seen(len(batch[0]))
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("slot", "own_batch", "model", "every"),
    [(0, True, Plain, 1), (2, False, Plain, 2), (1, True, Busy, 1)],
    ids=["the leader in its own shard", "the one that checks", "in a step that changes things"],
)
def test_the_culprit_is_named_and_replaced_and_the_step_is_right(tmp_path, capfd, slot, own_batch, model, every):
    faulty_model = miscomputing(tmp_path, slot, 2, own_batch=own_batch, model=model)
    faulty = run(tmp_path / "faulty", program(faulty_model, devices=3, strategy={"verify_every": every}))
    healthy = run(tmp_path / "healthy", program(model, devices=3))
    assert_bit_equal(faulty, healthy)
    assert faulty.metrics == healthy.metrics
    assert [(event["culprit"], event["step"]) for event in faulty.events("miscomputed")] == [(slot, 2)]
    assert [event["replica"] for event in faulty.events("lost")] == [slot]
    assert f"replica {slot} on {socket.gethostname()} (cpu) has computed a wrong gradient" in capfd.readouterr().err
    assert (verdict(faulty) is None) == (every == 1), "steps that were not verified may have been wrong too"


def test_a_step_that_changes_things_only_now_and_then_blames_nobody(tmp_path):
    class Anneals(Plain):
        scale = 1.0

        def training_step(self, batch, batch_idx):
            if self.global_step == 4:
                self.scale *= 0.5
            return super().training_step(batch, batch_idx) * self.scale

    options = {"devices": 3, "accumulate_grad_batches": 1, "max_epochs": 1}
    verified = run(tmp_path / "verified", program(Anneals, strategy={"verify_every": 4}, **options))
    assert_bit_equal(verified, run(tmp_path / "plain", program(Anneals, **options)))
    assert verified.trainer.global_step > 4 and verdict(verified) is None and not verified.events("lost")


def test_with_two_replicas_the_run_stops(tmp_path):
    with pytest.raises(ReplicasDiverged, match=r"At step 2, replica . .* with only two replicas no third can decide"):
        run(tmp_path, program(miscomputing(tmp_path, 1, 2), strategy={"verify_every": 1}))


def test_a_step_that_differs_in_every_process_blames_nobody(tmp_path):
    class Unrepeatable(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * os.getpid()

    with pytest.raises(ReplicasDiverged, match=r"At step 0, .* a third\. Most likely the step depends"):
        run(tmp_path, program(Unrepeatable, devices=3, strategy={"verify_every": 50}))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Contrastive, {}, "all_gather in training_step"),
        (ReadsRank, {}, "reads its rank"),
        (WithClosure, {"accumulate_grad_batches": 1, "gradient_clip_val": None}, "manual optimisation"),
        (Plain, {"devices": 1}, "has only one"),
        (Plain, {"strategy": {"verify_every": 5, "batch_policy": "elastic"}}, "Choose another batch_policy"),
        (Plain, {"strategy": {"verify_every": 0}}, "expected a whole number"),
    ],
)
def test_where_it_cannot_work_it_is_refused_before_the_first_update(tmp_path, model, options, message):
    class Untouched(model):
        def on_before_optimizer_step(self, optimizer):
            (tmp_path / "updated").touch()

    with pytest.raises(ConfigurationError, match=f"verify_every.*{message}"):
        run(tmp_path, program(Untouched, **{"strategy": {"verify_every": 5}} | options))
    assert not (tmp_path / "updated").exists()
