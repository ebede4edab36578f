"""How a machine gets a block of slots, and keeps it by writing its record there."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from lightning_ft.membership.failure_detector import Answer, Answers
from lightning_ft.membership.records import Host, Machine, RunSpec, State
from lightning_ft.membership.sealing import RunRecords, Watch, machine_key
from lightning_ft.settings import Settings


class SlotLease:
    """This machine's hold on a block of slots.

    Throughout, `state` is what the coordinator holds, and `memory` the last state that this machine has followed.
    """

    def __init__(self, records: RunRecords, host: Host, spec: RunSpec, settings: Settings, node: int) -> None:
        self.block: int | None = None
        """None while this machine is a spare."""
        self.rival: Host | None = None
        """Who has the block that this machine's rank entitles it to."""
        self.lost_devices: Collection[int] = ()
        """The places within a block at which this machine has given a slot up."""
        self._records = records
        self._host = host
        self._spec = spec
        self._settings = settings
        self._node = node
        self._stored: bytes | None = None
        self._published: Machine | None = None
        self._rival_watch = Watch()
        self._beat = 0
        self._since_record_s = 0.0

    def seek(self, state: State | None, memory: State | None, answers: Answers, elapsed_s: float) -> None:
        if state is not None and state.ending and state.ending.outcome == "completed":
            return
        running = None if state is None or state.ending else state
        known = running or memory
        included = next((b for b, host in known.hosts.items() if host.id == self._host.id), None) if known else None
        # Without a state, nothing but this machine's memory says that its block has passed to another.
        passed_on = running is None and memory is not None and self._node in memory.hosts
        is_entitled = self._node in self._spec.blocks and not passed_on
        own = included if included is not None else self._node if is_entitled else None
        vacant = self._vacancies(running)
        choices = [own, next(iter(vacant), None)]
        if own is not None and not self._is_of_use(running, own):
            choices, included = choices[::-1], None
        for block in choices:
            if block is None:
                continue
            is_unsure = block != own == choices[0] and self.rival and answers.get(self.rival.id) is not Answer.ANSWERED
            if is_unsure and block in self._spec.annexes:
                continue  # Its rival may be its own dead predecessor, whose block nobody else would take.
            stored = self._records.read(machine_key(block))
            holder = self._records.open(machine_key(block), stored, Machine)
            claimable = self._host.id, vacant.get(block)
            free = not isinstance(holder, Machine) or holder.gone or holder.host.id in claimable
            if block == own and isinstance(holder, Machine) and not free:
                self.rival = holder.host
                self._rival_watch.see(stored, elapsed_s)
                free = (block == included and self._prevails(holder, state, memory)) or self._is_dead(holder, answers)
            if free:
                self.block, self._stored, self.rival = block, stored, None
                self.start_afresh()
                return

    def publish(self, record: Machine, state: State | None, memory: State | None, elapsed_s: float) -> None:
        """Writes only news and heartbeats. It gives the block up if another machine has a better right to it."""
        if self.block is None:
            return
        if memory and memory.view and not (state and state.continues(memory)):
            record = replace(record, memory=memory)
        if self.block != self._node:
            record = replace(record, stands_in=True)
        self._since_record_s += elapsed_s
        # Steps come too fast to be news.
        news = replace(record, step=0)
        if news == self._published and self._since_record_s < self._settings.beat_interval:
            return
        records, key = self._records, machine_key(self.block)
        self._beat += 1
        sealed = records.seal(key, replace(record, beat=self._beat))
        stored = records.swap(key, self._stored, sealed)
        if stored != sealed:
            holder = records.open(key, stored, Machine)
            other = holder if isinstance(holder, Machine) and holder.host.id != self._host.id else None
            if other and not (self._is_of_use(state, self.block) and self._prevails(other, state, memory)):
                self.block = self._stored = None
                return
            stored = records.swap(key, stored, sealed)
        if stored == sealed:
            self._stored, self._published, self._since_record_s = sealed, news, 0.0

    def move_on(self, state: State | None, describe: Callable[[int], Machine]) -> None:
        """A machine that can run nothing in its block is a spare again, once it could run something in another."""
        if self.block is not None and not self._is_of_use(state, self.block) and self._vacancies(state):
            self.vacate(describe(self.block))
            self.block = self._stored = None

    def start_afresh(self) -> None:
        """Forgets what was written and who was silent."""
        self._published, self._rival_watch = None, Watch()

    def vacate(self, last_words: Machine | None) -> None:
        if self.block is not None and self._stored is not None:
            key = machine_key(self.block)
            record = last_words and replace(last_words, gone=True, beat=self._beat + 1)
            self._records.swap(key, self._stored, None if record is None else self._records.seal(key, record))

    def _vacancies(self, state: State | None) -> dict[int, str]:
        """Those that this machine could fill. A whole machine's slots come first."""
        if state is None or state.ending:
            return {}
        blocks = range(self._spec.annexes.stop)
        vacant = {block: id_ for block, id_ in state.vacant.items() if state.slots_of(block)}
        vacant |= {block: id_ or state.vacant.get(block, "") for block, id_ in state.openings.items()}
        return {block: id_ for block, id_ in vacant.items() if block in blocks and self._is_of_use(state, block)}

    def _is_of_use(self, state: State | None, block: int) -> bool:
        if state is None:
            return True
        slots = [slot for slot in self._spec.slots_of(block) if state.block_for(slot) == block or slot in state.wanted]
        return any(slot % self._spec.block_size not in self.lost_devices for slot in slots)

    def _is_dead(self, rival: Machine, answers: Answers) -> bool:
        """One that answers is alive, though it may be frozen or cut off from the coordinator."""
        answer, still_s, settings = answers.get(rival.host.id), self._rival_watch.still_s, self._settings
        if answer is Answer.REFUSED:
            return still_s >= settings.late_after
        # That this machine was started says that the last of its rank has ended. It says nothing of a spare.
        limit_s = settings.quorum_timeout if rival.stands_in else settings.pace
        return answer is Answer.UNREACHABLE and still_s >= limit_s

    def _prevails(self, other: Machine, state: State | None, memory: State | None) -> bool:
        """Over another machine that has written under this one's block."""
        if state is not None and state.current_view:
            return any(host.id == self._host.id for host in state.hosts.values())
        return memory is not None and (other.memory is None or other.memory.version < memory.version)
