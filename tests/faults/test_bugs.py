"""Failures that replacing a replica does not cure end the run, and those that it does cure do not."""

import faulthandler
import os
import signal

import pytest
import torch
from lightning.pytorch import Callback

from lightning_ft import (
    CollectiveMismatch,
    Fault,
    FaultInjector,
    ReplicaFailed,
    ReplicasDiverged,
    Snapshot,
    latest_snapshot,
)
from tests.harness import AwaitReplacements, Net, Once, assert_bit_equal, fit, read_events, wait_until


def failing(condition, failure):
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            if condition(self, batch[2]):
                failure()
            return super().training_step(batch, batch_idx)

    return Failing


def bug():
    raise ZeroDivisionError("the user's bug")


def segfault():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_bug_in_every_replica_is_raised_without_a_restart(tmp_path, snapshots, capfd):
    callbacks = [Snapshot(tmp_path / "snapshots", every_n_steps=2)] * snapshots
    with pytest.raises(ReplicaFailed) as caught:
        fit(tmp_path, failing(lambda net, _: net.global_step == 5, bug), callbacks=callbacks)
    assert str(caught.value).count("ZeroDivisionError: the user's bug") == 1
    assert "in training_step" in str(caught.value)
    assert not read_events(tmp_path, "generation")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("devices", [1, 3])
def test_a_bad_sample_ends_the_run_at_the_second_attempt(tmp_path, devices):
    model = failing(lambda net, indices: net.current_epoch == 1 and 17 in indices, bug)
    with pytest.raises(ReplicaFailed, match=r"(?s)raised twice at step \d+ \(training batch.*the user's bug"):
        fit(tmp_path, model, devices=devices, callbacks=[Snapshot(tmp_path / "snapshots", every_n_steps=2)])
    assert len(read_events(tmp_path, "lost")) == 2


def test_a_sample_that_crashes_three_replicas_ends_the_run(tmp_path):
    model = failing(lambda net, indices: net.current_epoch == 1 and 17 in indices, segfault)
    with pytest.raises(ReplicaFailed, match=r"3 replicas crashed .* killed by SIGSEGV"):
        fit(tmp_path, model, devices=4)


@pytest.mark.parametrize("failure", [bug, segfault, lambda: os._exit(0)], ids=["raise", "segfault", "exit 0"])
def test_a_failure_that_happens_once_is_survived(tmp_path, reference, failure):
    once = Once(tmp_path)
    run = fit(tmp_path, failing(lambda net, _: net.global_step == 5 and once(), failure))
    assert len(run.events("lost")) == 1
    assert_bit_equal(run, reference)


def test_injected_exceptions_are_no_bug(tmp_path, reference):
    run = fit(tmp_path, callbacks=[FaultInjector([Fault(0, 5, "raise"), Fault(1, 5, "raise")])])
    assert [event["cause"].partition(":")[0] for event in run.events("lost")] == ["raised InjectedFault"] * 2
    assert_bit_equal(run, reference)


