"""A replica's whole state between two steps: the model's checkpoint, and the engine's own part of it.

Snapshots store it, so its keys are a format: add some with defaults, and change none without raising the version.
"""

from typing import Any

from lightning_ft.engine.health import Health
from lightning_ft.engine.interfaces import SECTION, Checkpoint, Checkpointable
from lightning_ft.engine.policy import Backlog
from lightning_ft.engine.step import Step


class ReplicaState:
    """What a snapshot holds and a joiner is sent. Resuming and healing load it alike."""

    def __init__(self, model: Checkpointable, step: Step, health: Health) -> None:
        self.model = model
        self.bookmarks: dict[int, list[Any]] = {}
        """Each slot's, as of the last audit."""
        self._step = step
        self._health = health

    @property
    def global_step(self) -> int:
        return self._step.model.global_step

    def save(self, *, final: bool = False, for_peer: bool = False) -> Checkpoint:
        checkpoint, step = self.model.save(final=final, for_peer=for_peer), self._step
        section = checkpoint[SECTION]
        section.update(backlog=list(step.backlog.windows), dropped=step.dropped, bookmarks=dict(self.bookmarks))
        section["health"] = self._health.state_dict()
        if for_peer:
            section["obstacle"] = step.policy.obstacle
        return checkpoint

    def load(self, checkpoint: Checkpoint, *, from_peer: bool) -> None:
        """The checkpoint may be one that something else wrote."""
        section, step = checkpoint.get(SECTION, {}), self._step
        if self.model.load(checkpoint, from_peer=from_peer):
            step.backlog, self.bookmarks = Backlog(section["backlog"]), section["bookmarks"]
        step.dropped = section.get("dropped", 0)
        if from_peer:
            step.policy.obstacle = section["obstacle"]
            self._health.load_state_dict(section["health"])
