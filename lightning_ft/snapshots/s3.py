"""Snapshots under a prefix of an S3 bucket, where an object appears whole when its upload completes, or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from lightning_ft.snapshots.format import Entry, Label, checksum_of_chunks, file_name, save
from lightning_ft.snapshots.s3_client import Client, Refused, connect

PART_BYTES = 8 << 20
_MAX_PARTS = 10_000  # S3's limit
_MAX_PAGES = 1000
_MAX_UPLOADS = 3
_PROBE = ".lightning-ft-probe"


@dataclass(frozen=True)
class S3Store:
    bucket: str
    prefix: str
    """Empty, or ends with a slash."""

    @property
    def path(self) -> str:
        return self.path_of("").rstrip("/")

    def path_of(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    @contextmanager
    def open(self) -> Iterator["_Objects"]:
        with connect(self.bucket) as client:
            yield _Objects(client, self.prefix)


class _Objects:
    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix

    def names(self) -> list[str]:
        markers = {"ContinuationToken": "NextContinuationToken"}
        found = self._list("list_objects_v2", "Contents", markers, Delimiter="/")
        return [item["Key"].removeprefix(self._prefix) for item in found]

    def unfinished(self) -> list[Label]:
        return [label for label, _ in self._uploads()]

    def size_of(self, name: str) -> int:
        with _as_missing_file(name):
            return int(self._client.call("head_object", Key=self._prefix + name)["ContentLength"])

    def checksum_of(self, name: str) -> str:
        size = self.size_of(name)
        ranges = (f"bytes={start}-{min(start + PART_BYTES, size) - 1}" for start in range(0, size, PART_BYTES))
        requests = (self._client.request("get_object", Key=self._prefix + name, Range=span) for span in ranges)
        with _as_missing_file(name):
            return checksum_of_chunks(reply["Body"] for reply in self._client.run_each(requests))

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        # The name holds the checksum, and an object cannot be renamed. This file has no name, so no kill leaves it.
        with tempfile.TemporaryFile() as file:
            checksum = save(checkpoint, file)
            file.flush()
            name = file_name(label, checksum)
            for _ in range(_MAX_UPLOADS):
                try:
                    self._upload(file, self._prefix + name)
                    return name
                except Refused as refusal:
                    # Either may answer the retry of a request that succeeded, but whose reply was lost.
                    if refusal.code not in ("PreconditionFailed", "NoSuchUpload"):
                        raise
                    with suppress(FileNotFoundError):
                        if self.checksum_of(name) == checksum:
                            return name
                        raise FileExistsError(f"{name} exists, with other content") from refusal
        raise FileNotFoundError(f"something aborted the upload {_MAX_UPLOADS} times")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_missing_file(name):
            self._client.call("delete_object", Key=self._prefix + name)

    def remove_leftovers(self, is_superseded: Callable[[Label], bool]) -> None:
        for label, upload in self._uploads():
            if is_superseded(label):
                self._abort(upload)

    def probe(self) -> None:
        self._client.call("put_object", Key=self._prefix + _PROBE, Body=b"")
        with suppress(Refused):  # snapshots can be added, and pruning will warn
            self.remove(_PROBE)

    def _upload(self, file: BinaryIO, key: str) -> None:
        size = file.tell()
        if size <= PART_BYTES:
            self._create("put_object", Key=key, Body=os.pread(file.fileno(), size, 0))
            return
        upload = {"Key": key, "UploadId": self._client.call("create_multipart_upload", Key=key)["UploadId"]}
        part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))
        requests = (
            self._client.request("upload_part", PartNumber=n, Body=os.pread(file.fileno(), part_bytes, start), **upload)
            for n, start in enumerate(range(0, size, part_bytes), 1)
        )
        try:
            replies = enumerate(self._client.run_each(requests), 1)
            parts = [{"PartNumber": number, "ETag": reply["ETag"]} for number, reply in replies]
            self._create("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except Refused:  # a store that does not answer is left to the next writer
            self._abort(upload)
            raise

    def _create(self, method: str, **arguments: Any) -> None:
        try:
            self._client.call(method, IfNoneMatch="*", **arguments)
        except Refused as refusal:
            if refusal.code != "NotImplemented":
                raise
            # Still safe: an object of the same name has the same checksum.
            self._client.call(method, **arguments)

    def _abort(self, upload: dict[str, str]) -> None:
        with suppress(Refused):
            self._client.call("abort_multipart_upload", **upload)

    def _uploads(self) -> list[tuple[Label, dict[str, str]]]:
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        try:
            found = self._list("list_multipart_uploads", "Uploads", markers)
        except Refused:  # it takes a permission of its own, and snapshots are safe without it
            return []
        return [
            (entry.label, {"Key": upload["Key"], "UploadId": upload["UploadId"]})
            for upload in found
            if (entry := Entry.parse(upload["Key"].removeprefix(self._prefix), upload["Key"]))
        ]

    def _list(self, method: str, field: str, markers: dict[str, str], **arguments: str) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for _ in range(_MAX_PAGES):
            page = self._client.call(method, Prefix=f"{self._prefix}step-", **arguments)
            found += page.get(field, [])
            if not page.get("IsTruncated"):
                return found
            arguments |= {marker: page[source] for marker, source in markers.items() if source in page}
        raise OSError(f"its listing goes on for more than {_MAX_PAGES} pages")


@contextmanager
def _as_missing_file(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.status == 404:
            raise FileNotFoundError(name) from refusal
        raise
