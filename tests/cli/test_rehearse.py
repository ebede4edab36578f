"""The command with fresh interpreters. tests/rehearsal has the programs that forks can stand in for."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lightning_ft.cli.main import main
from tests.harness import wait_until

REHEARSE = [sys.executable, "-m", "lightning_ft.cli", "rehearse"]
ROOT = Path(__file__).parents[2]
PROGRAM = """
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

CSVLogger("early").experiment  # This program never imports lightning_ft.
LightningCLI(BoringModel, seed_everything_default=0)
open("after", "w")
"""
HANGS = """
import os, subprocess, sys, tempfile, time
scratch = tempfile.TemporaryDirectory(prefix="rehearse")
assert os.environ["OWN_SITE"]
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], start_new_session=True)
print(os.getpid(), child.pid, flush=True)
time.sleep(100)
"""


@pytest.fixture
def options(tmp_path):
    for name in ("tmp", "work", "site"):
        (tmp_path / name).mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['OWN_SITE'] = os.getenv('WANDB_MODE', '')")
    variables = {"TMPDIR": str(tmp_path / "tmp"), "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'site'}"}
    yield {"cwd": tmp_path / "work", "env": os.environ | variables, "text": True, "stdout": subprocess.PIPE}
    assert not [*tmp_path.glob("tmp/rehearse*"), *tmp_path.glob("work/*")]


def test_a_lightning_cli_program(tmp_path, options):
    pytest.importorskip("jsonargparse")
    (tmp_path / "train.py").write_text(PROGRAM)
    trainer = {"strategy": "fault_tolerant", "accelerator": "cpu", "devices": 3, "logger": "CSVLogger"}
    trainer |= {"logger.save_dir": "logs", "limit_train_batches": 5, "limit_val_batches": 1}
    command = [sys.executable, tmp_path / "train.py", "fit", *(f"--trainer.{k}={v}" for k, v in trainer.items())]
    done = subprocess.run([*REHEARSE, "--steps", "12", "--", *command], timeout=200, **options)
    assert done.returncode == 0
    assert "on 3 replicas, at each step from 0 to 12" in done.stdout
    assert "follower (replica 2) was killed at step 2" in done.stdout
    assert "leader (replica 0) was killed at step 6" in done.stdout


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, None], ids=["Ctrl-C", "SIGTERM", "timeout"])
def test_no_process_outlives_it(options, signum):
    command = [*REHEARSE, "--timeout", "100" if signum else "2", "--", sys.executable, "-c", HANGS]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as cli:
        processes = [psutil.Process(int(pid)) for pid in cli.stdout.readline().split()]
        if signum:
            cli.send_signal(signum)
        assert cli.wait(30) == (128 + signum if signum else 1)
    assert len(processes) == 2
    wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes), 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "command is missing"),
        (["--steps", "9", "--"], "command is missing"),
        *((["--steps", steps, "--", "true"], "8 or more") for steps in ("7", "-1", "1.5", "many", "")),
        (["--timeout", "nan", "--", "true"], "number of seconds"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(["rehearse", *arguments])
    assert words in capsys.readouterr().err


def test_a_command_that_cannot_be_run(tmp_path, capsys):
    assert main(["rehearse", "--", str(tmp_path / "absent")]) == 1
    assert "Cannot run" in capsys.readouterr().err
