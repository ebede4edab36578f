"""The simulator has to notice each of these bugs, in schedules that the real code passes."""

import dataclasses
from random import Random

from msgspec.structs import replace

from lightning_ft.engine.member import Member
from lightning_ft.membership import recovery
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.sealing import STATE
from lightning_ft.transport.channel import GroupBroken
from simulation.coordinator import Client
from simulation.scenario import Fault, Kind, Point, draw
from simulation.world import simulate

MOST_SEEDS = 400


def scenario_with(seed, machines, faults):
    scenario = draw(Random(seed))
    settings = dataclasses.replace(scenario.settings, min_replicas=1, initial_replicas=None, max_respawns=10)
    shape = {
        "machines": machines,
        "block_size": 1,
        "spares": 0,
        "embedded": False,
        "snapshot_every": 3,
        "evaluates": False,
    }
    return dataclasses.replace(scenario, **shape, settings=settings, train_until=2.5, faults=tuple(faults))


def assert_caught(monkeypatch, promise, *faults, machines=3):
    for seed in range(MOST_SEEDS):
        scenario = scenario_with(seed, machines, faults)
        if (simulate(seed, scenario=scenario).violation or "").startswith(promise):
            monkeypatch.undo()
            assert simulate(seed, scenario=scenario).violation is None
            return
    raise AssertionError(f"no breach of {promise!r} in {MOST_SEEDS} schedules")


def test_a_commit_without_agreement(monkeypatch):
    agree = Member.commit

    def commit(self, purpose, work):
        if self._intact:
            try:
                return work()
            except GroupBroken as error:
                self._give_up_group(error)
        return agree(self, purpose, work)

    monkeypatch.setattr(Member, "commit", commit)
    partial = Fault(Kind.PARTIAL_COLLECTIVE, 0.5, None, 0.0)
    assert_caught(monkeypatch, "one history", partial, Fault(Kind.KILL_REPLICA, 0.5, Point.COMMITTED, 0.0))


def test_a_view_without_compare_and_set(monkeypatch):
    compare_and_set = Client.swap

    def swap(self, key, expected, value):
        stored = compare_and_set(self, key, expected, value)
        return compare_and_set(self, key, stored, value) if key == STATE else stored

    monkeypatch.setattr(Client, "swap", swap)
    faults = (
        Fault(Kind.KILL_REPLICA, 0.5, None, 0.0),
        Fault(Kind.PAUSE_SUPERVISOR, 0.5, Point.BEFORE_DECISION, 0.9),
        Fault(Kind.KILL_REPLICA, 1.5, None, 0.0),
    )
    assert_caught(monkeypatch, "one history", *faults)


def test_silence_taken_for_death_after_the_coordinator_restarts(monkeypatch):
    absentees = FailureDetector.absentees

    def also_those_without_a_record(self, state, **arguments):
        silent = {block: "silent" for block in state.hosts if block not in self._machines and self.is_silent(block)}
        return absentees(self, state, **arguments) | silent

    def adopt_at_once(memory, machines):
        return replace(memory, version=memory.version + 1000, next_view=memory.next_view + 10)

    monkeypatch.setattr(FailureDetector, "absentees", also_those_without_a_record)
    monkeypatch.setattr(recovery, "adopt", adopt_at_once)
    faults = (
        Fault(Kind.PAUSE_MACHINE, 0.4, None, 0.75),
        Fault(Kind.CUT_FROM_COORDINATOR, 1.1, None, 1.5),
        Fault(Kind.EMPTY_COORDINATOR, 1.1, None, 0.0),
    )
    assert_caught(monkeypatch, "one history", *faults, machines=2)


def test_an_unverified_joiner_as_donor(monkeypatch):
    compare_rounds = Member._compare_rounds

    def count_as_healed_once_seated(self):
        outcome = compare_rounds(self)
        self.mark_healed()
        return outcome

    monkeypatch.setattr(Member, "_compare_rounds", count_as_healed_once_seated)
    faults = (Fault(Kind.KILL_REPLICA, 0.4, None, 0.0), Fault(Kind.KILL_REPLICA, 0.4, Point.TRANSFER, 0.0))
    assert_caught(monkeypatch, "one history", *faults)
