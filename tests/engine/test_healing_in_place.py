"""A joiner receives the weights straight into its parameters, unless a hook could spoil them there."""

import pytest
import torch
from lightning.pytorch import Callback

from lightning_ft import Fault, FaultInjector
from lightning_ft.plugin.state.checkpointer import Checkpointer
from lightning_ft.transport import packing
from tests.harness import AwaitReplacements, Net, assert_bit_equal, fit


class ShrinksWeights(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.layers[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("callbacks", [[], [ShrinksWeights()]], ids=["in place", "a hook writes weights"])
def test_healing_needs_no_second_copy_where_that_is_safe(tmp_path, monkeypatch, callbacks):
    load, report = Checkpointer.load, tmp_path / "report"

    def watched(checkpointer, checkpoint, **options):
        ready = {destination.data_ptr() for destination in checkpointer._destinations.values()}
        goes_on = load(checkpointer, checkpoint, **options)
        trainer = checkpointer._trainer
        weight = trainer.lightning_module.layers[0].weight
        in_place = checkpoint["state_dict"]["layers.0.weight"].data_ptr() == weight.data_ptr()
        torch.save((in_place, trainer.optimizers[0].state[weight]["exp_avg"].data_ptr() in ready), report)
        return goes_on

    monkeypatch.setattr(Checkpointer, "load", watched)
    monkeypatch.setattr(packing, "SMALL_BYTES", 16)
    options = {"devices": 2, "max_epochs": 1, "val": False}
    faults = [FaultInjector([Fault(1, 1)]), AwaitReplacements(2)]
    run = fit(tmp_path / "faults", Net, callbacks=[*callbacks, *faults], **options)
    assert torch.load(report) == (not callbacks, True)
    assert_bit_equal(run, fit(tmp_path / "reference", Net, callbacks=list(callbacks), **options))
