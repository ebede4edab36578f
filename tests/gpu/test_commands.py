"""The example and `make test-gpu`, as users start them."""

import re
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from examples.mingpt import train
from tests.examples.conftest import TEXT
from tests.examples.test_train import SMOKE, hashes
from tests.gpu.runs import GPUS, needs_a_gpu, needs_simulated_gpus
from tests.programs import run_python

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices, or `make test-simulated-gpu`")
def test_the_example_keeps_its_bits_through_kills(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    command = train.__file__, *SMOKE, "trainer=gpu", "trainer.devices=2"
    healthy, killed = (run_python(tmp_path, *command, f"faults={faults}") for faults in ("none", "kill"))
    assert re.findall(r"replica (\d) lost.*SIGKILL", killed.stderr) == ["0", "1"]
    assert hashes(killed.stdout) == hashes(healthy.stdout) != []


@needs_simulated_gpus
def test_the_trial_of_a_machine_passes_and_prints_its_table():
    done = run_python(ROOT, "-m", "benchmarks.gpu", "--tiny")
    assert f"{GPUS} x Simulated GPU" in done.stdout
    assert re.findall(r"^\|.*\| (passed|FAILED) \|", done.stdout, re.MULTILINE) == ["passed"] * 10


@needs_a_gpu
def test_the_trial_fails_when_the_bits_differ(monkeypatch, capsys):
    def checks(trial):
        return {"Spoilt": lambda: trial._fault(1, gpu._kill, batch_policy="elastic")}

    monkeypatch.setattr(gpu.Trial, "checks", checks)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    assert gpu.main() == 1
    assert "| Spoilt | FAILED | the weights differ" in capsys.readouterr().out
