"""How to tell a full or broken disk from a bug, and how to add to a file there without tearing it."""

import errno
import os
from collections import deque
from contextlib import suppress

_OF_THE_DISK = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE})
_OF_SQLITES_DISK = ("database or disk is full", "disk I/O error")
_MOST_SPOOLED_BYTES = 64 << 20


def storage_problem(error: BaseException | None) -> str | None:
    """In words, if the disk is behind this error. Libraries wrap the system's errors in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in _OF_THE_DISK:
            return os.strerror(error.errno)
        if type(error).__module__ == "sqlite3" and str(error) in _OF_SQLITES_DISK:
            return str(error)
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def append_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """All or nothing. With room it is a single write, which keeps the additions of several processes apart."""
    start = None
    try:
        with open(path, "ab", buffering=0) as file:
            written = file.write(data)
            start = file.tell() - written
            while written < len(data):
                written += file.write(data[written:])
    except OSError:  # NFS may raise it only on closing.
        with suppress(OSError):
            if start is not None and os.path.getsize(path) > start:
                os.truncate(path, start)
        raise


class Spool:
    """Records on their way to the end of a file. While that has no room, the first 64 MB of them wait here."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._records: deque[bytes] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._records)

    def add(self, record: bytes) -> None:
        if self._bytes < _MOST_SPOOLED_BYTES:
            self._records.append(record)
            self._bytes += len(record)

    def write(self) -> None:
        while self._records:
            append_whole(self._path, self._records[0])
            self._bytes -= len(self._records.popleft())
