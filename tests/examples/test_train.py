"""The script from end to end, with real processes and signals."""

import math
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from examples.mingpt import train
from examples.mingpt.model import GPT
from examples.mingpt.report import weights_sha256
from lightning_ft import FaultToleranceError, latest_snapshot
from tests.examples.conftest import TEXT
from tests.programs import run_on_machines, run_python

SMOKE = ("experiment=smoke", "data.path=text.txt")
TRAINED_LOSS = math.log(len(set(TEXT))) / 2  # half of what guessing gives

Run = Callable[..., None]


@dataclass
class Reference:
    folder: Path
    stdout: str


@pytest.fixture(scope="module")
def reference(tmp_path_factory: pytest.TempPathFactory) -> Reference:
    """One run with no faults."""
    folder = tmp_path_factory.mktemp("reference")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return Reference(folder, run_python(folder, train.__file__, *SMOKE, "run_dir=done").stdout)


@pytest.fixture
def workspace(reference: Reference, tmp_path: Path) -> Path:
    """A copy of the reference's folder: `text.txt`, and the finished run in `done`."""
    shutil.copytree(reference.folder, tmp_path, dirs_exist_ok=True)
    return tmp_path


def hashes(stdout: str) -> list[str]:
    return re.findall(r"^weights sha256: ([0-9a-f]{64})$", stdout, re.MULTILINE)


def final_losses(stdout: str) -> list[float]:
    return [float(loss) for loss in re.findall(r"^final validation loss ([\d.]+)", stdout, re.MULTILINE)]


def snapshot_hash(run_dir: Path) -> str:
    snapshot = latest_snapshot(run_dir / "snapshots")
    assert snapshot is not None
    return weights_sha256(GPT.load_from_checkpoint(snapshot))


def test_a_run_trains_reports_and_stays_in_its_folder(reference: Reference) -> None:
    assert final_losses(reference.stdout)[0] < TRAINED_LOSS
    assert reference.stdout.splitlines()[-1] == f"weights sha256: {snapshot_hash(reference.folder / 'done')}"
    assert "train/loss=" in reference.stdout and "--- sample ---" in reference.stdout
    assert "resuming" not in reference.stdout and "\x1b" not in reference.stdout
    assert sorted(path.name for path in reference.folder.iterdir()) == ["done", "text.txt"]


def test_kills_are_reported_and_change_nothing(
    reference: Reference, workspace: Path, run_here: Run, capfd: pytest.CaptureFixture[str]
) -> None:
    run_here(*SMOKE, "faults=kill", "run_dir=killed")
    stdout, stderr = capfd.readouterr()
    assert hashes(stdout) == hashes(reference.stdout)
    assert re.findall(r"replica (\d) lost.*SIGKILL", stderr) == ["0", "1"]
    assert "Traceback" not in stderr
    assert "ft/faults=2" in stdout  # the third leader shows the bar
    assert not re.search(r"[^\n ] *\r", stdout)  # no bar leaves its line open for a fault's to join


