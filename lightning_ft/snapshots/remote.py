"""Snapshots in a bucket, through fsspec. Its backends do the paging, the retries and the uploads in parts."""

import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fsspec import AbstractFileSystem

from lightning_ft.deadlines import BackgroundCall
from lightning_ft.snapshots.format import Entry, Label, checksum_of_chunks, file_name, save

T = TypeVar("T")

PATIENCE_S = 120.0
"""The deadline of one call with all its retries. An upload gets as much again for each `_BYTES_PER_PATIENCE`."""
PART_BYTES = 8 << 20
_BYTES_PER_PATIENCE = 64 << 20
_READ_BYTES = 32 << 20
_S3_MAX_PARTS = 10_000
_S3_ATTEMPTS = 8  # botocore's pauses then add up to about a minute, so it gives up, and says why, before our deadline
_MAX_UPLOADS = 3
_PROBE = ".lightning-ft-probe"

# By process id and bucket: a file system is bound to fsspec's event loop, which does not survive a fork. A child keeps
# its parent's, unused. fsspec's own cache would drop them, and their finalizers stall the parent's connections.
_FILE_SYSTEMS: dict[tuple[int, str], AbstractFileSystem] = {}


class Refused(OSError):
    """S3's answer, with its code for the reason, such as NoSuchBucket."""


