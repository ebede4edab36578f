"""A kernel that never ends. Its launch returns, and the replica stops at whatever next waits for the device."""

import pytest

from lightning_ft.supervisor import step_limit
from tests.gpu.runs import fit, needs_simulated_gpus
from tests.gpu.simulated.library import gpu
from tests.harness import KillIn, assert_bit_equal

pytestmark = needs_simulated_gpus


class HangsIn(KillIn):
    def _strike(self, trainer, module, *args):
        if trainer.global_rank == self.slot and trainer.global_step == self.step and self.once():
            gpu(module.device).is_hung = True

    def on_train_epoch_end(self, trainer, module):
        module.commits.sum().item()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("reference"), "gloo")


@pytest.mark.parametrize(
    ("step", "hook", "options"),
    [
        (5, "on_before_backward", {}),
        (5, "on_train_batch_end", {}),
        (8, "on_train_batch_end", {}),
        (8, "on_train_batch_end", {"check_val_every_n_epoch": 2}),
    ],
    ids=["before the commit", "in the update", "before a validation", "before an epoch's end"],
)
def test_only_the_replica_with_the_hung_kernel_is_dropped(tmp_path, monkeypatch, reference, step, hook, options):
    monkeypatch.setattr(step_limit, "FLOOR_S", 2)
    run = fit(tmp_path, "nccl", callbacks=[HangsIn(tmp_path, 1, step, hook)], **options)
    assert [(event["replica"], event["cause"].split()[0]) for event in run.events("lost")] == [(1, "hung")]
    assert_bit_equal(run, reference)
