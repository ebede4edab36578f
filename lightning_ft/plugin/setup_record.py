"""What a joiner has to know of the founders' set-up, and has to have in common with it."""

from typing import NamedTuple

from torch import nn

from lightning_ft.codec import Codec
from lightning_ft.coordinator import setup_transfer
from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.errors import TurnedAway, UnrelatedFailure
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.collectives.live_members import Transcript
from lightning_ft.plugin.failover.rank_zero import Pins

Shapes = dict[str, tuple[int, ...]]


class Origins(NamedTuple):
    """The first leader's, which all replicas go by, however their own machines were seeded."""

    seed: int
    shuffle_seed: str | None
    logger_pins: Pins


class SetupRecord(NamedTuple):
    """How the founders' set-up went."""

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
        return codec.loads(setup_transfer.fetch(config.setup, config.settings.pace))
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
