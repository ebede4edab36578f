"""Snapshots in format 2, `ModelCheckpoint`, and what the caller has after a call."""

import functools
import gc
import json
import os
import pickle
import runpy
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ft import ConfigurationError, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.cli.main import main
from lightning_ft.snapshots import parts_writer
from lightning_ft.snapshots.folder import SnapshotFolder
from tests.harness import KillIn, Once, make_trainer, read_events
from tests.programs import run_python
from tests.sharding.programs import (
    BOTH,
    FSDP,
    TENSOR,
    Sharded,
    assert_same_bits,
    fit,
    loaders,
    lost,
    sharded_trainer,
    state_in,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    fit(root, callbacks=[Snapshot(root / "snapshots", every_n_steps=2, keep=4)])
    return root / "snapshots"


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "snapshots"))


def of_step(folder, step):
    (found,) = folder.glob(f"step-{step:08}-*.ft2")
    return found


def weights_of(run):
    return run.state["model"]


def test_snapshots_are_pruned_listed_and_found(folder, capsys):
    assert main(["snapshots", str(folder), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["snapshots"]
    assert [(row["step"], row["state"]) for row in rows] == [(step, "whole") for step in (9, 8, 6, 4)]
    assert len(list(folder.glob("step-*"))) == 2 * len(rows)
    assert latest_snapshot(folder) == rows[0]["path"] == str(of_step(folder, 9))
    assert rows[0]["bytes"] > sum(path.stat().st_size for path in of_step(folder, 9).glob("*.distcp"))


def test_a_failed_one_makes_room_for_the_next_unless_it_may_yet_be_published(folder):
    failed, complete, newest = (of_step(folder, step) for step in (6, 8, 9))
    for unpublished in (failed, complete):
        Path(f"{unpublished}.ckpt").unlink()
    (failed / "worker-1.receipt").unlink()
    SnapshotFolder(folder).make_room(newest.name, 2)
    assert sorted(folder.glob("*.ft2")) == [of_step(folder, 4), complete, newest]


def test_one_from_mid_epoch_resumes_exactly(folder, tmp_path, reference):
    assert_same_bits(fit(tmp_path, ckpt_path=of_step(folder, 4)), reference)


@pytest.mark.parametrize("name", ["__1_0.distcp", "worker-1.pt", ".metadata", "manifest.json"])
@pytest.mark.parametrize("harm", ["changed", "removed"])
def test_a_damaged_one_is_passed_over(folder, name, harm):
    path = of_step(folder, 9) / name
    path.unlink() if harm == "removed" else path.write_bytes(path.read_bytes()[:-3] + b"xyz")
    with pytest.warns(UserWarning, match="Passing over"):
        assert latest_snapshot(folder) == str(of_step(folder, 8))


def test_a_damaged_one_is_refused_by_name_and_an_unfinished_one_is_none(folder, tmp_path):
    newest = of_step(folder, 9)
    (newest / "__1_0.distcp").write_bytes((newest / "__0_0.distcp").read_bytes())
    with pytest.raises(SnapshotError, match=r"damaged: the checksum of __1_0\.distcp"):
        fit(tmp_path, ckpt_path=newest)
    Path(f"{newest}.ckpt").unlink()
    assert latest_snapshot(folder) == str(of_step(folder, 8))


def test_metadata_that_would_run_code_is_not_opened(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    foreign = of_step(folder, 9).rename(tmp_path / "foreign.ckpt")
    for own in ("manifest.json", "worker-0.pt"):
        (foreign / own).unlink()
    (foreign / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(SnapshotError, match="could run code"):
        fit(tmp_path, ckpt_path=foreign)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("sizes", "replicas"), [((4, 1), 1), (BOTH, 2), (TENSOR, 1)])
def test_one_resumes_on_another_layout_with_a_notice(folder, tmp_path, sizes, replicas, capfd):
    start = of_step(folder, 4)
    run = fit(tmp_path, sizes, replicas, ckpt_path=start, max_steps=4)
    torch.testing.assert_close(run.state, state_in(start), rtol=0, atol=0)
    assert "another layout, 2 replicas of 2 data-parallel x 1 tensor-parallel workers" in capfd.readouterr().err


def test_with_as_many_data_shards_it_goes_on_with_the_same_batches(folder, tmp_path, reference):
    run = fit(tmp_path, (4, 1), 1, ckpt_path=of_step(folder, 4))
    torch.testing.assert_close(run.state, reference.state, rtol=1e-4, atol=1e-5)


def test_a_model_that_is_not_sharded_resumes_one(folder, tmp_path, reference):
    model, trainer = Sharded(), make_trainer(tmp_path, devices=4, gradient_clip_val=0.3)
    trainer.fit(model, *loaders(), ckpt_path=of_step(folder, 4))
    torch.testing.assert_close(dict(model.state_dict()), weights_of(reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("package", ["pytorch", "fabric"])
def test_lightnings_consolidation_makes_one_file_that_resumes(folder, tmp_path, reference, monkeypatch, package):
    single = tmp_path / "single.ckpt"
    monkeypatch.setattr(sys, "argv", ["consolidate", str(of_step(folder, 4)), "--output_file", str(single)])
    runpy.run_module(f"lightning.{package}.utilities.consolidate_checkpoint", run_name="__main__")
    weights = Sharded.load_from_checkpoint(single).state_dict()
    torch.testing.assert_close(dict(weights), state_in(of_step(folder, 4))["model"], rtol=0, atol=0)
    if package == "pytorch":
        assert_same_bits(fit(tmp_path, ckpt_path=single), reference)


def strike(root, monkeypatch, name, slot):
    """That worker dies just after it has first run that function of the writer."""
    once, stock = Once(root), getattr(parts_writer, name)

    def striking(*args):
        stock(*args)
        if os.environ.get("RANK") == str(slot):
            once.kill()

    monkeypatch.setattr(parts_writer, name, striking)


@pytest.mark.parametrize("sizes", [FSDP, TENSOR, BOTH], ids=["FSDP", "tensor parallel", "both"])
def test_a_writer_and_the_publisher_are_killed_in_a_snapshot(tmp_path, without_faults, monkeypatch, sizes):
    reference, folder = without_faults(sizes), tmp_path / "snapshots"
    assert reference.state
    strike(tmp_path, monkeypatch, "write_part", 1)
    strike(tmp_path, monkeypatch, "finish", 0)
    run = fit(tmp_path, sizes, callbacks=[Snapshot(folder, every_n_steps=2, keep=2)])
    monkeypatch.undo()
    assert_same_bits(run, reference)
    assert lost(run) == [0, 1]
    assert len(list(folder.glob("step-*"))) == 4
    torch.testing.assert_close(state_in(Path(latest_snapshot(folder))), reference.state, rtol=0, atol=0)


def test_a_part_that_cannot_be_written_fails_the_snapshot_and_not_the_run(tmp_path, reference, monkeypatch):
    once, stock = Once(tmp_path), parts_writer.write_part

    def failing(*args):
        if os.environ.get("RANK") == "1" and once():
            raise OSError("No space left on device")
        stock(*args)

    assert reference.state
    monkeypatch.setattr(parts_writer, "write_part", failing)
    run = fit(tmp_path, callbacks=[Snapshot(tmp_path / "snapshots", every_n_steps=4)])
    assert_same_bits(run, reference)
    assert [(e["step"], "No space" in e["cause"]) for e in run.events("snapshot_failed")] == [(4, True)]
    assert [event["step"] for event in run.events("snapshot")] == [8, 9]


@pytest.mark.parametrize("distributed", [True, False], ids=["a folder", "one file"])
def test_model_checkpoint_through_the_loss_of_a_writer(tmp_path, reference, monkeypatch, distributed):
    assert reference.state
    strike(tmp_path, monkeypatch, "write_part", 1)
    best = ModelCheckpoint(tmp_path / "best", monitor="val_loss", save_last="link")
    options = {"enable_checkpointing": True, "strategy": {"save_distributed_checkpoint": distributed}}
    run = fit(tmp_path, callbacks=[best], **options)
    assert lost(run) == [1]
    assert sorted(os.listdir(tmp_path / "best")) == ["epoch=2-step=9.ckpt", "last.ckpt"]
    last = tmp_path / "best" / "last.ckpt"
    weights = state_in(last)["model"] if distributed else dict(Sharded.load_from_checkpoint(last).state_dict())
    torch.testing.assert_close(weights, weights_of(reference), rtol=0, atol=0)
    (scores,) = run.trainer.test(Sharded(built="late"), loaders()[1], ckpt_path="best", verbose=False)
    assert scores["test_loss"] == reference.metrics["val_loss"]


@pytest.mark.parametrize(("built", "sizes"), [("early", FSDP), ("meta", TENSOR), ("late", BOTH)])
def test_what_the_caller_has_after_fit(tmp_path, built, sizes, recwarn):
    """Each later call loses a worker."""
    kills = [KillIn(tmp_path, 1, hook="on_test_batch_end"), KillIn(tmp_path, 0, hook="on_predict_batch_end")]
    run = fit(tmp_path, sizes, make_model=functools.partial(Sharded, built=built, recompute=True), callbacks=kills)
    model, trainer, trained, batches = run.model, run.trainer, Sharded().eval(), loaders()[1]
    trained.load_state_dict(weights_of(run))
    assert not model.is_configured
    if built == "early":
        torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    else:
        assert all(parameter.is_meta for parameter in model.parameters())
    score = run.metrics["val_loss"]
    assert trainer.test(model, batches, verbose=False) == [{"test_loss": score}]
    torch.testing.assert_close(trainer.predict(model, batches), [trained.predict_step(each, 0) for each in batches])
    assert lost(run) == [0, 1]
    assert not [each for each in recwarn if "send back" in str(each.message) or "workers had no" in str(each.message)]


def test_a_worker_lets_go_of_the_whole_weights(tmp_path):
    class Watching(Sharded):
        def configure_model(self):
            wholes = [weakref.ref(parameter) for parameter in self.parameters()]
            super().configure_model()
            gc.collect()
            (tmp_path / f"held by {self.global_rank}").write_text(str(sum(each() is not None for each in wholes)))

    fit(tmp_path, FSDP, 1, Watching, max_steps=1)
    assert [path.read_text() for path in tmp_path.glob("held by *")] == ["0", "0"]


def test_a_second_fit_goes_on_and_the_callers_edits_count(tmp_path):
    seed_everything(0, verbose=False)
    model, trainer = Sharded(), sharded_trainer(tmp_path, FSDP, 1, max_epochs=1)
    with pytest.raises(ConfigurationError, match="nothing to save yet"):
        trainer.strategy.connect(model)
        trainer.save_checkpoint(tmp_path / "early.ckpt")
    trainer.fit(model, *loaders())
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    assert b"exp_avg" not in (tmp_path / "weights.ckpt" / ".metadata").read_bytes()
    first = model.layers.first.weight.detach().clone()
    with torch.no_grad():
        model.layers.head.weight.zero_()
    with pytest.raises(ConfigurationError, match=r"layers\.head\.weight was changed"):
        trainer.save_checkpoint(tmp_path / "edited.ckpt")
    # One step, whose gradient does not get past the head.
    sharded_trainer(tmp_path, TENSOR, 1, max_steps=1).fit(model, *loaders())
    torch.testing.assert_close(model.layers.first.weight, first, rtol=1e-3, atol=0)
    assert 0 < model.layers.head.weight.abs().max() < 0.01


SCRIPT = """
import pathlib, torch
from tests.harness import KillIn
from tests.sharding.programs import *
from lightning_ft import Fault, FaultInjector

options = {"callbacks": [FaultInjector([Fault(1, 2)])], "strategy": {"start_method": "script"}}
run = fit(pathlib.Path.cwd(), TENSOR, **options)
run.trainer.save_checkpoint("result.ckpt")
torch.save(run.trainer.test(run.model, loaders()[1]), "scores.pt")
"""


@pytest.mark.slow_script
def test_workers_that_run_the_script_again_and_nothing_kept_after_the_program(tmp_path, without_faults, monkeypatch):
    reference = without_faults(TENSOR)
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parents[2]}{os.pathsep}{os.environ['PYTHONPATH']}")
    run_python(tmp_path, "train.py")
    torch.testing.assert_close(state_in(tmp_path / "result.ckpt"), reference.state, rtol=0, atol=0)
    assert torch.load(tmp_path / "scores.pt") == [{"test_loss": reference.metrics["val_loss"]}]
    assert [event["replica"] for event in read_events(tmp_path, "healed")] == [1]
    assert not (tmp_path / "ft_state").exists()
