"""A training step: this replica's own batches, the takeover of lost replicas', and what a step has to go without."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_ft.engine.census import Statement
from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.interfaces import Phase, Trainable
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.phases import Phases
from lightning_ft.engine.policy import Backlog, Policy, Trait, Window
from lightning_ft.engine.takeover import Takeover
from lightning_ft.engine.verification import Verifier
from lightning_ft.membership.replicas import twins_among
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.reduction import Subtree


class _Share(NamedTuple):
    """A member's part of a step, besides gradients."""

    effects: dict[int, Any]
    """By shard."""
    made_up: list[Window]
    statement: Statement
    keeps_gradients: bool
    takeover: tuple[Any, ...] | None

    @classmethod
    def of(cls, sent: tuple[Any, ...]) -> "_Share":
        """It travels as bare tuples, since naming a class in a message costs as much as all the rest."""
        effects, made_up, statement, keeps_gradients, takeover = sent
        return cls(effects, made_up, Statement(*statement), keeps_gradients, takeover)


class _LastBatch(NamedTuple):
    """The one whose backward pass ends this member's share of a step, and how its gradients will be banked."""

    shard: int
    position: int
    piece: Subtree
    weight: int


class Step:
    """The step under way. The loop calls `add_batch` before each of its own batches, and `commit` after the last.

    Before the update it calls `begin_update`, and once the hooks after that have run, `finish`.
    """

    def __init__(
        self,
        model: Trainable,
        member: Member,
        policy: Policy,
        phases: Phases,
        backend: GradientBackend,
        log: ReplicaLog,
    ) -> None:
        self.phases = phases
        self.verifier = Verifier(model, member, policy, log)
        self.model = model
        self.policy = policy
        self.window: list[int] = []
        """The positions, in their epoch, of the step's batches so far."""
        self.backlog = Backlog()
        self.dropped = 0
        """How many batches the run has gone without for good."""
        self._member = member
        self._log = log
        self.gradients = Gradients(model, member, backend, ordered=policy.ordered)
        self.takeover = Takeover(model, member, policy, self.gradients)
        self._last: _LastBatch | None = None
        self._missed_a_reduction: set[int] = set()
        self._unreduced: dict[int, list[int]] = {}
        """By slot, the earlier batches whose gradients a manual model has left on that replica alone."""
        self._keeps_gradients = self._is_late = False
        self.awaits_update = False
        """Whether the step stays open until `begin_update`, since clipping a sharded gradient takes every sibling."""
        self._unsettled: tuple[list[Window], int] | None = None
        """The backlog and `dropped` from before a commit that can still be taken back."""

    def add_batch(self, position: int) -> None:
        self._member.spare_lost_work()
        if not self.window:
            self.takeover.begin()
        self.window.append(position)

    def expect_reduction(self) -> None:
        """Before the step's last batch, or any of a manual model's."""
        self._last = self._foresee_last_batch() if self.gradients.begin_overlap(self._name) else None

    def before_backward(self, shard: int, position: int) -> None:
        """Of any batch, unless a manual model keeps its gradients."""
        if shard == self._member.slot:
            self._member.spare_lost_work()
        if self._last and (shard, position) == self._last[:2]:
            self.gradients.feed_overlap(self._last.piece, self._last.weight, self._member.size * len(self.window))

    def reduce(self) -> None:
        """Ends a manual model's backward pass, after which it clips and updates."""
        self._keeps_gradients = False
        self.gradients.bank(self._member.slot)
        present = self.gradients.commit(f"a backward pass of {self._name}", lambda: lambda: None)
        self._missed_a_reduction |= set(range(self._member.size)) - present.keys()
        self._unreduced = {slot: batches for slot, batches in self._unreduced.items() if slot not in present}
        self.expect_reduction()

    def skip_reduction(self) -> None:
        """Ends a manual model's backward pass whose gradients stay on this replica for now."""
        self._keeps_gradients = True

    def commit(self) -> None:
        """Ends the step's batches. Unless it raises `PhaseLost`, it repeats itself until the live members agree."""
        model, member, phases = self.model, self._member, self.phases
        if made_up := self._due_from_backlog():
            model.make_up(made_up)
        effects = model.take_effects(member.slot)
        is_late = phases.is_undoable and Trait.LATE in self.policy.traits
        awaits_update = member.workers > 1 and not (is_late or model.is_manual)
        is_late |= awaits_update
        own = phases.census.begin_statement(looks=not is_late and (self.policy.is_about_to_wait or phases.is_watched))

        def share() -> Callable[[], tuple[Any, ...]]:
            taken_over = self.takeover.compute(self.window)
            # What a lost replica has taken with it may be cleared on the others before the next census.
            is_short = not is_late and len(member.view.slots) < member.size
            statement = phases.census.begin_statement(looks=True) if is_short else own

            def read() -> tuple[Any, ...]:
                others, takeover = taken_over()
                values = {member.slot: effects(), **others}
                return values, made_up, (self.policy.news, *statement()[1:]), model.keeps_gradients, takeover

            return read

        if model.is_manual:
            sent = member.commit(f"the agreement on {self._name}", lambda: member.exchange(self._name, share()()))
        else:
            digest = self.verifier.gradients() if self.verifier.is_due else None
            self.gradients.bank(member.slot, weight=1 + len(made_up))
            if digest is not None:
                self.gradients.park()
                self.verifier.verify(digest, tuple(self.window))
            sent = self.gradients.commit(self._name, share, self._accept)
        shares = {slot: _Share.of(each) for slot, each in sent.items()}
        # Gradients that are still on their replicas would be lost with one, so their batches stay undoable.
        goes_on = phases.is_whole and any(each.keeps_gradients for each in shares.values())
        self._is_late, self.awaits_update = is_late and not goes_on, awaits_update
        statements = {slot: each.statement for slot, each in shares.items()}
        if is_late or goes_on:
            self._unsettled = list(self.backlog.windows), self.dropped
            self.policy.agree(*(each.findings for each in statements.values()))
        else:
            phases.close()
            self._unsettled = None
            phases.census.take_in(statements, of_commit=True)
            self._has_committed(model.global_step + (not model.is_manual))
        self._settle(list(shares.values()))
        self.window, self._missed_a_reduction = [], set()

    def begin_update(self) -> None:
        if self.awaits_update:
            self.phases.confirm(is_commit=True)
            self.awaits_update = self._is_late = False
            self._unsettled = None
            self._has_committed(self.model.global_step + 1)

    def finish(self) -> None:
        if self._is_late:
            self.confirm()

    def confirm(self) -> None:
        """Closes whatever phase is open."""
        was_step, self._is_late = self.phases.current is Phase.STEP, False
        self.phases.confirm()
        self.awaits_update, self._unsettled = False, None
        if was_step:
            self._has_committed(self.model.global_step)

    def take_back(self) -> None:
        self.gradients.discard()
        self.phases.take_back()
        self.window, self._missed_a_reduction, self._unreduced = [], set(), {}
        self._keeps_gradients = self._is_late = self.awaits_update = False
        if self._unsettled is not None:
            (self.backlog.windows, self.dropped), self._unsettled = self._unsettled, None

    def end_epoch(self) -> None:
        self.window = []
        self._drop_backlog("the epoch ended")

    def close_unused_shards(self) -> None:
        owed = [shard for shard, _ in self.backlog.windows]
        self.model.keep_shards({*self._member.view.shards_of(self._member.slot), *self.takeover.shards, *owed})

    @property
    def _name(self) -> str:
        return f"the step of epoch {self.model.epoch}, batch {self.window[-1]}"

    def _has_committed(self, step: int) -> None:
        self._member.vitals.has_committed, self._member.vitals.step = True, step

    def _foresee_last_batch(self) -> _LastBatch | None:
        """A wrong guess costs only the overlap."""
        slot, window = self._member.slot, self.window
        own = _LastBatch(slot, window[-1], (slot, slot + 1), 1)
        if self.model.is_manual:
            return own
        if self.verifier.is_due:
            return None
        if made_up := self._due_from_backlog():
            return own._replace(shard=made_up[-1][0], position=made_up[-1][1][-1], weight=1 + len(made_up))
        if parts := self.takeover.plan(len(window)).get(slot):
            shard, start, stop = parts[-1]
            piece = (shard, shard + 1) if stop - start == len(window) else (shard, shard + 1, start)
            return _LastBatch(shard, window[stop - 1], piece, int(start == 0))
        return own

    def _accept(self, sent: list[tuple[Any, ...]]) -> bool:
        return self.takeover.accept([each[-1] for each in sent])

    def _due_from_backlog(self) -> list[Window]:
        if not self.backlog.windows or self.policy.obstacle:
            return []
        model, member = self.model, self._member
        owed = Backlog(window for window in self.backlog.windows if member.is_twin(window[0]))
        twins, replicas = twins_among(member.live, member.slot, member.workers), member.size // member.workers
        return owed.share_of(member.slot, twins, replicas, model.steps_left(self.window[0]))

    def _settle(self, shares: list[_Share]) -> None:
        effects = {shard: effect for share in shares for shard, effect in share.effects.items()}
        effects |= self.takeover.effects_of_split_shards
        self.model.apply_effects({shard: effects[shard] for shard in sorted(effects)})
        absent = (set(range(self._member.size)) - effects.keys()) | self._missed_a_reduction
        missed = [(shard, (*self._unreduced.pop(shard, ()), *self.window)) for shard in sorted(absent)]
        for slot in effects.keys() - absent if self._keeps_gradients else ():
            self._unreduced.setdefault(slot, []).extend(self.window)
        self.backlog.settle((window for share in shares for window in share.made_up), missed)
        if self.policy.obstacle:
            self._drop_backlog(self.policy.obstacle)

    def _drop_backlog(self, reason: str) -> None:
        windows = self.backlog.give_up()
        count = sum(len(positions) for _, positions in windows)
        self.dropped += count
        if count:
            self.policy.agree(
                {Trait.INEXACT: f"a batch of the lost replica {windows[0][0] // self._member.workers} was dropped"}
            )
        if count and self._member.leads:
            self._log.event("dropped", reason=reason, batches=count, epoch=self.model.epoch, windows=windows)
