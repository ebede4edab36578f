"""The oracle's part that holds a run to its claim of exactness, and to the waiting that the claim rests on."""

from collections import Counter
from dataclasses import dataclass

from simulation.cluster import Cluster, ReplicaProcess
from simulation.habits import Habit
from simulation.model import Commit, Toy
from simulation.reference import Reference
from simulation.scenario import QUORUM_TIMEOUT_S, Fault, Kind

_ONLY_A_PROCESS = {Kind.KILL_REPLICA, Kind.CRASH_REPLICA, Kind.SIGTERM_REPLICA, Kind.PARTIAL_COLLECTIVE}


@dataclass
class Waiting:
    """What one generation owes to a lost replica."""

    whole_at: float
    """When it began, or last committed a step with every slot."""
    is_due: bool
    """Whether it has seen enough of the program to wait."""
    needs_all: bool
    has_named_a_culprit: bool = False

    @classmethod
    def at_the_start(cls, cluster: Cluster) -> "Waiting":
        scenario = cluster.scenario
        return cls(cluster.kernel.now, scenario.waits_from_the_start, scenario.settings.batch_policy == "wait")


class Exactness:
    def __init__(self, cluster: Cluster, seen: Counter[str], suffered: list[Fault]) -> None:
        self.has_an_excuse = False
        """Whether anything has happened that may end the claim of a run that waits from its start."""
        self._kernel, self._scenario, self._fail = cluster.kernel, cluster.scenario, cluster.kernel.fail
        self._seen, self._suffered = seen, suffered
        self._reference = Reference(cluster.scenario)
        self._culprits: list[ReplicaProcess] = []
        self._was_struck_while_learning = False
        self._is_tainted = False
        """Whether a wrong gradient may have gone into a step that nobody was asked to verify."""

    def begins(self, replica: ReplicaProcess, model: Toy, live: list[int], *, claims: bool) -> None:
        """A phase. `claims`: whether the replica knows of nothing that has ended exactness."""
        if len(live) < self._scenario.size:
            self.has_an_excuse = True
            if self._scenario.settings.batch_policy == "wait":
                self._fail(f"waiting: {replica.name} begins {model.phase.value} with only {live}")
        if not claims or not self._scenario.habits.kinds:
            return
        place = model.phase, model.epoch, model.counters.position
        if model.own != (expected := self._reference.own_before(*place, replica.id.slot)):
            self._fail(f"own state: {replica.name} has {model.own} at {place}, and {expected} without faults")

    def is_struck(self, fault: Fault, steps: int) -> None:
        """`steps`: how many the run has committed. It learns what follows an update only from its first time."""
        habits = self._scenario.habits
        is_learnt = steps > habits.from_step + 1 + (Habit.KEEPS in habits) and fault.kind is Kind.KILL_REPLICA
        self._was_struck_while_learning |= not is_learnt or bool(self._suffered)

    def donates(self, replica: ReplicaProcess, *, is_audited: bool) -> None:
        if not is_audited:
            self._fail(f"audits: {replica.name} offers a state that it has not shown to the others")

    def miscomputes(self, replica: ReplicaProcess, step: int) -> None:
        self.has_an_excuse = True
        self._culprits.append(replica)
        self._is_tainted |= step % (self._scenario.settings.verify_every or 1) != 0

    def names(self, culprit: int, waiting: Waiting) -> None:
        waiting.has_named_a_culprit = True
        if culprit not in {replica.id.slot for replica in self._culprits}:
            self._fail(f"verification: replica {culprit} is named, and has computed nothing wrongly")

    def commits(self, replica: ReplicaProcess, commit: Commit, flaw: str | None, waiting: Waiting) -> None:
        before, every = commit.update.before, self._scenario.settings.verify_every
        if replica.miscomputes and every and before.step % every == 0:
            self._fail(f"verification: {replica.name} computes wrongly, and commits step {commit.after.step}")
        if flaw is None and (waiting.has_named_a_culprit or not self._is_tainted):
            self._seen["exact commits of a run that waits"] += waiting.is_due
            if commit.weight != (expected := self._reference.weight_after(before.epoch, *commit.after.place)):
                self._fail(
                    f"the same bits: {replica.name} claims exactness with {commit.weight!r} at step "
                    f"{commit.after.step}, and has {expected!r} without faults"
                )
        elif flaw and self._must_be_exact:
            self._fail(f"the same bits: the run could have waited, and says that {flaw}")

    def is_first_to_commit(self, commit: Commit, waiting: Waiting) -> None:
        scenario, habits, step = self._scenario, self._scenario.habits, commit.update.before.step
        if len(commit.present) == scenario.size:
            waiting.whole_at = self._kernel.now
            waiting.needs_all |= habits.needs_every_rank(step)
            waiting.is_due |= waiting.needs_all or any(habits.shows(habit, step) for habit in _SEEN_BY_THE_COMMIT)
        elif waiting.is_due:
            self._seen["steps after giving up on a replacement"] += 1
            what, waited_s = f"step {commit.after.step} has only {commit.present}", self._kernel.now - waiting.whole_at
            if waiting.needs_all:
                self._fail(f"waiting: {what}, and needs every rank")
            elif waited_s < self._patience_s / scenario.skew:
                self._fail(f"waiting: {what}, after {waited_s:.2f} s of {self._patience_s:g}")

    @property
    def _patience_s(self) -> float:
        """A replacement that is on its way gets longer."""
        scenario, settings = self._scenario, self._scenario.settings
        has_all_machines = settings.initial_replicas is None and settings.max_respawns > len(scenario.faults)
        is_coming = has_all_machines and all(fault.kind in _ONLY_A_PROCESS for fault in self._suffered)
        return max(settings.replacement_timeout, QUORUM_TIMEOUT_S if is_coming else 0.0)

    @property
    def _must_be_exact(self) -> bool:
        scenario = self._scenario
        is_ordered = scenario.settings.reduction == "ordered"
        may_be_caught_out = scenario.habits.has_batch_hooks and self._was_struck_while_learning
        return scenario.waits_from_the_start and is_ordered and not (may_be_caught_out or self.has_an_excuse)


_SEEN_BY_THE_COMMIT = (Habit.OWN_STATE, Habit.TEACHER)
