"""A sharded snapshot, taken in mid-epoch, must open in every later release. Never write it again."""

from pathlib import Path

import torch

from lightning_ft import latest_snapshot
from tests.harness import read_events
from tests.snapshots.format_2 import program


def test_it_is_found_and_resumes_in_mid_epoch_to_the_same_model(tmp_path):
    stored = latest_snapshot(Path(program.__file__).parent)
    assert f"step-{program.SAVED_STEP:08}" in stored
    resumed, reference = program.train(tmp_path, stored), program.train(tmp_path / "reference")
    torch.testing.assert_close(resumed.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-6)
    assert min(event["step"] for event in read_events(tmp_path, "policy")) > program.SAVED_STEP
