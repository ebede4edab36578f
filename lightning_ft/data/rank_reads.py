"""Notices code that asks for its rank. Another replica would get another answer, and so other gradients."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_VARIABLES = frozenset({"RANK", "GLOBAL_RANK", "LOCAL_RANK", "NODE_RANK"})


class RankReads:
    """Its one flag is the whole process's, and a forked loader worker has its own."""

    seen = False

    @staticmethod
    def note() -> None:
        RankReads.seen = True

    @staticmethod
    def take() -> bool:
        """Whether the rank was read since the last call."""
        seen, RankReads.seen = RankReads.seen, False
        return seen

    @staticmethod
    @contextmanager
    def ignored() -> Iterator[None]:
        seen = RankReads.seen
        yield
        RankReads.seen = seen


class WatchedEnviron(type(os.environ)):  # type: ignore[misc]
    """The class of `os.environ` in a replica."""

    def __getitem__(self, key: str) -> Any:
        if key in _VARIABLES:
            RankReads.seen = True
        return super().__getitem__(key)
