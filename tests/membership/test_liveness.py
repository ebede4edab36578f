"""A record outlives its writer, so a roll call counts only machines that answer it."""

import math
from dataclasses import replace as with_settings

import pytest
from msgspec.structs import replace

from lightning_ft.membership.controller import Controller
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.records import Host, Machine, RunSpec, State
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus
from tests.membership.test_client import RUNNING, SETTINGS

SPEC = RunSpec(3, 1, 0, True, True)


class RollCall:
    def __init__(self, needed=3, settings=SETTINGS):
        self.state, self.records, self.alive = State("x", SPEC, needed), {}, set()
        self._controller, self._settings = Controller(SPEC, settings, needed, lambda: "y"), settings

    def arrive(self, block, name):
        status = SlotStatus(ReplicaId(block, 0), True, True, Report(-1, True, 0, True))
        self.records[block] = Machine(Host(name, name, "", 1, 2), SPEC, "x", statuses=(status,), present=(block,))
        self.alive.add(block)

    def beats(self, count, **fields):
        for _ in range(count):
            answered = self.state.version if self.state.called else -1
            for block in self.alive:
                record = self.records[block]
                self.records[block] = replace(record, beat=record.beat + 1, answered=answered, **fields)
            self.state = self._controller.decide(self.state, dict(self.records), self._settings.beat_interval)


@pytest.fixture
def one_has_died():
    call = RollCall()
    call.arrive(0, "a")
    call.arrive(1, "b")
    call.beats(3)
    call.alive.remove(1)
    call.arrive(2, "c")
    return call


def test_one_that_died_just_before_the_last_arrived_is_named(one_has_died):
    one_has_died.beats(5, overdue=True)
    assert one_has_died.state.view is None
    assert ": 1. Present: 0, 2 (hosts a, c)" in one_has_died.state.ending.message


def test_the_run_begins_once_it_is_back(one_has_died):
    one_has_died.beats(30)
    assert one_has_died.state.view is None
    one_has_died.arrive(1, "b again")
    one_has_died.beats(2)
    assert [host.id for host in one_has_died.state.hosts.values()] == ["a", "b again", "c"]


def test_an_answer_to_an_earlier_call_does_not_count():
    call = RollCall()
    for block, name in enumerate("abc"):
        call.arrive(block, name)
    call.beats(1)
    call.records[1] = replace(call.records[1], answered=call.state.version)
    call.alive.remove(1)
    call.arrive(2, "c again")
    call.beats(30)
    assert call.state.view is None


def test_enough_others_begin_without_it_though_silence_never_drops_a_member():
    call = RollCall(needed=1, settings=with_settings(SETTINGS, heartbeat_timeout=math.inf))
    call.arrive(1, "b")
    call.alive.remove(1)
    call.arrive(0, "a")
    call.beats(15)
    assert call.state.view.slots == [0]


@pytest.mark.parametrize(("refused_by", "absent"), [((), set()), (("b",), {1})])
def test_an_infinite_timeout_drops_a_dead_member_and_no_silent_one(refused_by, absent):
    detector = FailureDetector(with_settings(SETTINGS, heartbeat_timeout=math.inf))
    records = {block: Machine(host, RUNNING.spec, view_seen=0, keeps=True) for block, host in RUNNING.hosts.items()}
    for beat in range(100):
        detector.observe(range(2), records | {0: replace(records[0], beat=beat, refused_by=refused_by)}, 1.0)
    assert detector.absentees(RUNNING, broken=True, elapsed_s=1.0).keys() == absent
