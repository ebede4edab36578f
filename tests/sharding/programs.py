"""A small but awkward sharded model, and ways to run it and to read what it has become."""

import itertools
import os
import signal
from dataclasses import dataclass
from functools import cached_property

import torch
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_ft import FaultTolerantModelParallelStrategy
from lightning_ft.lifetime import die_with_parent
from lightning_ft.plugin.collectives.routing import Routing
from tests.harness import Points, Run, make_trainer
from tests.ports import reserve_port
from tests.programs import run_in_forks

FSDP, TENSOR, BOTH = (2, 1), (1, 2), (2, 2)


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(width, 12), nn.Linear(12, width), nn.Dropout(dropout)

    def forward(self, inputs):
        return inputs + self.drop(self.down(torch.relu(self.up(inputs))))


class Layers(nn.Module):
    """An odd width makes shards uneven. The head is in the outermost group, which is gathered first and summed last."""

    def __init__(self, width=7, dropout=0.2):
        super().__init__()
        self.first, self.head = nn.Linear(6, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(2))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden).float()


class Sharded(LightningModule):
    """`built`: "early" in `__init__`, "meta" there on the meta device, or "late" in `configure_model`."""

    def __init__(self, *, built="early", recompute=False, low_precision=False, **shape):
        super().__init__()
        self.recompute, self.low_precision, self.shape, self.is_configured = recompute, low_precision, shape, False
        with torch.device("meta" if built == "meta" else "cpu"):
            self.layers = None if built == "late" else Layers(**shape)

    def configure_model(self):
        if self.is_configured:
            return
        self.is_configured, self.layers, mesh = True, self.layers or Layers(**self.shape), self.device_mesh
        if mesh is None:
            return
        blocks = self.layers.blocks
        for index, block in enumerate(blocks):
            if mesh["tensor_parallel"].size() > 1:
                parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            blocks[index] = checkpoint_wrapper(block) if self.recompute else block
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if self.low_precision else MixedPrecisionPolicy()
        for part in (*blocks, self.layers) if mesh["data_parallel"].size() > 1 else ():
            fully_shard(part, mesh=mesh["data_parallel"], mp_policy=policy)

    def loss_of(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss_of(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss_of(batch), sync_dist=True, batch_size=len(batch[0]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss_of(batch), sync_dist=True, batch_size=len(batch[0]))

    def predict_step(self, batch, batch_idx):
        return self.layers(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02, foreach=False)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 4))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


@dataclass
class ShardedRun(Run):
    @cached_property
    def state(self):
        """Read by Lightning's own code, from what the caller saves."""
        self.trainer.save_checkpoint(self.root / "result.ckpt")
        return state_in(self.root / "result.ckpt")


def state_in(folder):
    checkpoint = _load_distributed_checkpoint(folder)
    optimizer = checkpoint["optimizer_0"]
    rates = [group["lr"] for group in optimizer["param_groups"]]
    return {
        "model": checkpoint["state_dict"],
        "moments": optimizer["state"],
        "rates": rates,
        "step": checkpoint["global_step"],
    }


def loaders():
    """Four data shards take three steps an epoch, the last of one short batch. The validation has to be padded."""
    return DataLoader(Points(70), batch_size=4, shuffle=True), DataLoader(Points(22, seed=1), batch_size=4)


def sharded_trainer(root, sizes=FSDP, replicas=2, *, strategy=None, **options):
    """`strategy`: further arguments of ours, or else another strategy."""
    if strategy is None or isinstance(strategy, dict):
        strategy = FaultTolerantModelParallelStrategy(*sizes, **(strategy or {}))
    options = {"devices": replicas * sizes[0] * sizes[1], "gradient_clip_val": 0.3} | options
    return make_trainer(root, strategy=strategy, **options)


def fit(root, sizes=FSDP, replicas=2, make_model=Sharded, *, ckpt_path=None, data=loaders, **options):
    seed_everything(0, verbose=False)
    model, trainer = make_model(), sharded_trainer(root, sizes, replicas, **options)
    trainer.fit(model, *data(), ckpt_path=ckpt_path)
    return ShardedRun(trainer, model, root)


def assert_same_bits(run, reference):
    torch.testing.assert_close(run.state, reference.state, rtol=0, atol=0)
    assert run.metrics == reference.metrics
    assert [event["cause"] for event in run.events("verdict")][-1] is None


def under_stock(root, sizes, program):
    """Calls `program(strategy)` in each of the processes of Lightning's own strategy. Returns what rank 0's returns."""
    port, count = reserve_port(), sizes[0] * sizes[1]
    root.mkdir(exist_ok=True)

    def rank(number):
        die_with_parent()
        os.environ.update(LOCAL_RANK=str(number), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        result = program(ModelParallelStrategy(*sizes))
        torch.save(result, root / f"{number}.pt")
        torch.distributed.barrier()
        os._exit(0)

    assert run_in_forks(rank, [(number,) for number in range(count)]) == [0] * count
    return torch.load(root / "0.pt")


class KillInCollective(Callback):
    """Kills workers as they enter a collective among siblings, counted from the start of a step."""

    due = None

    def __init__(self, root, monkeypatch, plan):
        """`plan`: by step, the slots and the number."""
        self._plan, self._root = plan, root
        root.mkdir(exist_ok=True)
        stock = Routing._among_siblings

        def counting(*args):
            if KillInCollective.due and next(KillInCollective.due[0]) == 0:
                KillInCollective.due[1].touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return stock(*args)

        monkeypatch.setattr(Routing, "_among_siblings", counting)

    def on_train_batch_start(self, trainer, module, batch, index):
        slots, number = self._plan.get(trainer.global_step, ((), 0))
        marker = self._root / f"struck {trainer.global_rank} at {trainer.global_step}"
        if index % trainer.accumulate_grad_batches == 0:
            is_due = trainer.global_rank in slots and not marker.exists()
            KillInCollective.due = (itertools.count(-number), marker) if is_due else None


def lost(run):
    """The slots of the workers that were killed."""
    return sorted(event["replica"] for event in run.events("lost") if "SIGKILL" in event["cause"])
