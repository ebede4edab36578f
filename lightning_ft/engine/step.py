"""A training step: this replica's own batches, the takeover of lost replicas', and what a step has to go without."""

from typing import Any

from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.interfaces import Trainable
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Backlog, Policy, Window
from lightning_ft.transport.backend import GradientBackend

_Share = tuple[dict[int, Any], list[Window]]
"""A member's part of a step, besides gradients: the effects of its shards, and the batches that it has made up."""


class Step:
    """The step under way. The loop calls `add_batch` before each of its own batches, and `commit` after the last."""

    def __init__(
        self, model: Trainable, member: Member, policy: Policy, backend: GradientBackend, log: ReplicaLog
    ) -> None:
        self.model = model
        self.policy = policy
        self.window: list[int] = []
        """The positions, in their epoch, of the step's batches so far."""
        self.backlog = Backlog()
        self.dropped = 0
        """How many batches the run has gone without for good."""
        self._member = member
        self._log = log
        self._gradients = Gradients(model, member, backend, ordered=policy.ordered)
        self._missed_a_reduction: set[int] = set()
        self._unreduced: dict[int, list[int]] = {}
        """By slot, the earlier batches whose gradients a manual model has left on that replica alone."""
        self._keeps_gradients = False

    def add_batch(self, position: int) -> None:
        self.window.append(position)

    def reduce(self) -> None:
        """Ends a manual model's backward pass, after which it clips and updates."""
        self._keeps_gradients = False
        self._gradients.bank(self._member.slot)
        present = self._gradients.commit(f"a backward pass of {self._name}", lambda: None)
        self._missed_a_reduction |= set(range(self._member.size)) - present.keys()
        self._unreduced = {slot: batches for slot, batches in self._unreduced.items() if slot not in present}

    def skip_reduction(self) -> None:
        """Ends a manual model's backward pass whose gradients stay on this replica for now."""
        self._keeps_gradients = True

    def commit(self) -> None:
        """Ends the step. The loop never sees a failed one: it is repeated in here until the live members agree."""
        model, member = self.model, self._member
        if made_up := self._due_from_backlog():
            model.make_up(made_up)
        effects = {member.slot: model.take_effects(member.slot)}
        if model.is_manual:
            shares = member.gather(self._name, lambda: (effects, made_up))
        else:
            self._gradients.bank(member.slot, weight=1 + len(made_up))
            shares = self._gradients.commit(self._name, lambda: (self._take_over_lost_shards(effects), made_up))
        self._settle(list(shares.values()))
        member.vitals.has_committed = True
        member.vitals.step = model.global_step + (not model.is_manual)
        self.window, self._missed_a_reduction = [], set()

    def end_epoch(self) -> None:
        self.window = []
        self._drop_backlog("the epoch ended")

    def close_unused_shards(self) -> None:
        owed = [shard for shard, _ in self.backlog.windows]
        self.model.keep_shards({*self._member.view.shards_of(self._member.slot), *owed})

    @property
    def _name(self) -> str:
        return f"the step of epoch {self.model.epoch}, batch {self.window[-1]}"

    def _take_over_lost_shards(self, effects: dict[int, Any]) -> dict[int, Any]:
        """Runs in each view that attempts the step. What an earlier one has computed is kept, in `effects` too."""
        for shard in self._member.view.shards_of(self._member.slot) if self.policy.fixed else ():
            if shard not in effects:
                self.model.take_over(shard, tuple(self.window))
                self._gradients.bank(shard)
                effects[shard] = self.model.take_effects(shard)
        return dict(effects)

    def _due_from_backlog(self) -> list[Window]:
        if not self.backlog.windows or self.policy.obstacle:
            return []
        model, member = self.model, self._member
        return self.backlog.share_of(member.slot, member.live, model.steps_left(self.window[0]), model.global_step)

    def _settle(self, shares: list[_Share]) -> None:
        effects = {shard: effect for by_shard, _ in shares for shard, effect in by_shard.items()}
        self.model.apply_effects({shard: effects[shard] for shard in sorted(effects)})
        absent = (set(range(self._member.size)) - effects.keys()) | self._missed_a_reduction
        missed = [(shard, (*self._unreduced.pop(shard, ()), *self.window)) for shard in sorted(absent)]
        for slot in effects.keys() - absent if self._keeps_gradients else ():
            self._unreduced.setdefault(slot, []).extend(self.window)
        self.backlog.settle((window for _, made_up in shares for window in made_up), missed)
        if self.policy.obstacle:
            self._drop_backlog(self.policy.obstacle)

    def _drop_backlog(self, reason: str) -> None:
        windows = self.backlog.give_up()
        count = sum(len(positions) for _, positions in windows)
        self.dropped += count
        if count and self._member.leads:
            self._log.event("dropped", reason=reason, batches=count, epoch=self.model.epoch, windows=windows)
