"""What a folder of snapshots needs of the place that holds it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from lightning_ft.snapshots.format import Label

Location = Path | str
"""A local path, or a URL."""


class Files(Protocol):
    """The files of one folder, by name, for one thread. Failures are `OSError`s."""

    def names(self) -> list[str]:
        """Empty if the folder is missing."""

    def unfinished(self) -> list[Label]:
        """The snapshots that are being written, or whose writers died."""

    def size_of(self, name: str) -> int: ...

    def checksum_of(self, name: str) -> str: ...

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        """Adds a whole, durable file and returns its name, or adds none."""

    def remove(self, name: str) -> None:
        """It is no error if the file is gone."""

    def remove_leftovers(self, is_superseded: Callable[[Label], bool]) -> None:
        """Frees what dead writers left, as far as it can. A live writer loses at most one attempt."""

    def probe(self) -> None:
        """Really writes something: permissions say nothing of root, quotas or mounts."""


class Store(Protocol):
    """Holds no thread, socket or lock between uses, so it may be pickled, forked and shared by threads."""

    @property
    def path(self) -> Location: ...

    def path_of(self, name: str) -> Location: ...

    def open(self) -> AbstractContextManager[Files]: ...
