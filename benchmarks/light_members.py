"""Counts what the view protocol asks of a real store, with supervisors whose one replica trains nothing.

Each member runs the product's own membership client and controller. They take turns on one thread under a clock that
skips ahead, so the counts are those of machines that each have a processor, and no time is measured.
"""

import heapq
import random
import secrets
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple, cast

from lightning_ft import FaultTolerantStrategy
from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.coordinator.tcp import StoreServer
from lightning_ft.membership.failure_detector import Answer
from lightning_ft.membership.records import Host, Machine, RunSpec, Start, State
from lightning_ft.membership.sealing import Sealer
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus
from lightning_ft.supervisor.calls import Assignment
from lightning_ft.supervisor.polling import PollingClient
from lightning_ft.supervisor.system import System

_SETTLING_S = 3.0
"""Until the quick polling after a change has died down."""
_LONGEST_S = 60.0
_OPTIONS = {
    "the trainer's function": "fit",
    "max_epochs": "100",
    "max_steps": "-1",
    "accumulate_grad_batches": "1",
    "precision": "bf16-mixed",
    "min_replicas": "1",
    "init_sync": "auto",
    "batch_policy": "auto",
    "heartbeat_timeout": "5.0",
    "verify_every": "None",
    "reduction": "native",
    "accelerator": "cuda",
    "process_group_backend": "nccl",
}
"""A real run's, since each record holds them."""


class Traffic(NamedTuple):
    seconds: float
    requests: float
    bytes: float


class Counted:
    """Passes requests on, and counts the keys and values that go either way."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.requests = self.bytes = 0
        self._coordinator = coordinator

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        values = self._coordinator.read(keys)
        self._count(*keys, *values)
        return values

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        stored = self._coordinator.swap(key, expected, value)
        self._count(key, expected, value, stored)
        return stored

    def close(self) -> None:
        """The connection is its maker's to close."""

    def _count(self, *parts: str | bytes | None) -> None:
        self.requests += 1
        self.bytes += sum(len(part) for part in parts if part)


class LightMember:
    """Its own `System`, as far as a `PollingClient` needs one. Its replica always stands between two steps."""

    def __init__(self, node: int, spec: RunSpec, coordinator: Coordinator, now: Callable[[], float]) -> None:
        self.coordinator, self.now = Counted(coordinator), now
        self.host = Host(self.new_id(), f"host-{node}", f"10.0.{node // 256}.{node % 256}", _port(), _port())
        self.is_up = self.has_replica = True
        self.state: State | None = None
        self._incarnation, self._spec = 0, spec
        settings, assignment = FaultTolerantStrategy()._settings, Assignment(spec, node, spec.size)
        self.client = PollingClient(cast(System, self), Sealer(b"a token"), assignment, settings)

    @staticmethod
    def new_id() -> str:
        return secrets.token_hex(8)

    def replace_replica(self) -> None:
        self._incarnation, self.has_replica = self._incarnation + 1, True

    def take_turn(self) -> float:
        """Returns the time until the next."""
        client = self.client
        if not self.is_up:
            return _SETTLING_S / 10
        if client.wait_s(self._record(client.block or 0)) <= 0:
            answers = {client.rival.id: Answer.REFUSED} if client.rival else {}
            self.state = client.poll(self._record, self.state, answers, lambda _: True) or self.state
        return client.wait_s(self._record(client.block or 0)) + 1e-6

    def _record(self, block: int) -> Machine:
        state, replica = self.state, ReplicaId(block % self._spec.size, self._incarnation)
        view, report, holds = state and state.view, None, False
        if state and view:
            holds = self.has_replica and state.includes_machine(block, self.host) and replica in view.members
            if not holds:
                report = Report(-1, False, 0, False)
            elif state.interrupted or state.joiners_waiting:
                report = Report(view.number, True, 0, True)
        elif state:
            report = Report(-1, True, 0, False)
        return Machine(
            self.host,
            self._spec,
            lineage=state.lineage if state else None,
            view_seen=view.number if view else -1,
            answered=state.version if state and state.called else -1,
            statuses=(SlotStatus(replica, self.has_replica, False, report if self.has_replica else None),),
            veteran=bool(view),
            start=Start(0) if view else None,
            holds=holds,
            keeps=holds,
            stuck=holds and report is not None,
        )


def _port() -> int:
    return 32_768 + secrets.randbelow(28_000)


class Crowd:
    """A run of light members. They share one connection, since a store counts requests alike however they arrive."""

    def __init__(self, size: int, coordinator: Coordinator) -> None:
        self.members: list[LightMember] = []
        self._spec = RunSpec(size, 1, 0, True, True, tuple(_OPTIONS.items()))
        self._coordinator = Counted(coordinator)
        self._now = 0.0
        self._turns: list[tuple[float, int]] = []
        for node in range(size):
            self.add(node, after_s=node / size / 2)

    def add(self, node: int, after_s: float = 0.0) -> LightMember:
        heapq.heappush(self._turns, (self._now + after_s, len(self.members)))
        self.members.append(LightMember(node, self._spec, self._coordinator, lambda: self._now))
        return self.members[-1]

    def run(self, seconds: float, until: Callable[[], bool] = lambda: False) -> Traffic:
        counted, turns = self._coordinator, self._turns
        began, requests, size = self._now, counted.requests, counted.bytes
        while turns[0][0] < began + seconds and not until():
            self._now, index = turns[0]
            heapq.heapreplace(turns, (self._now + self.members[index].take_turn(), index))
        return Traffic(self._now - began, counted.requests - requests, counted.bytes - size)

    def settle(self, replicas: int) -> Traffic:
        """Until every machine that is up has a new view of so many."""
        up = [member for member in self.members if member.is_up]
        before = up[0].state and up[0].state.view

        def has_view(member: LightMember) -> bool:
            view = member.state and member.state.view
            return bool(view and view is not before and len(view.members) == replicas)

        first, rest = self.run(_LONGEST_S, lambda: has_view(up[0])), self.run(_SETTLING_S)
        if not all(map(has_view, up)):
            raise RuntimeError(f"Not all of {len(up)} members have reached a view of {replicas}.")
        return Traffic(*map(sum, zip(first, rest, strict=True)))


class Costs(NamedTuple):
    heartbeats: Traffic
    """Of one second. The others are beyond that."""
    first_loss: Traffic
    later_loss: Traffic
    """After a quarter of the replicas were lost, and half of those replaced."""


def measure(size: int) -> Costs:
    with closing(StoreServer("127.0.0.1")) as server, closing(server.coordinator("light")) as coordinator:
        crowd = Crowd(size, coordinator)
        crowd.settle(size)
        idle = crowd.run(2.0)
        heartbeats = Traffic(*(each / idle.seconds for each in idle))

        def lose(victims: list[LightMember]) -> Traffic:
            for victim in victims:
                victim.has_replica = False
            change = crowd.settle(sum(member.has_replica for member in crowd.members))
            return Traffic(*(each - usual * change.seconds for each, usual in zip(change, heartbeats, strict=True)))

        first_loss = lose(crowd.members[-1:])
        lost = random.Random(0).sample(crowd.members[2:-1], size // 4)
        for member in lost[::2]:
            member.replace_replica()
        lose(lost[1::2])
        return Costs(heartbeats, first_loss, lose(crowd.members[1:2]))
