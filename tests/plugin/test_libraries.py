"""Other people's libraries, unmodified: they train as under ddp, and keep their bits through kills and a resume."""

import litdata
import pytest
import torch
import torch.distributed as dist
import webdataset
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from schedulefree import AdamWScheduleFree
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ft import Fault, FaultInjector, Snapshot
from tests.data import loaders
from tests.harness import Points, assert_bit_equal
from tests.libraries import lightly_losses
from tests.plugin.oracles import Plain, assert_both_replaced, built_in_a_hook, kills, like_ddp, run, verdict

DATA = Points(loaders.SAMPLES)


def assert_like_ddp_and_exact(root, program, steps):
    healthy = like_ddp(root, program)
    assert healthy.trainer.global_step == steps
    snapshots = Snapshot(root / "snapshots", every_n_steps=2, keep=9)
    faulty = run(root / "faulty", program, snapshots, FaultInjector([Fault(1, 1), Fault(0, 5)]))
    assert_both_replaced(faulty)
    resumed = run(root / "resumed", program, ckpt_path=next(root.glob("snapshots/step-00000004*")))
    for ours in (faulty, resumed):
        assert_bit_equal(ours, healthy)
        assert verdict(ours) is None


class SelfSupervised(Plain):
    """SimCLR gathers with gradients, Barlow Twins and DINO reduce, and MoCo's memory bank is a buffer."""

    def __init__(self):
        super().__init__()
        losses = lightly_losses()
        self.simclr = losses.NTXentLoss(gather_distributed=True)
        self.moco = losses.NTXentLoss(memory_bank_size=(24, 2))
        self.barlow = losses.BarlowTwinsLoss(gather_distributed=True)
        self.dino = losses.DINOLoss(output_dim=2, warmup_teacher_temp_epochs=0)
        self.double()

    def training_step(self, batch, batch_idx):
        first, second = self(batch[0]), self(batch[0].roll(1, 1))
        distilled = self.dino([first.detach(), second.detach()], [first, second])
        return self.simclr(first, second) + self.moco(first, second) + self.barlow(first, second) + distilled


def test_lightlys_losses(tmp_path):
    assert_like_ddp_and_exact(tmp_path, lambda: {"make_model": SelfSupervised, "max_epochs": 2}, steps=8)


class Indexed(Plain):
    def training_step(self, batch, batch_idx):
        indices = batch["x"] if isinstance(batch, dict) else batch
        return super().training_step((DATA.inputs[indices].double(), DATA.targets[indices]), batch_idx)


def hugging_face(folder):
    stream = Dataset.from_dict({"x": list(range(loaders.SAMPLES))}).to_iterable_dataset(num_shards=loaders.SHARDS)
    own = split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size()).shuffle(seed=1, buffer_size=6)
    return StatefulDataLoader(own, batch_size=4)


STREAMS = {
    "litdata": lambda folder: litdata.StreamingDataLoader(loaders.lit(folder), batch_size=4),
    "webdataset": lambda folder: webdataset.WebLoader(loaders.web(folder), batch_size=4, num_workers=1),
    "Hugging Face": hugging_face,
}


@pytest.mark.parametrize("library", STREAMS)
def test_a_streaming_library(tmp_path, library):
    loaders.write(tmp_path)
    program = built_in_a_hook(lambda trainer: STREAMS[library](tmp_path), make_model=Indexed)
    assert_like_ddp_and_exact(tmp_path, program, steps=9)


def test_a_hook_that_changes_the_weights_for_a_checkpoint_leaves_no_trace(tmp_path):
    class ScheduleFree(Plain):
        def configure_optimizers(self):
            return AdamWScheduleFree(self.parameters(), lr=0.1)

        def on_save_checkpoint(self, checkpoint):
            self.trainer.optimizers[0].eval()

        def on_train_batch_start(self, *args):
            self.trainer.optimizers[0].train()

    def program():
        return {"make_model": ScheduleFree}

    faulty = run(tmp_path / "faulty", program, Snapshot(tmp_path / "snapshots", every_n_steps=5), *kills())
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, run(tmp_path / "healthy", program))
    assert torch.isfinite(faulty.model.head.weight).all()
