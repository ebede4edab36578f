"""One call of `fit` or `test` on one computer: a supervisor's process, and the `System` that it is given."""

import signal
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.membership.failure_detector import Answer
from lightning_ft.membership.records import Host, RunSpec, Start
from lightning_ft.membership.views import View
from lightning_ft.supervisor.calls import Assignment, Finish
from lightning_ft.supervisor.supervisor import Supervisor
from simulation.cluster import Cluster, SupervisorProcess
from simulation.oracle import Oracle
from simulation.program import Program
from simulation.replicas import Replica


class Site(SupervisorProcess):
    """Runs the production supervisor, to which it is also the `System` and the event log."""

    def __init__(self, cluster: Cluster, oracle: Oracle, node: int, name: str, after: Finish | None = None) -> None:
        """`after`: how `fit` has ended, if this is the evaluation that follows it."""
        super().__init__(cluster, node, name, call=int(after is not None))
        self.address = self.computer.name
        self.replicas: list[Replica] = []
        self._kernel = cluster.kernel
        self._oracle = oracle
        self._answers: dict[str, tuple[Answer | None, float]] = {}
        scenario, newest = cluster.scenario, self.newest_at_launch
        workers, can_restart = scenario.workers, bool(after or scenario.snapshot_every)
        needed = (scenario.settings.initial_replicas or scenario.replicas) * workers
        needed = min(needed, after.machines * scenario.block_size) if after else needed
        assignment = Assignment(
            RunSpec(scenario.size, scenario.block_size, self.call, not after, can_restart, workers=workers),
            after.block if after else node,
            needed=max(needed - needed % workers, workers),
            checkpoint=(0, 0) if after else Restart.at(newest).recency if newest else (-1, 0),
            hosts_coordinator=scenario.embedded and node == 0,
        )
        itself: Any = self
        self.supervisor = Supervisor(itself, assignment, scenario.settings, itself, cluster.sealer)

    def end(self) -> None:
        self.alive, self.ended_at = False, min(self.ended_at, self._kernel.now)
        for replica in self.replicas:
            replica.end(-signal.SIGKILL)

    # What the supervisor calls

    def write(self, event: str, *, replica: int, incarnation: int, step: int, **details: object) -> None:
        """The event log."""
        self.outcome = details["outcome"] if event == "finished" else self.outcome
        if self._kernel.tracing and event in ("lost", "finished"):
            self._kernel.note(f"{event}: {replica}.{incarnation} at step {step} {details}")

    def new_id(self) -> str:
        return self.cluster.new_id()

    def sleep(self, seconds: float, processes: Sequence[Replica] = ()) -> None:
        if seconds <= 0 or any(process.outbox or not process.alive for process in processes):
            self._kernel.wait(1e-4)
            return
        self.listens = bool(processes)
        slack_s = self.cluster.scenario.timer_slack_s
        self._kernel.wait(max(seconds, slack_s) / self.computer.clock_rate + self._kernel.rng.random() * 0.004)
        self.listens = False

    def start(self, config: ReplicaConfig, siblings: Sequence[Replica]) -> Replica:
        replica = Replica(self, config, len(self.replicas), self._oracle)
        self.replicas.append(replica)
        self._kernel.note(f"starts {replica.name} as a {'joiner' if config.setup else 'founder'}")
        self._kernel.spawn(replica, Program(replica, config, self._oracle).main, self._kernel.rng.random() * 0.05)
        return replica

    def keep_warm(self) -> None:
        pass

    def warmth(self) -> None:
        pass

    def probe(self, targets: Sequence[Host]) -> dict[str, Answer]:
        """As with real sockets, an answer comes at the next look, and the lack of one after a timeout."""
        if not targets and not self._answers:
            return {}
        now, before, self._answers = self._kernel.now, self._answers, {}
        for host in targets:
            answer, since = before.get(host.id, (None, now))
            other = self.cluster.supervisors[host.store_port]
            if host.id in before and self.cluster.network.connects(self.computer, other.computer):
                answer, since = Answer.ANSWERED if other.alive else Answer.REFUSED, now
            elif now - since >= self.cluster.scenario.settings.heartbeat_timeout / 2:
                answer = Answer.UNREACHABLE
            self._answers[host.id] = answer, since
        return {id_: answer for id_, (answer, _) in self._answers.items() if answer}

    def publish_setup(self, setup: bytes) -> None:
        self.has_setup = True

    def forget(self, view: View) -> None:
        pass

    def find_restart(self, start: Start) -> Future[Restart]:
        found = Restart.find(self.disk, start)
        restart: Future[Restart] = Future()
        self._kernel.later(self._kernel.rng.random() * 0.08, lambda: restart.set_result(found))
        return restart
