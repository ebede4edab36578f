import numpy as np
import pytest
import torch
from torch import nn

from lightning_ft.transport.buckets import Buckets

LARGE = (64, 64, 8, 8)


def buckets_for(*parameters, shards=2):
    return Buckets({str(n): p for n, p in enumerate(parameters)}, shards, torch.device("cpu"), pack_all=False)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_large_gradient_is_not_copied_and_all_come_back_as_they_were(memory_format):
    large, small, unused = (nn.Parameter(torch.randn(shape)) for shape in (LARGE, (5, 3), LARGE))
    large.data = large.data.to(memory_format=memory_format)
    (large.square().sum() + small.square().sum()).backward()
    address, buckets = large.grad.data_ptr(), buckets_for(large, small, unused)

    flats, used = buckets.take()
    assert (flats[0].data_ptr(), large.grad, small.grad, flats[2].any()) == (address, None, None, False)

    buckets.install(flats, used)
    assert torch.equal(large.grad, 2 * large) and torch.equal(small.grad, 2 * small) and unused.grad is None
    assert large.grad.stride() == large.stride()


@pytest.mark.parametrize("holder", ["the tensor", "a view", "numpy's view", "numpy's memory"])
def test_a_gradient_that_the_user_can_still_change_is_copied(holder):
    parameter = nn.Parameter(torch.zeros(LARGE))
    if holder == "numpy's memory":
        kept = np.ones(LARGE, dtype=np.float32)
        parameter.grad = torch.from_numpy(kept)
    else:
        parameter.sum().backward()
        kept = {"the tensor": lambda g: g, "a view": lambda g: g[0], "numpy's view": lambda g: g.numpy()}[holder](
            parameter.grad
        )
    flats, _ = buckets_for(parameter).take()
    kept[...] = 7
    assert flats[0].eq(1).all()


def test_half_precision_gradients_whose_sum_would_overflow_have_a_mean():
    parameter = nn.Parameter(torch.zeros(3, dtype=torch.float16))
    parameter.grad = torch.full_like(parameter, 60_000)
    buckets = buckets_for(parameter)
    (flat,), _ = buckets.take()
    assert ((flat + flat) * buckets.factors(2)[0])[:3].tolist() == [60_000] * 3
