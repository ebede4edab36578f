import io

import pytest
import torch

from lightning_ft.transport import digests
from lightning_ft.transport.memory import HostCopier

WORDS = 5 * 2048 + 3


def swap(values, first, second):
    values[[first, second]] = values[[second, first]]


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values.neg_(),
        lambda values: values.view(torch.int32)[4000:4001].bitwise_xor_(1),
        lambda values: values[-1:].add_(1),
        lambda values: swap(values, 1, 2),
        lambda values: swap(values, 1, 2049),
    ],
    ids=["all signs", "one bit", "the tail", "within a row", "within a column"],
)
def test_the_fold_for_devices_is_small_and_shows_a_change(change):
    values = torch.rand(WORDS, generator=torch.Generator().manual_seed(0))
    before = digests.fold(values.view(torch.uint8))
    misaligned = torch.cat([torch.zeros(1, dtype=torch.uint8), values.view(torch.uint8)])[1:]
    assert torch.equal(digests.fold(misaligned), before) and len(before) < values.nbytes / 2
    change(values)
    assert not torch.equal(digests.fold(values.view(torch.uint8)), before)


def test_a_copy_keeps_ties_and_strides_and_can_be_saved():
    large = torch.randn(1024, 1024)
    state = {"a": large, "tied": [large.detach(), (large.T[3:],)], "empty": torch.ones(0), "int": torch.tensor(3)}
    state["parameter"] = torch.nn.Parameter(torch.ones(2))
    duplicate = HostCopier().copy(state)
    torch.testing.assert_close(duplicate, state, rtol=0, atol=0, check_stride=True)
    assert duplicate["a"].data_ptr() == duplicate["tied"][0].data_ptr() != large.data_ptr()
    torch.save(duplicate, file := io.BytesIO())
    assert len(file.getvalue()) < 1.1 * large.nbytes
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), state, rtol=0, atol=0)


def test_a_copys_memory_is_used_again_only_once_it_is_let_go():
    copier, weights = HostCopier(), torch.zeros(100)
    first = copier.copy([weights])
    second = copier.copy([weights.add_(1)])
    assert not first[0].any()
    address = second.pop().data_ptr()
    decoy = torch.zeros(100)
    assert copier.copy([weights])[0].data_ptr() == address != decoy.data_ptr()
