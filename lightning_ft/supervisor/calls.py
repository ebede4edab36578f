"""One call of `fit`, `validate`, `test` or `predict`: what a supervisor is given and returns, and what carries over."""

import os
from collections import defaultdict, deque
from dataclasses import dataclass

from lightning_ft.errors import ConfigurationError
from lightning_ft.membership.records import RunSpec
from lightning_ft.membership.sealing import TOKEN_VARIABLE


@dataclass(frozen=True)
class Assignment:
    """What a supervisor is to do in one call."""

    spec: RunSpec
    node: int
    """The block that this machine asks for first. Past the last, it is a spare."""
    needed: int
    """How many replicas must answer the roll call."""
    checkpoint: tuple[int, ...] = (0, 0)
    """How recent the checkpoint is that this machine's founders start from."""
    hosts_coordinator: bool = False
    is_private: bool = False
    """Whether no other machine can take part."""
    salvages: bool = False
    """Whether the caller needs the state of a run that ends early."""


@dataclass(frozen=True)
class Finish:
    result: deque[bytes]
    block: int
    is_global_zero: bool
    machines: int
    """How many have the result."""


@dataclass
class Calls:
    """What a program's earlier calls on several machines have settled."""

    count: int = 0
    block: int | None = None
    """That this machine held last. A spare keeps the one that it has taken."""
    machines: int | None = None
    """How many saw the last call through. The next one does not wait for the others."""
    is_global_zero: bool | None = None


_by_coordinator: defaultdict[str | None, Calls] = defaultdict(Calls)


def calls_with(coordinator: str | None) -> Calls:
    """For the whole process, since a program may make a new Trainer for each call."""
    return _by_coordinator[coordinator]


def read_token() -> bytes | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None
    # It often comes from a file, which one machine's editor may have saved differently from another's.
    if not (token := token.removeprefix("\ufeff").strip()):
        raise ConfigurationError(f"{TOKEN_VARIABLE} is set, but empty. Give it a secret, or unset it.")
    return os.fsencode(token)