def test_a_finished_run_resumes_and_says_so(
    reference: Reference, workspace: Path, run_here: Run, capfd: pytest.CaptureFixture[str]
) -> None:
    # Saved again by a Windows editor, it is still the same corpus.
    (workspace / "text.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    run_here(*SMOKE, "run_dir=done")
    stdout = capfd.readouterr().out
    assert "resuming from step 60" in stdout
    assert hashes(stdout) == hashes(reference.stdout)
    assert final_losses(stdout) == final_losses(reference.stdout)


def test_an_extended_run_equals_a_long_one(
    reference: Reference, workspace: Path, run_here: Run, capfd: pytest.CaptureFixture[str]
) -> None:
    run_here(*SMOKE, "run_dir=extended", "trainer.max_steps=33")
    run_here(*SMOKE, "run_dir=extended")
    stdout = capfd.readouterr().out
    assert "resuming from step 33" in stdout
    assert hashes(stdout)[1:] == hashes(reference.stdout)


def test_ddp_runs_and_reports_once(tmp_path: Path) -> None:
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    stdout = run_python(tmp_path, train.__file__, *SMOKE, "strategy=ddp", "trainer.devices=2", "run_dir=ddp").stdout
    assert hashes(stdout) == [snapshot_hash(tmp_path / "ddp")]
    assert final_losses(stdout)[0] < TRAINED_LOSS


def test_each_job_of_a_sweep_trains_in_its_own_folder(
    reference: Reference, workspace: Path, run_here: Run, capfd: pytest.CaptureFixture[str]
) -> None:
    run_here("-m", *SMOKE, "seed=1,0", "run_dir=sweep")
    stdout = capfd.readouterr().out
    seed_1, seed_0 = hashes(stdout)
    assert seed_1 != seed_0 == hashes(reference.stdout)[0]
    assert max(final_losses(stdout)) < TRAINED_LOSS
    jobs = sorted(path for path in (workspace / "sweep").iterdir() if path.is_dir())
    assert [snapshot_hash(job) for job in jobs] == [seed_0, seed_1]


def test_machines_with_folders_of_their_own_train_and_resume(
    reference: Reference, tmp_path: Path, run_here: Run
) -> None:
    folders = [tmp_path / name for name in "abc"]

    def run(*overrides: str) -> list[str]:
        def program(node: int) -> None:
            Path("text.txt").write_text(TEXT, encoding="utf-8")
            run_here(*SMOKE, "trainer.devices=1", "trainer.num_nodes=3", "run_dir=run", *overrides)

        statuses, outputs = run_on_machines(folders, program)
        assert statuses == [0, 0, 0]
        return outputs

    run("faults=kill", "trainer.max_steps=30")
    assert [latest_snapshot(folder / "run/snapshots") is not None for folder in folders] == [False, True, False]
    for step in (30, 60):
        outputs = run()
        assert f"resuming from step {step}" in "".join(outputs)
        assert [hashes(output) for output in outputs] == [hashes(reference.stdout)] * 3


def test_a_machine_with_another_text_is_refused(tmp_path: Path, run_here: Run) -> None:
    def program(node: int) -> None:
        Path("text.txt").write_text(TEXT[::-1] if node else TEXT, encoding="utf-8")
        run_here(*SMOKE, "trainer.devices=1", "trainer.num_nodes=2")

    statuses, outputs = run_on_machines([tmp_path / "a", tmp_path / "b"], program)
    assert statuses[1] == 1
    assert "error: replica 1 differs from the run's leader in the text" in outputs[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=absent.txt", "does not exist"),
        ("data.path=done", "is a folder"),
        ("data.path=empty.txt", "is empty"),
        ("data.path=short.txt", "too short"),
        ("data.path=binary.txt", "is binary"),
        ("data.path=reversed.txt", "another corpus"),  # the same length and alphabet
        ("model.n_embd=64", "model.n_embd=32 (now 64)"),
        ("model.n_head=4", "model.n_head=2 (now 4)"),
        ("model.n_head=5", "n_head=5"),
        ("seed=1", "seed=0 (now 1)"),
        ("seed=-1", "seed=-1"),
        ("trainer.max_steps=many", "trainer.max_steps='many'"),
        ("strategy.min_replicas=4", "min_replicas"),
        ("strategy=ddp faults=kill", "cannot survive faults"),
        ("callbacks.snapshot.dirpath=text.txt/snapshots", "cannot write"),
        ("run_dir=text.txt/run", "cannot write"),  # permission bits would not stop root
        ("run_dir=text.txt seed=0,1 -m", "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_harms_no_snapshot(
    overrides: str, message: str, workspace: Path, run_here: Run, capfd: pytest.CaptureFixture[str]
) -> None:
    for name, text in {"empty": "", "short": TEXT[:99], "binary": TEXT + "\0\1", "reversed": TEXT[::-1]}.items():
        (workspace / f"{name}.txt").write_text(text, encoding="utf-8")
    snapshots = workspace / "done" / "snapshots"
    before = {path: path.read_bytes() for path in snapshots.iterdir()}

    with pytest.raises(SystemExit) as stopped:
        run_here(*SMOKE, "run_dir=done", "trainer.max_steps=80", *overrides.split())

    stderr = capfd.readouterr().err
    assert stopped.value.code == 1
    assert stderr.splitlines()[-1].startswith("error: ") and message in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert {path: path.read_bytes() for path in snapshots.iterdir()} == before


def test_a_resumable_error_keeps_its_status_and_is_not_printed_again(
    run_here: Run, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    class Unfinished(FaultToleranceError, SystemExit):
        pass

    def stop(cfg: object) -> None:
        error = Unfinished("stopped at step 3")
        error.code = 75
        raise error

    monkeypatch.setattr(train, "train", stop)
    with pytest.raises(SystemExit) as stopped:
        run_here()
    assert stopped.value.code == 75
    assert "stopped at step 3" not in capfd.readouterr().err
