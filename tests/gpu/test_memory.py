"""Device memory, as the allocator counts it: no more than under ddp, and no more for a fault."""

import functools
import signal

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy
from lightning_ft.transport import buckets
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.totals import Totals
from tests.gpu.runs import ddp, fit, needs_a_gpu
from tests.harness import AwaitReplacements, Once, assert_bit_equal, wait_until

pytestmark = needs_a_gpu
SMALL_CHANGE = 8 << 10
"""A few scalars, of 512 bytes each. The weights take 800 KB."""


class Wide(LightningModule):
    """With small batches and no state in the optimizer, the gradients make the peak."""

    def __init__(self, optimizer=torch.optim.SGD):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(3)), nn.Linear(256, 1))
        self.optimizer = optimizer

    def training_step(self, batch, batch_idx):
        return self.layers(batch[0]).square().mean()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=1e-3)


class Peak(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, module):
        (self.folder / f"peak-{trainer.global_rank}").write_text(str(torch.cuda.max_memory_allocated()))


def measure(root, *callbacks, backend="nccl", optimizer=torch.optim.SGD, replicas=4, **options):
    root.mkdir()
    model, callbacks = functools.partial(Wide, optimizer), [*callbacks, Peak(root)]
    run = fit(root, backend, model, replicas=replicas, callbacks=callbacks, max_epochs=1, **options)
    return run, max(int(file.read_text()) for file in root.glob("peak-*"))


def ours(**arguments):
    return functools.partial(FaultTolerantStrategy, **arguments)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_healthy_step_takes_at_most_ddps_memory(tmp_path, optimizer):
    options = {"optimizer": optimizer, "replicas": 2}
    _, limit = measure(tmp_path / "ddp", strategy=functools.partial(ddp, find_unused_parameters=False), **options)
    for backend, reduction in (("nccl", "ordered"), ("nccl", "native"), ("gloo", "ordered")):
        root = tmp_path / f"{backend}-{reduction}"
        assert measure(root, backend=backend, strategy=ours(reduction=reduction), **options)[1] <= limit


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return measure(tmp_path_factory.mktemp("memory") / "healthy")


@pytest.mark.parametrize(
    ("arguments", "lost"),
    [
        ({"max_respawns": 0}, [1, 2, 3]),
        ({"max_respawns": 0, "reduction": "native"}, [0, 2]),
        ({"batch_policy": "wait"}, [0]),
        ({"batch_policy": "elastic"}, [1]),
        ({"verify_every": 2}, [1]),
    ],
    ids=["down to one", "native", "wait", "elastic", "verified"],
)
def test_a_fault_takes_no_more(tmp_path, healthy, arguments, lost):
    faults = FaultInjector([Fault(slot, step) for step, slot in enumerate(lost, 1)])
    healing = [] if "max_respawns" in arguments else [AwaitReplacements(3)]
    run, peak = measure(tmp_path / "faults", faults, *healing, strategy=ours(**arguments))
    assert len(run.events("lost")) == len(lost) and peak <= healthy[1] + SMALL_CHANGE
    torch.testing.assert_close(run.model.state_dict(), healthy[0].model.state_dict(), rtol=0, atol=1e-3)


def test_nor_does_one_in_the_middle_of_the_sum(tmp_path, healthy, monkeypatch):
    once, sums, all_reduce = Once(tmp_path), [], DeviceGroup.all_reduce

    def strike(group, tensor):
        sums.append(None)
        if group.rank == 1 and len(sums) == 3:
            once.kill(signal.SIGKILL)
        all_reduce(group, tensor)

    monkeypatch.setattr(DeviceGroup, "all_reduce", strike)
    run, peak = measure(tmp_path / "faults", AwaitReplacements(3))
    assert len(run.events("healed")) == 1 and peak <= healthy[1] + SMALL_CHANGE
    assert_bit_equal(run, healthy[0])


@pytest.mark.parametrize("full_bytes", [1 << 18, 1 << 19], ids=["adopted", "packed"])
def test_a_sum_beside_the_backward_pass_and_a_fault_in_it_take_at_most_ddps(tmp_path, healthy, monkeypatch, full_bytes):
    once, early_job = Once(tmp_path), Totals.early_job

    def strike(totals, own, *arguments):
        if (1, 2) in own and (tmp_path / "ready").exists():
            once.kill(signal.SIGKILL)
        return early_job(totals, own, *arguments)

    class Lingering(Callback):
        """Replica 1's second step does not get to its end, since the first sum kills it."""

        def on_before_backward(self, trainer, module, loss):
            if trainer.global_rank == 1 and trainer.global_step == 1 and not once.fired:
                (tmp_path / "ready").touch()
                module.layers[0].weight.register_hook(lambda _: wait_until(lambda: False))

    monkeypatch.setitem(buckets.FULL_BYTES, "cuda", full_bytes)
    limit = measure(tmp_path / "ddp", strategy=functools.partial(ddp, find_unused_parameters=False))[1]
    monkeypatch.setattr(Totals, "early_job", strike)
    run, peak = measure(tmp_path / "faults", Lingering(), AwaitReplacements(3), strategy=ours(batch_policy="fixed"))
    assert len(run.events("healed")) == 1 and peak <= limit + 2 * SMALL_CHANGE  # Each seal takes a few more.
    assert_bit_equal(run, healthy[0])


def test_nor_do_accumulated_batches_that_are_spread(tmp_path):
    options = {"accumulate_grad_batches": 4, "replicas": 3}
    healthy, limit = measure(tmp_path / "healthy", **options)
    run, peak = measure(tmp_path / "faults", FaultInjector([Fault(0, 0)]), strategy=ours(max_respawns=0), **options)
    assert len(run.events("lost")) == 1 and peak <= limit + SMALL_CHANGE
    assert_bit_equal(run, healthy)
