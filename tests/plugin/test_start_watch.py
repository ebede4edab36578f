"""GuardedDDPStrategy names the rank that stalls after its barrier."""

import signal
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.multiprocessing import ProcessRaisedException

from lightning_ft import GuardedDDPStrategy
from lightning_ft.coordinator.tcp import StoreServer
from lightning_ft.plugin import start_watch
from lightning_ft.transport.pre_barrier import LaunchVariables
from tests.harness import fit, wait_until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(start_watch, "_BEAT_S", 0.05)
    monkeypatch.setattr(start_watch, "_SURVEY_S", 0.5)


def guarded_fit(root, *callbacks, **options):
    strategy = GuardedDDPStrategy(start_method="fork", **options)
    return fit(root, strategy=strategy, devices=2, max_steps=1, val=False, callbacks=list(callbacks))


def test_one_that_hangs_in_the_groups_set_up_is_named_with_its_place(tmp_path, monkeypatch):
    init = dist.init_process_group

    def hang(*args, rank, **kwargs):
        return threading.Event().wait() if rank == 1 else init(*args, rank=rank, **kwargs)

    monkeypatch.setattr(dist, "init_process_group", hang)
    with pytest.raises(ProcessRaisedException, match=r"within 2 s\. Rank 1 is in hang \(.*test_start_watch.py:\d+\)"):
        guarded_fit(tmp_path, pre_barrier_timeout=2)


class Slow(Callback):
    def __init__(self, wait):
        self.wait = wait

    def setup(self, trainer, *args, **kwargs):
        if trainer.global_rank == 1:
            self.wait()


def test_a_slow_hook_is_named_and_may_take_its_time(tmp_path, monkeypatch):
    said = tmp_path / "said"
    monkeypatch.setattr(start_watch, "say", said.write_text)
    guarded_fit(tmp_path, Slow(lambda: wait_until(said.exists)), pre_barrier_timeout=2)
    assert said.read_text().startswith("rank 0 has waited") and "Rank 1 is in wait_until" in said.read_text()


def test_it_is_named_in_the_error_once_ddps_timeout_fires(tmp_path):
    with pytest.raises(ProcessRaisedException, match=r"PreBarrierTimeout: Rank 0 has waited 2 s .* Rank 1 is in setup"):
        guarded_fit(tmp_path, Slow(signal.pause), timeout=timedelta(seconds=2))


def test_silent_ranks_and_a_silent_store_are_named():
    server = StoreServer("127.0.0.1")
    watches = [start_watch.StartWatch(LaunchVariables(rank, 4, *server.address, False), "p", 60) for rank in (0, 1)]
    for watch in watches:
        watch.close()
    assert watches[1].stalled() == "Each of ranks 2, 3 does not answer."
    server.close()
    assert watches[1].stalled().startswith("Rank 0 hosts the store")
