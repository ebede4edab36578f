"""A sum beside the backward pass uses large gradients where they lie on the device."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector
from lightning_ft.transport import buckets
from tests.faults.test_overlap import Deep
from tests.gpu.runs import fit, needs_a_gpu
from tests.gpu.test_memory import ours
from tests.harness import Points, assert_bit_equal

pytestmark = needs_a_gpu


class Twins(Deep):
    """Autograd gives both twins' gradients the same memory."""

    def __init__(self):
        super().__init__()
        self.twins = nn.ParameterList(torch.randn(16 * 16) / 4 for _ in range(2))

    def body(self, stream, batch):
        stream = super().body(stream, batch)
        # Shard 0 does without them, so they are summed after a lost shard's have been added to its neighbour's.
        return stream @ (self.twins[0].view(16, 16) + self.twins[1].view(16, 16)) if int(batch[2][0]) % 4 else stream

    def validation_step(self, batch, batch_idx):
        pass


def test_gradients_that_share_memory_are_added_to_a_lost_shards_once(tmp_path, monkeypatch):
    monkeypatch.setitem(buckets.FULL_BYTES, "cuda", 1 << 10)
    options = {"replicas": 4, "max_epochs": 1, "accumulate_grad_batches": 1, "strategy": ours(max_respawns=0)}
    options["train"] = DataLoader(Points(48), batch_size=4)
    short = fit(tmp_path / "short", "nccl", Twins, callbacks=[FaultInjector([Fault(2, 0)])], **options)
    assert_bit_equal(short, fit(tmp_path / "healthy", "nccl", Twins, **options))
