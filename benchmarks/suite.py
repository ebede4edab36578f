"""Runs measures, each in a process of its own, and keeps what they find."""

import importlib
import importlib.util
import os
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import msgspec
import psutil

from benchmarks import processes, tables
from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Outcome, Results, Row
from benchmarks.jobs import Unavailable
from benchmarks.measures import (
    collectives,
    goodput,
    growth,
    healing,
    memory,
    recovery,
    samples,
    scale,
    script,
    sharded,
    short,
    snapshots,
    start,
    steps,
)

MEASURES: dict[str, Callable[[Effort], Findings]] = {
    "step-device": steps.device,
    "step-sharded": sharded.step,
    "short": short.short,
    "kill": recovery.kill,
    "script": script.script,
    "goodput": goodput.goodput,
    "freeze": recovery.freeze,
    "step-small": steps.small,
    "step-large": steps.large,
    "step-tiny": steps.tiny,
    "all-reduce": collectives.all_reduce,
    "heal": healing.heal,
    "heal-links": healing.on_links,
    "heal-tensors": healing.many_tensors,
    "snapshot": snapshots.snapshot,
    "memory": memory.memory,
    "memory-shard": sharded.memory,
    "hand-back": memory.hand_back,
    "start": start.start,
    "requests": scale.requests,
    "scale": scale.scale,
    "connections": scale.connections,
    "members": scale.members,
    "samples": samples.samples,
    "growth": growth.growth,
}
_BUSY_PERCENT = 25


def run(name: str, effort: Effort) -> Outcome:
    """A measure that fails, or is cut short, keeps the rows that it had found."""
    busy = psutil.cpu_percent(interval=0.3) > _BUSY_PERCENT
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcome.json")
        path.write_bytes(msgspec.json.encode(Outcome([], busy, error="it was cut short")))
        process = processes.fork(lambda: _measure(name, effort, path))
        try:
            process.join()
        finally:
            processes.end([process])
        outcome = msgspec.json.decode(path.read_bytes(), type=Outcome)
    outcome.seconds = time.monotonic() - began
    return outcome


def _measure(name: str, effort: Effort, path: Path) -> None:
    tempfile.tempdir = str(path.parent)  # so that the jobs' files go even if this process is killed
    outcome = msgspec.json.decode(path.read_bytes(), type=Outcome)
    try:
        for finding in MEASURES[name](effort):
            outcome.findings.append(finding)
            path.write_bytes(msgspec.json.encode(outcome))
        outcome.error = None
    except Unavailable as reason:
        outcome.findings.append(Row(name, None, detail=str(reason)))
        outcome.error = None
    except Exception as error:
        traceback.print_exc()
        outcome.error = f"{type(error).__name__}: {error}".splitlines()[0]
    path.write_bytes(msgspec.json.encode(outcome))


def load(folder: Path) -> Results:
    return msgspec.json.decode((folder / "results.json").read_bytes(), type=Results)


def save(results: Results, folder: Path) -> None:
    results.outcomes = {name: results.outcomes[name] for name in MEASURES if name in results.outcomes}
    (folder / "results.draft").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    (folder / "results.draft").replace(folder / "results.json")
    (folder / "results.md").write_text(tables.markdown(results), encoding="utf-8")


def draw(results: Results, folder: Path) -> bool:
    """In another process, since every job inherits what this one has imported."""
    if importlib.util.find_spec("matplotlib") is None:
        return False
    process = processes.fork(lambda: importlib.import_module("benchmarks.plots").draw(results, folder))
    process.join()
    return process.exitcode == 0


def describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    hardware = f"{len(os.sched_getaffinity(0))} cores ({models[0]}), {psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"{hardware}, Python {platform.python_version()}, torch {version('torch')}, Lightning {version('lightning')}"
