"""A snapshot of release 0.1.0, taken in mid-epoch, must open in every later one. Never write it again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_ft import latest_snapshot
from lightning_ft.cli.main import main
from tests.harness import read_events
from tests.snapshots.format_1 import program

(STORED,) = Path(program.__file__).parent.glob("*.ckpt")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "snapshots").mkdir()
    shutil.copy(STORED, tmp_path / "snapshots")
    return tmp_path / "snapshots"


def test_it_is_listed_and_verified(folder, capsys):
    assert main(["snapshots", str(folder), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["snapshots"]
    assert (row["step"], row["generation"], row["state"]) == (program.SAVED_STEP, 1, "whole")


def test_it_loads_as_a_lightning_checkpoint(folder):
    model = program.Line.load_from_checkpoint(latest_snapshot(folder))
    assert model.layers[0].num_batches_tracked == program.SAVED_STEP
    assert torch.load(latest_snapshot(folder), weights_only=True)["lightning_ft"]["format"] == 1


def test_it_resumes_in_mid_epoch_to_the_same_model(folder, tmp_path):
    assert program.SAVED_STEP % program.STEPS_PER_EPOCH
    resumed, reference = program.train(tmp_path), program.train(tmp_path / "reference")

    assert {event["step"] for event in read_events(tmp_path, "snapshot")} == {program.EPOCHS * program.STEPS_PER_EPOCH}
    # Not to the bit: the first steps ran on another processor, and perhaps under another torch.
    torch.testing.assert_close(resumed.lightning_module.state_dict(), reference.lightning_module.state_dict())
    torch.testing.assert_close(resumed.callback_metrics, reference.callback_metrics)
