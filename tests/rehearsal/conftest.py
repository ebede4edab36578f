import importlib
import multiprocessing
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_ft.cli.main import main
from lightning_ft.plugin.rehearsal.guards import install_if_rehearsed
from lightning_ft.rehearsal import program


@pytest.fixture
def rehearse(monkeypatch, capfd):
    """Rehearses a function, in forks that spare each run its imports. Returns the exit status and all that is said."""

    def run(function, steps=8):
        def in_child(environment):
            os.setsid()
            os.environ.update(environment)
            install_if_rehearsed()
            function()

        def start(command, environment):
            child = multiprocessing.get_context("fork").Process(target=in_child, args=[environment])
            child.start()
            return SimpleNamespace(pid=child.pid, poll=lambda: child.exitcode, wait=child.join)

        monkeypatch.setattr(program, "_start", start)
        status = main(["rehearse", "--steps", str(steps), "--timeout", "100", "--", "program"])
        assert not list(temporary.glob("rehearse*")) + list(temporary.glob("pymp*"))
        return status, "".join(reversed(capfd.readouterr()))

    importlib.import_module("torch._dynamo")  # Once, and not in each run.
    # Not under `tmp_path`, which can be too long for the sockets of a loader's workers.
    with tempfile.TemporaryDirectory() as name:
        temporary = Path(name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield run
