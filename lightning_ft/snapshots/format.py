"""The formats. Each must stay readable for ever: add another rather than change one. This is format 1:

    step-00000100-gen-1-rev-0.0-run-9f3c2a1b-5d41402abc4b2a76.ft1.ckpt

The file is exactly what `torch.save` wrote. All that we add is in the name, so one rename publishes everything. The
last field is the XXH3-64 of the file, which also means that two different files never compete for one name.
Format 2 is for sharded models. It is a folder, `<the same stem>-<16 digits of its own>.ft2`, which `manifest.py`
describes. It counts as a snapshot once there is an empty file beside it, of the same name with `.ckpt` added.

Every later format keeps the form `step-*.ft<version>.ckpt`, so that older readers know what they cannot read.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

FORMAT_VERSION = 2
"""The newest."""
# With these, a draft's name fits the usual limit of 255 bytes. A name that goes past them is not a snapshot's.
MAX_DIGITS = 18
MAX_RUN_LENGTH = 64
RUN_PATTERN = rf"[0-9A-Za-z_]{{1,{MAX_RUN_LENGTH}}}"

_COUNT = rf"([0-9]{{1,{MAX_DIGITS}}})"
_STEM = rf"step-{_COUNT}-gen-{_COUNT}-rev-{_COUNT}\.{_COUNT}-run-({RUN_PATTERN})"
_NAME = re.compile(rf"(?P<stem>{_STEM})-(?P<checksum>[0-9a-f]{{16}})\.ft(?P<version>[12])\.ckpt")
_ANY_VERSION = re.compile(rf"step-.*\.ft{_COUNT}\.ckpt")
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, order=True)
class Label:
    """Which snapshot a file holds. The fields are in order of precedence: greater is newer."""

    step: int
    generation: int
    revision: int
    """Counts the different states saved at this step. It comes from the run, so a late writer cannot jump ahead."""
    attempt: int
    """Counts the writes of this revision. It comes from the folder."""
    run: str

    @property
    def stem(self) -> str:
        return f"step-{self.step:08d}-gen-{self.generation}-rev-{self.revision}.{self.attempt}-run-{self.run}"

    def supersedes(self, other: "Label") -> bool:
        # A later generation may have fallen back to a lower step. Its files are not ours to judge.
        return other.run == self.run and other < self and other.generation <= self.generation

    @staticmethod
    def parse(stem: str) -> "Label | None":
        match = re.fullmatch(_STEM, stem)
        if match is None:
            return None
        step, generation, revision, attempt, run = match.groups()
        return Label(int(step), int(generation), int(revision), int(attempt), run)


@dataclass(frozen=True, order=True)
class Entry:
    """A file that is named as a snapshot. It may yet prove damaged."""

    label: Label
    name: str
    path: Path | str
    """What to resume from: the file, or in format 2 the folder. A URL is a string."""
    checksum: str
    """In format 2, only what sets its name apart."""

    @property
    def folder(self) -> str | None:
        """The name of the folder that holds its parts, if it has any."""
        return self.name.removesuffix(".ckpt") if self.name.endswith(".ft2.ckpt") else None

    @property
    def step(self) -> int:
        return self.label.step

    @property
    def generation(self) -> int:
        return self.label.generation

    @property
    def run(self) -> str:
        return self.label.run

    @staticmethod
    def parse(name: str, path: Path | str) -> "Entry | None":
        match = _NAME.fullmatch(name)
        if match is None or (label := Label.parse(match["stem"])) is None:
            return None
        if match["version"] == "2":
            path = type(path)(str(path).removesuffix(".ckpt"))
        return Entry(label, name, path, match["checksum"])

    @staticmethod
    def at(path: str) -> "Entry | None":
        """From what `latest_snapshot` has returned."""
        name = path.rstrip("/").rpartition("/")[2]
        return Entry.parse(name, path) or Entry.of_folder(name, path)

    @staticmethod
    def of_folder(name: str, path: Path | str = "") -> "Entry | None":
        """It may be unfinished."""
        return Entry.parse(f"{name}.ckpt", path) if name.endswith(".ft2") else None


def file_name(label: Label, checksum: str) -> str:
    return f"{label.stem}-{checksum}.ft1.ckpt"


def folder_name(label: Label, token: str) -> str:
    return f"{label.stem}-{token}.ft2"


def snapshots_in(names: Iterable[str]) -> set[str]:
    return set(filter(_NAME.fullmatch, names))


def is_newer_format(name: str) -> bool:
    match = _ANY_VERSION.fullmatch(name)
    return match is not None and int(match[1]) > FORMAT_VERSION


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return checksum_of_chunks(iter(lambda: file.read(_CHUNK_BYTES), b""))


def checksum_of_chunks(chunks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def save(checkpoint: dict[str, Any], file: BinaryIO) -> str:
    """Streams the checkpoint into the file, and returns the checksum of the bytes written."""
    import torch  # here, so that listing and verifying snapshots do not wait for it to load

    sink = _HashingSink(file)
    torch.save(checkpoint, sink)  # type: ignore[arg-type]  # it uses only `write` and `flush`
    if sink.error is not None:
        raise sink.error
    return sink.digest.hexdigest()


class _HashingSink:
    """Holds back the first I/O error, which torch's zip writer would bury under an "unexpected pos" of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = xxhash.xxh3_64()
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        if self.error is None:
            try:
                self._file.write(data)
                self.digest.update(data)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        """The file's owner flushes it."""
