"""A joiner's load costs the same for each tensor, however many there are."""

import pytest
import torch
from torch import nn

from lightning_ft import Fault, FaultInjector
from lightning_ft.plugin.state import checkpointer
from lightning_ft.plugin.state.linear_loads import copy_into, groups_by_parameter
from tests.harness import AwaitReplacements, Net, assert_bit_equal, fit

LAYERS = 60


class Many(Net):
    """Each of its many layers has buffers, and a group of its own."""

    def __init__(self):
        super().__init__()
        self.many = nn.ModuleList(nn.BatchNorm1d(2) for _ in range(LAYERS))

    def training_step(self, batch, batch_idx):
        more = sum(layer(batch[0][:, :2]).square().mean() for layer in self.many)
        return super().training_step(batch, batch_idx) + more

    def configure_optimizers(self):
        return torch.optim.Adam([{"params": part.parameters()} for part in (self.layers, *self.many)])


def test_a_joiner_searches_neither_all_keys_for_each_layer_nor_all_groups_for_each_state(tmp_path, monkeypatch):
    load, searches = checkpointer.load, []

    class Key(str):
        __slots__ = ()

        def startswith(self, prefix):
            searches.append(prefix)
            return super().startswith(prefix)

    class Indices(list):
        def __contains__(self, index):
            searches.append(index)
            return super().__contains__(index)

    def counted(trainer, checkpoint, **options):
        checkpoint["state_dict"] = {Key(name): value for name, value in checkpoint["state_dict"].items()}
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group["params"] = Indices(group["params"])
        load(trainer, checkpoint, **options)
        (tmp_path / "searches").write_text(str(len(searches)))

    monkeypatch.setattr(checkpointer, "load", counted)
    options = {"devices": 2, "max_steps": 4, "val": False}
    run = fit(tmp_path / "faults", Many, callbacks=[FaultInjector([Fault(1, 1)]), AwaitReplacements(2)], **options)
    assert int((tmp_path / "searches").read_text()) < LAYERS
    assert_bit_equal(run, fit(tmp_path / "reference", Many, **options))


class Rescaled(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        super()._load_from_state_dict({name: 2 * value for name, value in state.items()}, prefix, *args)


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_post_hook(lambda *args: None)
    return layer


@pytest.mark.parametrize(
    "make", [lambda: Rescaled(2, 2), hooked, lambda: nn.LazyLinear(2), lambda: nn.Linear(1, 2), nn.Identity]
)
def test_whatever_is_more_than_a_copy_is_left_to_torch(make):
    state = nn.Sequential(nn.Linear(2, 2)).state_dict()
    alike = nn.Sequential(nn.Linear(2, 2))
    assert copy_into(alike, state)
    torch.testing.assert_close(alike.state_dict(), state, rtol=0, atol=0)
    assert not copy_into(nn.Sequential(make()), state)


def test_each_state_is_still_cast_as_its_own_group_asks():
    groups = [{"params": [nn.Parameter(torch.ones(2))], "fused": fused} for fused in (False, True)]
    optimizer = torch.optim.Adam(groups)
    saved = optimizer.state_dict() | {"state": {index: {"step": torch.tensor(1.0).double()} for index in (0, 1)}}
    with groups_by_parameter():
        optimizer.load_state_dict(saved)
    assert [state["step"].dtype for state in optimizer.state.values()] == [torch.float64, torch.float32]
