"""Snapshots in a local or mounted folder, published by renaming a draft."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_ft.snapshots import drafts
from lightning_ft.snapshots.format import Label, checksum_of, file_name, save

_MAX_DRAFTS = 3


@dataclass(frozen=True)
class LocalStore:
    """A `Store` on a POSIX file system, where a synced draft becomes a snapshot in one rename."""

    path: Path

    def path_of(self, name: str) -> Path:
        return self.path / name

    def names(self) -> list[str]:
        try:
            with os.scandir(self.path) as listing:
                return [item.name for item in listing if _is_file(item)]
        except FileNotFoundError:
            return []

    def unfinished(self) -> list[Label]:
        return list(filter(None, (Label.parse(drafts.stem_of(name) or "") for name in self.names())))

    def size_of(self, name: str) -> int:
        return self.path_of(name).stat().st_size

    def checksum_of(self, name: str) -> str:
        return checksum_of(self.path_of(name))

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        # A live writer's draft can be taken for abandoned: in the instant before it is locked, or where locks do not
        # reach across machines. That costs one more write.
        for _ in range(_MAX_DRAFTS):
            with drafts.open_draft(self.path, label.stem) as draft:
                try:
                    return draft.publish(file_name(label, save(checkpoint, draft.file))).name
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        raise
        raise FileNotFoundError(f"something removed the unfinished file {_MAX_DRAFTS} times")

    def folders(self) -> list[str]:
        return [path.name for path in self.path.glob("*") if path.is_dir()]

    @contextmanager
    def filling(self, folder: str) -> Iterator[Path]:
        drafts.make_folder(path := self.path / folder)
        yield path
        drafts.sync_folder(path)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        with self.path_of(name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(self.path_of(folder), ignore_errors=True)

    def touch(self, name: str) -> None:
        drafts.make_folder(self.path)
        self.path_of(name).touch()

    def stamp_of(self, name: str) -> int:
        try:
            with self.path_of(name).open("rb") as file:  # NFS answers a mere `stat` from its cache
                return os.fstat(file.fileno()).st_mtime_ns
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise FileNotFoundError(name) from error
            raise

    def remove(self, name: str) -> None:
        self.path_of(name).unlink(missing_ok=True)

    def remove_leftovers(self, is_superseded: Callable[[Label], bool]) -> None:
        # Its lock tells whether a draft's writer lives, so there is no need to wait until it is superseded.
        for name in self.names():
            if drafts.stem_of(name) is not None:
                drafts.remove_if_abandoned(self.path_of(name))

    def probe(self) -> None:
        with drafts.open_draft(self.path, "probe") as draft:
            draft.file.write(bytes(4096))
            draft.sync()


def _is_file(item: os.DirEntry[str]) -> bool:
    """Not a pipe or a device, which could keep a reader for ever."""
    if item.is_symlink():
        return os.path.isfile(item)
    # A file that has just been pruned must stay in the listing, so that the reader notices and lists again.
    return item.is_file() or not os.path.lexists(item)
