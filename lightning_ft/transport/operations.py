"""One call of a torch.distributed collective, as a value that can be performed on any view, and more than once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_ft.transport.channel import Channel
from lightning_ft.transport.headers import describe_header
from lightning_ft.transport.peers import Peers

__all__ = ["Operation", "Router", "describe_header"]


class Operation(ABC):
    """Its inputs are flat tensors on `device`, often the caller's own memory, and are only ever read.

    So are its results, which share no memory with the inputs. They stay as they are for as long as they are kept.
    """

    name: str
    is_p2p = False
    is_alike = False
    """Whether the result is the same on all of `ranks`."""
    source: int | None = None
    """The rank without which there is no answer."""
    device = torch.device("cpu")
    """With a GPU, it is performed through `DeviceOperations`."""

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank = rank
        self.ranks = tuple(ranks)
        """The global ranks that take part, this one included, in the order of their group."""

    def perform(self, channel: Channel, members: Sequence[int]) -> list[Tensor]:
        """For `Group.run`. `members[i]` is the global rank of the channel's rank i.

        The first present rank's contribution stands in for that of each absent one, so that shapes hold and a sum
        over the world's size stays a fair mean. For an absent `source`, that rank's own buffer does. What was to be
        received point to point from an absent rank keeps the values that it had.

        Raises:
            CollectiveMismatch: If a peer makes another call. Nothing but headers has been sent to it then.
        """
        return self._perform(Peers(self.rank, self.ranks, channel, members, self.device))

    def perform_with(self, peers: Peers) -> list[Tensor]:
        return self._perform(peers)

    def alone(self) -> list[Tensor]:
        """The results with no other rank present."""
        return self._perform(Peers(self.rank, self.ranks, None, [self.rank], self.device))

    @abstractmethod
    def _perform(self, peers: Peers) -> list[Tensor]: ...


Router = Callable[[Operation], list[Tensor]]
"""Decides where and when an operation is performed, and returns its results."""
