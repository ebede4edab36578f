"""`lightning-ft snapshots DIR`: lists a folder's snapshots, and verifies them."""

import argparse
import json
from pathlib import Path
from typing import Any

from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots import Finding, SnapshotFolder

_SOME_DAMAGED = 3
_NONE_WHOLE = 4


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "snapshots",
        help="list and verify the snapshots in a folder",
        description="Lists the snapshots in a folder, newest first, and verifies their checksums. It changes nothing.",
        epilog=f"Exit status: 0 if all are whole, {_SOME_DAMAGED} if some are damaged, {_NONE_WHOLE} if there is none "
        "to resume from, 1 if the folder cannot be read.",
    )
    parser.add_argument("folder", metavar="DIR", help="the Snapshot callback's dirpath: a folder or a bucket's URL")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="list them without reading them")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    folder = SnapshotFolder(arguments.folder)
    findings = folder.survey(verify=arguments.verify)
    if isinstance(folder.path, Path) and not folder.path.exists():
        raise SnapshotError(f"There is no folder {folder.path}. Give the dirpath of the run's Snapshot callback.")
    rows = [_row(finding, arguments.verify) for finding in findings]
    latest = next((row["path"] for row in rows if row["state"] == "whole"), None)
    if arguments.json:
        print(json.dumps({"v": 1, "folder": str(folder.path), "latest": latest, "snapshots": rows}, indent=2))
    else:
        print(_as_text(str(folder.path), rows, latest).encode(errors="backslashreplace").decode())
    damaged = sum(finding.damage is not None for finding in findings)
    return _NONE_WHOLE if damaged == len(findings) else _SOME_DAMAGED if damaged else 0


def _row(finding: Finding, verified: bool) -> dict[str, Any]:
    entry = finding.entry
    return {
        "step": entry.step,
        "generation": entry.generation,
        "run": entry.run,
        "bytes": finding.size,
        "state": "damaged" if finding.damage else "whole" if verified else "unverified",
        "damage": finding.damage,
        "name": entry.name,
        "path": str(entry.path),
        "format": 2 if entry.folder else 1,
    }


def _as_text(folder: str, rows: list[dict[str, Any]], latest: str | None) -> str:
    if not rows:
        return f"{folder} holds no snapshots."
    columns = {"step": ">", "generation": ">", "run": "<", "bytes": ">", "state": "<", "name": "<"}
    table = [{name: name for name in columns}, *rows]
    widths = {name: max(len(str(row[name])) for row in table) for name in columns}
    lines = ["  ".join(f"{row[name]:{side}{widths[name]}}" for name, side in columns.items()).rstrip() for row in table]
    lines += [f"{row['name']} is damaged: {row['damage']}." for row in rows if row["damage"]]
    if latest:
        lines.append(f"A resumed run starts from {latest}")
    elif all(row["damage"] for row in rows):
        lines.append("None is whole, so a run would start afresh.")
    return "\n".join(lines)
