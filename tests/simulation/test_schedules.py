import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation.__main__ import main
from simulation.scenario import MANUAL, Kind, Point
from simulation.world import simulate

SEEDS = [*range(800), 2172]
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
    policies = ("fixed, with no obstacle", "elastic, with no obstacle", "auto, with a stream", f"auto, with {MANUAL}")
    assert all(counts[f"steps under {policy}"] for policy in policies)
    assert all(counts[f"{event} events"] for event in ("healed", "snapshot", "dropped", "diverged"))
    assert counts["batches of other replicas"] > counts["batches made up"] > 0
    assert (min(sizes), max(sizes)) == (2, 64)


FOUND_IN_LONG_RUNS = {
    "a spare that missed the end of fit is the first at the evaluation's embedded coordinator": 11996,
    "a stop is decided on a record from before training began": 15300,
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
