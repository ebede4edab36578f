"""Replicas of several workers: the promises hold, and the simulator notices the bugs that are peculiar to them."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from lightning_ft.engine.interfaces import Phase
from lightning_ft.engine.member import Member
from lightning_ft.engine.step import Step
from lightning_ft.membership import rules
from lightning_ft.membership.records import RunSpec
from simulation.__main__ import main
from simulation.habits import Habits
from simulation.scenario import Fault, Kind, Point, draw
from simulation.world import simulate
from tests.simulation.breaches import assert_breached

SEEDS = range(170)
MOST_SEEDS = 100


def test_the_promises_hold_under_every_kind_of_fault():
    outcomes = {seed: simulate(seed, sharded=True) for seed in SEEDS}
    violations = {seed: outcome.violation for seed, outcome in outcomes.items() if outcome.violation}
    assert not violations, "see `python -m simulation --sharded --trace SEED`"
    counts = sum((outcome.counts for outcome in outcomes.values()), Counter())
    assert [kind for kind in Kind if not counts[kind.value]] == [Kind.MISCOMPUTE]
    assert all(counts[f"steps under {policy}, with no habit"] for policy in ("auto", "wait", "fixed", "elastic"))
    assert all(counts[f"{event} events"] for event in ("healed", "snapshot", "snapshot_failed", "dropped", "diverged"))
    assert all(counts[f"replicas that took back {phase.value}"] for phase in (Phase.STEP, Phase.VALIDATION))
    assert counts["exact commits of a run that waits"] > counts["steps after giving up on a replacement"] > 0
    assert counts["batches of other replicas"] > counts["batches made up"] > 0
    assert counts["slots that had to be refilled"] and counts["states with slots in an annex"]
    assert counts["last snapshots in parts, with a controller"]
    assert counts["generations"] > len(SEEDS)


FOUND_IN_LONG_RUNS = {
    "a single replica's bad device fails each generation's first step, while a spare is there": 945,
    "one sibling has ended a collective, while a worker of another replica is a round behind": 1381,
    "the machine with the last holder of a part is paused": 603,
    "the last holder of a part is paused beside its sibling": 440,
    "a single replica's machines are cut apart for a moment": 3368,
}


@pytest.mark.parametrize("seed", FOUND_IN_LONG_RUNS.values(), ids=FOUND_IN_LONG_RUNS)
def test_schedules_that_once_failed(seed):
    assert simulate(seed, sharded=True).violation is None


def test_the_command_shards_on_request(capsys):
    assert main(["--sharded", "--trace", "0"]) == 0
    assert " workers; batch policy" in capsys.readouterr().out


def two_by_two(seed, faults):
    scenario = draw(Random(seed))
    options = {"batch_policy": "auto", "reduction": "ordered", "verify_every": None, "replacement_timeout": 3.0}
    settings = replace(scenario.settings, min_replicas=1, initial_replicas=None, max_respawns=10, **options)
    shape = {"machines": 2, "block_size": 2, "workers": 2, "spares": 0, "embedded": False, "shared_disk": True}
    program = {"snapshot_every": 20, "snapshot_interval_s": None, "evaluates": False, "habits": Habits()}
    return replace(scenario, **shape, **program, train_until=1.0, settings=settings, faults=faults)


def test_machines_that_come_back_with_different_snapshots_start_from_the_newest():
    counts = []
    for seed in range(40, 60):
        faults = tuple(Fault(Kind.POWER_OFF, at, None, 0.05) for at in (0.5, 0.5 + Random(seed).uniform(0.3, 0.6)))
        scenario = replace(two_by_two(seed, faults), snapshot_every=1, step_s=0.05, train_until=2.0)
        outcome = simulate(seed, scenario=replace(scenario, settings=replace(scenario.settings, batch_policy="fixed")))
        assert outcome.violation is None
        counts.append(outcome.counts)
    assert any(each["generations"] == 2 and each["healed events"] >= 2 for each in counts)


def assert_caught(monkeypatch, promise, *faults):
    assert_breached(monkeypatch, promise, lambda seed: two_by_two(seed, faults), MOST_SEEDS)


def test_an_update_without_the_vote_after_clipping(monkeypatch):
    def begin_update(self):
        self.phases.close()
        self.awaits_update = self._is_late = False

    monkeypatch.setattr(Step, "begin_update", begin_update)
    assert_caught(monkeypatch, "crash", Fault(Kind.KILL_REPLICA, 0.5, Point.PLAIN_TRANSFER, 0.0))


def test_a_sum_among_others_than_twins(monkeypatch):
    monkeypatch.setattr(Member, "is_twin", lambda self, slot: (slot in (0, 3)) == (self.slot in (0, 3)))
    assert_caught(monkeypatch, "every batch once")


def test_a_view_that_lacks_a_part(monkeypatch):
    monkeypatch.setattr(rules, "hold_every_part", lambda slots, workers: bool(slots))
    assert_caught(monkeypatch, "progress", *[Fault(Kind.KILL_REPLICA, 0.5, None, 0.0)] * 2)


def test_a_sibling_taken_for_a_keeper_of_the_same_part(monkeypatch):
    monkeypatch.setattr(RunSpec, "guarded_parts", 1)
    assert_caught(monkeypatch, "no step lost", *[Fault(Kind.PAUSE_REPLICA, 0.5, None, 1.0)] * 2)
