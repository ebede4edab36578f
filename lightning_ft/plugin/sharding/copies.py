"""What siblings each have a copy of: buffers, and weights that are not sharded over them. The copies may differ.

A checkpoint's folder has every worker's. On another layout, some have no worker to go to.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_ft.codec.shards import MARK, OWN, is_packed, is_sharded, map_tensors
from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.events import say
from lightning_ft.plugin.sharding.names import plain_name, some_of
from lightning_ft.plugin.sharding.sizes import Sizes, sizes_in, sizes_of
from lightning_ft.snapshots.parts_reader import LAYOUT, PartsReader, paste
from lightning_ft.transport.digests import digest


class Copies:
    """This worker's, in a folder. With the same tensor-parallel size, they are from its own place on that axis."""

    def __init__(self, trainer: Trainer, reader: PartsReader) -> None:
        self._reader = reader
        self._own_parts: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        now = sizes_of(trainer)
        index = trainer.global_rank % now.workers if reader.workers == now.workers else 0
        self.checkpoint = reader.checkpoint(index)
        self.saved_on = then = Sizes(*self.checkpoint[LAYOUT]["mesh"]) if reader.workers else now
        if then == now:
            self._note_own_parts(self.checkpoint)
            return
        has_its_place = then.tensor_parallel == now.tensor_parallel
        stride = now.tensor_parallel if has_its_place else 1
        sources = range(trainer.global_rank % stride, reader.workers, stride)
        if index != sources[0]:
            self.checkpoint = reader.checkpoint(sources[0])
        first, differing = _digests(self.checkpoint), set()
        for source in sources:
            other = self.checkpoint if source == sources[0] else reader.checkpoint(source)
            differing |= {name for name, _ in first.items() ^ _digests(other).items()}
            if has_its_place:
                self._note_own_parts(other)
            elif trainer.is_global_zero:
                weights = other.get("state_dict", {}).items()
                differing |= {name for name, value in weights if self._has_drifted(value)}
        _settle(trainer, self.checkpoint, then, differing, stride)

    def read(self, key: str, offsets: Iterable[int], sizes: Iterable[int]) -> Tensor:
        """As `PartsReader.read`."""
        starts = list(offsets)
        region = self._reader.read(key, starts, sizes)
        for part in self._own_parts.get(key, ()):
            paste(part[OWN], part[MARK]["offsets"], region, starts)
        return region

    def _note_own_parts(self, checkpoint: Checkpoint) -> None:
        def note(_: object, value: Any) -> Any:
            if is_packed(value) and value.keys() >= {OWN, "key"}:
                self._own_parts[value["key"]].append(value)
            return value

        map_tensors(checkpoint, note)

    def _has_drifted(self, value: Any) -> bool:
        if not (is_packed(value) and value.keys() >= {OWN, "key"}):
            return False
        firsts = self._reader.read(value["key"], value[MARK]["offsets"], value[MARK]["sizes"])
        return digest([firsts]) != digest([value[OWN]])


def settle_one_file(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """It has only the first worker's buffers."""
    if sizes_of(trainer).workers > 1 and SECTION in checkpoint:
        _settle(trainer, checkpoint, sizes_in(checkpoint[SECTION]), set(), stride=1)


def _settle(trainer: Trainer, checkpoint: Checkpoint, then: Sizes, differing: set[str], stride: int) -> None:
    """Takes out the buffers that are not persistent and belong to a place in the layout, so that they stay as built.

    Siblings that are `stride` apart are about to get the same copies, which among the saved workers were `differing`.
    """
    module, now = trainer.lightning_module, sizes_of(trainer)
    built, saved = _not_persistent(module), _buffers_in(checkpoint)
    exported = (*checkpoint.get("state_dict", ()), *checkpoint.get("exported", ()))
    persistent = {*map(plain_name, exported), *(_names(module) - built.keys())}
    by_place = differing | _built_differently(trainer, built, stride)
    for name in list(saved):
        plain, count = plain_name(name), saved[name].numel()
        own_count = built.get(plain, saved[name]).numel()
        if own_count != count and own_count * now.tensor_parallel == count * then.tensor_parallel:
            by_place.add(plain)  # It is split over the tensor-parallel workers.
        if plain in by_place and plain not in persistent:
            del saved[name]
    if trainer.is_global_zero and (kept := by_place - persistent):
        say(f"these buffers depend on a worker's place, and stay as this run has built them: {some_of(kept)}")
    if trainer.is_global_zero and (merged := by_place & persistent):
        say(f"these differed between the workers that saved them, and only the first's copy is used: {some_of(merged)}")


def _built_differently(trainer: Trainer, built: dict[str, Tensor], stride: int) -> set[str]:
    """All founders read the same checkpoint, and so come to this round."""
    replica, workers = getattr(trainer.strategy, "_replica", None), sizes_of(trainer).workers
    if replica is None or workers == stride or not replica.member.healed:
        return set()
    own = {name: digest([buffer]) for name, buffer in built.items() if not buffer.is_meta}
    found = replica.member.gather("the buffers that are not persistent", lambda: own)
    pairs = ((each, found.get(slot - slot % workers + slot % stride, each)) for slot, each in found.items())
    return {name for each, first in pairs for name, _ in each.items() ^ first.items()}


def _buffers_in(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """A snapshot has them in our section, and what a call leaves for its caller at the top."""
    return checkpoint.get(SECTION, checkpoint).get("buffers", {})


def _digests(checkpoint: Checkpoint) -> dict[str, str]:
    named = (*checkpoint.get("state_dict", {}).items(), *_buffers_in(checkpoint).items())
    return {plain_name(n): digest([value]) for n, value in named if isinstance(value, Tensor) and not is_sharded(value)}


def _names(module: nn.Module) -> set[str]:
    return {plain_name(name) for name, _ in module.named_buffers(remove_duplicate=False)}


def _not_persistent(module: nn.Module) -> dict[str, Tensor]:
    return {
        plain_name(f"{path}.{name}" if path else name): buffer
        for path, layer in module.named_modules(remove_duplicate=False)
        for name, buffer in layer._buffers.items()
        if buffer is not None and name in layer._non_persistent_buffers_set
    }
