"""Sharded replicas on GPUs: their bits, their memory, and what passes through the host."""

import functools
import itertools
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from lightning.pytorch import Callback, LightningModule, seed_everything
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_ft import FaultTolerantModelParallelStrategy, Snapshot
from lightning_ft.transport import buckets
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.exchanges import AllToAll
from tests.gpu import simulated
from tests.gpu.runs import make_trainer, needs_a_gpu, needs_simulated_gpus, sharing_allowed
from tests.gpu.simulated import nccl, philox
from tests.gpu.simulated.library import gpu
from tests.gpu.test_simulation import status_of_a_fork
from tests.harness import KillIn, Once, Points
from tests.sharding.programs import FSDP, TENSOR, ShardedRun, assert_same_bits
from tests.transport.collective_cases import after

pytestmark = needs_a_gpu
WIDTH, DEPTH = 256, 6
LAYER = 4 * WIDTH * WIDTH
SHARE = 4 * DEPTH * LAYER // 2
"""In bytes: a worker's weights, gradients and two moments."""


class Stack(LightningModule):
    def __init__(self, device):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(DEPTH)))

    def configure_model(self):
        mesh = self.device_mesh
        if mesh["tensor_parallel"].size() > 1:
            plan = {str(index): RowwiseParallel() if index % 2 else ColwiseParallel() for index in range(DEPTH)}
            parallelize_module(self.layers, mesh["tensor_parallel"], plan)
        else:
            for part in (*self.layers, self.layers):
                fully_shard(part, mesh=mesh["data_parallel"])

    def loss_of(self, batch):
        inputs = nn.functional.dropout(nn.functional.pad(batch[0], (0, WIDTH - 6), value=1), 0.1, self.training)
        return nn.functional.mse_loss(self.layers(inputs)[:, 0], batch[1].float())

    def training_step(self, batch, batch_idx):
        return self.loss_of(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss_of(batch), sync_dist=True, batch_size=len(batch[0]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, foreach=False)


class Gauge(Callback):
    """Notes each worker's device memory, and what it has copied to the host."""

    slot = None
    """Of this process. Asking for the rank in a step would be noticed."""

    def __init__(self, root):
        self.root = root

    def setup(self, trainer, *_, **__):
        Gauge.slot = trainer.global_rank

    def on_fit_start(self, trainer, module):
        self.write(set_up=0 if trainer.ckpt_path else torch.cuda.max_memory_allocated())

    def note(self, trainer, module, *_):
        self.write(held=torch.cuda.memory_allocated(), peak=torch.cuda.max_memory_allocated())

    on_before_optimizer_step = on_train_batch_end = on_train_end = note

    def on_train_batch_start(self, trainer, module, *_):
        self.note(trainer, module)
        if simulated.IS_ON and trainer.global_step == 4:  # which is not watched, and neither begins nor ends an epoch
            gpu(module.device).downloaded_bytes = 0
        elif simulated.IS_ON and trainer.global_step == 5:
            self.write(downloaded=gpu(module.device).downloaded_bytes)

    def write(self, **figures):
        with (self.root / f"gauge-{os.getpid()}").open("a") as file:
            print(json.dumps(figures), file=file)


def most(run, figure):
    notes = [json.loads(line) for file in run.root.glob("gauge-*") for line in file.read_text().splitlines()]
    return max(note[figure] for note in notes if figure in note)


def assert_within_its_share(run):
    """Torch's FSDP2 has up to four whole layers in a backward pass, and a collective's inbox and result come on top."""
    if simulated.IS_ON:  # A real GPU also holds the workspaces of cuBLAS.
        assert most(run, "set_up") <= SHARE / 4 + 2 * LAYER
        assert most(run, "held") <= 1.1 * SHARE and most(run, "peak") <= SHARE + 6 * LAYER


def held_out():
    return DataLoader(Points(20, seed=1), batch_size=5)


def fit(root, *callbacks, sizes=FSDP, backend="nccl", built_on="cpu", ckpt_path=None, arguments=None, **options):
    """2 epochs of 3 steps, or of 6 with tensor parallelism. A flat tensor is a layer's, as in a large model."""
    root.mkdir(exist_ok=True)
    seed_everything(0, verbose=False)
    strategy = functools.partial(FaultTolerantModelParallelStrategy, *sizes, **arguments or {})
    options |= {"callbacks": [*callbacks, Gauge(root)], "gradient_clip_val": 0.3, "num_sanity_val_steps": 0}
    model, trainer = Stack(built_on), make_trainer(root, backend, replicas=4, strategy=strategy, **options)
    with sharing_allowed(), philox.offsets(), mock.patch.dict(buckets.FULL_BYTES, cuda=LAYER // 2):
        trainer.fit(model, DataLoader(Points(60), batch_size=5, shuffle=True), held_out(), ckpt_path=ckpt_path)
    return ShardedRun(trainer, model, root)


def kill_in_a_kernel(root, monkeypatch, slot, call):
    """Its sibling's kernel then waits until it is aborted, and leaves garbage."""
    once, calls, swap = Once(root), itertools.count(), DeviceGroup.swap

    def strike(*arguments):
        if Gauge.slot == slot and next(calls) == call:
            once.kill()
        swap(*arguments)

    monkeypatch.setattr(DeviceGroup, "swap", strike)


def killed(run):
    return [event["replica"] for event in run.events("lost") if "SIGKILL" in event["cause"]]


@pytest.fixture(scope="module")
def through_the_host(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("reference"), backend="gloo")


def test_kills_in_a_backward_pass_and_in_validation_change_no_bit(tmp_path, monkeypatch, through_the_host):
    kill_in_a_kernel(tmp_path, monkeypatch, 1, call=4 * DEPTH + 5)
    in_validation = KillIn(tmp_path, 2, step=3, hook="on_validation_batch_end")
    run = fit(tmp_path, in_validation, Snapshot(tmp_path / "snapshots", every_n_steps=4))
    assert killed(run) == [event["replica"] for event in run.events("healed")] == [1, 2]
    assert_same_bits(run, through_the_host)
    assert_within_its_share(run)
    with sharing_allowed():
        assert run.trainer.test(run.model, held_out(), verbose=False) == [through_the_host.metrics]
    resumed = fit(tmp_path / "resumed", ckpt_path=min((tmp_path / "snapshots").glob("step-*4-gen-*")))
    assert_same_bits(resumed, through_the_host)
    assert_within_its_share(resumed)


def test_the_intact_replica_takes_over(tmp_path, monkeypatch, through_the_host):
    kill_in_a_kernel(tmp_path, monkeypatch, 0, call=3 * DEPTH + 2)
    run = fit(tmp_path, arguments={"max_respawns": 0, "batch_policy": "fixed"})
    assert killed(run) == [0] and not run.events("healed")
    assert_same_bits(run, through_the_host)
    assert_within_its_share(run)


def test_tensor_parallelism_from_the_meta_device(tmp_path, monkeypatch):
    reference = fit(tmp_path / "reference", sizes=TENSOR, backend="gloo", built_on="meta", max_steps=3)
    kill_in_a_kernel(tmp_path, monkeypatch, 3, call=8)
    run = fit(tmp_path, sizes=TENSOR, built_on="meta", max_steps=3)
    assert killed(run) == [3]
    assert_same_bits(run, reference)


@needs_simulated_gpus
def test_no_weight_or_gradient_of_a_healthy_step_passes_through_the_host(tmp_path, through_the_host):
    run = fit(tmp_path)
    assert_within_its_share(run)
    assert most(run, "downloaded") < 64 and most(through_the_host, "downloaded") > DEPTH * LAYER


@needs_simulated_gpus
def test_the_worker_whose_link_fails_in_each_backward_pass_is_dropped(tmp_path, monkeypatch, through_the_host):
    class BreakLink(Callback):
        def on_before_backward(self, *_):
            nccl.links[1] = "large"

        def on_train_batch_start(self, *_):
            nccl.links.clear()

    def connect(*arguments, stock=DeviceGroup.connect, **options):
        nccl.links.clear()
        stock(*arguments, **options)

    monkeypatch.setattr(DeviceGroup, "connect", connect)
    run = fit(tmp_path, BreakLink(), arguments={"max_respawns": 0, "batch_policy": "fixed"})
    assert run.events("lost")[0]["replica"] == 1 and "NCCL fails on cuda:1" in run.events("lost")[0]["cause"]
    assert_same_bits(run, through_the_host)


def collectives(group, device, count):
    """Of numbers whose sums depend on the order."""
    rank, size = group.rank(), group.size()
    source, generator = dist.get_global_rank(group, 1), torch.Generator().manual_seed(rank)

    def drawn(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(device, dtype)

    sent, expected = [rank * each for each in range(size)], [each * rank for each in range(size)]
    return [
        after(dist.all_reduce, drawn(count), dist.ReduceOp.AVG, group),
        after(dist.all_reduce, drawn(2, count, dtype=torch.bfloat16).t(), group=group),
        after(dist.reduce_scatter_tensor, drawn(count), drawn(size * count), dist.ReduceOp.AVG, group),
        after(dist.all_gather_into_tensor, drawn(size * count), drawn(count), group),
        after(dist.broadcast, drawn(count), source, group),
        after(dist.scatter, drawn(count), list(drawn(size, count)) if rank == 1 else None, source, group),
        after(dist.all_to_all_single, drawn(sum(expected), count), drawn(sum(sent), count), expected, sent, group),
        *functional.all_gather_into_tensor_coalesced([drawn(count), drawn(3)], group),
        *functional.reduce_scatter_tensor_coalesced([drawn(size * count), drawn(size)], "sum", [0, 0], group),
    ]


def test_a_joiner_makes_a_small_collective_alone():
    def alone():
        parts = list(torch.ones(2, 3, device="cuda"))
        assert [each.tolist() for each in AllToAll(0, (0, 1), parts, [3, 3]).alone()] == [[1.0] * 3] * 2

    assert status_of_a_fork(alone) == 0


def test_collectives_among_siblings_have_the_bits_of_the_hosts(tmp_path):
    class Compare(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if (group := dist.new_group([0, 1, 3])) is not dist.GroupMember.NON_GROUP_MEMBER:
                for count in (1500, 100_001):  # The larger are folded in shares.
                    on_gpu, on_host = (collectives(group, device, count) for device in (module.device, "cpu"))
                    assert all(torch.equal(one.cpu(), other) for one, other in zip(on_gpu, on_host, strict=True))
                (tmp_path / f"compared-{Gauge.slot}").touch()

    run = fit(tmp_path, Compare(), sizes=(4, 1), max_steps=1)
    assert len(list(tmp_path.glob("compared-*"))) == 3 and not run.events("lost")
