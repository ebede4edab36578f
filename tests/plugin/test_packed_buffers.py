import pytest
import torch

from lightning_ft.codec import Codec
from lightning_ft.plugin.training.buffers import FromGpu
from lightning_ft.plugin.training.packed_buffers import pack, unpack


@pytest.mark.parametrize("key", [None, b"k" * 32])
def test_buffers_arrive_as_they_were_in_few_tensors(key):
    changes = {f"mean {number}": torch.rand(number) for number in range(20)}
    changes |= {"count": torch.tensor(3), "turned": torch.rand(2, 3).T, "half": torch.rand(2).half()}
    changes |= {"gone": None, "mask": torch.rand(4) > 0.5, "large": torch.rand(1 << 15)}
    changes |= {"on a GPU": FromGpu(torch.rand(2, 2)), "large on a GPU": FromGpu(torch.rand(1 << 15))}

    packed, codec = pack(changes), Codec(key)
    arrived = unpack(codec.loads(codec.dumps(packed)))

    assert len(packed) == 8
    assert {name: type(value) for name, value in arrived.items()} == {n: type(value) for n, value in changes.items()}
    torch.testing.assert_close(arrived, changes, rtol=0, atol=0)
