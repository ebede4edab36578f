"""The set-up of a group of devices, as one rank sees it."""

from types import SimpleNamespace

import torch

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
