"""Which machines are there, and which a view has to go without. Pure: the caller passes the records and the time.

Silence alone drops nobody, since a view that cannot reach the coordinator trains on. It counts once the view is stuck.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum

from lightning_ft.membership.records import Host, Machine, State
from lightning_ft.settings import Settings

_MOST_PROBED_IN_FULL = 32


class Answer(Enum):
    ANSWERED = "answered"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"


Answers = Mapping[str, Answer]
"""By the id of the machine that was probed."""


def peers_to_probe(state: State, block: int) -> list[Host]:
    """All of a small view's machines. In a large one, the leader's and those at powers of two round the ring."""
    if state.view is None:
        return []
    others = sorted(state.hosts.keys() - {block, *state.absent})
    if len(others) >= _MOST_PROBED_IN_FULL:
        after = sum(other < block for other in others)
        hops = [2**power for power in range(len(others).bit_length())]
        chosen = {others[index % len(others)] for hop in hops for index in (after + hop - 1, after - hop)}
        others = sorted(chosen | ({state.block_of(state.view.leader)} & set(others)))
    return [state.hosts[other] for other in others]


class FailureDetector:
    """Times the machines' heartbeats, and weighs their probes of each other."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._machines: Mapping[int, Machine] = {}
        self._beats: dict[int, tuple[str, int] | None] = {}
        self._silent_s: dict[int, float] = {}
        self._suspects: dict[str, float] = {}
        self._stuck_s = 0.0
        self._cut_s = 0.0

    def observe(self, blocks: Iterable[int], machines: Mapping[int, Machine], elapsed_s: float) -> None:
        self._machines = machines
        for block in blocks:
            machine = machines.get(block)
            beat = (machine.host.id, machine.beat) if machine else None
            unchanged = block in self._beats and self._beats[block] == beat
            before_s = self._suspects.get(machine.host.id, 0.0) if machine else 0.0
            self._silent_s[block] = self._silent_s[block] + elapsed_s if unchanged else before_s
            self._beats[block] = beat
        self._suspects = {}

    def suspect(self, id_: str, silent_s: float) -> None:
        """For silence that was observed just before the first look at the records."""
        self._suspects[id_] = silent_s

    def is_silent(self, block: int) -> bool:
        return self._silent_s[block] >= self._settings.pace

    def is_prompt(self, block: int) -> bool:
        return block in self._machines and self._silent_s[block] < self._settings.late_after

    def live(self) -> dict[int, Machine]:
        return {block: m for block, m in self._machines.items() if not m.gone and not self.is_silent(block)}

    def absentees(self, state: State, *, broken: bool, elapsed_s: float) -> dict[int, str]:
        """The blocks of the view that the next one goes without, and why. `broken`: it is known that one must come."""
        absent, prompt = {}, {}
        for block, host in state.hosts.items():
            machine = self._machines.get(block)
            if machine is not None and machine.host.id != host.id:
                absent[block] = f"the supervisor on {host.name} was replaced"
            elif machine is not None and machine.gone:
                absent[block] = f"{host.name} has left"
            elif machine is not None and self.is_prompt(block):
                prompt[block] = machine
            elif block in state.spec.annexes and self._is_seen_dead(state, block):
                absent[block] = f"the supervisor on {host.name} has ended"
        if not (broken or absent or any(machine.stuck for machine in prompt.values())):
            self._stuck_s = self._cut_s = 0.0
            return {}
        self._stuck_s += elapsed_s

        parts, view = state.spec.guarded_parts, state.view
        keepers = {b: m for b, m in prompt.items() if m.keeps and view and m.view_seen == view.number}
        unkept = set(range(parts)).difference(*(machine.parts_kept(parts) for machine in keepers.values()))
        needed = {state.block_of(slot) for slot in view.slots if slot % parts in unkept} if view and keepers else set()
        refusing = {id_ for machine in prompt.values() for id_ in machine.refused_by}
        for block in sorted(state.hosts.keys() - absent.keys() - prompt.keys()):
            host, silent_s = state.hosts[block], self._silent_s[block]
            # One part alone makes no snapshot, so nothing is to be had from one whose supervisor has ended.
            if not keepers or (block in needed and host.id not in refusing):
                # By now, whoever holds the state there has given up and written a snapshot.
                margin_s = self._settings.pace if host.id in refusing else self._settings.heartbeat_timeout
                if min(silent_s, self._stuck_s) >= self._settings.quorum_timeout + margin_s:
                    absent[block] = f"{host.name} was silent for longer than quorum_timeout"
            elif silent_s >= self._settings.heartbeat_timeout:
                absent[block] = f"{host.name} was silent for {self._settings.heartbeat_timeout:g} s"
            elif host.id in refusing and silent_s >= self._settings.late_after:
                absent[block] = f"the supervisor on {host.name} has ended"
        # By all parts, since not even a single replica could start again across a cut.
        kept = {block: machine.parts_kept(state.spec.workers) for block, machine in keepers.items()}
        return absent | self._cut_off(state, prompt, kept, elapsed_s)

    def _is_seen_dead(self, state: State, annex: int) -> bool:
        """No machine comes by its rank to replace an annex's, so the probes of the block's own machine decide."""
        block, id_, silent_s = state.spec.twin_of(annex), state.hosts[annex].id, self._silent_s[annex]
        if not self.is_prompt(block):
            return False
        witness = self._machines[block]
        is_newcomer = not state.includes_machine(block, witness.host)
        is_overdue = is_newcomer and silent_s >= self._settings.quorum_timeout
        return id_ in (witness.cut_from if is_overdue else witness.refused_by)

    def _cut_off(
        self, state: State, prompt: dict[int, Machine], keepers: dict[int, set[int]], elapsed_s: float
    ) -> dict[int, str]:
        """Drops machines until the rest can all reach each other, beginning with the one that has the most cuts."""
        blocks = {machine.host.id: block for block, machine in prompt.items()}
        cuts = {frozenset((b, blocks[id_])) for b, m in prompt.items() for id_ in m.cut_from if id_ in blocks}
        # The first verdict would not tell an isolated machine from its neighbour.
        self._cut_s = self._cut_s + elapsed_s if cuts else 0.0
        if self._cut_s < self._settings.heartbeat_timeout / 2 or not keepers:
            return {}
        leading = state.block_of(state.view.leader) if state.view else None
        dropped = {}
        while counts := self._count_cuts(cuts, keepers):
            victim = max(counts, key=lambda block: (counts[block], block != leading, block not in keepers, block))
            other = min(block for cut in cuts if victim in cut for block in cut - {victim} or cut)
            dropped[victim] = f"{prompt[victim].host.name} is cut off from {prompt[other].host.name}"
            cuts = {cut for cut in cuts if victim not in cut}
            keepers.pop(victim, None)
        return dropped

    def _count_cuts(self, cuts: set[frozenset[int]], keepers: dict[int, set[int]]) -> Counter[int]:
        """Of the blocks that may be dropped. The last keepers of different parts get `quorum_timeout` to meet again."""
        holders = Counter(part for parts in keepers.values() for part in parts)
        last = {block for block, parts in keepers.items() if any(holders[part] == 1 for part in parts)}
        counts = Counter(block for cut in cuts for block in cut if block not in last)
        if not counts and len(keepers) > 1 and self._cut_s >= self._settings.quorum_timeout:
            return Counter(block for cut in cuts for block in cut)
        return counts
