"""The set-up of a group of devices, as one rank sees it."""

import threading
from types import SimpleNamespace

import pytest
import torch

from lightning_ft.ipc.motion import Motion
from lightning_ft.transport import device_meeting
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.device_meeting import Outcome, meet
from tests.harness import wait_until


def test_the_wait_for_a_late_rank_does_not_count_against_the_set_up(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=device_meeting.time.sleep)
    monkeypatch.setattr(device_meeting, "time", clock)
    rounds = []

    def all_gather(own):
        clock.now = 100  # The first has taken that long.
        rounds.append(own)
        return [own]

    def connect(group, store):
        wait_until(lambda: rounds[2:])

    group = DeviceGroup(0, 1, torch.device("cpu"), 60)
    assert meet(all_gather, group, [0], connect, 60) == [Outcome()]
    group.close()


@pytest.mark.parametrize("is_launched", [True, False])
def test_only_a_collective_with_a_deadline_excuses_a_replica_that_stands_still(is_launched):
    """A launch may be stuck for good, on a thread that has been left behind."""
    is_there, may_end = threading.Event(), threading.Event()

    def stand():
        is_there.set()
        return may_end.wait(30)

    def allreduce(tensors):
        if not is_launched:
            stand()
        return SimpleNamespace(is_completed=stand, wait=lambda: None)

    backend = SimpleNamespace(eager_connect_single_device=lambda _: None, allreduce=allreduce, abort=lambda: None)
    group = DeviceGroup(0, 1, torch.device("cpu"), 60)
    connecting = threading.Thread(target=group.connect, args=(lambda *_: backend, None), kwargs={"all_to_all": False})
    connecting.start()
    assert is_there.wait(30)
    has_moved = Motion().has_moved()  # It does not see its own thread, so only the other's stack counts.
    may_end.set()
    connecting.join()
    group.close()
    assert has_moved == is_launched
