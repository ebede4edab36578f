"""There is no default process group. Code that asks for one gets its rank and the world size, a warning or an error."""

import os
import warnings

import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.patches import Patch

# These ask all the time, and cope with the answer.
_AWARE = ("torch", "lightning", "lightning_ft", "lightning_utilities", "torchmetrics", "torchdata")


class _RankAndSize:
    """Enough of a group for `get_rank()`, `get_world_size()`, and so for `DistributedSampler(dataset)`."""

    def rank(self) -> int:
        return int(os.environ["RANK"])

    def size(self) -> int:
        return int(os.environ["WORLD_SIZE"])


def stand_in_for_default_group() -> None:
    stock = distributed_c10d._get_default_group

    def default_group() -> object:
        if dist.is_initialized():
            return stock()
        if Patch.ASKS_RANK.caller()[1]:
            return _RankAndSize()
        raise ConfigurationError(
            "torch.distributed was asked to use the default process group, and FaultTolerantStrategy has none: such a "
            "group cannot outlive a member. Use self.all_gather, or trainer.strategy's reduce, broadcast and barrier."
        )

    Patch.DEFAULT_GROUP.replace(default_group)
    _warn_of_fallbacks()


def _warn_of_fallbacks() -> None:
    """`get_rank() if is_initialized() else 0` takes every replica for rank 0 without any error."""
    # `is_initialized` reads this property, under whichever name it was imported, and torch.compile still knows it.
    stock, warned = Patch.WORLD.owner.WORLD, set[tuple[str, int]]()

    def world(cls: type) -> object:
        caller, is_torch = Patch.ASKS_IF_INITIALIZED.caller()
        if is_torch and caller.f_back is not None:
            caller = caller.f_back
        place = (caller.f_code.co_filename, caller.f_lineno)
        if place not in warned and caller.f_globals.get("__name__", "").partition(".")[0] not in _AWARE:
            warned.add(place)
            warnings.warn_explicit(
                f"{place[0]}:{place[1]} asks for the default process group, and FaultTolerantStrategy has none, so "
                "this code will act as if it ran alone. Use trainer.global_rank and trainer.world_size, or the RANK "
                "and WORLD_SIZE environment variables, and self.all_gather for collectives.",
                UserWarning,
                *place,
            )
        return stock.fget(cls)

    Patch.WORLD.replace(property(world, stock.fset))
