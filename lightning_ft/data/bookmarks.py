"""A place in a stream, as plain data. Snapshots store it, so its keys are a format."""

from typing import Any, TypedDict

from lightning_ft.data.loader_state import Value


class Opening(TypedDict):
    """How an epoch began. Attributes are given by path, where they may differ from those of a fresh loader."""

    attributes: dict[str, Value]
    first: str | None
    """The digest of the first batch."""
    is_first_epoch: bool
    set_by_reading: list[str]
    """The attributes that reading has been seen to change, in any epoch."""
    set_by_hooks: list[str] | None
    """Those that changed since the epoch before. None if there was none, or if it was left without notice."""
    history: "History | None"
    """Only in the first epoch, or if the loader has state that no attribute shows."""
    is_hidden: bool
    """Whether it has: in persistent workers, or in an iterator that outlasts an epoch."""


class History(TypedDict):
    """All that was asked of the loader before this epoch."""

    attributes: dict[str, Value]
    """At the start of its first epoch."""
    epochs: list[tuple[int, int, int]]
    """Runs of epochs that are alike: the first, the one after the last, and the calls of `next` in each."""
    is_whole: bool
    """False once it is too long to be repeated. Each epoch then counts as one call."""


class State(TypedDict):
    """The loader's own `state_dict`."""

    position: int
    digest: str | None
    """Of the batches before that position."""
    encoded: bytes


class Closing(TypedDict):
    """How an epoch ended."""

    attributes: dict[str, Value]
    is_all: bool
    """Whether reading has changed nothing but these."""
    is_exhausted: bool


class Place(TypedDict):
    """Where the next batch begins, what leads there, and how to tell that one has arrived."""

    epoch: int
    position: int
    reads: int
    """The calls of `next` in this epoch: one more than `position`, unless nothing was read ahead."""
    digest: str | None
    """Of all that they gave. None if a batch cannot be compared."""
    opening: Opening
    state: State | None
    closing: Closing | None


Bookmark = Place | tuple[int, int, dict[str, Any]]
"""The tuple is from release 0.1: an epoch, a position in it, and the loader's `state_dict` there."""
