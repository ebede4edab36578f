import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from lightning_ft.engine.interfaces import Phase
from simulation.__main__ import main
from simulation.habits import Habit, Habits
from simulation.scenario import Fault, Kind, Point, draw
from simulation.world import simulate

SEEDS = [*range(700), 2172]
"""The last is the first with 64 replicas."""


def test_the_promises_hold_under_every_kind_of_fault():
    counts, sizes, violations = Counter(), set(), {}
    for seed in SEEDS:
        outcome = simulate(seed)
        counts += outcome.counts
        sizes.add(outcome.size)
        if outcome.violation:
            violations[seed] = outcome.violation
    assert not violations, "see `python -m simulation --trace SEED`"
    assert all(counts[kind.value] for kind in Kind)
    assert all(counts[f"struck {point.value}"] for point in Point)
    policies = ["fixed, with no habit", "elastic, with no habit", "auto, with no habit", "elastic, with a collective"]
    policies += [f"{policy}, with {habit.value}" for policy in ("auto", "wait") for habit in Habit]
    assert all(counts[f"steps under {policy}"] for policy in policies)
    events = ("healed", "snapshot", "dropped", "diverged", "abandoned", "miscomputed", "snapshot_failed", "non_finite")
    assert all(counts[f"{event} events"] for event in events)
    for phase in Phase:
        assert counts[f"joiners before {phase.value}"]
        assert counts[f"replicas that took back {phase.value}"]
    assert counts["exact commits of a run that waits"] > counts["steps after giving up on a replacement"] > 0
    assert counts["batches of other replicas"] > counts["batches made up"] > 0
    assert counts["slots that had to be refilled"] and counts["states with slots in an annex"]
    assert counts["changes read in place of a state"]
    assert (min(sizes), max(sizes)) == (2, 64)


def test_a_run_that_needs_every_rank_stops_before_any_phase_and_resumes_exactly():
    counts = Counter()
    for seed in range(40):
        scenario, kill = draw(Random(seed)), Fault(Kind.KILL_REPLICA, 0.1 + seed / 50, Point.HOOKS, 0.0)
        options = {"batch_policy": "wait", "reduction": "ordered", "max_respawns": 0, "verify_every": None}
        settings = replace(scenario.settings, min_replicas=1, initial_replicas=None, **options)
        shape = {"machines": 1, "block_size": 2, "spares": 0, "snapshot_every": 5, "epoch_batches": 3}
        program = {"habits": Habits((Habit.STREAM, Habit.HOOKS)), "evaluates": False, "train_until": 1.8}
        outcome = simulate(seed, scenario=replace(scenario, **shape, **program, settings=settings, faults=(kill,)))
        assert outcome.violation is None
        counts += outcome.counts
    assert all(counts[f"replicas that stopped before {phase.value}"] for phase in Phase if phase is not Phase.STEP)
    assert not counts["inexact events"]


FOUND_IN_LONG_RUNS = {
    "a spare that missed the end of fit is the first at the evaluation's embedded coordinator": 11996,
    "a stop is decided on a record from before training began": 15300,
    "a stop ends the run between the last holder's exception and the restart": 1637,
    "every replica raises in a hook, after the round that has told of its changes": 4553,
    "a job is started again, and the last holder was in an annex": 269,
    "a job is started again while its annex is open to spares": 2556,
    "the only machine comes back to an empty coordinator, while its annex holds the state": 4161,
}


@pytest.mark.parametrize("seed", FOUND_IN_LONG_RUNS.values(), ids=FOUND_IN_LONG_RUNS)
def test_schedules_that_once_failed(seed):
    assert simulate(seed).violation is None


def test_a_seed_replays_alike_in_another_process():
    command = [sys.executable, "-m", "simulation", "--trace", "7"]
    root, environment = Path(__file__).parents[2], {**os.environ, "PYTHONHASHSEED": "1"}
    there = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True)
    assert there.stdout.splitlines() == simulate(7, tracing=True).trace
    assert "FAULT" in there.stdout


def test_tracing_changes_nothing():
    assert all(simulate(seed).counts == simulate(seed, tracing=True).counts for seed in range(20))


def test_the_command_names_failing_seeds(monkeypatch, capsys):
    assert main(["--seeds", "0:3"]) == 0
    assert "failing seeds: none" in capsys.readouterr().out
    monkeypatch.setattr("lightning_ft.membership.controller.Controller.decide", lambda *_: None)
    assert main(["--seeds", "3:4"]) == 1
    assert "seed 3: progress" in capsys.readouterr().out


@pytest.mark.parametrize("seeds", ["5", "3:3", "a:b", "-1:4"])
def test_the_command_refuses_what_is_not_a_range(seeds, capsys):
    with pytest.raises(SystemExit):
        main([f"--seeds={seeds}"])
    assert "expected A:B" in capsys.readouterr().err
