"""Records what a release does, once: `python -m tests.releases.record FOLDER`, with that release first on the path."""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import lightning_ft
from lightning_ft.cli.main import main
from tests.releases import programs
from tests.releases.surface import surface


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*map(str, arguments), "--json"])
    return json.loads(output.getvalue())


def record(folder):
    """In an empty working directory, so that the recorded paths are relative where they can be."""

    def store(name, value):
        (folder / name).write_text(json.dumps(value, indent=1) + "\n")

    def keep_snapshot(root, subfolder):
        (snapshot,) = Path(root, "snapshots").glob(f"step-{programs.SAVED_STEP:08d}-*")
        (folder / subfolder).mkdir()
        shutil.copy(snapshot, folder / subfolder)

    store("surface.json", surface())
    store("homes.json", {name: getattr(lightning_ft, name).__module__ for name in lightning_ft.__all__})
    store("outcomes.json", {kind: programs.outcome(programs.train(kind, kind)) for kind in programs.KINDS})
    store("seeds.json", {kind: programs.seeds(kind, kind) for kind in ("automatic", "manual")})
    programs.train_with_objects("objects")
    keep_snapshot("objects", "snapshots_with_objects")
    programs.train_through_a_kill("run")
    keep_snapshot("run", "snapshots")
    shutil.copytree("run/ft_events", folder / "ft_events")
    store("commands.json", {command: printed(command, folder) for command in ("status", "report")})


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory(prefix="release-") as scratch:
        os.chdir(scratch)
        record(target)
