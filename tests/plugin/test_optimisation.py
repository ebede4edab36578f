"""Precision, parameters, schedules and callbacks that steer the optimizer: as under ddp, and exact through kills."""

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.checkpoint import checkpoint

from lightning_ft import Fault, FaultInjector
from tests.harness import AwaitReplacements, Points, assert_bit_equal
from tests.plugin.oracles import (
    Plain,
    exact_through_kills,
    keeps_its_bits,
    like_ddp,
    like_ddp_and_exact,
    loader,
    run,
    stepwise,
)


@pytest.mark.parametrize(
    ("precision", "dtype", "atol"), [("bf16-mixed", torch.float32, 1e-5), ("bf16-true", torch.bfloat16, 0.02)]
)
def test_bf16(tmp_path, precision, dtype, atol):
    class Checks(Plain):
        def forward(self, inputs):
            logits = super().forward(inputs)
            assert logits.dtype == torch.bfloat16
            return logits

    like_ddp_and_exact(tmp_path, lambda: {"make_model": lambda: Checks(dtype), "precision": precision}, atol=atol)


def test_an_optimizers_state_keeps_a_dtype_that_the_weights_have_not(tmp_path):
    class Mixed(Plain):
        def configure_optimizers(self):
            return torch.optim.NAdam(self.parameters())  # Its `mu_product` is float32.

    keeps_its_bits(tmp_path, stepwise(lambda: Mixed(torch.bfloat16), precision="bf16-true"))


