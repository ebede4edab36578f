"""`self.log` gives ddp's values, and the same ones through faults."""

import math

import pytest
import torch
from lightning.pytorch import Callback

from lightning_ft import Fault, FaultInjector, FaultToleranceError
from tests.harness import AwaitReplacements, Net, fit

REDUCTIONS = {"mean": "mean", "sum": torch.sum, "min": min, "max": max}


class Logs(Net):
    """The values depend on the data alone, so they can be compared closely."""

    def log_all(self, stage, indices):
        for name, reduction in REDUCTIONS.items():
            for synced in (True, False):
                options = {"reduce_fx": reduction, "sync_dist": synced, "batch_size": len(indices)}
                self.log(f"{stage}_{name}_{synced}", indices.float().mean(), on_step=True, on_epoch=True, **options)

    def training_step(self, batch, batch_idx):
        self.log_all("train", batch[2])
        return self(batch[0]).square().mean() + self.ledger[batch[2]].sum()

    def validation_step(self, batch, batch_idx):
        self.log_all("val", batch[2])

    def on_train_batch_end(self, *args):
        self.log("constant", 5.0, on_step=True, on_epoch=True, sync_dist=True, batch_size=1)

    def on_train_epoch_end(self):
        self.log("derived", 2 * self.trainer.callback_metrics["train_mean_True_epoch"])


class LogsToo(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.log("epoch_number", float(trainer.current_epoch))

    def on_validation_epoch_end(self, trainer, module):
        module.log("highest_rank", float(trainer.global_rank), sync_dist=True, reduce_fx="max")
        module.log("read_back", trainer.callback_metrics["highest_rank"].clone())
        if trainer.is_global_zero:
            module.log("leaders", 3.0, rank_zero_only=True)


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    root = tmp_path_factory.mktemp("ddp")
    return fit(root, Logs, strategy="ddp_fork", callbacks=[LogsToo()], accumulate_grad_batches=1, max_epochs=2).metrics


@pytest.mark.parametrize("faults", [[], [Fault(0, 3), Fault(2, 10)]], ids=["healthy", "kills"])
def test_logged_values_equal_ddps(tmp_path, under_ddp, faults):
    callbacks = [LogsToo(), FaultInjector(faults), AwaitReplacements(4, 12)]
    run = fit(tmp_path, Logs, callbacks=callbacks, accumulate_grad_batches=1, max_epochs=2)
    assert run.metrics == pytest.approx(under_ddp, rel=1e-6)
    assert len(run.events("healed")) == len(faults)


def test_a_mean_is_not_scaled_by_the_number_alive(tmp_path, under_ddp):
    options = {"strategy": {"max_respawns": 0}, "accumulate_grad_batches": 1, "max_epochs": 2}
    run = fit(tmp_path, Logs, callbacks=[LogsToo(), FaultInjector([Fault(0, 3), Fault(1, 10)])], **options)
    assert run.metrics == pytest.approx(under_ddp, rel=1e-6)
    assert len(run.events("lost")) == 2


class Uneven(Net):
    def training_step(self, batch, batch_idx):
        if 7 in batch[2]:
            self.log("rare", 7.0, on_step=False, on_epoch=True, sync_dist=True, reduce_fx=max)
        self.log("broken", math.nan if 7 in batch[2] else 1.0, on_epoch=True, sync_dist=True, reduce_fx="max")
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        for rank in range(self.global_rank + 1):
            self.log(f"ranks_from_{rank}", 1.0, sync_dist=True, reduce_fx="sum")


@pytest.mark.parametrize("faults", [[], [Fault(0, 1), Fault(2, 5)]], ids=["healthy", "kills"])
def test_ranks_that_log_different_keys_get_a_result(tmp_path, faults):
    run = fit(tmp_path, Uneven, callbacks=[FaultInjector(faults), AwaitReplacements(2, 6)])
    assert [run.metrics[key] for key in ("rare", "ranks_from_0", "ranks_from_1", "ranks_from_2")] == [7, 3, 2, 1]
    assert math.isnan(run.metrics["broken_epoch"])
    assert len(run.events("healed")) == len(faults)


def test_a_synced_step_value_of_one_rank_is_an_error_that_names_it(tmp_path):
    class Lonely(Net):
        def on_train_batch_end(self, *args):
            if self.global_rank == 1:
                self.log("lonely", 1.0, sync_dist=True)

    with pytest.raises(FaultToleranceError, match="lonely"):
        fit(tmp_path, Lonely, val=False)
