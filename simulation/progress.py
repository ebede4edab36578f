"""Checks that the run recovers promptly from one fault, gives up only for a reason, and finishes once faults stop."""

import math

from simulation.cluster import Cluster, SupervisorProcess
from simulation.devices import OF_DEVICES, REFILL_S
from simulation.oracle import Oracle
from simulation.scenario import HEARTBEAT_TIMEOUT_S, OUTAGES, QUORUM_TIMEOUT_S, Fault, Kind

PATIENCE_S = 15 * QUORUM_TIMEOUT_S
"""After the last fault. It covers several attempts that each wait out a deadline."""
_RECOVERY_S = 3.5 * HEARTBEAT_TIMEOUT_S

_GLITCHES = {Kind.PARTIAL_COLLECTIVE, Kind.DELAYS, Kind.EMPTY_COORDINATOR}
_KILLS = {Kind.KILL_REPLICA, Kind.KILL_HOLDERS, Kind.KILL_ALL_REPLICAS}
_COSTS_A_REPLICA = {Kind.KILL_REPLICA, Kind.CRASH_REPLICA, Kind.PAUSE_REPLICA, Kind.SIGTERM_REPLICA, Kind.RAISE}
_COSTS_A_MACHINE = {Kind.KILL_SUPERVISOR, Kind.POWER_OFF, Kind.PAUSE_MACHINE, Kind.SIGTERM_SUPERVISOR}
_COSTS_A_MACHINE |= {Kind.ONE_WAY_CUT, Kind.ISOLATION}
_COSTS_NOTHING = {Kind.FREEZE_COORDINATOR, Kind.EMPTY_COORDINATOR, Kind.CUT_FROM_COORDINATOR, Kind.PARTIAL_COLLECTIVE}