class Poisoned(Plain):
    """Shard 1's gradient is not finite in each epoch's second step, and the follower dies in the first of those."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        sampler = torch.utils.data.DistributedSampler(range(len(Points())), 2, 1)
        sampler.set_epoch(self.current_epoch)
        return loss * float("inf") if list(sampler)[12] in batch[2] else loss


def test_fp16_with_a_scaler_that_overflows_on_one_shard(tmp_path):
    def program():
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=5))
        return {"make_model": lambda: Poisoned(torch.float32), "precision": None, "plugins": [plugin]}

    faulty = like_ddp_and_exact(tmp_path, program, atol=1e-5)
    assert faulty.trainer.precision_plugin.scaler.state_dict()["scale"] == 1024 / 2**3


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_all_skip_a_step_whose_gradient_is_not_finite_on_one_shard(tmp_path, hook):
    class Skips(Poisoned):
        def __init__(self):
            super().__init__()
            self.register_buffer("skipped", torch.tensor(0))

        def skip(self, *args):
            if not self.trainer.fit_loop._should_accumulate() and not self.head.weight.grad.isfinite().all():
                self.skipped += 1
                self.zero_grad()

    setattr(Skips, hook, Skips.skip)
    assert like_ddp_and_exact(tmp_path, lambda: {"make_model": Skips}).model.skipped == 3


def test_unused_and_frozen_parameters(tmp_path):
    class Branches(Plain):
        def __init__(self):
            super().__init__()
            self.never, self.rarely = (nn.Parameter(torch.ones(2, dtype=torch.float64)) for _ in range(2))
            self.middle.requires_grad_(False)

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            return cross_entropy(logits * self.rarely if (batch[2] < 4).any() else logits, batch[1])

    ddp = "ddp_fork_find_unused_parameters_true"
    model = like_ddp_and_exact(tmp_path, lambda: {"make_model": Branches}, ddp=ddp).model
    assert model.never.tolist() == [1, 1], "weight decay reached a parameter without a gradient"
    assert model.rarely.tolist() != [1, 1]


def test_tied_weights_and_parameter_groups(tmp_path):
    class Tied(Plain):
        def __init__(self):
            super().__init__()
            self.again = nn.Linear(8, 8, dtype=torch.float64)
            self.again.weight = self.middle.weight

        def forward(self, inputs):
            return self.head(self.again(self.middle(self.backbone(inputs)).tanh()))

        def configure_optimizers(self):
            groups = [{"params": [p for p in self.parameters() if p.dim() == d], "weight_decay": d - 1} for d in (1, 2)]
            optimizer = torch.optim.AdamW(groups)
            steps = self.trainer.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    model = like_ddp_and_exact(tmp_path, lambda: {"make_model": Tied}).model
    assert model.again.weight is model.middle.weight


@pytest.mark.parametrize("monitor", ["val_loss", "train_loss"])
def test_reduce_lr_on_plateau(tmp_path, monitor):
    class Plateau(Plain):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": monitor}}

    faulty = like_ddp_and_exact(tmp_path, lambda: {"make_model": Plateau, "val": loader(Points(24, seed=1))})
    assert faulty.trainer.optimizers[0].param_groups[0]["lr"] == 0.025


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_backward"])
def test_settings_that_are_tensors_and_that_a_hook_changes_in_place(tmp_path, hook):
    class Decays(Plain):
        def configure_optimizers(self):
            self.rate, betas = torch.tensor(0.02), (torch.tensor(0.9), torch.tensor(0.99))
            return torch.optim.Adam(filter(lambda p: p.requires_grad, self.parameters()), self.rate, betas)

    def through_the_attribute(self, *args):
        self.rate.mul_(0.9)

    def through_the_group(self, *args):
        self.trainer.optimizers[0].param_groups[0]["betas"][0].mul_(0.9)

    setattr(Decays, hook, through_the_attribute if hook == "on_train_batch_end" else through_the_group)
    exact_through_kills(tmp_path, lambda: {"make_model": Decays})


def test_gradient_accumulation_scheduler(tmp_path):
    def program():
        scheduler = callbacks.GradientAccumulationScheduler({0: 4, 1: 3, 2: 1})
        return {"make_model": Plain, "accumulate_grad_batches": 1, "callbacks": [scheduler]}

    assert like_ddp_and_exact(tmp_path, program, follower=2).trainer.global_step == 2 + 3 + 8


def test_backbone_finetuning(tmp_path):
    def program():
        return {"make_model": Plain, "callbacks": [callbacks.BackboneFinetuning(1, lambda epoch: 2)]}

    # The oracle is one process with both shards' batches: ddp never reduces what was frozen when it wrapped the model.
    class NoNorm(Plain):
        def __init__(self):
            super().__init__()
            self.backbone[1] = nn.Identity()

    def in_order(devices):
        sampler = torch.utils.data.DistributedSampler(Points(), devices, 0)
        return {"train": loader(sampler=sampler, batch_size=12 // devices), "devices": devices}

    single = run(tmp_path / "single", program, make_model=NoNorm, strategy="auto", **in_order(1))
    ours = run(tmp_path / "ours", program, make_model=NoNorm, **in_order(2))
    torch.testing.assert_close(ours.model.state_dict(), single.model.state_dict(), rtol=0, atol=1e-9)
    assert len(exact_through_kills(tmp_path, program).trainer.optimizers[0].param_groups) == 2


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="new in Lightning 2.6")
def test_weight_averaging(tmp_path):
    def program():
        return {"make_model": Plain, "callbacks": [callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.8))]}

    like_ddp_and_exact(tmp_path, program)


def test_stochastic_weight_averaging(tmp_path):
    class Validates(Plain):
        def validation_step(self, batch):
            self(batch[0])

    def program():
        averaging = callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)
        # Validation clears the gradients. Without it, ddp applies the last ones again after the BatchNorm pass.
        return {"make_model": Validates, "val": loader(Points(12)), "callbacks": [averaging], "max_epochs": 4}

    healthy = like_ddp(tmp_path, program)
    exact_through_kills(tmp_path, program, healthy, follower=1, leader=9)
    # Step 16 is the BatchNorm pass. A replacement is healed into it, and finishes it alone.
    late = run(tmp_path / "late", program, FaultInjector([Fault(1, 14), Fault(0, 16)]), AwaitReplacements(15))
    assert [event["replica"] for event in late.events("lost")] == [1, 0]
    assert_bit_equal(late, healthy)


@pytest.mark.parametrize("whole", [True, False], ids=["the LightningModule", "a part"])
def test_torch_compile(tmp_path, whole):
    # Or else each replica spends seconds on the compiler's imports.
    torch.compile(lambda tensor: tensor.sin(), backend="aot_eager")(torch.ones(1, requires_grad=True))

    def compiled():
        model = Plain()
        if whole:
            return torch.compile(model, backend="aot_eager")
        model.middle = torch.compile(model.middle, backend="aot_eager")
        return model

    eager = run(tmp_path, lambda: {"make_model": Plain}, strategy="ddp_fork")
    faulty = exact_through_kills(tmp_path, lambda: {"make_model": compiled})
    torch.testing.assert_close(list(faulty.model.parameters()), list(eager.model.parameters()), rtol=0, atol=1e-9)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(tmp_path, reentrant):
    class Drops(Plain):
        def block(self, hidden):
            return nn.functional.dropout(self.middle(hidden), 0.3)

        def forward(self, inputs):
            return self.head(self.block(self.backbone(inputs)))

    class Recomputes(Drops):
        def forward(self, inputs):
            return self.head(checkpoint(self.block, self.backbone(inputs), use_reentrant=reentrant))

    exact_through_kills(tmp_path, lambda: {"make_model": Recomputes}, run(tmp_path, lambda: {"make_model": Drops}))


def test_buffers_that_the_forward_pass_reads(tmp_path):
    class Spectral(Plain):
        def __init__(self):
            super().__init__()
            self.middle = nn.utils.parametrizations.spectral_norm(self.middle)

    like_ddp_and_exact(tmp_path, lambda: {"make_model": Spectral})


def test_an_optimizer_step_of_the_users_with_gradient_noise(tmp_path):
    class WarmsUp(Plain):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer_closure()
            optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
            optimizer.step()

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    class Noisy(WarmsUp):
        def on_before_optimizer_step(self, optimizer):
            self.head.weight.grad += torch.randn_like(self.head.weight)

    like_ddp(tmp_path / "plain", lambda: {"make_model": WarmsUp})
    exact_through_kills(tmp_path, lambda: {"make_model": Noisy})


def test_a_hook_that_edits_the_batch(tmp_path, capfd):
    class Scales(callbacks.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batch[0].mul_(1 + batch_idx)

    like_ddp_and_exact(tmp_path, lambda: {"make_model": Plain, "callbacks": [Scales()]})
    assert "on_train_batch_start edits the batch" in capfd.readouterr().err


def test_a_step_that_reads_the_trainers_position(tmp_path):
    class Reads(Plain):
        def training_step(self, batch, batch_idx):
            weight = 1 + self.trainer.is_last_batch + self.trainer.fit_loop.total_batch_idx / 10
            return weight * super().training_step(batch, batch_idx)

    like_ddp_and_exact(tmp_path, lambda: {"make_model": Reads}, follower=3)
