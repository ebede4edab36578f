"""The two promises: programs that were written against a release keep working, and what it stored still opens.

Each folder here was written by `record.py` under the release that it is named after. Never write one again.
"""

import importlib
import json
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import lightning_ft
from lightning_ft import Fault, latest_snapshot
from lightning_ft.cli.main import main
from tests.harness import read_events
from tests.programs import run_python
from tests.releases import programs
from tests.releases.record import printed
from tests.releases.surface import surface

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def test_names_arguments_flags_and_config_keys_remain(release):
    assert set(recorded(release, "surface")) - set(surface()) == set()


def test_public_names_remain_where_pickles_look_for_them(release):
    for name, home in recorded(release, "homes").items():
        assert getattr(importlib.import_module(home), name) is getattr(lightning_ft, name)


def test_the_command_and_the_configs_remain_where_they_were(tmp_path):
    (script,) = entry_points(group="console_scripts", name="lightning-ft")
    assert (script.value, script.load()) == ("lightning_ft.cli.main:main", main)
    assert "snapshots" in run_python(tmp_path, "-m", "lightning_ft.cli", "--help").stdout
    assert importlib.import_module("lightning_ft.conf")
    assert importlib.import_module("lightning_ft.errors").EXIT_RESUMABLE == 75


@pytest.mark.parametrize(
    "imports",
    [
        "import lightning_ft; from lightning.pytorch import Trainer",
        "import lightning_ft; from lightning import Trainer",
        "from lightning.pytorch import Trainer; import lightning_ft",
        "from lightning_ft.errors import ReplicaFailed; from lightning.pytorch import Trainer",
    ],
)
def test_any_import_registers_the_strategies_names(tmp_path, imports):
    program = "print(*(type(Trainer(strategy=name).strategy).__name__ for name in ('fault_tolerant', 'guarded_ddp')))"
    assert "FaultTolerantStrategy GuardedDDPStrategy" in run_python(tmp_path, "-c", f"{imports}; {program}").stdout


@pytest.mark.parametrize(
    "program",
    [
        "import lightning_ft as ft; assert ft.strategy.FaultTolerantStrategy and ft.callbacks.snapshot.Snapshot",
        "import sys, lightning_ft; [sys.modules.pop(name) for name in list(sys.modules) if 'lightning_ft' in name]; "
        "import lightning_ft, lightning",
        "import sys, threading, lightning_ft; threading.Thread(target=__import__, args=['lightning']).start()\n"
        "while 'lightning' not in sys.modules: pass\n"
        "lightning_ft.FaultTolerantStrategy()",
    ],
    ids=["submodules as attributes", "imported anew", "from two threads"],
)
def test_lazy_imports_break_no_way_of_importing(tmp_path, program):
    assert "Traceback" not in run_python(tmp_path, "-c", program).stderr


@pytest.mark.parametrize("kind", ["automatic", "manual"])
def test_hooks_run_under_the_same_seeds(tmp_path, release, kind):
    assert programs.seeds(tmp_path, kind) == recorded(release, "seeds")[kind]


@pytest.mark.parametrize("kind", programs.KINDS)
def test_a_program_gives_the_same_bits(tmp_path, release, kind):
    assert programs.outcome(programs.train(tmp_path, kind)) == recorded(release, "outcomes")[kind]


def test_a_program_gives_the_same_bits_through_a_kill(tmp_path, release):
    assert programs.outcome(programs.train_through_a_kill(tmp_path)) == recorded(release, "outcomes")["automatic"]
    assert read_events(tmp_path, "lost")


def test_its_snapshot_resumes_to_the_uninterrupted_runs_bits(tmp_path, release):
    shutil.copytree(release / "snapshots", tmp_path / "snapshots")
    trainer = programs.train_through_a_kill(tmp_path, ckpt_path=latest_snapshot(tmp_path / "snapshots"))
    assert programs.outcome(trainer) == recorded(release, "outcomes")["automatic"]
    assert min(event["step"] for event in read_events(tmp_path, "snapshot")) > programs.SAVED_STEP


def test_its_snapshot_that_names_our_classes_resumes_too(tmp_path, release):
    shutil.copytree(release / "snapshots_with_objects", tmp_path / "snapshots")
    path = latest_snapshot(tmp_path / "snapshots")
    assert programs.Automatic.load_from_checkpoint(path, weights_only=False).hparams.faults.faults == [Fault(0, 100)]
    trainer = programs.train_with_objects(tmp_path, ckpt_path=path, weights_only=False)
    assert programs.outcome(trainer) == recorded(release, "outcomes")["automatic"]


@pytest.mark.parametrize("command", ["status", "report"])
def test_its_event_log_reads_the_same(release, command):
    assert_contains(printed(command, release), recorded(release, "commands")[command])


def test_its_event_log_opens_for_people(tmp_path, release, capsys):
    assert main(["status", str(release)]) == 0
    assert "killed by SIGKILL" in capsys.readouterr().out
    assert main(["report", str(release), "--output", str(tmp_path / "report.html")]) == 0
    assert "killed by SIGKILL" in (tmp_path / "report.html").read_text()


def assert_contains(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_contains(now[key], value)
    elif isinstance(then, list):
        for item, earlier in zip(now, then, strict=True):
            assert_contains(item, earlier)
    else:
        assert now == then