def test_a_run_that_is_always_killed_at_one_step_ends(tmp_path):
    model = failing(lambda net, _: net.global_step == 5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    snapshot = Snapshot(tmp_path / "snapshots", every_n_steps=2)
    with pytest.raises(ReplicaFailed, match="has not got past step 5") as caught:
        fit(tmp_path, model, strategy={"max_respawns": 2}, callbacks=[snapshot])
    assert caught.value.code == 75


def test_losing_everyone_without_snapshots_says_what_to_add(tmp_path, capfd):
    with pytest.raises(ReplicaFailed, match="Every replica was lost at step 5, and the run has no Snapshot"):
        fit(tmp_path, callbacks=[FaultInjector([Fault(slot, 5) for slot in range(3)])])
    assert "cannot survive the loss of all its replicas" in capfd.readouterr().err


def test_an_error_in_set_up_keeps_its_type_and_traceback(tmp_path):
    class Fails(Net):
        def setup(self, stage):
            if self.global_rank == 1:
                raise KeyError("no such split")

    with pytest.raises(KeyError, match="no such split") as caught:
        fit(tmp_path, Fails)
    assert "in setup" in str(caught.value.__cause__)


def test_replacements_that_cannot_start_cost_only_their_slot(tmp_path, reference):
    class Fails(Net):
        def setup(self, stage):
            if read_events(tmp_path, "lost"):
                raise FileNotFoundError("the data has been deleted")

    class AwaitsRetirement(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 8:
                wait_until(lambda: len(read_events(tmp_path, "lost")) == 3)

    callbacks = [FaultInjector([Fault(1, 2)]), AwaitsRetirement()]
    run = fit(tmp_path, Fails, strategy={"max_respawns": 2}, callbacks=callbacks)
    assert len(run.events("started")) == 5
    assert_bit_equal(run, reference)


def test_replicas_that_take_different_paths_get_an_error_and_no_hang(tmp_path):
    class OnlyTheLeader(Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.is_global_zero:
                trainer.save_checkpoint(tmp_path / "one.ckpt")

    with pytest.raises(CollectiveMismatch, match="saving a checkpoint"):
        fit(tmp_path, callbacks=[OnlyTheLeader()])


class Drifts(Callback):
    """A fault just before the audit of step 20, so that no gradient is computed from the wrong values."""

    def __init__(self, root, slot, what, step=20):
        self.once, self.slot, self.what, self.step = Once(root), slot, what, step

    def on_train_batch_end(self, trainer, module, *args):
        if (trainer.global_rank, trainer.global_step) == (self.slot, self.step) and self.once():
            if self.what == "weights":
                module.layers[0].weight.data[0, 0] += 1e-6
            else:
                trainer.optimizers[0].param_groups[0]["lr"] *= 2


LONGER = {"max_epochs": 4, "accumulate_grad_batches": 1}


@pytest.fixture(scope="module")
def longer(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("longer"), **LONGER)


@pytest.mark.parametrize(("slot", "what"), [(0, "weights"), (2, "learning rate")])
def test_the_odd_one_out_is_healed_from_the_majority(tmp_path, longer, slot, what, capfd):
    run = fit(tmp_path, callbacks=[Drifts(tmp_path, slot, what), AwaitReplacements(22)], **LONGER)
    assert [(event["replica"], event["step"]) for event in run.events("diverged")] == [(slot, 20)]
    assert [event["replica"] for event in run.events("healed")] == [slot]
    assert f"replica {slot} lost (its weights or learning rates differed" in capfd.readouterr().err
    assert_bit_equal(run, longer)


class TensorRate(Net):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=torch.tensor(0.02))


def test_a_rate_that_is_a_tensor_is_compared_by_its_exact_value(tmp_path):
    class Differs(Drifts):
        def on_train_batch_end(self, trainer, *args):
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            torch.set_printoptions(precision=2 + trainer.global_rank % 2)  # As with "cuda:1", only the text differs.
            if (trainer.global_rank, trainer.global_step) == (self.slot, self.step) and self.once():
                rate.copy_(rate.nextafter(torch.ones(())))

    run = fit(tmp_path, TensorRate, callbacks=[Differs(tmp_path, 2, "rate")], **LONGER)
    assert [(event["replica"], event["step"]) for event in run.events("diverged")] == [(2, 20)]


def test_a_leader_that_has_drifted_writes_no_snapshot_and_returns_no_model(tmp_path, reference):
    folder = tmp_path / "snapshots"
    run = fit(tmp_path, callbacks=[Drifts(tmp_path, 0, "weights", step=12), Snapshot(folder)])
    assert [event["replica"] for event in run.events("snapshot")] == [1]
    assert_bit_equal(run, reference)
    assert_bit_equal(fit(tmp_path / "again", ckpt_path=latest_snapshot(folder)), reference)


def test_divergence_without_a_majority_stops_the_run(tmp_path):
    with pytest.raises(ReplicasDiverged, match=r"At step 20 .* \[0\] against \[1\]"):
        fit(tmp_path, devices=2, callbacks=[Drifts(tmp_path, 1, "weights")], **LONGER)
