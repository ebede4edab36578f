"""NCCL fails on one replica while TCP works, and devices fail their checks."""

import functools

import pytest
import torch
from lightning.pytorch import Callback

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy
from lightning_ft.errors import ConfigurationError, PreBarrierTimeout
from lightning_ft.transport import backend
from tests.gpu.runs import fit, needs_simulated_gpus
from tests.gpu.simulated import nccl
from tests.gpu.simulated.library import gpu
from tests.harness import AwaitReplacements, Once, assert_bit_equal, read_events, wait_until

pytestmark = needs_simulated_gpus


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    return {size: fit(tmp_path_factory.mktemp("reference"), "nccl", replicas=size, max_epochs=1) for size in (2, 3)}


def run_with(root, *callbacks, replicas=3, **arguments):
    strategy = functools.partial(FaultTolerantStrategy, **{"max_respawns": 0} | arguments)
    return fit(root, "nccl", replicas=replicas, strategy=strategy, callbacks=list(callbacks), max_epochs=1)


def losses(run):
    return [(event["replica"], event["cause"]) for event in run.events("lost")]


class BreakLink(Callback):
    def __init__(self, index, kind, step):
        self.index, self.kind, self.step = index, kind, step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step >= self.step:
            nccl.links[self.index] = self.kind


@pytest.mark.parametrize(
    ("replicas", "culprit", "kind"), [(3, 2, "error"), (3, 0, "peers"), (3, 1, "large"), (2, 0, "peers")]
)
def test_the_replica_whose_link_goes_down_is_dropped(tmp_path, references, replicas, culprit, kind):
    run = run_with(tmp_path, BreakLink(culprit, kind, 3), replicas=replicas)
    ((slot, cause),) = losses(run)
    assert slot == culprit and f"NCCL fails on cuda:{culprit}" in cause and "ibv_modify_qp" in cause
    assert_bit_equal(run, references[replicas])


@pytest.mark.parametrize("kind", ["silence", "large silence"])
def test_a_link_that_only_falls_silent_is_found_too(tmp_path, references, monkeypatch, kind):
    class Impatient(BreakLink):
        """Only what would wait in vain gets a short deadline, so that a busy machine cannot meet one."""

        def on_train_batch_start(self, trainer, *_):
            super().on_train_batch_start(trainer)
            if trainer.global_step == self.step:
                trainer.strategy._replica._backend._beside[1]._timeout = 0.1

    def meet(all_gather, group, ranks, connect, timeout, stock=backend.meet):
        is_in_vain = nccl.links and len(ranks) > 1 and torch.cuda.current_device() in nccl.links
        return stock(all_gather, group, ranks, connect, 0.1 if is_in_vain else timeout)

    monkeypatch.setattr(backend, "meet", meet)
    run = run_with(tmp_path, Impatient(1, kind, 3))
    ((slot, cause),) = losses(run)
    assert slot == 1 and "no answer within" in cause
    assert_bit_equal(run, references[3])


@pytest.mark.parametrize("kind", ["error", "peers"])
def test_a_replacement_that_cannot_set_nccl_up_is_lost_alone(tmp_path, references, kind):
    """If it cannot even by itself, it is never let in."""
    killed = Once(tmp_path)

    def break_the_replacements_link(self, *arguments, stock=nccl.ProcessGroupNCCL.__init__):
        stock(self, *arguments)
        if killed.fired:
            nccl.links[1] = kind

    class Story(Callback):
        def on_train_batch_start(self, trainer, *_):
            member = trainer.strategy._replica.member
            if (trainer.global_rank, trainer.global_step) == (1, 2):
                killed.kill()
            if trainer.global_step == 4:
                wait_until(
                    lambda: member.vitals.joiners_waiting or member.live[1:] or read_events(tmp_path, "lost")[1:]
                )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nccl.ProcessGroupNCCL, "__init__", break_the_replacements_link)
        run = run_with(tmp_path, Story(), replicas=2, max_respawns=1)
    assert [slot for slot, _ in losses(run)] == [1, 1] and "ibv_modify_qp" in losses(run)[1][1]
    assert len(run.events("healed")) == (kind == "peers")
    assert_bit_equal(run, references[2])


@pytest.mark.parametrize("fault", ["device", "link"])
def test_one_bad_gpu_at_the_first_start_is_left_out_if_initial_replicas_allows(
    tmp_path, references, monkeypatch, fault
):
    if fault == "device":
        monkeypatch.setattr(gpu(1), "is_broken", True)
    else:
        monkeypatch.setitem(nccl.links, 1, "peers")
    run = run_with(tmp_path, initial_replicas=2)
    ((slot, cause),) = losses(run)
    assert slot == 1 and "cuda:1" in cause
    assert_bit_equal(run, references[3])


def test_nccl_that_works_nowhere_ends_the_run_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "links", dict.fromkeys(range(3), "peers"))
    with pytest.raises(PreBarrierTimeout, match=r"could not set NCCL up.*ibv_modify_qp"):
        run_with(tmp_path)
    assert not read_events(tmp_path, "init_sync")


@pytest.mark.parametrize("verdict", [lambda: False, lambda: 1 / 0], ids=["returns False", "raises"])
def test_a_replacement_that_fails_the_users_check_is_replaced_in_turn(tmp_path, references, verdict):
    once = Once(tmp_path)

    def check(device):
        torch.rand(3, device=device), torch.rand(3)
        return verdict() if read_events(tmp_path, "lost") and device.index == 1 and once() else None

    run = run_with(tmp_path, FaultInjector([Fault(1, 2)]), AwaitReplacements(4), device_check=check, max_respawns=2)
    assert [slot for slot, _ in losses(run)] == [1, 1] and "cuda:1 has failed its check" in losses(run)[1][1]
    assert len(run.events("healed")) == 1
    assert_bit_equal(run, references[3])


def test_a_device_that_multiplies_wrongly_is_not_let_in(tmp_path, references, monkeypatch):
    def off_by_one(left, right):
        return torch.matmul(left, right) + (left.device == torch.device("cuda", 2))

    monkeypatch.setattr(torch.Tensor, "__matmul__", off_by_one)
    run = run_with(tmp_path, initial_replicas=2)
    assert [slot for slot, _ in losses(run)] == [2]
    assert_bit_equal(run, references[3])


def test_a_check_that_is_no_function_is_refused():
    with pytest.raises(ConfigurationError, match="device_check must be a function"):
        FaultTolerantStrategy(device_check="my.check")
