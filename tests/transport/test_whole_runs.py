"""What can be shown of the GPU path on the CPU: whole runs over a second group, and the refusals."""

from contextlib import nullcontext

import pytest
import torch

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy
from lightning_ft.errors import ConfigurationError, PreBarrierTimeout
from lightning_ft.plugin.launch.refusals import check_devices
from lightning_ft.transport.backend import GradientBackend
from tests.harness import AwaitReplacements, Once, assert_bit_equal, fit, read_events
from tests.transport.stand_in import StandIn

SHORT = {"max_epochs": 2, "val": False}


def carry_with(monkeypatch, backend):
    monkeypatch.setattr(
        GradientBackend, "choose", lambda device, name, timeout: GradientBackend(device, backend, timeout)
    )


def test_a_run_over_the_devices_group_survives_kills_bit_for_bit(tmp_path, monkeypatch):
    reference, once, calls = fit(tmp_path / "reference", **SHORT), Once(tmp_path), []

    class Dies(StandIn):
        def alltoall_base(self, *arguments):
            work = super().alltoall_base(*arguments)
            calls.append(None)
            if self.rank == 0 and len(calls) == 4:
                once.kill()
            return work

    carry_with(monkeypatch, Dies)
    run = fit(tmp_path, callbacks=[AwaitReplacements(3), FaultInjector([Fault(2, 5)])], **SHORT)
    assert [event["replica"] for event in run.events("lost")] == [0, 2] and run.events("healed")
    assert_bit_equal(run, reference)


def test_a_backend_that_cannot_be_set_up_ends_the_run_before_training(tmp_path, monkeypatch):
    def refuse(store, rank, size):
        raise RuntimeError("no route between the devices")

    carry_with(monkeypatch, refuse)
    with pytest.raises(PreBarrierTimeout, match="could not set NCCL up"):
        fit(tmp_path, devices=2, **SHORT)
    assert not read_events(tmp_path, "init_sync")


@pytest.mark.parametrize(
    ("devices", "backend", "complaint"),
    [
        (["mps"], None, "does not run on mps"),
        (["cpu", "cpu"], "nccl", "needs CUDA devices"),
        (["cuda:0", "cuda:0"], None, "a GPU for each replica"),
        (["cuda:0", "cuda:0"], "gloo", None),
    ],
)
def test_devices_and_backends_that_do_not_go_together(devices, backend, complaint):
    arguments = list(map(torch.device, devices)), FaultTolerantStrategy(process_group_backend=backend)._settings
    with pytest.raises(ConfigurationError, match=complaint) if complaint else nullcontext():
        check_devices(*arguments)
