"""Makes a scenario's faults happen."""

import signal
from collections import Counter
from collections.abc import Sequence
from functools import partial

from simulation.ambushes import LONGEST_AMBUSH_S
from simulation.cluster import Cluster
from simulation.devices import Symptom
from simulation.kernel import Process
from simulation.network import Computer
from simulation.oracle import Oracle
from simulation.progress import Progress
from simulation.replicas import Replica
from simulation.scenario import STUMBLING_BLOCKS, Fault, Kind, Point
from simulation.scheduler import Scheduler
from simulation.sites import Site


class Faults:
    def __init__(self, cluster: Cluster, scheduler: Scheduler, oracle: Oracle, progress: Progress) -> None:
        self.fired: Counter[str] = Counter()
        self.calm_from = 0.0
        self._cluster = cluster
        self._scheduler = scheduler
        self._oracle = oracle
        self._progress = progress
        self._kernel, self._rng = cluster.kernel, cluster.kernel.rng
        for fault in cluster.scenario.faults:
            if fault.kind in (Kind.BAD_FROM_THE_START, Kind.BAD_SPARE):
                self._spoil_devices(fault)
            else:
                self._kernel.later(fault.at, partial(cluster.ambushes.arm, fault, self._strike))
            self.calm_from = max(self.calm_from, fault.at + LONGEST_AMBUSH_S + fault.duration_s)

    def _spoil_devices(self, fault: Fault) -> None:
        """Before anything is launched."""
        scenario, rng = self._cluster.scenario, self._rng
        if fault.kind is Kind.BAD_FROM_THE_START:
            node, ranks = rng.randrange(scenario.machines), [rng.randrange(scenario.block_size)]
        elif scenario.spares:
            node, ranks = scenario.machines, [rank for rank in range(scenario.block_size) if rng.random() < 0.8]
        else:
            return
        self._kernel.note(f"FAULT {fault.kind.value}: m{node}, {ranks}")
        self._progress.before_fault(fault)
        self._cluster.bad_devices[node] |= dict.fromkeys(ranks, rng.choice(list(Symptom)))
        self.fired[fault.kind.value] += 1
        self._oracle.exactness.is_struck(fault, 0)
        self._oracle.suffered.append(fault)

    def _strike(self, fault: Fault, passer: Process | None, point: Point | None) -> None:
        sites = [site for site in self._scheduler.sites if site.alive]
        if not sites:
            return
        if self._rng.random() < 0.25:
            passer = None  # A bystander is hit at that moment.
        owner = passer.site if isinstance(passer, Replica) else passer
        site = owner if isinstance(owner, Site) else self._rng.choice(sites)
        replicas = [replica for replica in site.replicas if replica.alive]
        replica = passer if isinstance(passer, Replica) else self._rng.choice(replicas) if replicas else None
        where = f", {point.value}" if point else ""
        self._kernel.note(f"FAULT {fault.kind.value}: {(replica or site).name}, {fault.duration_s:.2f} s{where}")
        self._progress.before_fault(fault)
        if self._hit_replica(fault, replica) or self._hit_machine(fault, site, sites) or self._hit_network(fault, site):
            self.fired[fault.kind.value] += 1
            self.fired[f"struck {point.value if point else 'at a random moment'}"] += 1
            self._oracle.exactness.is_struck(fault, self._oracle.seen["steps"])
            self._oracle.suffered.append(fault)

    def _hit_replica(self, fault: Fault, replica: Replica | None) -> bool:
        if replica is None:
            return False
        match fault.kind:
            case Kind.KILL_REPLICA:
                replica.end(-signal.SIGKILL)
            case Kind.CRASH_REPLICA:
                replica.end(-signal.SIGSEGV)
            case Kind.KILL_ALL_REPLICAS | Kind.KILL_HOLDERS:
                for other in (other for site in self._scheduler.sites for other in site.replicas):
                    if fault.kind is Kind.KILL_ALL_REPLICAS or other.vitals.holds_state:
                        other.end(-signal.SIGKILL)
            case Kind.PAUSE_REPLICA:
                self._pause([replica], fault.duration_s)
            case Kind.STALL_REPLICA:
                replica.stall_s = 2 * fault.duration_s
            case Kind.DRIFT if self._oracle.is_whole and self._cluster.scenario.replicas > 2:
                replica.will_drift = self._oracle.exactness.has_an_excuse = True
            case Kind.MISCOMPUTE if self._oracle.is_whole:
                replica.will_miscompute = True
            case Kind.RAISE:
                replica.will_raise = True
            case Kind.LOST_DEVICE:
                self._cluster.bad_devices[replica.site.node][replica.local_rank] = self._rng.choice(list(Symptom))
            case Kind.POISON:
                replica.will_poison = True
            case Kind.BUG | Kind.LEADERS_BUG | Kind.LEADERS_DIE | Kind.FULL_DISK:
                troubles, place = self._cluster.troubles, self._rng.choice(STUMBLING_BLOCKS)
                trouble = fault.kind, None if fault.kind is Kind.FULL_DISK else place
                troubles.update([trouble])
                self._kernel.later(fault.duration_s, lambda: troubles.subtract([trouble]))
            case Kind.SIGTERM_REPLICA:
                replica.ask_to_leave()
            case _:
                return False
        return True

    def _hit_machine(self, fault: Fault, site: Site, sites: list[Site]) -> bool:
        match fault.kind:
            case Kind.KILL_SUPERVISOR:
                self._scheduler.crash(site, fault.duration_s, powered=True)
            case Kind.POWER_OFF:
                self._scheduler.crash(site, fault.duration_s, powered=False)
            case Kind.POWER_OFF_ALL:
                for other in sites:
                    self._scheduler.crash(other, self._rng.random() * fault.duration_s, powered=False)
            case Kind.PAUSE_SUPERVISOR:
                self._pause([site], fault.duration_s)
            case Kind.PAUSE_MACHINE:
                self._pause([site, *site.replicas], fault.duration_s)
            case Kind.SIGTERM_SUPERVISOR:
                site.supervisor.request_leave()
            case Kind.STOP_SIGNAL:
                site.supervisor.request_stop("SIGUSR1")
            case _:
                return False
        return True

    def _hit_network(self, fault: Fault, site: Site) -> bool:
        cluster, network, store, own = self._cluster, self._cluster.network, self._cluster.store, site.computer
        others = [computer for computer in dict.fromkeys([*cluster.computers, store.computer]) if computer is not own]
        match fault.kind:
            case Kind.DELAYS:
                network.slowdowns += 1
                self._kernel.later(fault.duration_s, lambda: setattr(network, "slowdowns", network.slowdowns - 1))
            case Kind.ONE_WAY_CUT if others:
                source, target = self._rng.sample([own, self._rng.choice(others)], 2)
                self._cut([source], [target], fault.duration_s)
            case Kind.CUT_FROM_COORDINATOR if own is not store.computer:
                share = self._rng.choice((0.0, 0.5, 1.0))
                side = [own, *(c for c in others if c is not store.computer and self._rng.random() < share)]
                self._cut(side, [store.computer], fault.duration_s)
            case Kind.ISOLATION if peers := [computer for computer in cluster.computers if computer is not own]:
                self._cut([own], peers, fault.duration_s)
                self._cut(peers, [own], fault.duration_s)
            case Kind.PARTITION if others:
                self._rng.shuffle(others)
                split = self._rng.randrange(len(others))
                self._cut([own, *others[:split]], others[split:], fault.duration_s)
                self._cut(others[split:], [own, *others[:split]], fault.duration_s)
            case Kind.PARTIAL_COLLECTIVE:
                cluster.fabric.partial_collectives += 1
            case Kind.LOST_REPLY | Kind.LATE_SWAP:
                store.mishaps.append(fault.kind)
            case Kind.FREEZE_COORDINATOR:
                self._pause([store.process], fault.duration_s)
            case Kind.EMPTY_COORDINATOR if not cluster.scenario.embedded and store.process.alive:
                store.process.alive = False
                self._kernel.later(self._rng.choice((0.0, fault.duration_s)), cluster.start_coordinator)
            case _:
                return False
        return True

    def _cut(self, sources: list[Computer], targets: list[Computer], duration_s: float) -> None:
        self._kernel.note(f"cut from {[c.name for c in sources]} to {[c.name for c in targets]}")
        self._cluster.network.cut([(source, target) for source in sources for target in targets], duration_s)

    def _pause(self, processes: Sequence[Process], duration_s: float) -> None:
        def resume() -> None:
            self._kernel.note(f"{processes[0].name} wakes up")
            for process in processes:
                self._kernel.resume(process)
                if isinstance(process, Replica):
                    process.wake_up()
            self._cluster.network.announce_repair()

        for process in processes:
            process.pauses += 1
            process.paused_since = self._kernel.now if process.pauses == 1 else process.paused_since
        self._kernel.later(duration_s, resume)
