"""What faults have cost so far, for the user's logger and progress bar, and which replicas hold the others up."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.membership.replicas import in_whole_replicas, name_of
from lightning_ft.membership.views import ReplicaId

_REMEMBERED_STEPS = 21
_FIRST_STEPS = 3
"""Of a process. They load kernels, tune them and fill caches."""
_SLOW_RATIO = 1.5
_SLOW_BY_AT_LEAST_S = 0.02
"""Less than this is the scheduler's noise."""
_SLOW_AUDITS_IN_A_ROW = 3


class Health:
    """Every member keeps its own figures, and a joiner takes the leader's, so they go on whoever leads."""

    def __init__(self, member: Member, log: ReplicaLog, now: Callable[[], float]) -> None:
        self._member = member
        self._log = log
        self._now = now
        self._totals = {"faults": 0.0, "stall_seconds": 0.0, "heal_seconds": 0.0, "lost_seconds": 0.0, "seconds": 0.0}
        self._healthy_s: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._busy_s: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._members: frozenset[ReplicaId] = frozenset()
        self._view = self._step_began_in_view = -1
        self._step_began: float | None = None
        self._waited_before_s = 0.0
        self._own_steps = 0
        self._slow_audits: Counter[ReplicaId] = Counter()

    def state_dict(self) -> dict[str, Any]:
        return {"totals": dict(self._totals), "healthy_s": list(self._healthy_s)}

    def load_state_dict(self, state: dict[str, Any], lost: int = 0) -> None:
        """`lost`: replicas that have died since it was saved."""
        self._totals = dict(state["totals"])
        self._totals["faults"] += lost
        self._healthy_s.extend(state["healthy_s"])

    def step_begins(self) -> None:
        """A step that is done again began with its first attempt."""
        self._count_losses()
        if self._step_began is not None:
            return
        self._step_began, self._waited_before_s = self._now(), self._member.waited_s
        self._step_began_in_view = self._view
        member = self._member
        if self._own_steps < _FIRST_STEPS:
            member.vitals.first_new_view = self._view
        if self._healthy_s:
            shards = len(member.view.shards_of(member.slot))
            member.vitals.step_us = math.ceil(statistics.median_low(self._healthy_s) * shards * 1e6)

    def step_has_ended(self) -> None:
        if self._step_began is None:
            return
        member, totals = self._member, self._totals
        seconds, self._step_began = self._now() - self._step_began, None
        healthy_s = statistics.median(self._healthy_s) if self._healthy_s else seconds
        self._count_losses()
        excess_s, disturbed = max(seconds - healthy_s, 0.0), self._view != self._step_began_in_view
        totals["seconds"] += seconds
        if disturbed:
            totals["stall_seconds"] += excess_s
            if member.leads:
                self._log.event("recovered", stall_seconds=excess_s, step_seconds=healthy_s)
        self._own_steps += 1
        if not disturbed and self._own_steps >= _FIRST_STEPS:
            member.vitals.first_new_view = self._view + 1
        member.vitals.step_us = math.ceil(seconds * 1e6)  # For a run that has never had all its replicas.
        if disturbed or len(self._members) < member.size:
            totals["lost_seconds"] += excess_s
        else:
            self._healthy_s.append(seconds)
            self._busy_s.append(seconds - (member.waited_s - self._waited_before_s))

    @contextmanager
    def admitting(self) -> Iterator[None]:
        began = self._now()
        yield
        # Within an abandoned step, the time is counted as that step's stall.
        for name in ("heal_seconds", "lost_seconds", "seconds") if self._step_began is None else ("heal_seconds",):
            self._totals[name] += self._now() - began

    def own_pace(self) -> float | None:
        """The time of a typical step, without the waits for others."""
        pace = statistics.median(self._busy_s) if len(self._busy_s) > _REMEMBERED_STEPS // 4 else None
        self._busy_s.clear()
        return pace

    def compare_paces(self, paces: dict[ReplicaId, tuple[float | None, str]], step: int) -> None:
        """Each member's `own_pace` and host."""
        known = {replica: pace for replica, (pace, _) in paces.items() if pace is not None}
        typical_s = statistics.median_low(known.values()) if known else 0.0
        limit_s = max(typical_s * _SLOW_RATIO, typical_s + _SLOW_BY_AT_LEAST_S)
        slow = [replica for replica in known if known[replica] > limit_s]
        self._slow_audits = Counter({replica: self._slow_audits[replica] + 1 for replica in slow})
        for replica, audits in self._slow_audits.items():
            if audits == _SLOW_AUDITS_IN_A_ROW and self._member.leads:
                ratio, host = known[replica] / max(typical_s, 1e-6), paces[replica][1]
                slot, incarnation = replica
                self._log.events.write("slow", replica=slot, incarnation=incarnation, step=step, ratio=ratio)
                name = name_of(slot, self._member.workers)
                self._log.say(f"{name} on {host} steadily takes {ratio:.1f} times as long as the others")

    def _count_losses(self) -> None:
        view, workers = self._member.view, self._member.workers
        if view.number != self._view:
            members = frozenset(view.members)
            # The siblings of a lost worker may be dismissed later, which is no further fault.
            whole = self._whole_replicas()
            self._totals["faults"] += len(whole & {each.slot // workers for each in self._members - members})
            self._members, self._view = members, view.number

    def _whole_replicas(self) -> set[int]:
        workers = self._member.workers
        return {slot // workers for slot in in_whole_replicas([each.slot for each in self._members], workers)}

    def metrics(self) -> dict[str, float]:
        self._count_losses()
        totals = self._totals
        return {
            "ft/live_replicas": float(len(self._whole_replicas())),
            "ft/faults": totals["faults"],
            "ft/goodput": 1 - totals["lost_seconds"] / totals["seconds"] if totals["seconds"] else 1.0,
            "ft/stall_seconds": totals["stall_seconds"],
            "ft/heal_seconds": totals["heal_seconds"],
        }
