"""Tensors are where ddp has them, also on a replacement and after a restart, and our own copies are on no GPU."""

import functools
import json
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils._pytree import tree_flatten_with_path
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanSquaredError

from lightning_ft import Snapshot
from lightning_ft.supervisor.starting.forks import cuda_has_started
from tests.gpu.runs import GPUS, ddp, fit, make_trainer, needs_simulated_gpus
from tests.gpu.simulated import library
from tests.harness import AwaitReplacements, Once, Points, Run, assert_bit_equal
from tests.plugin.oracles import assert_both_replaced, kills, verdict

pytestmark = needs_simulated_gpus


def pair(device):
    return {"gpu": torch.ones(2, device=device), "host": torch.ones(2)}


class Stateful:
    """Keeps what it is given, wherever that is."""

    kept = None

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


class Data(Stateful, LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Points(48), batch_size=4)

    def val_dataloader(self):
        return DataLoader(Points(16, seed=1), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class Offloading(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(norm=parameter.detach().norm().cpu(), step=parameter.new_ones(()))


class Scattered(LightningModule):
    """Has tensors on its GPU and on the host wherever a program can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.error, self.scores = MeanSquaredError(), CatMetric(compute_on_cpu=True)
        self.register_buffer("near", None, persistent=False)
        self.register_buffer("far", None, persistent=False)
        self.answers, self.moved, self.late, self.extra = {}, torch.zeros(2), None, None

    def forward(self, inputs):
        return self.layers(inputs)[:, 0].float()

    def ask(self, when):
        one, strategy = torch.ones(2, device=self.device), self.trainer.strategy
        dist.all_reduce(total := one.clone())
        self.answers[when] = [self.all_gather({"a": one, "b": 1.0}), strategy.reduce(one.clone()), total]
        self.answers[when].append(strategy.broadcast(torch.ones(2)))

    def setup(self, stage):
        self.answers["set-up"] = self.trainer.strategy.all_gather(torch.ones(2, device="cuda"))

    def on_fit_start(self):
        self.ask("fit")
        self.place = self.device

    def on_train_epoch_start(self):
        self.ask("epoch")

    def training_step(self, batch, batch_idx):
        assert self.place == self.device
        loss = nn.functional.mse_loss(self(batch[0]), batch[1].float()) * self.answers["fit"][0]["a"].mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("on the host", torch.tensor(1.0), on_epoch=True)
        self.log("number", 2.0)
        self.error(batch[0][:, 0], batch[1].float())
        self.log("error", self.error)
        if self.global_step == 0:
            self.near, self.far = pair(self.device).values()
        return loss

    def on_train_batch_end(self, *_):
        if self.global_step == 1:
            self.moved, self.late = self.moved.to(self.device), pair(self.device)
            self.extra, self.trainer.datamodule.kept = pair(self.device), pair(self.device)
            self.trainer.callbacks[0].kept = pair(self.device)

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]))
        self.log("score", self(batch[0]).square().mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("in a hook", torch.ones((), device=self.device), sync_dist=True)

    def test_step(self, batch, batch_idx):
        """It goes on with what `fit` has left."""
        assert self.place == self.moved.device == self.late["gpu"].device == self.device and self.late["host"].is_cpu
        self.validation_step(batch, batch_idx)

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra

    def on_load_checkpoint(self, checkpoint):
        self.extra = checkpoint["extra"]

    def configure_optimizers(self):
        return Offloading(self.parameters(), lr=0.02, momentum=0.9)


def places_of(value, device=None):
    leaves = tree_flatten_with_path(value)[0]
    return {str(path): "own" if t.device == device else str(t.device) for path, t in leaves if torch.is_tensor(t)}


class NotePlaces(Stateful, Callback):
    def __init__(self, root):
        self.root = root

    def note(self, trainer, module, when):
        everything = {
            "module": [module.answers, module.moved, module.late, module.extra, dict(module.named_buffers())],
            "metrics": [module.error.metric_state, module.scores.value[:1]],
            "others": [self.kept, trainer.datamodule.kept],
            "optimizer": [list(each.state.values()) for each in trainer.optimizers],
            "scale": getattr(trainer.precision_plugin.scaler, "_scale", None),
            "logged": [dict(trainer.callback_metrics), dict(trainer.logged_metrics)],
        }
        device = trainer.strategy.root_device
        assert [index for index in range(GPUS) if library.gpu(index).peak_bytes] == [device.index]
        (self.root / f"{when} on {trainer.global_rank}.json").write_text(json.dumps(places_of(everything, device)))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.note(trainer, module, f"step {trainer.global_step}")

    def on_validation_end(self, trainer, module):
        self.note(trainer, module, f"the validation of step {trainer.global_step}")

    def on_train_end(self, trainer, module):
        self.note(trainer, module, "the end")


class LoseAll(Callback):
    def __init__(self, root, step):
        self.onces, self.step = [Once(root), Once(root)], step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.onces[trainer.global_rank].kill(signal.SIGKILL)


def scattered(root, *callbacks, ckpt_path=None, **options):
    """2 epochs of 6 steps."""
    root.mkdir()
    seed_everything(0, verbose=False)
    options = {"replicas": 2, "precision": "16-mixed", "callbacks": [NotePlaces(root), *callbacks]} | options
    model, trainer = Scattered(), make_trainer(root, "nccl", **options)
    trainer.fit(model, datamodule=Data(), ckpt_path=ckpt_path)
    return Run(trainer, model, root)


def places(run):
    return {file.stem: json.loads(file.read_text()) for file in run.root.glob("*.json")}


def test_tensors_are_where_ddp_has_them_after_a_heal_a_restart_and_a_resume(tmp_path):
    oracle = places(scattered(tmp_path / "ddp", strategy=functools.partial(ddp, broadcast_buffers=False)))
    assert set(oracle["the end on 1"].values()) == {"own", "cpu"}
    healthy = scattered(tmp_path / "healthy", Snapshot(tmp_path / "snapshots", every_n_steps=8, keep=9))
    faulty = scattered(tmp_path / "faulty", *kills(follower=3, leader=8))
    restarted = scattered(tmp_path / "restarted", Snapshot(tmp_path / "s", every_n_steps=4), LoseAll(tmp_path, 10))
    resumed = scattered(tmp_path / "resumed", ckpt_path=next(tmp_path.glob("snapshots/step-00000008*")))
    assert_both_replaced(faulty)
    assert len(restarted.events("lost")) == 2
    for run in (healthy, faulty, restarted, resumed):
        found = places(run)
        assert {"step 8 on 0", "the end on 1"} <= found.keys()
        for when, where in found.items():
            # Within a step, ddp has already taken in the values that the step has logged.
            expected = {name: place for name, place in oracle[when].items() if name in where or "logged" not in name}
            assert where == expected, (run.root.name, when)
        assert found["the end on 1"] == oracle["the end on 1"]
        assert_bit_equal(run, healthy)
        assert verdict(run) is None


class Breaks(Callback):
    def __init__(self, root):
        self.once = Once(root)

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_rank == 0 and trainer.global_step == 3 and self.once():
            library.gpu(module.device).is_broken = 1


def test_the_supervisor_never_starts_cuda_and_later_calls_find_their_tensors_on_the_gpu(tmp_path):
    assert not cuda_has_started()
    best = ModelCheckpoint(tmp_path / "checkpoints", monitor="score", save_last=True)
    callbacks = best, EarlyStopping("score"), Snapshot(tmp_path / "s", every_n_steps=5), Breaks(tmp_path)
    run = scattered(tmp_path / "run", *callbacks, AwaitReplacements(4), enable_checkpointing=True, gradient_clip_val=1)
    assert [event["replica"] for event in run.events("healed")] == [0]
    trainer, model = run.trainer, run.model
    results = [trainer.callback_metrics.copy(), trainer.logged_metrics.copy(), model.answers, best.best_model_score]
    results += [call(model, datamodule=Data(), verbose=False) for call in (trainer.validate, trainer.test)]
    results += [trainer.callback_metrics.copy(), trainer.predict(model, datamodule=Data(), return_predictions=True)]
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, datamodule=Data(), ckpt_path=best.last_model_path)
    assert trainer.global_step == 18
    assert set(places_of([results, model.state_dict(), trainer.optimizers[0].state_dict()]).values()) == {"cpu"}
    assert not cuda_has_started()


class Large(LightningModule):
    """Its gradients are tiny. Every kind of copy that we make is of megabytes."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.ParameterList(torch.ones(1 << 16) for _ in range(16)).requires_grad_(False)
        self.teacher = nn.ParameterList(torch.ones(1 << 16) for _ in range(16)).requires_grad_(False)
        for index in range(16):
            self.register_buffer(f"table{index}", torch.ones(1 << 16))
        self.head = nn.Linear(6, 1)

    def on_train_epoch_start(self):
        """With this hook, a joiner cannot be healed in place."""

    def training_step(self, batch, batch_idx):
        for weight in self.teacher:
            weight.mul_(0.99)
        return (self.head(batch[0]) * self.teacher[0][0]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("score", self.head(batch[0]).mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        """Its owners are saved before it."""

    def on_train_batch_end(self, *_):
        with Path(self.trainer.default_root_dir, "peaks").open("a") as file:
            print(torch.cuda.max_memory_allocated(), file=file)

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters())


class LargeAndManual(Large):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("make_model", [Large, LargeAndManual])
def test_rewinds_audits_snapshots_and_heals_take_no_memory_on_the_device(tmp_path, make_model):
    callbacks = [Snapshot(tmp_path / "snapshots", every_n_steps=5), *kills(follower=3, leader=9)]
    train = DataLoader(Points(56), batch_size=4)
    run = fit(tmp_path, "nccl", make_model, replicas=2, train=train, callbacks=callbacks)
    assert_both_replaced(run)
    model_bytes = sum(tensor.nbytes for tensor in run.model.state_dict().values())
    assert max(map(int, (tmp_path / "peaks").read_text().split())) < 1.15 * model_bytes
