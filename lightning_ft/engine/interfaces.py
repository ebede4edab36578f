"""What the engine needs of a model and its loop. `plugin/` has them for Lightning, and the simulator for a toy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lightning_ft.attributes.records import Record
from lightning_ft.engine.policy import Window

Checkpoint = dict[str, Any]
SECTION = "lightning_ft"
"""The key of our part of a checkpoint."""


class Phase(Enum):
    """A stretch of training at whose start a replica can be healed. Snapshots store the names."""

    STEP = "a step"
    VALIDATION = "a validation"
    EPOCH_END = "an epoch's last hooks"
    EPOCH_START = "an epoch's first hooks"


class Place(NamedTuple):
    """Where a resume goes on."""

    phase: Phase
    is_exact: bool
    """Whether it then does all that the run would have done, and nothing twice."""


class Trainable(Protocol):
    """The model within a step. Its *effects* are what batches change besides gradients, such as buffers and logs."""

    @property
    def global_step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def is_manual(self) -> bool:
        """Whether it updates its weights within a batch, after `Step.reduce`, rather than after the commit."""

    @property
    def is_sharded(self) -> bool:
        """Whether `parameters` are this worker's parts, and computing a batch takes its siblings too."""

    @property
    def keeps_gradients(self) -> bool:
        """Whether a manual model holds gradients that it has not reduced yet."""

    def steps_left(self, position: int) -> int:
        """In this epoch, counting the step that begins with the batch at `position`."""

    def parameters(self) -> Mapping[str, Tensor]:
        """Those whose `grad` is reduced."""

    def take_over(self, shard: int, positions: Sequence[int]) -> None:
        """Leaves the gradients and effects that these batches would have left on their own replica."""

    def reason_to_keep_whole(self, shard: int) -> str | None:
        """Why that shard's accumulated batches cannot be computed apart, if that is known beforehand."""

    def take_over_part(self, shard: int, positions: Sequence[int], share: Sequence[int]) -> Callable[[], Any]:
        """`take_over` and `take_effects` for some of a step's batches. `share`: all of that shard's that come here."""

    def doubt_about(self, shard: int, parts: Sequence[Any]) -> str | None:
        """From its parts' effects, in order: why they may not add up to what the shard's replica would have had."""

    def join_effects(self, parts: Sequence[Any]) -> Any:
        """Those of the whole shard."""

    def trying(self, shard: int, positions: Sequence[int]) -> AbstractContextManager[None]:
        """Within it, the parameters hold those batches' gradients. Afterwards nothing is left of them."""

    def make_up(self, windows: Sequence[Window]) -> None:
        """Adds batches that earlier steps went without to this replica's own gradients and effects."""

    def take_effects(self, shard: int) -> Callable[[], Any]:
        """Those of the shard that has just been computed. Only the function that it returns waits for a device."""

    def apply_effects(self, effects: Mapping[int, Any]) -> None:
        """Puts the committed step's, by shard in ascending order, in place of this replica's own."""

    def keep_shards(self, shards: Collection[int]) -> None:
        """The data of all others may be closed."""


class Rewindable(Protocol):
    """The model across a phase, and the part of its state that may be this replica's alone."""

    def mark(self, phase: Phase, *, fully: bool) -> None:
        """A phase begins. Without `fully` it is not expected to be lost, nor to change anything."""

    def unmark(self) -> None: ...

    def rewind(self) -> None:
        """Goes back to the mark."""

    def remember(self, phase: Phase) -> Callable[[], bool]:
        """A phase that is not a step begins. Returns a way back for when the run ends, which says if it got there."""

    def look(self, *, thorough: bool) -> Mapping[str, Record]:
        """The attributes that have ever changed. Unless `thorough`, large ones may be out of date.

        Only reading a record waits for a device.
        """

    def matters(self, attribute: str) -> bool:
        """Whether the weights may depend on it."""

    def is_pooled(self, attribute: str) -> bool:
        """Whether this replica has seen a collective through which it may reach the weights after all."""

    def bookmarks(self) -> list[Any]:
        """Where this replica's streams are, which no other can know."""


class Checkpointable(Protocol):
    """The model between two steps. Unless they are `alone`, all members save together, so saving may use rounds."""

    def save(self, *, final: bool = False, for_peer: bool = False) -> Checkpoint:
        """It may alias live tensors, and has a `SECTION`, to which the engine adds."""

    def load(self, checkpoint: Checkpoint, *, from_peer: bool) -> bool:
        """Returns whether every shard goes on in mid-epoch, at the very batch where it was saved.

        The `SECTION` says at which `phase` to go on, and has each slot's `attributes` and `bookmarks`.
        """

    def named_tensors(self) -> Mapping[str, Tensor]:
        """The large tensors that `save` aliases."""

    def destinations(self) -> Mapping[str, Tensor]:
        """A joiner's memory for a donor's `named_tensors`. The first call gets it ready."""

    def fingerprint(self) -> str:
        """Equal on replicas that have not drifted apart."""

    def non_finite(self) -> str | None:
        """The name of a weight that has ceased to be finite."""

    def alone(self) -> AbstractContextManager[None]:
        """Within it, nothing starts a round."""

    def leave_step(self) -> Place | None:
        """For good, to be saved: back to before the step, or on to after its update. None within the update."""
