"""Without a fault, the result is that of Lightning's own strategy on the same batches."""

import functools

import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from tests.sharding.programs import BOTH, FSDP, TENSOR, Sharded, fit, loaders, sharded_trainer, state_in, under_stock


class SequenceSplit(Sharded):
    """The norm's gradients are partial sums over the tensor-parallel siblings."""

    def __init__(self):
        super().__init__(dropout=0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))

    def configure_model(self):
        plan = {
            "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "1": SequenceParallel(),
            "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        self.layers[0] = nn.Linear(6, 4)
        parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)

    def loss_of(self, batch):
        return nn.functional.cross_entropy(self.layers(torch.stack([batch[0], -batch[0]], 1))[:, 0], batch[1])


def stock_result(root, sizes, make_model, **options):
    def program(strategy):
        seed_everything(0, verbose=False)
        model, trainer = make_model(), sharded_trainer(root, sizes, 1, strategy=strategy, **options)
        trainer.fit(model, *loaders())
        trainer.save_checkpoint(root / "result.ckpt")
        return {name: float(value) for name, value in trainer.callback_metrics.items()}

    metrics = under_stock(root, sizes, program)
    return state_in(root / "result.ckpt"), metrics


@pytest.mark.parametrize(
    ("sizes", "replicas", "built", "clipping"),
    [(FSDP, 2, "early", 0.3), (FSDP, 1, "meta", 0.3), (BOTH, 2, "late", None), (TENSOR, 1, "early", None)],
    ids=["2 x 2 FSDP", "meta device", "2 x (2 x 2)", "tensor parallel"],
)
def test_weights_moments_and_metrics(tmp_path, sizes, replicas, built, clipping):
    """Lightning has one replica as wide as all of ours, and cannot clip gradients of several meshes."""
    make_model = functools.partial(Sharded, built=built, dropout=0)
    run = fit(tmp_path / "ours", sizes, replicas, make_model, gradient_clip_val=clipping)
    state, metrics = stock_result(
        tmp_path / "stock", (sizes[0] * replicas, sizes[1]), make_model, gradient_clip_val=clipping
    )
    torch.testing.assert_close(run.state, state, rtol=1e-4, atol=1e-5)
    assert run.metrics == pytest.approx(metrics, rel=1e-4)


def test_two_tensor_parallel_replicas_clip_and_train_as_two_fsdp_workers(tmp_path):
    make_model = functools.partial(Sharded, dropout=0)
    run = fit(tmp_path / "ours", TENSOR, 2, make_model)
    state, metrics = stock_result(tmp_path / "stock", FSDP, make_model)
    torch.testing.assert_close(run.state, state, rtol=1e-4, atol=1e-5)
    assert run.metrics == pytest.approx(metrics, rel=1e-4)


def test_sequence_parallelism(tmp_path):
    run = fit(tmp_path / "ours", TENSOR, 1, SequenceSplit, gradient_clip_val=None)
    state, _ = stock_result(tmp_path / "stock", TENSOR, SequenceSplit, gradient_clip_val=None)
    torch.testing.assert_close(run.state, state, rtol=1e-4, atol=1e-5)


def test_each_strategy_reads_the_others_checkpoint(tmp_path, reference):
    ours, theirs = reference.root / "result.ckpt", tmp_path / "theirs.ckpt"
    expected = reference.state

    def program(strategy):
        trainer = sharded_trainer(tmp_path, FSDP, 1, strategy=strategy)
        trainer.fit(Sharded(), *loaders(), ckpt_path=ours)
        trainer.save_checkpoint(theirs)

    under_stock(tmp_path, FSDP, program)
    torch.testing.assert_close(state_in(theirs), expected, rtol=0, atol=0)
    torch.testing.assert_close(fit(tmp_path, TENSOR, ckpt_path=theirs).state, expected, rtol=0, atol=0)
