import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.device_like import DeviceLike
from benchmarks.findings import Row, at_least, at_most, median_interval
from benchmarks.measures.goodput import work_until
from tests.ports import reserve_port


def test_a_smoke_run_stores_and_prints_its_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDALONE_PORT", str(reserve_port()))  # For the runs of ddp, one after another.
    names = ["step-tiny", "short", "kill", "goodput", "heal", "connections"]
    command = [sys.executable, "-m", "benchmarks", "--smoke", "--out", tmp_path, "--peers", tmp_path, "--only", *names]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=280)

    outcomes = json.loads((tmp_path / "results.json").read_text())["outcomes"]
    assert {name: outcome["error"] for name, outcome in outcomes.items()} == dict.fromkeys(names), done.stderr
    rows = {row["label"]: row for each in outcomes.values() for row in each["findings"] if row["type"] == "Row"}
    assert done.returncode == (3 if any(row["met"] is False for row in rows.values()) else 0)
    assert rows["Longest gap after a SIGKILL, worst kill"]["value"] > 0
    assert rows["Step without 1 of 6 replicas, elastic"]["value"] > 0
    assert rows["Goodput, 6 replicas, a kill every 5 s, waiting"]["value"] is not None
    assert rows["Healing, over a bare transfer"]["value"] > 0
    table = (tmp_path / "results.md").read_text()
    assert all(label in done.stdout and f"| {label}" in table for label in rows)
    assert (tmp_path / "targets.png").read_bytes().startswith(b"\x89PNG")


def test_the_interval_of_a_median_is_the_sign_tests():
    assert median_interval(range(1, 6)) is None
    assert median_interval(range(1, 7)) == (1, 6)
    assert median_interval(range(10, 0, -1)) == (2, 9)
    assert median_interval(range(1, 21)) == (6, 15)


def test_goodput_counts_the_step_that_is_cut_off_in_part():
    assert work_until(5, [(1, 1), (4, 1), (6, 1)])[-1] == (5, 2.5)
    assert work_until(5, [(1, 1), (4, 1)])[-1] == (5, 2)


def test_the_device_like_gradients_are_those_of_its_loss():
    network = DeviceLike(4, layers=2, width=8, seconds=0).double()
    names, weights = zip(*network.named_parameters(), strict=True)
    tokens = torch.arange(10.0, dtype=torch.double).view(2, 5)

    def loss(*values):
        return torch.func.functional_call(network, dict(zip(names, values, strict=True)), tokens)

    assert torch.autograd.gradcheck(loss, weights)


def test_a_target_can_be_missed():
    assert [at_most(1, Row("", value)).met for value in (1, 1.01, None)] == [True, False, False]
    assert [at_least(90, Row("", value)).met for value in (90, 89.9, None)] == [True, False, False]
