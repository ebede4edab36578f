"""What a rehearsal says of real programs."""

import os
import sys

import pytest
import torch
from lightning.pytorch import Callback

from tests.harness import Net, fit

CALLS = 0


class Counting(Net):
    def training_step(self, batch, batch_idx):
        global CALLS
        CALLS += 1
        return super().training_step(batch, batch_idx) * (1 + CALLS / 100)


class Unseeded(Net):
    def __init__(self):
        torch.seed()
        super().__init__()


class NoisyLater(Net):
    def training_step(self, batch, batch_idx):
        noise = int.from_bytes(os.urandom(2), "big") / 2**16 if self.global_step >= 6 else 0
        return super().training_step(batch, batch_idx) * (1 + noise)


class Drifting(Callback):
    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == 2:
            module.layers[4].bias.data += os.getpid() % 1000


class Buggy(Net):
    def training_step(self, batch, batch_idx):
        raise ZeroDivisionError("the user's bug")


class SetsUpOnce(Callback):
    def setup(self, trainer, module, stage):
        if not trainer.strategy._replica.member.healed:
            raise FileExistsError("made by the first")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"make_model": Counting}, ["first differ after step 2, in layers.0.weight", "once more without faults"]),
        ({"make_model": Unseeded}, ["at step 0, before any training, in layers.0.weight", "seed_everything"]),
        ({"make_model": NoisyLater}, ["after step 7, in ", "even with no fault"]),
        ({"callbacks": [Drifting()], "max_epochs": 4}, ["after step 2, in layers.4.bias", "diverge from each other"]),
    ],
    ids=["a global counter", "unseeded", "noise after the kills", "diverging"],
)
def test_different_bits_are_placed_and_explained(tmp_path, rehearse, options, words):
    status, said = rehearse(lambda: fit(tmp_path, devices=2, val=False, **options), steps=8 + 13 * (len(options) - 1))
    assert status == 3 and all(each in said for each in words), said
    assert ("even with no fault" in said) == (options.get("make_model") is not Counting)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strategy": "auto", "devices": 1}, "uses SingleDeviceStrategy, and not FaultTolerantStrategy"),
        ({"devices": 1}, "one replica"),
        ({"num_nodes": 2}, "num_nodes=2"),
        ({"strategy": {"max_respawns": 0}}, "max_respawns=0"),
        ({"max_steps": 7}, "after 7 steps, which is too short"),
        ({"max_steps": 0}, "no step to make"),
        ({"make_model": Buggy}, "the user's bug"),
        ({"callbacks": [SetsUpOnce()]}, "lost before it was healed: raised FileExistsError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fit_that_proves_nothing(tmp_path, rehearse, options, words):
    def program():
        try:
            fit(tmp_path / "run", val=False, **{"devices": 2, "enable_checkpointing": True} | options)
        finally:
            (tmp_path / "run").mkdir()

    status, said = rehearse(program)
    assert status == 1 and words in said, said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("code", "words"), [(0, "without calling Trainer.fit"), (3, "exited with status 3")])
def test_a_program_that_ends_by_itself(rehearse, code, words):
    status, said = rehearse(lambda: sys.exit(code))
    assert status == 1 and words in said
