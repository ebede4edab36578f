"""Counts what the view protocol asks of a real store, with supervisors whose one replica trains nothing.

Each member runs the product's own membership client and controller. They take turns on one thread under a clock that
skips ahead, so the counts are those of machines that each have a processor, and no time is measured.
"""

import heapq
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import cast

from lightning_ft import FaultTolerantStrategy
from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.coordinator.tcp import StoreServer
from lightning_ft.membership.records import Host, Machine, RunSpec, Start, State
from lightning_ft.membership.sealing import Sealer
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus
from lightning_ft.supervisor.calls import Assignment
from lightning_ft.supervisor.polling import PollingClient
from lightning_ft.supervisor.supervisor import TICK_S
from lightning_ft.supervisor.system import System

_SETTLING_S = 3.0
"""Until the quick polling after a change has died down."""
_LONGEST_S = 60.0


@dataclass
class _World:
    now: float = 0.0
    requests: int = 0
    bytes: int = 0


class _Counted:
    def __init__(self, coordinator: Coordinator, world: _World) -> None:
        self._coordinator = coordinator
        self._world = world

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        values = self._coordinator.read(keys)
        self._count(*keys, *values)
        return values

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        stored = self._coordinator.swap(key, expected, value)
        self._count(key, expected, value, stored)
        return stored

    def _count(self, *parts: str | bytes | None) -> None:
        self._world.requests += 1
        self._world.bytes += sum(len(part) for part in parts if part)


class _Member:
    """Its own `System`, as far as a `PollingClient` needs one."""

    def __init__(self, slot: int, spec: RunSpec, coordinator: _Counted, world: _World) -> None:
        self.coordinator = coordinator
        self.host = Host(self.new_id(), f"host-{slot}", f"10.0.{slot // 256}.{slot % 256}", 40_000, 40_001)
        self.alive = True
        self.state: State | None = None
        self._id, self._spec, self._world = ReplicaId(slot, 0), spec, world
        settings = FaultTolerantStrategy()._settings
        self._client = PollingClient(
            cast(System, self), Sealer(b"a token"), Assignment(spec, slot, spec.size), settings
        )

    @staticmethod
    def new_id() -> str:
        return secrets.token_hex(8)

    def now(self) -> float:
        return self._world.now

    def take_turn(self) -> float:
        """Returns the time until the next."""
        if self._client.wait_s(self._record()) <= 0:
            self.state = self._client.poll(lambda _: self._record(), self.state, {}, lambda _: True) or self.state
        return min(self._client.wait_s(self._record()), TICK_S) + 1e-6

    def _record(self) -> Machine:
        state = self.state
        number = state.view.number if state and state.view else -1
        reports = self.alive and state is not None and (state.view is None or state.interrupted)
        status = SlotStatus(self._id, self.alive, False, Report(number, True, 0, False) if reports else None)
        holds = self.alive and number >= 0
        return Machine(
            self.host,
            self._spec,
            lineage=state.lineage if state else None,
            view_seen=number,
            statuses=(status,),
            veteran=number >= 0,
            start=Start(0) if number >= 0 else None,
            holds=holds,
            keeps=holds,
        )


def measure(members: int) -> dict[str, float]:
    world, spec = _World(), RunSpec(members, 1, 0, True, True)
    with closing(StoreServer("127.0.0.1")) as server, ExitStack() as stack:
        # One connection for all, since a store counts requests alike however they arrive.
        coordinator = _Counted(stack.enter_context(closing(server.coordinator("light"))), world)
        crowd = [_Member(slot, spec, coordinator, world) for slot in range(members)]
        turns = [(slot / members / 2, slot) for slot in range(members)]

        def run(seconds: float, until: Callable[[], bool] = lambda: False) -> tuple[float, int, int]:
            began, requests, size = world.now, world.requests, world.bytes
            while turns[0][0] < began + seconds and not until():
                world.now, slot = turns[0]
                heapq.heapreplace(turns, (world.now + crowd[slot].take_turn(), slot))
            return world.now - began, world.requests - requests, world.bytes - size

        def settle_on_view(number: int) -> tuple[float, int, int]:
            def has_view(member: _Member) -> bool:
                return bool(member.state and member.state.view and member.state.view.number == number)

            first = run(_LONGEST_S, lambda: has_view(crowd[0]))
            rest = run(_SETTLING_S)
            if not all(map(has_view, crowd)):
                raise RuntimeError(f"Not all of {members} members have reached view {number}.")
            return first[0] + rest[0], first[1] + rest[1], first[2] + rest[2]

        settle_on_view(0)
        idle_s, idle_requests, idle_bytes = run(2.0)
        crowd[-1].alive = False
        change_s, requests, size = settle_on_view(1)
    return {
        "requests a second, for heartbeats": idle_requests / idle_s,
        "bytes a second, for heartbeats": idle_bytes / idle_s,
        "requests for a view change": requests - idle_requests * change_s / idle_s,
        "bytes for a view change": size - idle_bytes * change_s / idle_s,
    }
