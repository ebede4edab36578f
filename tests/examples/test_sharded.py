"""`strategy=sharded` from end to end, and the commands on what it leaves."""

import importlib
import json
import re
from pathlib import Path

import pytest
from lightning.fabric.utilities.load import _load_distributed_checkpoint

from examples.mingpt.model import GPT
from examples.mingpt.report import weights_sha256
from lightning_ft import latest_snapshot
from lightning_ft.cli.main import main
from tests.examples.conftest import TEXT
from tests.examples.test_train import SMOKE, hashes


@pytest.fixture
def run(run_here, tmp_path, capfd):
    for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"):
        importlib.import_module(name)  # Once, and not in each worker.
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def run(*overrides):
        run_here(*SMOKE, "strategy=sharded", *overrides)
        return capfd.readouterr()

    return run


def snapshot_hash(run_dir):
    checkpoint = _load_distributed_checkpoint(Path(latest_snapshot(f"{run_dir}/snapshots")))
    model = GPT(**checkpoint["hyper_parameters"])
    model.load_state_dict(checkpoint["state_dict"])
    return weights_sha256(model)


def test_a_kill_and_a_resume_change_nothing(run, capfd):
    reference = run("run_dir=a", "trainer.max_steps=9")
    assert hashes(reference.out) == [snapshot_hash("a")]
    assert "step: 32 windows" in reference.out and "--- sample ---" in reference.out

    killed = run("run_dir=b", "trainer.max_steps=7", "faults=kill")
    assert "worker 0 of replica 0 lost (killed by SIGKILL); waiting with 3 of 4 workers\n" in killed.err
    assert main(["status", "b"]) == 0
    assert re.search(r"^replicas +2 of 2 whole, of 2 workers each$", capfd.readouterr().out, re.MULTILINE)

    resumed = run("run_dir=b", "trainer.max_steps=9")
    assert "resuming from step 7" in resumed.out and hashes(resumed.out) == hashes(reference.out)
    with pytest.raises(SystemExit):
        run("run_dir=b", "seed=1")
    assert "seed=0 (now 1)" in capfd.readouterr().err

    next(Path(latest_snapshot("b/snapshots")).glob("*.distcp")).write_bytes(b"torn")
    assert main(["snapshots", "b/snapshots", "--json"]) == 3
    rows = json.loads(capfd.readouterr().out)["snapshots"]
    assert [(row["step"], row["format"], row["state"]) for row in rows] == [(9, 2, "damaged"), (7, 2, "whole")]


def test_tensor_parallel_workers_read_the_same_windows(run):
    sizes = ("strategy.data_parallel_size=1", "strategy.tensor_parallel_size=2", "trainer.devices=2")
    output = run("run_dir=a", "trainer.max_steps=2", *sizes).out
    assert "step: 8 windows" in output and hashes(output) == [snapshot_hash("a")]