class Progress:
    def __init__(self, cluster: Cluster, oracle: Oracle) -> None:
        self._cluster = cluster
        self._oracle = oracle
        self._calm_from = 0.0
        self._has_lost_the_first_machine = False

    def before_fault(self, fault: Fault) -> None:
        """A whole and healthy run has to go on well before the fault is over."""
        cluster, kernel, oracle = self._cluster, self._cluster.kernel, self._oracle
        if fault.kind in OF_DEVICES:
            self._calm_from = math.inf
            kernel.later(REFILL_S, self._expect_all_slots)
        was_calm = kernel.now >= self._calm_from
        self._calm_from = max(self._calm_from, kernel.now + 2 * fault.duration_s + HEARTBEAT_TIMEOUT_S)
        cost, size = self._cost_of(fault), cluster.scenario.size
        least = cluster.scenario.settings.min_replicas * cluster.scenario.workers
        if not (was_calm and oracle.is_whole) or cost is None or size - cost < least:
            return
        earlier, steps, oracle.fewest_members = len(oracle.suffered), oracle.seen["steps"], size
        limit_s = _RECOVERY_S + size * cluster.scenario.step_s / 2

        def check() -> None:
            if oracle.suffered[earlier:] != [fault]:
                return
            if oracle.seen["steps"] < steps + 2 and not oracle.has_trained:
                kernel.fail(f"progress: training has not resumed {limit_s:g} s after one fault, {fault.kind.value}")
            if oracle.fewest_members < size - cost and not oracle.has_trained:
                kernel.fail(f"progress: one fault, {fault.kind.value}, has left {oracle.fewest_members} of {size}")

        kernel.later(limit_s, check)

    def exits(self, site: SupervisorProcess, how: str) -> None:
        cluster, oracle = self._cluster, self._oracle
        oracle.seen[f"supervisors that ended as {how}"] += 1
        self._has_lost_the_first_machine |= site.node == 0 and how == "too late"
        if how in ("stopped", "failed") and (site.call or not oracle.is_finished) and self._should_have_survived():
            cluster.kernel.fail(f"progress: {site.name} has {how}, though no fault called for that")
        if how == "failed" and not oracle.is_finished and self._a_spare_should_have_helped(site):
            cluster.kernel.fail(f"progress: {site.name} has failed for a lost device, though a spare was there")
        if how == "too late" and not oracle.has_trained:
            cluster.kernel.fail(f"progress: {site.name} takes the run for finished")

    def runs_out(self) -> None:
        running = [site.name for site in self._cluster.supervisors if site.alive]
        what = f"{running} have not ended" if self._oracle.is_finished else "the run has not finished"
        self._cluster.kernel.fail(f"progress: {what}, {PATIENCE_S:g} s after the last fault")

    def _expect_all_slots(self) -> None:
        """After the loss of one device, if a sound spare was there, or the machine was to be replaced."""
        scenario, oracle = self._cluster.scenario, self._oracle
        kinds = [fault.kind for fault in scenario.faults if fault.kind is not Kind.BAD_SPARE]
        if len(kinds) != 1 or self._cluster.kernel.now < REFILL_S + scenario.faults[0].at or oracle.has_trained:
            return
        can_leave = scenario.settings.on_lost_device == "leave" and (scenario.snapshot_every or scenario.machines > 1)
        if self._has_a_sound_spare or can_leave:
            oracle.seen["slots that had to be refilled"] += 1
            if not oracle.is_whole and self._cluster.kernel.now < scenario.train_until:
                self._cluster.kernel.fail(f"progress: a slot is still empty, {REFILL_S:g} s after its device was lost")

    @property
    def _has_a_sound_spare(self) -> bool:
        scenario = self._cluster.scenario
        return scenario.spares > sum(fault.kind is Kind.BAD_SPARE for fault in scenario.faults)

    def _cost_of(self, fault: Fault) -> int | None:
        """How many slots it may take from a healthy run. None: anything may happen."""
        if self._cluster.store.mishaps or self._cluster.fabric.partial_collectives:
            return None
        scenario = self._cluster.scenario
        is_replaced_at_once = fault.kind not in _COSTS_A_MACHINE and scenario.settings.max_respawns > len(
            scenario.faults
        )
        if scenario.may_wait and not (is_replaced_at_once or fault.kind in _COSTS_NOTHING):
            return None
        if fault.kind in _COSTS_A_MACHINE:
            # A replica goes whole, and a machine may share one with a neighbour.
            return None if scenario.embedded else math.ceil(scenario.block_size / scenario.workers) * scenario.workers
        return scenario.workers if fault.kind in _COSTS_A_REPLICA else 0 if fault.kind in _COSTS_NOTHING else None

    @property
    def _is_only_a_leaver(self) -> bool:
        """One replica has had SIGTERM, and others have been killed, for whom replacements come."""
        scenario, kinds = self._cluster.scenario, [fault.kind for fault in self._oracle.suffered]
        is_replaced = scenario.settings.max_respawns > len(kinds) and scenario.settings.initial_replicas is None
        has_snapshots_or_survivors = scenario.snapshot_every or len(kinds) < scenario.replicas
        has_snapshots_or_survivors = has_snapshots_or_survivors and (scenario.workers == 1 or scenario.replicas > 1)
        others = [kind for kind in kinds if kind is not Kind.KILL_REPLICA]
        return bool(is_replaced and has_snapshots_or_survivors) and others == [Kind.SIGTERM_REPLICA]

    def _a_spare_should_have_helped(self, site: SupervisorProcess) -> bool:
        """A machine without any working device may go."""
        cluster, scenario = self._cluster, self._cluster.scenario
        is_alone = len(scenario.faults) == 1 and scenario.faults[0].kind in OF_DEVICES
        were_on_time = all(each.launched_at < 0.1 for each in cluster.supervisors)
        has_devices = len(cluster.bad_devices[site.node]) < scenario.block_size
        has_a_source = scenario.replicas > 1 or scenario.snapshot_every is not None
        return is_alone and were_on_time and has_devices and has_a_source and self._has_a_sound_spare

    def _should_have_survived(self) -> bool:
        scenario, suffered = self._cluster.scenario, self._oracle.suffered
        if scenario.embedded and self._has_lost_the_first_machine:
            return False
        if self._is_only_a_leaver:
            return True
        harmless = _GLITCHES | OUTAGES
        if scenario.snapshot_every and scenario.settings.max_respawns > len(scenario.faults):
            harmless |= _KILLS
        lasted_s = sum(fault.duration_s for fault in suffered if fault.kind not in _KILLS)
        brief = lasted_s < (QUORUM_TIMEOUT_S / 3 if scenario.settings.max_respawns > 2 else HEARTBEAT_TIMEOUT_S / 4)
        return brief and all(fault.kind in harmless for fault in suffered)
