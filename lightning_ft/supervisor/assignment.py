"""What a supervisor is given for one call of `fit`, `validate`, `test` or `predict`, and what it returns."""

from dataclasses import dataclass

from lightning_ft.membership.records import RunSpec


@dataclass(frozen=True)
class Assignment:
    spec: RunSpec
    node: int
    """The block that this machine asks for first. Past the last, it is a spare."""
    needed: int
    """How many replicas must answer the roll call."""
    checkpoint: tuple[int, ...] = (0, 0)
    """How recent the checkpoint is that this machine's founders start from."""
    hosts_coordinator: bool = False
    alone: bool = False
    """Whether no other machine can take part."""


@dataclass(frozen=True)
class Finish:
    result: bytes
    block: int
    is_global_zero: bool
    machines: int
    """How many have the result."""
