"""A replica's whole state between two steps: the model's checkpoint, and the engine's own part of it.

Snapshots store it, so its keys are a format: add some with defaults, and change none without raising the version.
"""

from lightning_ft.engine.census import copy_attributes
from lightning_ft.engine.claim import Claim
from lightning_ft.engine.health import Health
from lightning_ft.engine.interfaces import SECTION, Checkpoint, Checkpointable, Phase
from lightning_ft.engine.policy import Backlog, Trait
from lightning_ft.engine.step import Step


class ReplicaState:
    """What a snapshot holds and a joiner is sent. Resuming and healing load it alike."""

    def __init__(self, model: Checkpointable, step: Step, health: Health, claim: Claim) -> None:
        self.model = model
        self.policy = step.policy
        self.census = step.phases.census
        self.phase = Phase.STEP
        """The one that would come next, if the state were saved now."""
        self._step = step
        self._health = health
        self._claim = claim

    @property
    def global_step(self) -> int:
        return self._step.model.global_step

    def save(self, *, final: bool = False, for_peer: bool = False) -> Checkpoint:
        checkpoint, step, census = self.model.save(final=final, for_peer=for_peer), self._step, self.census
        section = checkpoint[SECTION]
        section.update(
            backlog=list(step.backlog.windows),
            dropped=step.dropped,
            health=self._health.state_dict(),
            phase=self.phase.name,
            bookmarks=dict(census.bookmarks),
            attributes=copy_attributes(census.attributes),
            dormant={name: dict(found) for name, found in census.dormant.items()},
            inexact=self.policy.traits.get(Trait.INEXACT),
            claim=self._claim.state_dict(),
        )
        if for_peer:
            section["seen"] = (
                dict(self.policy.traits),
                self.policy.goes_without,
                step.phases.steps,
                set(census.common),
                set(census.personal),
            )
        return checkpoint

    def load(self, checkpoint: Checkpoint, *, from_peer: bool) -> None:
        """The checkpoint may be one that something else wrote."""
        section, step, census, policy = checkpoint.get(SECTION, {}), self._step, self.census, self.policy
        if from_peer:
            traits, policy.goes_without, step.phases.steps, common, personal = section["seen"]
            policy.traits, census.common, census.personal = dict(traits), set(common), set(personal)
            census.attributes = copy_attributes(section["attributes"])
            census.bookmarks = dict(section["bookmarks"])
            self._health.load_state_dict(section["health"])
        elif section.get("inexact"):
            policy.traits[Trait.INEXACT] = section["inexact"]
        census.dormant = {name: dict(found) for name, found in section.get("dormant", {}).items()}
        if "claim" in section:
            self._claim.load_state_dict(section["claim"], from_peer=from_peer)
        if self.model.load(checkpoint, from_peer=from_peer):
            step.backlog, census.bookmarks = Backlog(section["backlog"]), dict(section["bookmarks"])
            if not from_peer:
                census.restore(section.get("attributes", {}))
        step.dropped = section.get("dropped", 0)
