"""A joiner receives the weights straight into its parameters, unless a hook could spoil them there."""

import pytest
import torch
from lightning.pytorch import Callback

from lightning_ft import Fault, FaultInjector
from lightning_ft.plugin.state.restoring import Restorer
from tests.harness import AwaitReplacements, Net, assert_bit_equal, fit


class ShrinksWeights(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.layers[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("callbacks", [[], [ShrinksWeights()]], ids=["in place", "a hook writes weights"])
def test_healing_needs_no_second_copy_where_that_is_safe(tmp_path, monkeypatch, callbacks):
    restore, report = Restorer.restore, tmp_path / "report"

    def watched(restorer, checkpoint):
        ready = {destination.data_ptr() for destination in restorer._destinations.values()}
        restore(restorer, checkpoint)
        trainer = restorer._context.trainer
        weight = trainer.lightning_module.layers[0].weight
        in_place = checkpoint["state_dict"]["layers.0.weight"].data_ptr() == weight.data_ptr()
        torch.save((in_place, trainer.optimizers[0].state[weight]["exp_avg"].data_ptr() in ready), report)

    monkeypatch.setattr(Restorer, "restore", watched)
    options = {"devices": 2, "max_epochs": 1, "val": False}
    faults = [FaultInjector([Fault(1, 1)]), AwaitReplacements(2)]
    run = fit(tmp_path / "faults", Net, callbacks=[*callbacks, *faults], **options)
    assert torch.load(report) == (not callbacks, True)
    assert_bit_equal(run, fit(tmp_path / "reference", Net, callbacks=list(callbacks), **options))
