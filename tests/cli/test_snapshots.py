import json
import subprocess
import sys

import pytest

import lightning_ft
from lightning_ft import latest_snapshot
from lightning_ft.cli.main import main
from lightning_ft.snapshots import SnapshotFolder


@pytest.fixture
def paths(tmp_path):
    folder = SnapshotFolder(tmp_path)
    return [folder.write({"step": step}, run="a", generation=1, step=step, keep=3) for step in (5, 10)]


def report(capsys, *arguments):
    status = main(["snapshots", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_whole_snapshots_are_listed_newest_first(tmp_path, paths, capsys):
    status, found = report(capsys, tmp_path)

    assert (status, found["latest"]) == (0, latest_snapshot(tmp_path))
    assert {row["format"] for row in found["snapshots"]} == {1}
    assert [(row["step"], row["bytes"], row["state"]) for row in found["snapshots"]] == [
        (10, paths[1].stat().st_size, "whole"),
        (5, paths[0].stat().st_size, "whole"),
    ]


def test_damage_is_named_and_sets_the_status(tmp_path, paths, capsys):
    paths[1].write_bytes(b"torn")
    assert main(["snapshots", str(tmp_path)]) == 3
    output = capsys.readouterr().out
    assert f"{paths[1].name} is damaged" in output and output.endswith(f"starts from {paths[0]}\n")

    paths[0].write_bytes(b"torn")
    status, found = report(capsys, tmp_path)
    assert (status, found["latest"]) == (4, None)


def test_without_verifying_nothing_is_called_whole(tmp_path, paths, capsys):
    paths[1].write_bytes(b"torn")
    status, found = report(capsys, tmp_path, "--no-verify")
    assert (status, found["latest"], {row["state"] for row in found["snapshots"]}) == (0, None, {"unverified"})


def test_an_empty_folder_has_nothing_to_resume_from(tmp_path, capsys):
    assert main(["snapshots", str(tmp_path)]) == 4
    assert "holds no snapshots" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("folder", "words"),
    [("missing", "no folder"), ("step-1.ft3.ckpt", "Not a directory"), (".", "Upgrade"), ("ftp://host", "s3://")],
)
def test_what_cannot_be_read_is_one_line_and_status_1(tmp_path, monkeypatch, capsys, folder, words):
    (tmp_path / "step-1.ft3.ckpt").touch()
    monkeypatch.chdir(tmp_path)
    assert main(["snapshots", folder]) == 1
    output = capsys.readouterr()
    assert words in output.err and output.err.count("\n") == 1 and not output.out


def test_listing_and_verifying_load_no_torch(tmp_path, paths):
    # The bare parent package keeps this to the command's own imports.
    program = f"""
import argparse, sys, types
sys.modules["lightning_ft"] = package = types.ModuleType("lightning_ft")
package.__path__ = {list(lightning_ft.__path__)!r}
from lightning_ft.cli import snapshots
assert snapshots.run(argparse.Namespace(folder={str(tmp_path)!r}, verify=True, json=False)) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
