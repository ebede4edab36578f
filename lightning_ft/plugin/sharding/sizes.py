"""How a replica's workers share its model and its data."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer


class Sizes(NamedTuple):
    """Of one replica's device mesh. Tensor-parallel siblings have consecutive slots, and read the same data."""

    data_parallel: int = 1
    tensor_parallel: int = 1

    @property
    def workers(self) -> int:
        return self.data_parallel * self.tensor_parallel

    def data_shard(self, slot: int) -> int:
        return slot // self.tensor_parallel

    def data_shards(self, slots: int) -> int:
        return slots // self.tensor_parallel


def sizes_of(trainer: Trainer) -> Sizes:
    return getattr(trainer.strategy, "_sizes", Sizes())


def sizes_in(section: dict[str, Any]) -> Sizes:
    """Of the run that wrote our section of a checkpoint. Older releases did not shard, and left them out."""
    return Sizes(*section.get("sizes", ()))


def shards_its_model(trainer: Trainer) -> bool:
    """Even with one worker a replica, its weights may be `DTensor`s."""
    return hasattr(trainer.strategy, "_sizes")
