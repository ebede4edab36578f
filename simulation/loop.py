"""The toy's epochs: its phases, each done again if it is lost, as in a real replica's Lightning loops."""

from collections.abc import Callable

from lightning_ft.engine.evaluation import end_if_stopping, evaluate_shards, heed_a_stop
from lightning_ft.engine.exits import PhaseLost
from lightning_ft.engine.interfaces import Phase
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Trait
from lightning_ft.engine.step import Step
from lightning_ft.engine.training import Training
from simulation.habits import Habit
from simulation.model import Commit, Toy
from simulation.oracle import Oracle
from simulation.replicas import Replica
from simulation.scenario import Point
from simulation.sharding import Siblings
from simulation.talk import Talk, WrappedError


class Loop:
    def __init__(
        self, replica: Replica, oracle: Oracle, model: Toy, member: Member, step: Step, training: Training
    ) -> None:
        self._replica, self._oracle, self._model, self._member = replica, oracle, model, member
        self._slot, self._step, self._training = member.slot, step, training
        self._phases, self._policy = step.phases, step.policy
        self._cluster = cluster = replica.site.cluster
        self._scenario, self._habits = cluster.scenario, cluster.scenario.habits
        self._talk = Talk(member, step, self._habits, cluster.passes)
        self._siblings = Siblings(member, cluster.passes)
        self._unclosed: list[Commit] = []
        """What the open phase has done, which counts only once it is closed."""

    def run(self) -> None:
        model = self._model
        while not model.counters.is_final:
            if model.phase is Phase.STEP and not model.next_window():
                model.phase = Phase.EPOCH_END
            if model.phase is Phase.EPOCH_END:
                self._step.end_epoch()
            self._repeat(self._train if model.phase is Phase.STEP else self._run_hooks)
            model.go_on()
        self._step.end_epoch()

    def _repeat(self, work: Callable[[], None]) -> None:
        while True:
            self._training.begin(self._model.phase)
            claims = self._policy.flaw is None and Trait.INEXACT not in self._policy.news
            self._oracle.exactness.begins(self._replica, self._model, self._member.live, claims=claims)
            try:
                work()
                return
            except (PhaseLost, WrappedError):
                if not self._training.is_lost:
                    raise
            self._oracle.seen[f"replicas that took back {self._model.phase.value}"] += 1
            self._unclosed = []
            self._training.take_back()

    def _run_hooks(self) -> None:
        model = self._model
        if self._phases.current is not None:
            self._dwell(Point.HOOKS)
        if model.phase is Phase.VALIDATION:
            with self._training.validating():
                self._validate()
        if Habit.HOOKS in self._habits:
            model.own = model.own.changed(self._slot, self._talk.in_hook(model.own.word(self._slot)))
            self._dwell(Point.HOOKS)
        self._step.confirm()
        self._replica.may_stumble(Point.HOOKS)

    def _validate(self) -> None:
        """As a real evaluation does, it opens a phase of its own unless training has one open."""
        member, is_own = self._member, not self._member.in_phase
        while self._scenario.validation_batches:
            member.gather("the start of a validation", lambda: None)
            end_if_stopping(member)
            if is_own:
                member.begin_phase(needs_everyone=False)
            try:
                if self._model.is_sharded:
                    self._oracle.evaluates(self._replica, evaluate_shards(member, "a validation", self._score, {}))
                else:
                    self._score(self._slot)
                member.gather("the end of a validation", lambda: None)
                return
            except PhaseLost:
                if not is_own:
                    raise
            finally:
                if is_own:
                    member.end_phase()

    def _score(self, shard: int) -> int:
        member = self._member
        for position in range(self._scenario.validation_batches):
            heed_a_stop(member)
            self._oracle.validates(self._replica, is_stopping=bool(member.vitals.stop))
            member.vitals.working_on(evaluating=True, batch=position, shard=shard)
            self._cluster.kernel.sleep(self._scenario.step_s / (2 if shard == self._slot else 10))
            self._siblings.score(shard)
        return shard

    def _train(self) -> None:
        model, replica = self._model, self._replica
        if replica.will_poison:
            replica.will_poison, model.is_poisoned = False, True
        if replica.will_miscompute:
            replica.miscomputes = model.miscomputes = True
        self._train_one_window()
        while self._phases.current is not None and model.next_window() and not model.counters.is_final:
            self._train_one_window()
        self._step.confirm()
        self._report()
        if replica.will_drift and replica.drifted_at is None:
            replica.drifted_at = model.global_step
            model.drift()

    def _train_one_window(self) -> None:
        model, step, window = self._model, self._step, self._model.next_window()
        before, number = model.version, model.global_step
        for position in window:
            step.add_batch(position)
            if model.is_manual or position == window[-1]:
                step.expect_reduction()
            earlier, model.own = model.own, model.own.at_batch(self._habits, self._slot, number, position == window[0])
            if earlier.attributes != model.own.attributes:
                self._phases.note(Trait.CHANGES, "a step changes an attribute")
            self._backward(position, number)
        if model.is_manual:
            step.reduce()
            model.clip()
            update = model.update()
            self._cluster.passes(Point.BETWEEN_UPDATES)
            self._backward(window[0], number, counts=False)
            if self._habits.keeps_gradients(window[0]):
                step.skip_reduction()
            else:
                step.reduce()
                model.clip()
                model.update()
            step.commit()
        else:
            step.commit()
            model.clip()
            step.begin_update()
            update = model.update()
        model.advance(update)
        owed = sum(len(positions) for _, positions in step.backlog.windows)
        self._unclosed.append(Commit(before, model.version, update, model.weight, model.present, owed, step.dropped))
        self._report()
        self._after_the_update(number)
        self._replica.may_stumble(Point.COMMITTED)
        step.finish()

    def _backward(self, position: int, number: int, *, counts: bool = True) -> None:
        heard = self._talk.in_step(self._model.own.word(self._slot), number)
        self._model.backward(self._slot, position, heard, counts=counts)

    def _after_the_update(self, number: int) -> None:
        model = self._model
        if self._habits.shows(Habit.LATE_TALK, number):
            self._policy.note(Trait.LATE, "a hook's collective needs every replica")
            model.own = model.own.taught(self._talk.in_hook(model.own.word(self._slot)))
        if Habit.LATE_TEACHER in self._habits:
            model.own = model.own.taught(number)
        if Habit.LATE_STATE in self._habits:
            model.own = model.own.changed(self._slot, number)  # Only the census can find this out.
            self._dwell(Point.HOOKS)

    def _report(self) -> None:
        if self._phases.current is None and self._unclosed:
            commits, self._unclosed = self._unclosed, []
            for commit in commits:
                self._oracle.commits(self._replica, commit, flaw=self._policy.flaw)
            self._cluster.passes(Point.COMMITTED)

    def _dwell(self, point: Point) -> None:
        self._cluster.passes(point)
        self._cluster.kernel.sleep(self._cluster.kernel.rng.random() * self._scenario.step_s / 5)