class RemoteStore:
    """A `Store` under a prefix of a bucket, where an object appears whole when its upload completes, or not at all."""

    def __init__(self, backend: type[AbstractFileSystem], bucket_url: str, folders: list[str]) -> None:
        self.path = "/".join([bucket_url, *folders])
        self._backend = backend
        self._bucket_url = bucket_url
        self._is_s3 = bucket_url.startswith("s3:")
        self._mode = "create"

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            listing = self._call("list_objects", lambda fs: fs.ls(self.path, detail=True))
            return [item["name"].rpartition("/")[2] for item in listing if item["type"] == "file"]
        with suppress(FileNotFoundError):  # a mistyped bucket must not pass for an empty folder; S3 has said so by now
            if not self._is_s3:
                self._call("list_objects", lambda fs: fs.ls(self._bucket_url))
            return []
        raise OSError(f"there is no bucket {self._bucket_url}")

    def unfinished(self) -> list[Label]:
        return [label for label, _ in self._uploads()]

    def size_of(self, name: str) -> int:
        return int(self._call("size", lambda fs: fs.size(self.path_of(name))))

    def checksum_of(self, name: str) -> str:
        return checksum_of_chunks(self._stretches(name, 0, self.size_of(name)))

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        # The name holds the checksum, and an object cannot be renamed. This file has no name, so no kill leaves it.
        with tempfile.TemporaryFile() as file:
            checksum = save(checkpoint, file)
            file.flush()
            name = file_name(label, checksum)
            for _ in range(_MAX_UPLOADS):
                try:
                    self._upload(file, name, self._mode)
                    return name
                except (FileExistsError, FileNotFoundError, Refused) as error:
                    with suppress(FileNotFoundError):  # it may answer the retry of a request whose reply was lost
                        if self.checksum_of(name) == checksum:
                            return name
                        raise FileExistsError(f"{name} exists, with other content") from error
                    if "(NotImplemented)" in str(error) and self._mode == "create":
                        self._mode = "overwrite"  # still safe: an object of the same name has the same checksum
                    elif not isinstance(error, FileNotFoundError) and "(ConditionalRequestConflict)" not in str(error):
                        raise
        raise FileNotFoundError(f"something aborted the upload {_MAX_UPLOADS} times")

    def folders(self) -> list[str]:
        with suppress(FileNotFoundError):
            listing = self._call("list_objects", lambda fs: fs.ls(self.path, detail=True))
            return [item["name"].rstrip("/").rpartition("/")[2] for item in listing if item["type"] == "directory"]
        return []

    @contextmanager
    def filling(self, folder: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as staged:
            yield Path(staged)
            for path in sorted(Path(staged).iterdir()):
                with path.open("rb") as file:
                    self._upload(file, f"{folder}/{path.name}".lstrip("/"), "overwrite")

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        stop = self.size_of(name) if length is None else start + length
        return b"".join(self._stretches(name, start, stop))

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            # One by one, since fsspec's own would take a bracket in the prefix for a pattern.
            for path in self._call("list_objects", lambda fs: fs.ls(self.path_of(folder), detail=False)):
                self.remove(f"{folder}/{path.rpartition('/')[2]}")

    def touch(self, name: str) -> None:
        self._call("upload", lambda fs: fs.pipe_file(self.path_of(name), secrets.token_bytes(8)))

    def stamp_of(self, name: str) -> bytes:
        return self._call("read", lambda fs: fs.cat_file(self.path_of(name)))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete", lambda fs: fs.rm_file(self.path_of(name)))

    def remove_leftovers(self, is_superseded: Callable[[Label], bool]) -> None:
        for label, upload in self._uploads():
            if is_superseded(label):
                with suppress(FileNotFoundError, Refused):
                    self._call_s3("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def probe(self) -> None:
        self._call("upload", lambda fs: fs.pipe_file(self.path_of(_PROBE), b""))
        with suppress(OSError):  # snapshots can be added, and pruning will warn
            self.remove(_PROBE)

    def _stretches(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        def read(first: int) -> bytes:
            end = min(first + _READ_BYTES, stop)
            return self._call("read", lambda fs: fs.cat_file(self.path_of(name), start=first, end=end))

        return map(read, range(start, stop, _READ_BYTES))

    def _upload(self, file: BinaryIO, name: str, mode: str) -> None:
        size = os.fstat(file.fileno()).st_size
        options = {"chunksize": max(PART_BYTES, size // _S3_MAX_PARTS + 1), "max_concurrency": 4} if self._is_s3 else {}

        def put(fs: AbstractFileSystem) -> None:
            # Not `fs.open`, which publishes half a file when it is closed after an error. The descriptor is this
            # call's own, since the call may outlive its deadline, and then `file`'s number may be another file's.
            with open(os.dup(file.fileno()), "rb", buffering=0) as own:
                own.seek(0)
                fs.put_file(f"/dev/fd/{own.fileno()}", self.path_of(name), mode=mode, **options)

        self._call("upload", put, size)

    def _uploads(self) -> list[tuple[Label, dict[str, Any]]]:
        """S3 keeps, and charges for, the parts of a killed upload. The other stores drop them after a week."""
        if not self._is_s3:
            return []
        prefix = self.path_of("").removeprefix(f"{self._bucket_url}/")
        try:
            found = self._call_s3("list_multipart_uploads", Prefix=f"{prefix}step-").get("Uploads", [])
        except Refused:  # it takes a permission of its own, and snapshots are safe without it
            return []
        return [(entry.label, item) for item in found if (entry := Entry.parse(item["Key"].removeprefix(prefix), ""))]

    def _call_s3(self, method: str, **arguments: str) -> Any:
        return self._call(method, lambda fs: fs.call_s3(method, Bucket=self._bucket_url[len("s3://") :], **arguments))

    def _call(self, what: str, action: Callable[[AbstractFileSystem], T], upload_bytes: int = 0) -> T:
        """Adds a deadline, and makes every failure an `OSError` that a folder cannot mistake for a damaged file."""
        key = os.getpid(), self._bucket_url

        def attempt() -> T:
            if (fs := _FILE_SYSTEMS.get(key)) is not None:
                with suppress(PermissionError):  # the keys may have been rotated since it connected
                    return action(fs)
            fs = _FILE_SYSTEMS[key] = self._connect()
            return action(fs)

        seconds = PATIENCE_S * (1 + upload_bytes // _BYTES_PER_PATIENCE)
        try:
            return BackgroundCall(attempt).wait(time.monotonic() + seconds).result()
        except Exception as error:
            # s3fs gives an unknown answer the errno of a bad disk, and keeps the answer itself as the cause.
            answer = str(error.__cause__) if self._is_s3 and hasattr(error.__cause__, "response") else ""
            is_local = self._is_s3 and getattr(error, "filename", None)  # such as a missing file of credentials
            if isinstance(error, FileNotFoundError | FileExistsError) and not is_local and "NoSuchBucket" not in answer:
                raise
            if answer:
                raise Refused(answer) from error
            _FILE_SYSTEMS.pop(key, None)  # so that a corrected endpoint or key is picked up
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"the store did not serve {what} within {seconds:g} s") from error
            raise OSError(f"{type(error).__name__}: {error}") from error

    def _connect(self) -> AbstractFileSystem:
        in_url = self._backend._get_kwargs_from_urls(self._bucket_url)  # Azure's account
        fs = self._backend(skip_instance_cache=True, use_listings_cache=False, **in_url)  # others write here too
        if self._is_s3:
            fs.config_kwargs = {"retries": {"total_max_attempts": _S3_ATTEMPTS}} | fs.config_kwargs
        return fs


def is_ours(system: AbstractFileSystem) -> bool:
    return any(system is each for each in _FILE_SYSTEMS.values())


S3Store = RemoteStore  # its name in the pickles of earlier releases
