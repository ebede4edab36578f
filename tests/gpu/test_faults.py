"""Faults on real GPUs, over gloo and over NCCL."""

import functools
import signal

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy, Snapshot, latest_snapshot
from lightning_ft.supervisor.starting.forks import cuda_has_started
from lightning_ft.transport.device_group import DeviceGroup
from tests.gpu.runs import Noisy, Quiet, ddp, fit, needs_a_gpu, on_each_backend
from tests.harness import AwaitReplacements, Once, assert_bit_equal

pytestmark = needs_a_gpu


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """For both backends, since the order of the sum is ours."""
    return fit(tmp_path_factory.mktemp("reference"), "gloo")


def assert_replaced(run, *slots):
    assert [event["replica"] for event in run.events("lost")] == list(slots)
    assert [event["replica"] for event in run.events("healed")] == list(slots)


@on_each_backend
@pytest.mark.parametrize("kind", ["kill", "freeze"])
def test_a_lost_leader_changes_no_bit(tmp_path, reference, backend, kind):
    run = fit(tmp_path, backend, callbacks=[FaultInjector([Fault(0, 3, kind)]), AwaitReplacements(6)])
    assert_replaced(run, 0)
    assert_bit_equal(run, reference)
    assert run.events("verdict")[0]["exact"] and not cuda_has_started()


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("call", [1, 7, 8], ids=["in the set-up", "before the sum", "after the sum"])
def test_a_kernel_that_waits_for_a_lost_peer_is_aborted(tmp_path, monkeypatch, reference, call, signum):
    once, calls, complete = Once(tmp_path), [], DeviceGroup._complete

    def strike(group, *arguments):
        calls.append(None)
        if group.rank == 1 and len(calls) == call:
            once.kill(signum)
        complete(group, *arguments)

    monkeypatch.setattr(DeviceGroup, "_complete", strike)
    run = fit(tmp_path, "nccl", callbacks=[AwaitReplacements(6)])
    assert_replaced(run, 1)
    assert_bit_equal(run, reference)


def break_the_context(device):
    torch.zeros(2, device=device)[torch.tensor([5], device=device)]


def exhaust_the_memory(device):
    torch.empty(2 * torch.cuda.get_device_properties(device).total_memory, dtype=torch.uint8, device=device)


@on_each_backend
@pytest.mark.parametrize("accident", [break_the_context, exhaust_the_memory])
def test_an_error_of_one_device_costs_its_replica_alone(tmp_path, reference, backend, accident):
    once = Once(tmp_path)

    class Accident(Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_rank == 1 and trainer.global_step == 3 and once():
                accident(module.device)

    run = fit(tmp_path, backend, callbacks=[Accident(), AwaitReplacements(6)])
    assert_replaced(run, 1)
    assert_bit_equal(run, reference)


def test_fresh_interpreters_give_the_same_bits(tmp_path, reference):
    strategy = functools.partial(FaultTolerantStrategy, start_method="spawn")
    run = fit(tmp_path, "nccl", strategy=strategy, callbacks=[FaultInjector([Fault(0, 3)]), AwaitReplacements(6)])
    assert_replaced(run, 0)
    assert_bit_equal(run, reference)


@on_each_backend
def test_a_resumed_run_changes_no_bit(tmp_path, reference, backend):
    folder = tmp_path / "snapshots"
    fit(tmp_path / "first", backend, callbacks=[Snapshot(folder, every_n_steps=2)], max_steps=5)
    run = fit(tmp_path / "second", backend, callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder))
    assert_bit_equal(run, reference)


class Waits(Noisy):
    def __init__(self):
        super().__init__()
        self.teacher, self.centre = nn.Linear(16, 2).requires_grad_(False), None

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.layers[-1].weight.data, 0.1)
        total = batch[0].mean(0)
        torch.distributed.all_reduce(total)
        self.centre = batch[0].mean(0) if self.centre is None else (self.centre + total) / 4
        return super().training_step((batch[0] - self.centre, *batch[1:]), batch_idx) * self.teacher.weight.norm()


@on_each_backend
def test_a_step_that_waits_changes_no_bit(tmp_path, backend):
    run = fit(tmp_path / "faults", backend, Waits, callbacks=[FaultInjector([Fault(1, 0), Fault(0, 3)])])
    assert len(run.events("healed")) == 2 and run.events("verdict")[0]["exact"]
    assert_bit_equal(run, fit(tmp_path / "reference", backend, Waits))
    assert not cuda_has_started()


@on_each_backend
def test_the_backends_own_all_reduce_follows_ddp_through_a_kill(tmp_path, backend):
    faults = [FaultInjector([Fault(1, 3)]), AwaitReplacements(6)]
    native = functools.partial(FaultTolerantStrategy, reduction="native")
    run = fit(tmp_path / "ours", backend, Quiet, strategy=native, callbacks=faults)
    oracle = fit(tmp_path / "ddp", "nccl", Quiet, strategy=ddp)
    assert_replaced(run, 1)
    torch.testing.assert_close(run.model.state_dict(), oracle.model.state_dict(), rtol=1e-3, atol=1e-4)


def test_the_elastic_policy_loses_no_sample(tmp_path, reference):
    elastic = functools.partial(FaultTolerantStrategy, batch_policy="elastic")
    run = fit(tmp_path, "nccl", strategy=elastic, callbacks=[FaultInjector([Fault(1, 3)]), AwaitReplacements(6)])
    assert_replaced(run, 1)
    assert torch.equal(run.model.commits, reference.model.commits)


def test_verification_finds_no_fault_in_a_sound_device(tmp_path, reference):
    run = fit(tmp_path, "nccl", strategy=functools.partial(FaultTolerantStrategy, verify_every=2))
    assert not run.events("lost")
    assert_bit_equal(run, reference)
