"""A hook that writes where no copy was taken, and then runs again: the run claims the same bits only if it has them."""

import copy
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import Callback
from torch.optim import SGD, AdamW, Optimizer

from lightning_ft import ReplicaFailed, Snapshot, latest_snapshot
from tests.faults.test_bugs import bug
from tests.harness import Net, Once, assert_bit_equal, fit


def halve_moments(trainer):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"].data.mul_(0.5)


def replace_moments(trainer):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"] = state["exp_avg"] / 2


def halve_a_weight(trainer):
    trainer.lightning_module.layers[0].weight.data.mul_(0.5)


def swap_for_half_the_rate(trainer):
    trainer.optimizers = [AdamW(trainer.lightning_module.parameters(), trainer.optimizers[0].param_groups[0]["lr"] / 2)]


def reload_with_half_the_rate(trainer):
    state = copy.deepcopy(trainer.optimizers[0].state_dict())
    state["param_groups"][0]["lr"] /= 2
    trainer.optimizers[0].load_state_dict(state)


class Unscheduled(Net):
    def configure_optimizers(self):
        return AdamW(self.parameters(), lr=0.02)


class Counting(SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        self.state["steps"] = self.state.get("steps", 0) + 1
        return loss


class Wrapper(Optimizer):
    """Its state is a new table each time, as that of one which combines several optimizers is."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}

    state = property(lambda self: dict(self.inner.state))
    param_groups = property(lambda self: list(self.inner.param_groups))

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Edits(Callback):
    """In the second epoch's first call of `hook`, after which `accident` happens."""

    def __init__(self, hook, edit, accident=lambda trainer: None):
        def run(trainer, module, batch=None, batch_idx=0):
            if trainer.current_epoch == 1 and batch_idx == 0:
                edit(trainer)
                accident(trainer)

        setattr(self, hook, run)


@pytest.mark.parametrize(
    ("hook", "edit", "policy", "ends_the_run", "is_exact"),
    [
        ("on_train_batch_start", halve_moments, "auto", True, False),
        ("on_train_batch_start", halve_a_weight, "auto", True, False),
        ("on_train_epoch_end", halve_moments, "auto", True, False),
        ("on_train_epoch_end", halve_moments, "wait", True, False),
        ("on_train_epoch_end", replace_moments, "auto", True, True),
        ("on_train_epoch_end", halve_moments, "wait", False, False),
        ("on_train_batch_start", replace_moments, "wait", False, True),
        ("on_train_epoch_start", swap_for_half_the_rate, "auto", True, True),
        ("on_train_epoch_start", swap_for_half_the_rate, "wait", False, True),
        ("on_train_epoch_end", reload_with_half_the_rate, "auto", True, True),
        ("on_train_batch_start", reload_with_half_the_rate, "wait", False, True),
    ],
)
def test_the_claim_is_true(tmp_path, hook, edit, policy, ends_the_run, is_exact):
    folder, once = tmp_path / "snapshots", Once(tmp_path)
    options = {"make_model": Unscheduled, "devices": 2, "max_epochs": 3, "strategy": {"batch_policy": policy}}

    def accident(trainer):
        if ends_the_run:
            bug()
        if trainer.global_rank == 1:
            once.kill()

    with pytest.raises(ReplicaFailed, match="the user's bug") if ends_the_run else nullcontext():
        run = fit(tmp_path, callbacks=[Snapshot(folder), Edits(hook, edit, accident)], **options)
    if ends_the_run:
        callbacks = [Snapshot(folder), Edits(hook, edit)]
        run = fit(tmp_path / "again", ckpt_path=latest_snapshot(folder), callbacks=callbacks, **options)
    assert ends_the_run or once.fired
    assert run.events("verdict")[-1]["exact"] == is_exact
    if is_exact:
        assert_bit_equal(run, fit(tmp_path / "unharmed", callbacks=[Edits(hook, edit)], **options))


@pytest.mark.parametrize("make", [lambda weights: Wrapper(AdamW(weights)), lambda weights: Counting(weights, 0.1, 0.9)])
def test_a_step_is_done_again_under_an_unusual_optimizer(tmp_path, make):
    class Unusual(Net):
        def configure_optimizers(self):
            return make(self.parameters())

    once, options = Once(tmp_path), {"devices": 2, "max_epochs": 2, "strategy": {"batch_policy": "wait"}}
    dies = Edits("on_train_batch_start", lambda trainer: trainer.global_rank == 1 and once.kill())
    run, unharmed = fit(tmp_path, Unusual, callbacks=[dies], **options), fit(tmp_path / "unharmed", Unusual, **options)
    assert once.fired
    assert run.events("verdict")[-1]["exact"]
    torch.testing.assert_close(run.model.state_dict(), unharmed.model.state_dict(), rtol=0, atol=0)
