"""What a joiner has to know of the founders' set-up, and has to have in common with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_ft.codec import Codec
from lightning_ft.coordinator import setup_transfer as shelf
from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.errors import InitMismatch, TurnedAway, UnrelatedFailure
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.collectives.live_members import Transcript

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Origins:
    """The first leader's, which all replicas go by, however their own machines were seeded."""

    seed: int
    shuffle_seed: str | None
    logger_pins: dict[str, Any]


@dataclass(frozen=True)
class SetupRecord:
    origins: Origins
    transcript: Transcript
    shapes: Shapes
    data: str | None
    """The training data's size, in words. None if it may differ between replicas or epochs."""


def read_setup(config: ReplicaConfig, codec: Codec) -> SetupRecord | None:
    """None for a founder."""
    if config.setup is None:
        return None
    if isinstance(config.setup, bytes):
        return codec.loads(config.setup)
    try:
        return codec.loads(shelf.fetch(config.setup, config.settings.heartbeat_timeout))
    except CoordinatorUnavailable as error:
        raise UnrelatedFailure(f"the set-up record could not be fetched: {error}") from None


def shapes_of(module: nn.Module) -> Shapes:
    return {name: tuple(p.shape) for name, p in module.named_parameters() if not nn.parameter.is_lazy(p)}


def check_model(theirs: Shapes, ours: Shapes) -> None:
    for name in [*theirs, *ours]:
        if theirs.get(name) != ours.get(name):
            raise TurnedAway(
                f"This machine cannot join the run, which has another model: {name!r} is "
                f"{theirs.get(name, 'absent')} there, and {ours.get(name, 'absent')} here."
            )


def check_data(theirs: str | None, ours: str | None) -> None:
    if theirs != ours:
        raise TurnedAway(f"This machine cannot join the run, which has other data: {theirs} there, and {ours} here.")


def check_same_start(starts: Mapping[int, object]) -> None:
    first = min(starts)
    if others := [slot for slot, start in starts.items() if start != starts[first]]:
        raise InitMismatch(
            f"Replicas {others} have resumed from another checkpoint than replica {first}. Give every machine the same "
            "file, or resume from a snapshot, of which the newest is taken."
        )
