"""The snapshot that the end of a run depends on. Unlike the others, it has no successor to make up for it."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots.folder import SnapshotFolder

T = TypeVar("T")

PAUSES_S = (0.25, 1.0)
"""Short, since a machine that is being taken away has seconds left."""


def insist(write: Callable[[], T], sleep: Callable[[float], object] = time.sleep) -> T:
    for pause_s in PAUSES_S:
        with suppress(SnapshotError):
            return write()
        sleep(pause_s)
    return write()


def describe_loss(folder: SnapshotFolder, step: int, cause: object) -> str:
    try:
        newest = folder.latest()
    except SnapshotError as error:
        left = str(error)
    else:
        left = f"The newest good snapshot is {newest.path}." if newest else "There is no earlier snapshot."
    return f"Step {step} is NOT saved: {str(cause).rstrip('.')}. {left}"
