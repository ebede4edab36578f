"""The package as users get it: installed outside the checkout, under the Hydra app of docs/hydra.md."""

import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import lightning
import pytest

from tests.harness import read_events
from tests.programs import run_python

CHECKOUT = Path(__file__).parents[1]
OFFLINE = (
    "--quiet",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
    "--no-cache-dir",
    "--disable-pip-version-check",
)


@pytest.fixture
def source(tmp_path):
    """A copy, since a build writes into its source. The examples are there to be left out of the package."""
    folder = tmp_path / "source"
    for name in ("lightning_ft", "conf", "examples"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """It borrows the dependencies. Python reads no .pth file in a borrowed folder, so no editable install shows."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    borrowed = [str(Path(lightning.__file__).parents[1]), *site.getsitepackages()]
    (packages_of(folder) / "borrowed.pth").write_text("\n".join(borrowed))
    return folder


def packages_of(environment):
    return environment / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def wheel(source):
    run_python(source, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir=../wheels", ".")
    (file,) = source.parent.glob("wheels/*.whl")
    return file


def git_url(source):
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message=All", "--no-verify"]):
        subprocess.run(["git", *settings, *command], cwd=source, check=True, capture_output=True, timeout=60)
    return f"git+{source.as_uri()}"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("package", [wheel, git_url])
def test_a_users_hydra_app_trains_through_kills(tmp_path, source, environment, package):
    python, packages, expected = environment / "bin/python", packages_of(environment), files_in(source / "lightning_ft")
    install = ("-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", package(source))
    run_python(tmp_path, *install, python=python)
    shutil.rmtree(source)
    assert files_in(packages / "lightning_ft") == expected
    assert {path.name.partition("-")[0] for path in packages.iterdir() if path.is_dir()} == {"lightning_ft"}
    where = "import importlib.util; print(importlib.util.find_spec('lightning_ft').origin)"
    assert Path(run_python(tmp_path, "-c", where, python=python).stdout).is_relative_to(packages)

    blocks = dict(
        re.findall(r"^```(\w+)\n(.*?)^```", (CHECKOUT / "docs/hydra.md").read_text(), re.DOTALL | re.MULTILINE)
    )
    (app := tmp_path / "app").mkdir()
    (app / "config.yaml").write_text(blocks["yaml"])
    (app / "app.py").write_text(blocks["python"])
    stdout = run_python(app, *shlex.split(blocks["sh"])[1:], python=python).stdout

    unharmed, harmed = re.findall(r"weights: (.*)", stdout)
    assert harmed == unharmed
    killed, plain = sorted((app / "runs").iterdir())
    assert [event["replica"] for event in read_events(killed, "lost")] == [0, 1]
    assert not read_events(plain, "lost")
    # With the default init_sync, equal weights would not have been sent.
    assert [event["to"] for event in read_events(killed, "init_sync")] == [[1, 2]]
