"""Reads a `dirpath`."""

import os
import re
from pathlib import Path

from lightning_ft.errors import ConfigurationError
from lightning_ft.snapshots.local import LocalStore
from lightning_ft.snapshots.stores import Store

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):/(.*)", re.DOTALL)  # one slash, because `Path` collapses the two
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")
_MAX_PREFIX_BYTES = 800  # a key has at most 1024, and the rest is for the snapshot's name


def store_at(dirpath: str | os.PathLike[str]) -> Store:
    """Touches neither the disk nor the network."""
    text = os.fspath(dirpath) if isinstance(dirpath, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigurationError(f"dirpath={dirpath!r}: expected the path of a folder, or an s3:// URL.")
    if (url := _URL.fullmatch(text)) is None:
        return LocalStore(Path(os.path.realpath(os.path.expanduser(text))))
    if url[1].lower() not in ("s3", "s3a"):
        raise ConfigurationError(
            f"dirpath='{url[1]}://...': the only URLs at which snapshots can be kept are s3:// ones. Use the store's "
            "S3 interface, a local folder or a mounted, shared file system."
        )
    return _s3_store(text, [part for part in url[2].split("/") if part])


def _s3_store(text: str, parts: list[str]) -> Store:
    if not parts or not _BUCKET.fullmatch(parts[0]):
        raise ConfigurationError(  # without the text, which may hold a secret
            "dirpath='s3://...': expected s3://bucket/folder, with no host, port or password. Give those in "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    prefix = "".join(f"{part}/" for part in parts[1:])
    # fsspec, through which Lightning loads the snapshot, gives "?" and "::" meanings of its own.
    if {".", ".."} & set(parts) or "?" in prefix or "::" in prefix or not prefix.isprintable():
        raise ConfigurationError(
            f"dirpath={text!r:.200}: the folder cannot have '.' or '..' as a part, or hold '?', '::' or a control "
            "character."
        )
    if len(prefix.encode()) > _MAX_PREFIX_BYTES:
        raise ConfigurationError(f"dirpath={text!r:.200}: the folder's name is over {_MAX_PREFIX_BYTES} bytes long.")
    try:
        from lightning_ft.snapshots.s3 import S3Store
    except ImportError as error:
        raise ConfigurationError(f"dirpath={text!r} needs s3fs: pip install 'lightning-ft[s3]' ({error}).") from error
    return S3Store(parts[0], prefix)
