"""One call of `fit` or `test` on one computer: a supervisor's process, and the `Site` that it is given."""

import signal
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from lightning_ft.errors import FaultToleranceError
from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.membership.client import CallIsOver
from lightning_ft.membership.probing import Answer
from lightning_ft.membership.records import Host, RunSpec, Start
from lightning_ft.membership.views import View
from lightning_ft.supervisor.assignment import Assignment, Finish
from lightning_ft.supervisor.supervisor import Supervisor
from simulation.coordinator import Client
from simulation.kernel import Process
from simulation.replicas import Replica
from simulation.training import Training

if TYPE_CHECKING:
    from simulation.world import World


class Site(Process):
    def __init__(self, world: "World", node: int, name: str, after: Finish | None = None) -> None:
        """`after`: how `fit` has ended, if this is the evaluation that follows it."""
        super().__init__(name)
        self.call = int(after is not None)
        self.world = world
        self.node = node
        self.computer, self.disk = world.computers[node], world.disks[node]
        self.address = self.computer.name
        self.host = Host(name, name, self.address, len(world.sites), 0)
        self.coordinator = Client(world.kernel, world.network, world.store, self.computer, world.faults.passes)
        self.replicas: list[Replica] = []
        self.has_setup = False
        self.is_over = False
        """Whether its supervisor has left its loop."""
        self._kernel = world.kernel
        self._listens = False
        self._answers: dict[str, tuple[Answer | None, float]] = {}
        scenario, newest = world.scenario, self.disk.latest()
        self.ckpt_path = newest and newest.name
        needed = scenario.settings.initial_replicas or scenario.size
        assignment = Assignment(
            RunSpec(scenario.size, scenario.block_size, self.call, not after, bool(after or scenario.snapshot_every)),
            after.block if after else node,
            needed=min(needed, after.machines * scenario.block_size) if after else needed,
            checkpoint=(0, 0) if after else (newest.step, newest.generation) if newest else (-1, 0),
            hosts_coordinator=scenario.embedded and node == 0,
        )
        itself: Any = self
        self.supervisor = Supervisor(itself, assignment, scenario.settings, itself, world.sealer)

    def main(self) -> None:
        try:
            finish = self.supervisor.run()
        except CallIsOver:
            self.world.exits(self, "too late")
        except (FaultToleranceError, SystemExit) as error:
            self._kernel.note(f"raises {error!r}")
            self.world.exits(self, "stopped" if type(error) is SystemExit else "failed")
        else:
            if not self.call:
                self.world.oracle.finishes(self, finish)
            self.world.exits(self, "completed")
            if self.world.scenario.evaluates and not self.call:
                self.world.start(Site(self.world, self.node, f"{self.name}e", finish), self._kernel.rng.random() * 0.2)

    def end(self) -> None:
        self.alive = False
        for replica in self.replicas:
            replica.end(-signal.SIGKILL)

    def rouse(self) -> None:
        if self._listens:
            self._listens = False
            self._kernel.wake(self.threads[0], self._kernel.rng.random() * 0.003)

    # What the supervisor calls

    def write(self, event: str, *, replica: int, incarnation: int, step: int, **details: object) -> None:
        """The event log."""
        self.is_over |= event == "finished"
        if self._kernel.tracing and event in ("lost", "finished"):
            self._kernel.note(f"{event}: {replica}.{incarnation} at step {step} {details}")

    def new_id(self) -> str:
        return self.world.new_id()

    def now(self) -> float:
        return self._kernel.now * self.computer.clock_rate + self.computer.clock_offset_s

    def sleep(self, seconds: float, processes: Sequence[Replica] = ()) -> None:
        if seconds <= 0 or any(process.outbox or not process.alive for process in processes):
            self._kernel.wait(1e-4)
            return
        self._listens = bool(processes)
        slack_s = self.world.scenario.timer_slack_s
        self._kernel.wait(max(seconds, slack_s) / self.computer.clock_rate + self._kernel.rng.random() * 0.004)
        self._listens = False

    def start(self, config: ReplicaConfig, siblings: Sequence[Replica]) -> Replica:
        replica = Replica(self, config, len(self.replicas))
        self.replicas.append(replica)
        self._kernel.note(f"starts {replica.name} as a {'joiner' if config.setup else 'founder'}")
        self._kernel.spawn(replica, Training(replica, config).main, self._kernel.rng.random() * 0.05)
        return replica

    def probe(self, targets: Sequence[Host]) -> dict[str, Answer]:
        """As with real sockets, an answer comes at the next look, and the lack of one after a timeout."""
        if not targets and not self._answers:
            return {}
        now, before, self._answers = self._kernel.now, self._answers, {}
        for host in targets:
            answer, since = before.get(host.id, (None, now))
            other = self.world.sites[host.store_port]
            if host.id in before and self.world.network.connects(self.computer, other.computer):
                answer, since = Answer.ANSWERED if other.alive else Answer.REFUSED, now
            elif now - since >= self.world.scenario.settings.heartbeat_timeout / 2:
                answer = Answer.UNREACHABLE
            self._answers[host.id] = answer, since
        return {id_: answer for id_, (answer, _) in self._answers.items() if answer}

    def publish_setup(self, setup: bytes) -> None:
        self.has_setup = True

    def forget(self, view: View) -> None:
        pass

    def find_restart(self, start: Start) -> Future[Restart]:
        entry = self.disk.latest(start.snapshot_run, start.snapshot_generation) if start.snapshot_run else None
        found = Restart(entry.name, entry.step, entry.generation) if entry else Restart(None, start.step)
        restart: Future[Restart] = Future()
        self._kernel.later(self._kernel.rng.random() * 0.08, lambda: restart.set_result(found))
        return restart
