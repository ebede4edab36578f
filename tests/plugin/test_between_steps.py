"""Layers, optimizers and tensors that hooks change outlive kills and a resume, or the run says that they have not."""

import functools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_ft import Snapshot
from lightning_ft.errors import SnapshotError
from tests.harness import Points
from tests.plugin.oracles import (
    Outage,
    Plain,
    exact_through_kills,
    keeps_its_bits,
    like_ddp,
    loader,
    policies,
    run,
    stepwise,
    verdict,
)

# Layers, functions and optimizers


class SwapsALayer(Plain):
    def on_train_epoch_end(self):
        self.backbone[2] = nn.ReLU()


class SwapsAFunction(Plain):
    def __init__(self):
        super().__init__()
        self.squash = lambda loss: loss.sqrt()

    def training_step(self, batch, batch_idx):
        return self.squash(super().training_step(batch, batch_idx))

    def on_train_epoch_end(self):
        self.squash = lambda loss: loss.square()


@pytest.mark.parametrize(("model", "name"), [(SwapsALayer, "self.backbone.2"), (SwapsAFunction, "self.squash")])
def test_code_that_is_swapped_survives_only_from_a_start_hook(tmp_path, model, name):
    class AtTheStart(model):
        def on_train_epoch_start(self):
            if self.current_epoch:
                super().on_train_epoch_end()

        def on_train_epoch_end(self):
            pass

    faulty = run(tmp_path / "end", stepwise(model), Outage(tmp_path / "end", 1, [9, 10]))
    assert verdict(faulty) == f"replica 1 could not be given back {name}"
    assert policies(keeps_its_bits(tmp_path, stepwise(AtTheStart))) == ["fixed"]


class Unfreezes(Plain):
    def __init__(self):
        super().__init__()
        self.middle.requires_grad_(False)

    def on_train_epoch_end(self):
        if not self.current_epoch:
            self.middle.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.middle.parameters(), "lr": 0.01})


def test_a_parameter_group_that_is_added_at_an_epochs_end(tmp_path):
    keeps_its_bits(tmp_path, stepwise(Unfreezes))


def test_an_optimizer_that_is_replaced_at_an_epochs_end_is_named(tmp_path):
    class Switches(Plain):
        def on_train_epoch_end(self):
            self.trainer.optimizers = [torch.optim.Adam(self.parameters())]

    run(tmp_path, stepwise(Switches), Snapshot(tmp_path / "snapshots", every_n_steps=12, keep=9))
    with pytest.raises(SnapshotError, match=r"\['Adam'\], but .* \['SGD'\]\. .* on_train_epoch_start"):
        run(tmp_path / "resumed", stepwise(Switches), ckpt_path=next(tmp_path.glob("snapshots/step-00000012*")))


def test_a_program_may_resume_with_another_optimizer(tmp_path):
    def with_(kind):
        class Chosen(Plain):
            def configure_optimizers(self):
                return kind(self.parameters())

        return stepwise(Chosen, max_epochs=1)

    run(tmp_path, with_(torch.optim.Adam), Snapshot(tmp_path / "snapshots", every_n_steps=4, keep=9))
    path = next(tmp_path.glob("snapshots/step-00000004*"))
    assert run(tmp_path / "resumed", with_(torch.optim.AdamW), ckpt_path=path).trainer.global_step == 8


def test_a_method_that_has_no_name(tmp_path):
    class Patched(Plain):
        def setup(self, stage):
            forward = functools.partial(lambda layer, inputs, factor: inputs.tanh() * factor, factor=2)
            self.backbone[2].forward = types.MethodType(forward, self.backbone[2])

    assert verdict(run(tmp_path, stepwise(Patched, max_epochs=1))) is None


# Many tensors


class Averages(Plain):
    """Its dict is too large for a record, though no tensor in it is."""

    def __init__(self):
        super().__init__()
        self.average = {f"part.{index}": torch.zeros(600_000, dtype=torch.float64) for index in range(2)}

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + self.average["part.1"][0].item())

    def on_train_batch_end(self, *args):
        for part in self.average.values():
            part.data.lerp_(self.head.bias.detach()[0], 0.3)


class AveragesInTheStep(Averages):
    def training_step(self, batch, batch_idx):
        for name, part in self.average.items():
            self.average[name] = part.lerp(self.head.bias.detach()[0], 0.3)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("model", [Averages, AveragesInTheStep])
def test_a_dict_of_tensors_that_is_large_only_in_all(tmp_path, model):
    keeps_its_bits(tmp_path, stepwise(model, max_epochs=1), follower=2, leader=5, resume=4)


def test_many_outputs_that_a_validation_gathers_and_clears(tmp_path):
    class Collects(Plain):
        def setup(self, stage):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]).mean().expand(400_000).clone())

        def on_validation_epoch_end(self):
            self.log("score", self.all_gather(torch.stack(self.outputs).mean()).mean())
            self.outputs.clear()

    make = stepwise(Collects, val=loader(Points(48, seed=1)), max_epochs=2)
    faulty = exact_through_kills(tmp_path, make, follower=7, leader=12)
    assert policies(faulty) == ["fixed"] and verdict(faulty) is None


# Batches and groups


def test_a_hook_that_edits_the_batch_behind_torchs_back(tmp_path):
    class Edits(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].numpy()[:] *= 2

    keeps_its_bits(tmp_path, stepwise(Edits))


def test_lightnings_collectives_keep_to_their_group(tmp_path):
    class InPairs(Plain):
        def setup(self, stage):
            self.pair = [dist.new_group(ranks) for ranks in ([0, 1], [2])][self.global_rank // 2]

        def training_step(self, batch, batch_idx):
            own = torch.tensor(self.global_rank + 1.0)
            gathered = self.all_gather({"own": own}, group=self.pair)["own"]
            reduced = self.trainer.strategy.reduce(own.clone(), self.pair, "sum")
            return super().training_step(batch, batch_idx) * (gathered.sum() + reduced) / 10

    like_ddp(tmp_path, stepwise(InPairs, devices=3, max_epochs=1))
