"""Drafts: hidden files that become whole, durable files in one rename, or are cleared away.

A writer holds a lock on its draft. The kernel drops the lock when the writer dies, and not when it is merely slow or
frozen, so a draft that can be locked is abandoned.
"""

import errno
import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

_NAME = re.compile(r"\.(.+)\.[0-9a-f]{16}\.ft-draft")
_ABANDONED_AFTER_S = 3600.0  # for file systems without locks


class Draft(NamedTuple):
    """An open, locked file that no reader sees until it is published."""

    path: Path
    file: BinaryIO

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self, name: str) -> Path:
        """Raises `FileNotFoundError` if the draft was taken for abandoned and removed."""
        self.sync()
        target = self.path.with_name(name)
        os.rename(self.path, target)
        sync_folder(target.parent)
        return target


@contextmanager
def open_draft(folder: Path, stem: str) -> Iterator[Draft]:
    """Creates the folder and a draft in it. Nothing is left of the draft unless it was published."""
    make_folder(folder)
    # Not `random`: replicas are seeded alike, and a snapshot must not move the training's random numbers.
    path = folder / f".{stem}.{secrets.token_hex(8)}.ft-draft"
    file = path.open("xb")
    try:
        with suppress(OSError):  # never wait: whoever holds the lock may be frozen
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield Draft(path, file)
    finally:
        with suppress(OSError):  # on a full disk, closing fails again on what is still buffered
            file.close()
        with suppress(OSError):
            path.unlink()


def stem_of(name: str) -> str | None:
    """Returns the stem that a draft was opened with, or `None` if this is not a draft's name."""
    match = _NAME.fullmatch(name)
    return match[1] if match else None


def remove_if_abandoned(path: Path) -> None:
    # Opened for writing because NFS grants an exclusive lock on nothing else.
    with suppress(OSError), path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            if time.time() - path.stat().st_mtime < _ABANDONED_AFTER_S:
                return
        path.unlink()


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        with suppress(PermissionError):  # a parent may allow creating but not reading
            sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)
