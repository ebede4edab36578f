"""What programs commonly do on GPUs gives ddp's result, and keeps its bits through the loss of each replica."""

import functools

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from lightning_ft import GuardedDDPStrategy
from tests.gpu import simulated
from tests.gpu.runs import ddp, fit, needs_a_gpu, sharing_allowed
from tests.harness import Points, assert_bit_equal, read_events
from tests.plugin.oracles import assert_both_replaced, assert_same_weights, kills

pytestmark = needs_a_gpu


class Convolves(LightningModule):
    def __init__(self):
        super().__init__()
        first = nn.Conv1d(1, 8, 3, bias=False)
        self.layers = nn.Sequential(first, nn.BatchNorm1d(8), nn.Tanh(), nn.Flatten(), nn.Linear(32, 1))
        self.error = MeanSquaredError()

    def forward(self, inputs):
        return self.layers(inputs[:, None])[:, 0].float()

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1].float())

    def validation_step(self, batch, batch_idx):
        self.error(self(batch[0]), batch[1].float())
        self.log("error", self.error)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


class Fused(Convolves):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, fused=True)


class Compiled(Convolves):
    def __init__(self):
        super().__init__()
        self.layers.compile(backend="aot_eager" if simulated.IS_ON else "inductor")


class Contrastive(Convolves):
    def training_step(self, batch, batch_idx):
        everybodys = self.all_gather(self(batch[0]), sync_grads=True)
        return (everybodys - batch[1]).square().mean()


class OnASideStream(Convolves):
    def training_step(self, batch, batch_idx):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            loss = super().training_step(batch, batch_idx)
        torch.cuda.current_stream().wait_stream(side)
        return loss


def workers():
    return DataLoader(Points(), batch_size=4, shuffle=True, num_workers=1, pin_memory=True)


PROGRAMS = {
    "accumulation and clipping": (1e-5, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
    "16-mixed": (1e-2, lambda: {"precision": "16-mixed"}),
    "bf16-mixed": (1e-2, lambda: {"precision": "bf16-mixed"}),
    "a fused optimizer": (1e-4, lambda: {"make_model": Fused}),
    "a fused optimizer under 16-mixed": (1e-2, lambda: {"make_model": Fused, "precision": "16-mixed"}),
    "torch.compile": (1e-5, lambda: {"make_model": Compiled}),
    "SyncBatchNorm": (1e-5, lambda: {"sync_batchnorm": True}),
    "all_gather with gradients": (1e-5, lambda: {"make_model": Contrastive}),
    "a side stream": (1e-5, lambda: {"make_model": OnASideStream}),
    "workers and pinned memory": (1e-5, lambda: {"train": workers()}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_follows_ddp_and_keeps_its_bits(tmp_path, name):
    tolerance, program = PROGRAMS[name]

    def run(folder, **options):
        return fit(tmp_path / folder, "nccl", **{"make_model": Convolves, "replicas": 2} | program() | options)

    healthy, oracle, faulty = run("healthy"), run("ddp", strategy=ddp), run("faulty", callbacks=kills())
    assert not healthy.events("lost")
    assert_same_weights(healthy, oracle, tolerance)
    assert healthy.metrics == pytest.approx(oracle.metrics, abs=0.01 + tolerance)
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, healthy)
    assert faulty.events("verdict")[0]["exact"]


def test_the_best_checkpoint_is_tested_and_predicts(tmp_path):
    best = ModelCheckpoint(monitor="error")
    run = fit(tmp_path, "nccl", Convolves, replicas=2, callbacks=[best], enable_checkpointing=True)
    held_out = Points(24, seed=1)
    with sharing_allowed():
        (scores,) = run.trainer.test(run.model, DataLoader(held_out, batch_size=4), ckpt_path="best", verbose=False)
        predictions = run.trainer.predict(run.model, DataLoader(held_out, batch_size=4), return_predictions=True)
    assert scores["error"] == pytest.approx(float(best.best_model_score))
    expected = run.model.eval()(held_out.inputs).detach()
    torch.testing.assert_close(torch.cat(predictions).sort().values, expected.sort().values, rtol=0, atol=1e-2)


def test_guarded_ddp_is_ddp_without_the_initial_sync(tmp_path):
    guarded = functools.partial(GuardedDDPStrategy, start_method="fork")
    run = fit(tmp_path / "guarded", "nccl", Convolves, strategy=guarded)
    assert_same_weights(run, fit(tmp_path / "ddp", "nccl", Convolves, strategy=ddp), 1e-6)
    assert [event["bytes"] for event in read_events(run.root, "init_sync")] == [0]
