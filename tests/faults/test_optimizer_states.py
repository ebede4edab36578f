"""A hook that writes where no copy was taken, and then runs again: the run claims the same bits only if it has them."""

import os
import signal
from contextlib import nullcontext

import pytest
from lightning.pytorch import Callback

from lightning_ft import ReplicaFailed, Snapshot, latest_snapshot
from tests.faults.test_bugs import bug
from tests.harness import Once, assert_bit_equal, fit


def halve_moments(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].data.mul_(0.5)


def replace_moments(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"] / 2


def halve_a_weight(optimizer):
    optimizer.param_groups[0]["params"][1].data.mul_(0.5)


class Edits(Callback):
    """In the second epoch's first call of `hook`, after which `accident` happens."""

    def __init__(self, hook, edit, accident=lambda trainer: None):
        def run(trainer, module, batch=None, batch_idx=0):
            if trainer.current_epoch == 1 and batch_idx == 0:
                edit(trainer.optimizers[0])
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
    ],
)
def test_the_claim_is_true(tmp_path, hook, edit, policy, ends_the_run, is_exact):
    folder, once = tmp_path / "snapshots", Once(tmp_path)
    options = {"devices": 2, "max_epochs": 3, "strategy": {"batch_policy": policy}}

    def accident(trainer):
        if ends_the_run:
            bug()
        if trainer.global_rank == 1 and once():
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ReplicaFailed, match="the user's bug") if ends_the_run else nullcontext():
        run = fit(tmp_path, callbacks=[Snapshot(folder), Edits(hook, edit, accident)], **options)
    if ends_the_run:
        callbacks = [Snapshot(folder), Edits(hook, edit)]
        run = fit(tmp_path / "again", ckpt_path=latest_snapshot(folder), callbacks=callbacks, **options)
    assert ends_the_run or once.fired
    assert run.events("verdict")[-1]["exact"] == is_exact
    if is_exact:
        assert_bit_equal(run, fit(tmp_path / "unharmed", callbacks=[Edits(hook, edit)], **options))
