"""What is each worker's own, or known by name, comes back to the right place on any layout."""

import functools
import os
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import Callback
from packaging.version import Version
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_ft import Fault, FaultInjector, Snapshot, SnapshotError, latest_snapshot
from tests.sharding.programs import BOTH, FSDP, TENSOR, Sharded, fit, loaders, lost, sharded_trainer, state_in


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class OwnCopies(Sharded):
    """Tensor-parallel siblings train `scale` apart, and build the buffer `place` differently."""

    def __init__(self, *, reverse=False):
        super().__init__(dropout=0.0)
        self.reverse = reverse
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def configure_model(self):
        axis, block = self.device_mesh["tensor_parallel"], self.layers.blocks[0]
        block.scale = nn.Parameter(torch.ones(1))
        block.down.register_forward_pre_hook(lambda _, inputs: inputs[0] * block.scale)
        self.register_buffer("place", torch.tensor(axis.get_local_rank() + axis.size()), persistent=False)
        super().configure_model()

    def on_train_batch_end(self, *_):
        self.steps += 1

    def configure_optimizers(self):
        return torch.optim.AdamW(list(self.parameters())[:: -1 if self.reverse else 1], lr=0.02)

    def teardown(self, stage):
        own = whole(self.layers.blocks[0].scale).item(), self.place.item(), self.steps.item()
        torch.save(own, Path(self.trainer.default_root_dir, f"{self.global_rank}.pt"))


class Average(Callback):
    """With `by_name=False` it saves a list."""

    def __init__(self, *, by_name=True):
        self.by_name, self.weights = by_name, None

    def on_train_batch_end(self, trainer, module, *_):
        self.weights = self.weights or [parameter.detach().clone() for parameter in module.parameters()]
        self.names = [name for name, _ in module.named_parameters()]
        for average, parameter in zip(self.weights, module.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)

    def state_dict(self):
        return {"all": dict(zip(self.names, self.weights, strict=True)) if self.by_name else self.weights}

    def load_state_dict(self, state):
        self.weights = list(state["all"].values()) if self.by_name else state["all"]


def train(root, sizes, make_model=OwnCopies, *, replicas=1, max_steps=2, **options):
    return fit(root, sizes, replicas, make_model, max_steps=max_steps, data=lambda: loaders()[:1], **options)


def owned(root, workers):
    return [torch.load(root / f"{slot}.pt") for slot in range(workers)]


def test_each_workers_own_copies_on_the_same_layout_and_others(tmp_path, capfd):
    run = train(tmp_path, BOTH, callbacks=[Snapshot(tmp_path / "snapshots", every_n_steps=2)])
    first, second, *_ = trained = owned(tmp_path, 4)
    assert first[0] != second[0]
    assert first[2] > 0
    run.trainer.test(run.model, loaders()[1], verbose=False)
    assert owned(tmp_path, 4) == trained

    train(tmp_path, TENSOR, ckpt_path=latest_snapshot(tmp_path / "snapshots"))
    assert owned(tmp_path, 2) == [first, second]
    assert "siblings have their own copies of layers.blocks.0.scale" in capfd.readouterr().err

    sharded_trainer(tmp_path, FSDP, 1).test(run.model, loaders()[1], verbose=False)
    assert owned(tmp_path, 2) == [(first[0], 1, first[2])] * 2
    lines = capfd.readouterr().err
    assert "as this run has built them: place\n" in lines
    assert "only the first's copy is used: layers.blocks.0.scale" in lines


def test_an_average_follows_its_weights_and_moments_their_names_to_another_layout(tmp_path):
    train(tmp_path, FSDP, callbacks=[Average(), Snapshot(tmp_path / "snapshots", every_n_steps=2)])
    start = latest_snapshot(tmp_path / "snapshots")
    reverse = functools.partial(OwnCopies, reverse=True)
    run = train(tmp_path / "same", FSDP, reverse, ckpt_path=start)
    torch.testing.assert_close(run.state, state_in(Path(start)), rtol=0, atol=0)
    train(tmp_path, TENSOR, ckpt_path=start, max_steps=3, callbacks=[Average()])
    assert [own[1:] for own in owned(tmp_path, 2)] == [(2, 6), (3, 6)]


def test_what_cannot_be_matched_is_refused(tmp_path):
    class Without(Sharded):
        def __init__(self, name):
            super().__init__(width=12)
            self.left_out = name

        def configure_optimizers(self):
            return torch.optim.AdamW(p for name, p in self.layers.named_parameters() if name != self.left_out)

    callbacks = [Average(by_name=False), Snapshot(tmp_path / "snapshots", every_n_steps=1)]
    train(tmp_path, FSDP, lambda: Without("head.bias"), callbacks=callbacks, max_steps=1)
    resume = functools.partial(train, tmp_path, TENSOR, ckpt_path=latest_snapshot(tmp_path / "snapshots"))
    with pytest.raises(SnapshotError, match=r"callbacks/Average/all/\d+ could belong to several weights"):
        resume(lambda: Without("head.bias"), callbacks=[Average(by_name=False)])
    with pytest.raises(SnapshotError, match=r"there: layers\.first\.bias\. Only in this program: layers\.head\.bias"):
        resume(lambda: Without("first.bias"))


def test_one_file_is_mapped_and_let_go_and_a_replacement_may_have_another_order(tmp_path):
    file = tmp_path / "one.ckpt"

    def is_mapped():
        return str(file) in Path("/proc/self/maps").read_text()

    class Watching(OwnCopies):
        def on_load_checkpoint(self, checkpoint):
            assert is_mapped() == bool(self.trainer.ckpt_path)

        def configure_optimizers(self):
            self.reverse = not self.trainer.ckpt_path  # A replacement has none.
            return super().configure_optimizers()

        def on_train_end(self):
            assert not is_mapped()
            moments = [self.trainer.optimizers[0].state[each]["exp_avg"] for each in self.parameters()]
            torch.save(list(map(whole, moments)), tmp_path / f"moments {self.global_rank}.pt")

    run = train(tmp_path, TENSOR, max_steps=1, strategy={"save_distributed_checkpoint": False})
    run.trainer.save_checkpoint(file)
    options = {"max_steps": 3, "gradient_clip_val": None, "callbacks": [FaultInjector([Fault(3, step=2)])]}
    assert lost(train(tmp_path, TENSOR, Watching, replicas=2, ckpt_path=file, **options)) == [3]
    torch.testing.assert_close(*(torch.load(tmp_path / f"moments {slot}.pt") for slot in (1, 3)), rtol=0, atol=0)

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    if Version(lightning.__version__) >= Version("2.6"):  # Before that, Lightning unpickles without restriction.
        torch.save(torch.load(file) | {"trap": Trap()}, file)
        with pytest.raises(SnapshotError, match="could run code"):
            train(tmp_path, TENSOR, ckpt_path=file)
        assert not (tmp_path / "sprung").exists()
