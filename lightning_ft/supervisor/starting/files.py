"""Makes the program's open files behave in replicas as they do in ddp's ranks.

A fork shares each file's offset. That suits a file that is only written, where a new leader and then the caller go on
from the last line. For one that is read, it mixes the replicas' records up. And a replica never runs Python's exit.
"""

import fcntl
import gc
import io
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import flush_console

_DESCRIPTORS = "/proc/self/fd"
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSORS = ("GzipFile", "BZ2File", "LZMAFile")


class OpenFiles:
    """The regular files that this process has open at one moment, apart from the console's."""

    def __init__(self) -> None:
        writable = {fd: flags for fd, flags in _regular_files() if flags & os.O_ACCMODE != os.O_RDONLY}
        writers = _writers_of(set(writable)) if writable else []
        self._writers = [each for each in writers if _is_plain(each)]
        self.compressed = sorted({type(each).__name__ for each in writers}.intersection(_COMPRESSORS))
        """Their compressors have a state, with which no other process can go on."""
        self.flush()
        two_way = (fd for fd, flags in writable.items() if flags & os.O_ACCMODE == os.O_RDWR)
        self._at_end = {fd: (os.fstat(fd).st_ino, _offset(fd)) for fd in two_way if _offset(fd) == os.fstat(fd).st_size}

    def flush(self) -> OSError | None:
        """Returns an error, if there was one. It is not the caller's, and the program's own next write may raise it."""
        failure = None
        for writer in self._writers:
            try:
                with suppress(ValueError, RuntimeError):
                    writer.flush()
            except OSError as error:
                failure = error
        return failure

    def flush_all(self) -> None:
        """Also those that have been opened since, and the console."""
        self.flush()
        OpenFiles()
        flush_console()

    def take_own_offsets(self, *, besides: int) -> None:
        """In a fork, for each file that can be read."""
        for fd, flags in _regular_files():
            if flags & os.O_ACCMODE == os.O_WRONLY or fd == besides:
                continue
            try:
                own = os.open(f"{_DESCRIPTORS}/{fd}", flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
            except OSError as error:
                if flags & os.O_ACCMODE == os.O_RDWR and flags & os.O_APPEND:
                    continue  # a log
                raise ConfigurationError(
                    f"{os.readlink(f'{_DESCRIPTORS}/{fd}')} is open, and a replica cannot open it for itself: "
                    f"{error.strerror}. Close it first, or pass start_method='script'."
                ) from None
            with suppress(OSError):  # Not all of the kernel's files have offsets.
                os.lseek(own, _offset(fd), os.SEEK_SET)
            os.dup2(own, fd, inheritable=os.get_inheritable(fd))
            os.close(own)

    def skip_to_ends(self) -> None:
        """Goes past what other processes have added to files that were at their end, and are not read from here."""
        for fd, (inode, offset) in self._at_end.items():
            with suppress(OSError):  # It has been closed.
                if (os.fstat(fd).st_ino, _offset(fd)) == (inode, offset):
                    os.lseek(fd, 0, os.SEEK_END)


def paths_being_written() -> set[str]:
    """On Linux, and without temporary files."""
    links = (f"{_DESCRIPTORS}/{fd}" for fd, flags in _regular_files() if flags & os.O_ACCMODE == os.O_WRONLY)
    return {path for link in links if os.path.islink(link) and os.path.exists(path := os.readlink(link))}


def _offset(fd: int) -> int:
    return os.lseek(fd, 0, os.SEEK_CUR)


def _regular_files() -> Iterator[tuple[int, int]]:
    """Each descriptor, with its flags."""
    statuses = {}
    for fd in map(int, os.listdir(_DESCRIPTORS if os.path.isdir(_DESCRIPTORS) else "/dev/fd")):
        with suppress(OSError):  # The listing's own is closed by now.
            statuses[fd] = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
    console = [statuses[fd][0] for fd in (1, 2) if fd in statuses]
    for fd, (status, flags) in statuses.items():
        if stat.S_ISREG(status.st_mode) and not any(os.path.samestat(status, each) for each in console):
            yield fd, flags


def _writers_of(descriptors: set[int]) -> list[Any]:
    found = [each for each in gc.get_objects() if _may_write(type(each))]
    # Logging flushes by itself, perhaps on a thread that holds the file's lock as we fork.
    logs = {_descriptor_of(getattr(each, "stream", None)) for each in found if isinstance(each, logging.StreamHandler)}
    return [each for each in found if _descriptor_of(each) in descriptors - logs]


def _may_write(kind: type) -> bool:
    return issubclass(kind, (*_BUFFERED, logging.StreamHandler)) or kind.__name__ in _COMPRESSORS


def _is_plain(file: Any) -> bool:
    return isinstance(getattr(getattr(file, "buffer", file), "raw", None), io.FileIO)


def _descriptor_of(file: Any) -> int | None:
    with suppress(AttributeError, OSError, ValueError):
        return int(file.fileno())
    return None
