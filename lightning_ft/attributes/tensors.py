"""Weights and other tensors too large for a record. They are compared by digest, and copied only if they change."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from lightning_ft.attributes.undo import remember_tensor
from lightning_ft.codec.readback import Readback
from lightning_ft.transport.digests import digests


class LargeTensors:
    """Writes through `.data` raise no version counter, so only the values tell."""

    def __init__(self) -> None:
        self.changed: set[str] = set()
        """Those that have been seen to, if only in a step that was then taken back."""
        self.moved: set[str] = set()
        """Those that have between two reviews, which all members hold at the same points."""
        self.made: set[str] = set()
        """Those that a start hook has made, perhaps from weights that are others by the time of a resume."""
        self.digests: dict[str, str] = {}
        """As of the last review."""

    def review(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Returns those that differ from their last review, and were not known to change."""
        before, self.digests = self.digests, digests_of(tensors)
        self.moved |= {name for name, own in self.digests.items() if before.get(name, own) != own}
        news = self.moved - self.changed
        self.changed |= news
        return news


def digests_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return dict(zip(tensors, digests(tensors.values()), strict=True))


def copies_of(
    tensors: Mapping[str, Tensor], names: Iterable[str], *, recurs: bool = False
) -> dict[str, Callable[[], None]]:
    """For each, a function that puts its present values back."""
    readback = Readback(recurs=recurs)
    return {name: remember_tensor(tensors[name], readback) for name in names if name in tensors}
