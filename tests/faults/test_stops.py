"""A stop does not wait for a validation, and SIGTERM to one replica does not stop a run that can go on."""

import os
import signal

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from tests.faults.supervised import Gate, assert_weights, exit_code, supervised
from tests.harness import AwaitReplacements, Net, Points, assert_bit_equal, fit, read_events, wait_until
from tests.programs import run_on_machines


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshots"


class Steered(Net):
    """Its validation swaps the weights, collects on the side, and sets the learning rate."""

    def __init__(self):
        super().__init__()
        self.score, self.validations = MeanMetric(), 0

    def on_train_batch_start(self, batch, batch_idx):
        self.batches = getattr(self, "batches", 0) + 1

    def on_validation_epoch_start(self):
        self.validations += 1
        self.layers[0].weight.data.neg_()

    def validation_step(self, batch, batch_idx):
        self.score.update(self(batch[0]).square().mean())
        self.log("score", self.score)

    def on_validation_epoch_end(self):
        self.layers[0].weight.data.neg_()

    def on_validation_end(self):
        self.trainer.optimizers[0].param_groups[0]["eps"] = 1e-6 * self.validations * self.batches


class SteeredByTheEpoch(Steered):
    """The epoch's end needs what its steps have logged, though a resume runs none of them again."""

    def __init__(self):
        super().__init__()
        self.spread = MeanMetric()

    def training_step(self, batch, batch_idx):
        self.spread.update(batch[0].std())
        self.log("spread", self.spread, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("size", batch[0].abs().mean(), on_step=False, on_epoch=True, sync_dist=True, batch_size=1)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] = float(metrics["spread"] * metrics["size"])


class SignalsInValidation(Callback):
    """At the second batch of the validation at `step`. The file counts the batches from there on."""

    def __init__(self, root, step, signum, whom):
        self.file, self.step, self.signum, self.whom = root / "batches", step, signum, whom

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == self.step and batch_idx >= 1:
            with open(self.file, "a") as file:
                file.write(".")
            os.kill(self.whom(), self.signum)
            wait_until(lambda: trainer.strategy._replica.member.vitals.stop)


def long_validation(**options):
    return {"make_model": Steered, "val": DataLoader(Points(60, seed=1)), "num_sanity_val_steps": 0, **options}


@pytest.mark.parametrize(
    ("signum", "whom", "step", "options"),
    [
        (signal.SIGTERM, os.getppid, 4, {}),
        (signal.SIGTERM, os.getpid, 4, {"strategy": {"batch_policy": "wait"}, "make_model": SteeredByTheEpoch}),
        (signal.SIGUSR1, os.getppid, 2, {"val_check_interval": 5}),
    ],
    ids=["SIGTERM", "each replica of a run that waits", "between accumulated batches"],
)
def test_a_stop_takes_a_validation_back_and_resumes_exactly(tmp_path, folder, signum, whom, step, options):
    options = long_validation(max_epochs=2, **options)
    signals = SignalsInValidation(tmp_path, step, signum, whom)
    with pytest.raises(SystemExit) as stop:
        fit(tmp_path, callbacks=[Snapshot(folder), signals], **options)
    assert stop.value.code == 75
    assert len(signals.file.read_text()) <= 3, "one batch on each replica"
    assert torch.load(latest_snapshot(folder))["global_step"] == step

    run = fit(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder), **options)
    reference = fit(tmp_path / "reference", **options)
    assert_bit_equal(run, reference)
    assert (run.metrics, run.model.validations) == (reference.metrics, reference.model.validations)
    assert run.events("verdict")[-1]["exact"]


def test_sigterm_to_every_machine_during_a_validation(tmp_path, folder):
    signals = SignalsInValidation(tmp_path, 6, signal.SIGTERM, os.getppid)

    def program(node):
        fit(".", devices=1, num_nodes=2, callbacks=[Snapshot(folder), signals], **long_validation())

    assert run_on_machines([tmp_path / "a", tmp_path / "b"], program)[0] == [75, 75]
    assert len(signals.file.read_text()) == 2
    assert torch.load(latest_snapshot(folder))["global_step"] == 6


@pytest.mark.parametrize("snapshots", [False, True])
def test_the_last_holder_stays_after_sigterm_until_it_has_an_heir(tmp_path, folder, reference, snapshots):
    faults = FaultInjector([Fault(0, 5, "leave"), Fault(1, 5), Fault(2, 5)])
    run = fit(tmp_path, callbacks=[faults, AwaitReplacements(7), *[Snapshot(folder)] * snapshots])
    left = next(event for event in run.events("lost") if event["cause"] == "left on SIGTERM")
    assert run.events("healed")[0]["time"] < left["time"]
    assert [event["step"] for event in run.events("snapshot")][:1] == [6] * snapshots
    assert not run.events("generation")
    assert_bit_equal(run, reference)


def test_it_stops_the_run_if_no_heir_will_come(tmp_path, folder):
    callbacks = [Snapshot(folder), FaultInjector([Fault(0, 5, "leave"), Fault(1, 4)])]
    with pytest.raises(SystemExit) as stop:
        fit(tmp_path, devices=2, strategy={"max_respawns": 0}, callbacks=callbacks)
    assert stop.value.code == 75
    assert [event["step"] for event in read_events(tmp_path, "snapshot")] == [6]


def test_ctrl_c_saves_first(tmp_path, folder, reference):
    class AwaitsTheStop(Gate):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == self.step:
                self.reached()
                wait_until(lambda: trainer.strategy._replica.member.vitals.stop)

    gate = AwaitsTheStop(tmp_path, 5)
    with supervised(tmp_path, callbacks=[Snapshot(folder), gate]) as supervisor:
        gate.wait()
        os.killpg(supervisor.pid, signal.SIGINT)
        assert exit_code(supervisor) == 1
    assert [event["step"] for event in read_events(tmp_path, "snapshot")] == [6]
    with supervised(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder)) as supervisor:
        assert exit_code(supervisor) == 0
    assert_weights(tmp_path, reference)


def test_a_second_ctrl_c_does_not_wait_for_a_step_that_hangs(tmp_path, folder, capfd):
    gate = Gate(tmp_path, 5)
    with supervised(tmp_path, callbacks=[Snapshot(folder), gate]) as supervisor:
        gate.wait()
        os.kill(supervisor.pid, signal.SIGINT)
        wait_until(lambda: "press Ctrl-C again" in capfd.readouterr().err)
        os.kill(supervisor.pid, signal.SIGINT)
        assert exit_code(supervisor) == 1
    assert latest_snapshot(folder) is None
