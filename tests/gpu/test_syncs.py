"""A healthy step makes the host wait for its GPU as often as under ddp, and once more for the commit."""

import json
import re
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError, MeanSquaredError, SpearmanCorrCoef

from lightning_ft.codec.readback import Readback, read
from lightning_ft.transport import buckets
from tests.gpu.runs import ddp, fit, needs_simulated_gpus
from tests.gpu.simulated import library
from tests.harness import Points, assert_bit_equal
from tests.plugin.oracles import assert_both_replaced, assert_same_weights, kills, policies, verdict

pytestmark = needs_simulated_gpus

STEPS = range(12, 15)
"""In the second epoch, and neither watched nor audited."""
COMMIT = re.compile(r"engine/finite.py|transport/backend.py")


class Logs(LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(2)]
        self.layers = nn.Sequential(*blocks, nn.Linear(6, 1))
        self.register_buffer("mask", torch.ones(200, 200).tril())
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("queue", torch.zeros(20_000))

    def forward(self, inputs):
        return self.layers(inputs)[:, 0].float() * self.mask[0, 0] * self.scale

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1].float())
        self.queue.data[batch_idx] += loss.detach()
        self.log("own", loss, prog_bar=True)
        self.log("count", 1.0, on_epoch=True, reduce_fx="sum")
        for reduction in ("mean", "max", "min"):
            self.log(reduction, loss, on_epoch=True, sync_dist=True, reduce_fx=reduction)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.scale.fill_(1 + batch_idx / 16)

    def on_before_optimizer_step(self, optimizer):
        self.log("bias", self.layers[-1].bias.sum(), on_epoch=True)

    def validation_step(self, batch, batch_idx):
        self.log("score", self(batch[0]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


class Collects(Logs):
    def __init__(self):
        super().__init__()
        self.error, self.correlation, self.held_out = MeanSquaredError(), SpearmanCorrCoef(), MeanAbsoluteError()
        self.losses = []

    def on_fit_start(self):
        self.constants = {"scale": torch.ones((), device=self.device)}

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.constants["scale"]
        self.error(batch[0][:, 0], batch[1].float())
        self.correlation.update(batch[0][:, 0], batch[0][:, 1])
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx):
        self.held_out.update(self(batch[0]), batch[1].float())


class Manual(Logs):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class CountSyncs(Callback):
    def __init__(self, root):
        self.root = root

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0 and trainer.global_step == STEPS.start:
            COUNTING.append((stack := ExitStack(), stack.enter_context(library.syncs_by_line())))
        elif COUNTING and trainer.global_step == STEPS.stop:
            stack, lines = COUNTING.pop()
            stack.close()
            (self.root / f"syncs-{trainer.global_rank}.json").write_text(json.dumps(lines))


COUNTING = []
"""Outside the callback, whose attributes are watched."""


def syncs(run, rank):
    return Counter(json.loads((run.root / f"syncs-{rank}.json").read_text()))


def shown(root):
    return {"logger": CSVLogger(root), "log_every_n_steps": 1, "enable_progress_bar": True}


PROGRAMS = {
    "keys and buffers": (0, "fixed", lambda root: {}),
    "a logger, a bar, a scaler, clipping and accumulation": (
        0,
        "fixed",
        lambda root: shown(root) | {"precision": "16-mixed", "gradient_clip_val": 0.5, "accumulate_grad_batches": 2},
    ),
    "a sum beside the backward pass": (0, "fixed", lambda root: {}),
    # The members tell each other of their attributes before a step too.
    "torchmetrics and lists": (1, "wait", lambda root: {"make_model": Collects}),
    # The gradients are committed in the backward pass, and what is logged only at the batch's end.
    "manual optimisation": (1, "wait", lambda root: {"make_model": Manual}),
}


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_step_syncs_once_more_than_under_ddp_and_keeps_its_bits(tmp_path, monkeypatch, name):
    further, policy, program = PROGRAMS[name]
    if "beside" in name:
        monkeypatch.setitem(buckets.FULL_BYTES, "cuda", 128)

    def run(folder, *callbacks, **options):
        root = tmp_path / folder
        root.mkdir()
        options = {"make_model": Logs, "callbacks": list(callbacks) or [CountSyncs(root)]} | program(root) | options
        train = DataLoader(Points(64 * options.get("accumulate_grad_batches", 1)), batch_size=4)
        return fit(root, "nccl", replicas=2, train=train, **options)

    ours, oracle = run("ours"), run("ddp", strategy=ddp)
    assert policies(ours)[-1] == policy
    for rank in range(2):
        mine, theirs = syncs(ours, rank), syncs(oracle, rank)
        assert mine.total() <= theirs.total() + len(STEPS), (mine - theirs, theirs - mine)
        # Lightning has syncs under ddp that it has not with us, and they must not hide any of ours.
        ours_alone = {line: count for line, count in (mine - theirs).items() if not COMMIT.search(line)}
        assert sum(ours_alone.values()) <= further * len(STEPS), ours_alone
    assert_same_weights(ours, oracle, 1e-2)
    assert ours.metrics == pytest.approx(oracle.metrics, abs=0.03)

    faulty = run("faulty", *kills(follower=4, leader=10))
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, ours)
    assert faulty.metrics == ours.metrics and verdict(faulty) is None


def test_a_copy_that_has_been_awaited_does_not_wait_for_later_work(tmp_path):
    class Reads(Callback):
        def on_train_start(self, trainer, module):
            values, early, late = torch.arange(3, device=module.device), Readback(), Readback()
            first, _, second = early.start(values), read(values), late.start(values + 1)
            with library.syncs_by_line() as lines:
                early.wait()
            assert not lines and first.tolist() == [0, 1, 2]
            late.wait()
            assert second.tolist() == [1, 2, 3]

    assert fit(tmp_path, "nccl", replicas=1, callbacks=[Reads()], max_steps=1).trainer.global_step == 1
