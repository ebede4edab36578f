"""Saves a sharded checkpoint while training waits: for `ModelCheckpoint`, `save_checkpoint`, and the end of a call."""

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_ft.codec.shards import is_packed, map_tensors
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.member import Member
from lightning_ft.engine.twins import twins_of
from lightning_ft.errors import ConfigurationError, SnapshotError
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.snapshots import drafts
from lightning_ft.snapshots.local import LocalStore
from lightning_ft.snapshots.manifest import META
from lightning_ft.snapshots.parts_reader import LAYOUT, PartsReader

SaveFile = Callable[[Checkpoint, Any], None]

TRUSTING = functools.partial(torch.load, map_location="cpu", weights_only=False)
"""For what this very program has written."""

_VISIBLE_WITHIN_S = 65.0
"""NFS may show a folder as it was a minute ago."""


def local_path(path: Any) -> Path:
    text = str(path).removeprefix("file://")
    if "://" in text:
        raise ConfigurationError(
            f"A sharded checkpoint is put together in a local or mounted folder, not at {text.partition(':')[0]}://. "
            "Give ModelCheckpoint a folder that all machines share. Snapshot can write to a bucket."
        )
    return Path(os.path.abspath(os.path.expanduser(text)))


def save_together(member: Member, packed: Checkpoint, path: Path, as_one_file: SaveFile | None = None) -> None:
    """One twin writes each part, and the leader puts the whole in its place. A loss has all of it done again."""
    from lightning_ft.snapshots import parts_writer

    def attempt() -> None:
        view = member.view
        target = Path(member.exchange("the path of a checkpoint", str(path))[view.leader])
        store, draft = LocalStore(target.parent), f"{_draft_of(target)}{view.lineage}-{view.number}-{member.rounds}"
        write = functools.partial(
            parts_writer.write_part, store, draft, packed, member.slot % member.workers, member.workers
        )
        _insist_on(member, target, draft, write if twins_of(member).leads else None)
        conclude = functools.partial(_conclude, target, draft, member.workers, as_one_file)
        _insist_on(member, target, draft, conclude if member.leads else None)

    member.gather("saving a checkpoint", attempt)


def save_alone(part_of: Callable[[int], Checkpoint], workers: int, path: Path, as_one_file: SaveFile | None) -> None:
    """From one worker's packed checkpoint after another. Each is freed before the next is made."""
    from lightning_ft.snapshots import parts_writer

    draft = f"{_draft_of(path)}{os.getpid()}"
    try:
        for index in range(workers):
            parts_writer.write_part(LocalStore(path.parent), draft, part_of(index), index, workers)
        _conclude(path, draft, workers, as_one_file)
    finally:
        shutil.rmtree(path.with_name(draft), ignore_errors=True)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def open_own(path: Path | str) -> PartsReader:
    return PartsReader(str(path), TRUSTING)


def check_shared(collectives: Collectives, folder: Path, what: str, timeout: float) -> None:
    """Before training, rather than at the first checkpoint."""
    member = collectives.member
    probe = folder / f".shared-{member.view.lineage}"

    def look() -> bool:
        if member.leads:
            drafts.make_folder(folder)
            probe.touch()
        member.exchange(f"the probe of {what}", None)
        deadline = time.monotonic() + min(_VISIBLE_WITHIN_S, timeout / 2)
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return probe.exists()

    blind = [slot for slot, sees in member.gather(f"the sharing of {what}", look).items() if not sees]
    if member.leads:
        probe.unlink(missing_ok=True)
    if blind:
        raise ConfigurationError(
            f"Workers {blind} do not see what worker {member.view.leader} writes to {folder}. Each writes its part of "
            f"the model there, so {what} has to be on a file system that all machines share."
        )


def check_writable(member: Member, folder: Path) -> None:
    """Before training, rather than after it."""

    def probe() -> str | None:
        try:
            drafts.make_folder(folder)
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-", buffering=0) as file:
                file.write(b"?")
        except OSError as error:
            return f"{type(error).__name__}: {error}"
        return None

    problems = member.gather(f"the probe of {folder.name}", probe)
    if member.leads:
        with suppress(OSError):
            folder.rmdir()  # if it is empty
    if problem := next(filter(None, problems.values()), None):
        raise ConfigurationError(
            f"The workers leave the model in {folder} when the call ends, and cannot write there ({problem}). Mend "
            "that, or pass another default_root_dir."
        )


def _draft_of(target: Path) -> str:
    return f".{target.name[:150]}.ft-parts-"


def _insist_on(member: Member, target: Path, draft: str, action: Callable[[], None] | None) -> None:
    """All raise alike if anyone's `action` fails, since a replacement would fail too."""
    problem = None
    try:
        if action is not None:
            action()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem := next(filter(None, member.exchange("the parts of a checkpoint", problem).values()), None):
        shutil.rmtree(target.with_name(draft), ignore_errors=True)
        raise SnapshotError(f"Cannot write {target} ({problem}). Earlier checkpoints are untouched.")


def _conclude(target: Path, draft: str, workers: int, as_one_file: SaveFile | None) -> None:
    from lightning_ft.snapshots import parts_writer

    parts_writer.finish(LocalStore(target.parent), draft, workers)
    whole, aside = target.with_name(draft), target.with_name(f"{draft}-before")
    if target.is_dir() and not target.is_symlink() and not (target / META).exists() and any(target.iterdir()):
        raise IsADirectoryError("it is a folder that holds something else than a checkpoint")
    if as_one_file is None:
        if os.path.lexists(target):
            target.rename(aside)
        whole.rename(target)
        drafts.sync_folder(target.parent)
    else:
        reader = open_own(whole)
        checkpoint = map_tensors(reader.checkpoint(), functools.partial(_whole, reader))
        del checkpoint[LAYOUT]
        if target.is_dir():
            target.rename(aside)
        as_one_file(checkpoint, target)
    for leftover in (each for each in target.parent.iterdir() if each.name.startswith(_draft_of(target))):
        remove(leftover)


def _whole(reader: PartsReader, path: object, value: Any) -> Any:
    if not is_packed(value):
        return value
    return reader.read_whole(value["key"]) if "key" in value else None
