"""What a folder of snapshots needs of the place that holds it, and which place a `dirpath` names."""

import os
import pkgutil
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from lightning_ft.errors import ConfigurationError
from lightning_ft.snapshots.format import Label
from lightning_ft.snapshots.local import LocalStore
from lightning_ft.snapshots.remote import RemoteStore

# By scheme, which is also the extra's name. gcsfs's default class uses gRPC, which does not survive a fork.
BACKENDS = {"s3": "s3fs:S3FileSystem", "gs": "gcsfs.core:GCSFileSystem", "abfs": "adlfs:AzureBlobFileSystem"}
_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):/+(.*)", re.DOTALL)  # one slash will do: `Path` collapses the two
_BUCKET = re.compile(r"\w+://[A-Za-z0-9][A-Za-z0-9._-]{1,254}|abfs://[a-z0-9-]+@\w+\.(dfs|blob)\.core\.windows\.net")
_MAX_PREFIX_BYTES = 800  # a key has at most 1024, and the rest is for the snapshot's name

Location = Path | str
"""A local path, or a URL."""


class Store(Protocol):
    """The files of one folder, by name. It may be pickled, forked and shared by threads. Failures are `OSError`s."""

    @property
    def path(self) -> Location: ...

    def path_of(self, name: str) -> Location: ...

    def names(self) -> list[str]:
        """Empty if the folder is missing."""

    def unfinished(self) -> list[Label]:
        """The snapshots that are being written, or whose writers died."""

    def size_of(self, name: str) -> int: ...

    def checksum_of(self, name: str) -> str: ...

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        """Adds a whole, durable file and returns its name, or adds none."""

    def folders(self) -> list[str]:
        """A file in one of them has the name `folder/file`."""

    def filling(self, folder: str) -> AbstractContextManager[Path]:
        """A local folder to write to. On leaving, its files are in `folder`, which may have others' too."""

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes: ...

    def remove_folder(self, folder: str) -> None:
        """It is no error if it is gone."""

    def touch(self, name: str) -> None:
        """Creates the file and its folder, or else changes its stamp. It needs no room on a disk."""

    def stamp_of(self, name: str) -> object:
        """Good only for comparing with the same file's earlier stamp."""

    def remove(self, name: str) -> None:
        """It is no error if the file is gone."""

    def remove_leftovers(self, is_superseded: Callable[[Label], bool]) -> None:
        """Frees what dead writers left, as far as it can. A live writer loses at most one attempt."""

    def probe(self) -> None:
        """Really writes something: permissions say nothing of root, quotas or mounts."""


def store_at(dirpath: str | os.PathLike[str]) -> Store:
    """Touches neither the disk nor the network."""
    text = os.fspath(dirpath) if isinstance(dirpath, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigurationError(f"dirpath={dirpath!r}: expected the path of a folder, or the URL of a bucket.")
    if (url := _URL.fullmatch(text)) is None:
        return LocalStore(Path(os.path.realpath(os.path.expanduser(text))))
    scheme = _ALIASES.get(url[1].lower(), url[1].lower())
    bucket, _, rest = url[2].partition("/")
    if scheme not in BACKENDS or not _BUCKET.fullmatch(f"{scheme}://{bucket}"):
        raise ConfigurationError(  # without the text, which may hold a secret
            f"dirpath='{url[1]}://...': expected a URL such as s3://bucket/folder, gs://bucket/folder or "
            "abfs://container/folder. An endpoint and credentials go in the environment, such as AWS_ENDPOINT_URL."
        )
    folders = [part for part in rest.split("/") if part]
    # fsspec, through which Lightning loads the snapshot, gives these meanings of their own.
    marks = ["?", "::"] if scheme == "s3" else ["?", "::", "#"]
    if {".", ".."} & set(folders) or any(mark in rest for mark in marks) or not rest.isprintable():
        raise ConfigurationError(
            f"dirpath={text!r:.200}: the folder cannot have '.' or '..' as a part, or hold a control character or "
            f"any of {marks}."
        )
    if len("/".join(folders).encode()) >= _MAX_PREFIX_BYTES:
        raise ConfigurationError(f"dirpath={text!r:.200}: the folder's name is over {_MAX_PREFIX_BYTES} bytes long.")
    try:
        return RemoteStore(pkgutil.resolve_name(BACKENDS[scheme]), f"{scheme}://{bucket}", folders)
    except ImportError as error:
        raise ConfigurationError(f"dirpath={text!r} needs pip install 'lightning-ft[{scheme}]' ({error}).") from error
