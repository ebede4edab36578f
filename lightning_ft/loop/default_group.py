"""Warns of code that asks torch.distributed for a rank, since there is no default process group to answer."""

import sys
import warnings
from types import FrameType

import torch.distributed as dist

# These ask all the time, and cope with the answer.
_AWARE = ("torch", "lightning", "lightning_ft", "lightning_utilities", "torchmetrics", "torchdata")


def warn_when_asked() -> None:
    """`get_rank() if is_initialized() else 0` takes every replica for rank 0 without any error."""
    stock, warned = dist.is_initialized, set[tuple[str, int]]()

    def is_initialized() -> bool:
        caller = sys._getframe(1)
        place = (caller.f_code.co_filename, caller.f_lineno)
        if place not in warned and _is_unaware(caller):
            warned.add(place)
            warnings.warn(
                f"{place[0]}:{place[1]} asks for the default process group, and FaultTolerantStrategy has none, so "
                "this code will act as if it ran alone. Use trainer.global_rank and trainer.world_size, or the RANK "
                "and WORLD_SIZE environment variables, and self.all_gather for collectives.",
                stacklevel=2,
            )
        return stock()

    dist.is_initialized = is_initialized


def _is_unaware(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _AWARE
