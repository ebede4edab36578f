"""Opens the file that `ckpt_path` names, and checks a snapshot against its checksum in the pass that loads it."""

import io
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import urlopen

import xxhash
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots.format import Entry
from lightning_ft.snapshots.remote import PATIENCE_S

_WEB = ("http://", "https://")
_CHUNK_BYTES = 1 << 20
_ARCHIVE = b"PK\x03\x04"
"""How a file begins, unless it is in torch's older format."""


def checksum_in_name(path: str) -> str | None:
    """That of the file's name, or of what it links to. None if it is not named as a snapshot."""
    names = [urlsplit(path).path if path.startswith(_WEB) else path]
    if "://" not in path.removeprefix("file://"):
        names.insert(0, os.path.realpath(LocalFileSystem._strip_protocol(path)))
    entries = (Entry.parse(os.path.basename(name), name) for name in names)
    return next((entry.checksum for entry in entries if entry and not entry.folder), None)


@contextmanager
def opened(path: str) -> Iterator[Any]:
    """On leaving, a wrong checksum takes the place of whatever else the damage has caused."""
    expected = checksum_in_name(path)
    with _open(path) as file:
        if expected is None:
            yield file
            return
        hashing = _Hashing(file)
        try:
            yield hashing
        except Exception:
            hashing.compare(expected, path)
            raise
        hashing.compare(expected, path)


def mappable(file: Any) -> str | None:
    """A name by which torch can map a file that is `opened`. Unlike its path, no other file can take that one over."""
    try:
        name = f"/proc/self/fd/{file.fileno()}"
        with open(name, "rb") as again, mmap.mmap(again.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
            return name if mapped[:4] == _ARCHIVE else None
    except (AttributeError, OSError, ValueError):  # It is remote or empty, or the system cannot map it.
        return None


@contextmanager
def _open(path: str) -> Iterator[IO[bytes]]:
    if path.startswith(_WEB):
        with tempfile.TemporaryFile() as file, urlopen(path, timeout=PATIENCE_S) as response:
            shutil.copyfileobj(response, file)
            file.seek(0)
            yield file
    else:
        with url_to_fs(path)[0].open(path, "rb") as file:
            yield file


class _Hashing(io.RawIOBase):
    """Torch reads the archive's index at the end, and then its records in order. So little is read a second time."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._digest = xxhash.xxh3_64()
        self._hashed = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def fileno(self) -> int:
        return int(self._file.fileno())

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        if 0 < start - self._hashed <= _CHUNK_BYTES:  # headers and padding
            self.seek(self._hashed)
            self._add(self._file.read(start - self._hashed))
            self.seek(start)
        count: int = self._file.readinto(buffer)
        if start <= self._hashed:
            self._add(memoryview(buffer)[self._hashed - start : count])
        return count

    def compare(self, expected: str, path: str) -> None:
        self.seek(self._hashed)
        while chunk := self._file.read(_CHUNK_BYTES):
            self._add(chunk)
        if self._digest.hexdigest() != expected:
            raise SnapshotError(
                f"The snapshot {path} is truncated or damaged: its {self._hashed} bytes do not match the checksum in "
                "its name. Pass ckpt_path=latest_snapshot(folder), which finds the newest whole one. If you have "
                "edited the file, give it another name."
            ) from None

    def _add(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        self._hashed += len(data)
