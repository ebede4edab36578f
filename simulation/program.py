"""What a simulated replica runs: a bare loop around the production engine, as Lightning's is in a real one."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch

from lightning_ft.codec import Codec
from lightning_ft.engine.evaluation import evaluate_shards
from lightning_ft.engine.exits import PhaseLost, Stopped
from lightning_ft.engine.initial_sync import sync_initial_state
from lightning_ft.engine.lifecycle import stand_by, take_part
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.phases import Phases
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.engine.state_transfer import CorruptTransfer
from lightning_ft.engine.step import Step
from lightning_ft.engine.training import Training
from lightning_ft.errors import QuorumTimeout, ReplicasDiverged, SnapshotError, UnrelatedFailure
from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.ipc.messages import Started
from lightning_ft.membership.records import Start
from lightning_ft.snapshots.schedule import SnapshotSchedule
from lightning_ft.supervisor.starting.entry import describe_exception
from lightning_ft.transport.backend import GradientBackend
from simulation.devices import Symptom
from simulation.habits import Habit
from simulation.loop import Loop
from simulation.model import Toy
from simulation.oracle import Oracle
from simulation.replicas import ProgramError, Replica
from simulation.scenario import Point
from simulation.sharding import Siblings

_CPU = torch.device("cpu")
_SETUP = b"the set-up record"
_FAILURES = QuorumTimeout, ReplicasDiverged, UnrelatedFailure, SnapshotError, FileNotFoundError, ProgramError
_OF_PARTS = (CorruptTransfer,)
"""A worker that joins at the end may have no twin left."""


class _CheapCodec(Codec):
    """Encodes only states. Other messages are passed on as they are, since nobody changes them."""

    def dumps(self, value: Any, set_aside: Any = None, *, name: str = "value") -> Any:
        return super().dumps(value, set_aside) if set_aside else value

    def loads(self, message: Any, tensors: Any = ()) -> Any:
        return super().loads(message, tensors) if tensors else message


class _Backend(GradientBackend):
    """The toy has nothing to sum early, but its members still have to agree on when they vote."""

    def overlaps(self, parameters: object) -> bool:
        return True


class _Schedule(SnapshotSchedule):
    def __init__(self, replica: Replica) -> None:
        site, scenario = replica.site, replica.site.cluster.scenario
        every, interval_s = scenario.snapshot_every, scenario.snapshot_interval_s
        super().__init__("/unused", every_n_steps=every, train_time_interval=interval_s, keep=2)
        self.folder, self._site = site.disk, site

    def _now(self) -> float:
        return self._site.now()

    def _new_run(self) -> str:
        return self._site.cluster.new_id().removeprefix("#")


class Program:
    """`fit` or `test`, with the oracle told of all that matters."""

    def __init__(self, replica: Replica, config: ReplicaConfig, oracle: Oracle) -> None:
        site, cluster = replica.site, replica.site.cluster
        self._replica, self._config, self._oracle = replica, config, oracle
        self._site, self._cluster, self._kernel, self._scenario = site, cluster, cluster.kernel, cluster.scenario
        size, settings = self._scenario.size, config.settings
        link: Any = replica.link
        connect: Any = replica.connect
        events: Any = self
        member = Member(config, size, link, connect, _CheapCodec(b"key"), self._scenario.workers)
        self._member, self._schedule = member, _Schedule(replica) if self._scenario.snapshot_every else None
        policy = Policy(settings, size, _CPU, member.workers)
        self._siblings = Siblings(member, cluster.passes)
        hooks = self._work_on, self._is_time_to_stop, self._siblings.tell
        self._model = Toy(self._scenario, member.slot, policy, self._schedule, *hooks)
        self._model.on_offer = lambda is_audited: oracle.exactness.donates(replica, is_audited=is_audited)
        log = ReplicaLog(events, member, lambda: self._model.global_step)
        phases = Phases(self._model, member, policy)
        self._step = Step(self._model, member, policy, phases, _Backend(_CPU, None, 1), log)
        self._training = Training(
            self._step,
            self._model,
            member,
            log,
            self._schedule,
            min_replicas=settings.min_replicas,
            now=site.now,
            in_background=self._in_background,
            sleep=lambda seconds: self._kernel.sleep(seconds / 10),
        )

    def main(self) -> None:
        work, training = (self._evaluate, None) if self._site.call else (self._fit, self._training)
        failures = _FAILURES + (_OF_PARTS if self._model.is_sharded else ())
        try:
            self._replica.touch_device(Symptom.LAUNCH)
            self._member.result = lambda: [self._model.version.to_bytes()]
            take_part(self._member, work, lambda: None, training)
        except failures as error:
            self._oracle.raises(self._replica, holds_a_step=not self._model.is_updating)
            self._replica.link.send(describe_exception(error))
            with suppress(QuorumTimeout):
                stand_by(self._member, training)
            self._replica.end(1)
        else:
            if self._model.is_sharded:
                self._oracle.is_dismissed(self._replica)
            self._replica.end(1, by_accident=False)

    def write(self, event: str, **details: Any) -> None:
        """The event log."""
        self._oracle.seen[f"{event} events"] += 1
        if event == "healed":
            self._oracle.holds(self._replica, self._model.version)
            self._oracle.seen[f"joiners before {self._model.phase.value}"] += 1
            self._cluster.passes(Point.HEALED)
            self._replica.touch_device(Symptom.HEALED)
        elif event == "miscomputed":
            self._oracle.names(self._replica, details["culprit"])
        elif event == "snapshot_failed":
            self._oracle.fails_to_save(self._replica, details["cause"])
        elif details.get("out_of_quorum"):
            self._oracle.abandons(self._replica)

    def _fit(self) -> None:
        model, step, training = self._model, self._step, self._training
        if obstacle := self._scenario.habits.obstacle:
            step.policy.note(Trait.UNSHARED, obstacle.value)
        try:
            self._start()
            Loop(self._replica, self._oracle, model, self._member, step, training).run()
            training.finish()
        except Stopped:
            self._oracle.seen[f"replicas that stopped before {model.phase.value}"] += 1
            self._oracle.stops(self._replica, model.version)
            raise
        self._oracle.ends_training(self._replica)
        if model.is_sharded:
            self._keep_the_model()

    def _keep_the_model(self) -> None:
        """After the last hooks, the workers leave their parts on a disk for the caller."""
        if Habit.HOOKS in self._scenario.habits:
            self._siblings.tell(0)
        self._oracle.keeps(list(self._member.gather("saving a checkpoint", lambda: self._model.version).values()))

    def _start(self) -> None:
        member, restart, newest = self._member, self._config.restart, self._site.newest_at_launch
        if member.healed:
            member.ask_leader("the pre-barrier", lambda: None)
            self._replica.touch_device(Symptom.SET_UP)
            self._siblings.tell(0)
            sync_initial_state(member, self._model.parameters(), self._config.settings.init_sync)
            own = restart if restart and restart.checkpoint else Restart.at(newest) if newest else None
            if member.workers > 1:
                found = member.gather("the newest snapshot", lambda: own).values()
                own = max(filter(None, found), key=lambda each: each.recency, default=None)
            if own and own.checkpoint:
                checkpoint = self._site.disk.read(own.checkpoint, self._model.part)
                self._training.resume(checkpoint, after_losing_all=bool(restart and restart.checkpoint))
            self._training.found()
            self._oracle.founds(self._replica, self._model.version)
        else:
            self._replica.fetch_setup(self._config.setup)
            self._replica.touch_device(Symptom.SET_UP)
            self._training.join()
        snapshots = (self._schedule.run, self._schedule.generation) if self._schedule else ()
        member.tell_supervisor(Started(Start(self._model.global_step, *snapshots), _SETUP))

    def _evaluate(self) -> None:
        def score(shard: int) -> int:
            self._work_on(shard, 0, evaluating=True)
            self._siblings.score(shard)
            return shard

        member = self._member
        member.ask_leader("the pre-barrier", lambda: None)
        member.tell_supervisor(Started(Start(0), _SETUP))
        while True:
            if member.workers > 1:
                member.gather("the start of an evaluation's steps", lambda: None)
                if member.sees_broken_replica:
                    member.leave_if_broken()
                    continue
                member.begin_phase(needs_everyone=False)
            try:
                self._oracle.evaluates(self._replica, evaluate_shards(member, "the evaluation", score, {}))
                return
            except PhaseLost:
                self._oracle.seen["workers that took back an evaluation"] += 1
            finally:
                member.end_phase()

    def _work_on(self, shard: int, position: int, *, evaluating: bool = False) -> None:
        replica, kernel, scenario = self._replica, self._kernel, self._scenario
        replica.vitals.working_on(evaluating=evaluating, batch=position, shard=shard)
        self._oracle.seen["batches of other replicas"] += shard != self._member.slot
        if replica.miscomputes:
            self._oracle.exactness.miscomputes(replica, self._model.global_step)
        self._cluster.passes(Point.COMPUTING)
        replica.touch_device(Symptom.COMPUTING)
        if not evaluating:
            replica.may_stumble(Point.COMPUTING)
        replica.is_stalled, stall_s, replica.stall_s = replica.stall_s > 0, replica.stall_s, 0.0
        batch_s = scenario.step_s / scenario.accumulates * (1 if shard == self._member.slot else 0.2)
        kernel.sleep(stall_s + batch_s * (0.7 + 0.3 * kernel.rng.random()))
        replica.is_stalled = False

    def _is_time_to_stop(self) -> bool:
        return self._kernel.now >= self._scenario.train_until

    def _in_background(self, write: Callable[[], None]) -> Future[None]:
        kernel, replica = self._kernel, self._replica

        class Writing(Future[None]):
            def result(self, timeout: float | None = None) -> None:
                while not self.done():
                    kernel.wait(1.0)

        def run() -> None:
            write()
            writing.set_result(None)
            kernel.wake(replica.threads[0])

        writing = Writing()
        self._oracle.starts_snapshot(replica)
        kernel.spawn(replica, run)
        return writing
