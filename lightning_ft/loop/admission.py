"""What a joiner has to know of the founders' set-up, and has to have in common with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_ft.codec import Codec
from lightning_ft.errors import InitMismatch, TurnedAway
from lightning_ft.launch import notes as shelf
from lightning_ft.launch.entry import Briefing, UnrelatedFailure
from lightning_ft.loop.collectives import Transcript
from lightning_ft.quorum.coordinators.interface import CoordinatorUnavailable

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Origins:
    """The first leader's, which all replicas go by, however their own machines were seeded."""

    seed: int
    shuffle_seed: str | None
    logger_pins: dict[str, Any]


@dataclass(frozen=True)
class FoundersNotes:
    origins: Origins
    transcript: Transcript
    shapes: Shapes
    data: str | None
    """The training data's size, in words. None if it may differ between replicas or epochs."""


def read_notes(briefing: Briefing, codec: Codec) -> FoundersNotes | None:
    """None for a founder."""
    if briefing.notes is None:
        return None
    if isinstance(briefing.notes, bytes):
        return codec.loads(briefing.notes)
    try:
        return codec.loads(shelf.fetch(briefing.notes, briefing.settings.heartbeat_timeout))
    except CoordinatorUnavailable as error:
        raise UnrelatedFailure(f"the founders' notes could not be fetched: {error}") from None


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
