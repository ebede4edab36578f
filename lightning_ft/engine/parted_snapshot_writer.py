"""Where a sharded model's snapshot is written: each part by one worker, and then the leader publishes the whole."""

import functools
import time
from concurrent.futures import Future
from typing import NamedTuple

from typing_extensions import override
from xxhash import xxh3_64_hexdigest

from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.snapshot_writer import Fate, SnapshotWriter
from lightning_ft.membership.replicas import twins_among
from lightning_ft.snapshots.last_write import insist

_LOOK_EVERY_S = 0.25


class _Receipt(NamedTuple):
    """What a worker says of the part that it has written."""

    name: str
    step: int
    problem: str | None
    copy_s: float
    seconds: float


class PartedSnapshotWriter(SnapshotWriter):
    """Both acts are in the background. If a writer is lost before the second, the snapshot is taken anew."""

    _receipt: _Receipt | None = None

    @override
    def publish(self) -> None:
        self._publish(wait=False, insists=False)

    @override
    def write_alone(self, checkpoint: Checkpoint, step: int, place: str, sibling_wait_s: float) -> bool:
        """Siblings that stand at the same place arrive at the same name. Whoever finds all their parts publishes."""
        member, folder = self._member, self.schedule.folder
        replica, index = divmod(member.slot, member.workers)
        name = self._name_parts(f"{member.view.generation} {replica} {place}")
        insist(lambda: folder.write_part(name, checkpoint, index, member.workers), self._sleep)
        while len(folder.written_parts(name, member.workers)) < member.workers:
            if sibling_wait_s <= 0:
                return False
            self._sleep(_LOOK_EVERY_S)
            sibling_wait_s -= _LOOK_EVERY_S
        path = insist(lambda: folder.publish_parts(name, member.workers, keep=None), self._sleep)
        self._log.event("snapshot", step=step, path=str(path), out_of_quorum=True)
        return True

    def _name_parts(self, occasion: str) -> str:
        return self.schedule.name_parts(xxh3_64_hexdigest(f"{self._member.view.lineage} {occasion}".encode()))

    @override
    def _take(self, *, wait: bool, flaw: str | None, final: bool, insists: bool) -> str | None:
        if self.fate is Fate.IN_PARTS:
            self.publish()
        while True:
            self._start_parts(wait=wait, flaw=flaw, final=final, insists=insists)
            if not wait:
                return None
            problem = self._publish(wait=True, insists=insists)
            if self.fate is not Fate.UNCONFIRMED:
                return problem

    def _start_parts(self, *, wait: bool, flaw: str | None, final: bool, insists: bool) -> None:
        step, member, schedule = self._state.global_step, self._member, self.schedule
        self.finish_writing()
        self.fate, self._writing, self._receipt = Fate.IN_PARTS, None, None
        schedule.mark_saved(step)
        checkpoint = {} if flaw else self._state.save(final=final)
        name = self._name_parts(str(member.rounds))
        if member.slot == twins_among(member.live, member.slot, member.workers)[0]:
            frozen, copy_s = self._freeze(checkpoint, wait=wait)
            write = functools.partial(schedule.write_part, name, frozen, member.slot % member.workers, member.workers)

            def write_part() -> None:
                started, problem = time.monotonic(), flaw
                try:
                    None if flaw else insist(write, self._sleep) if insists else write()
                except Exception as error:
                    problem = str(error) or repr(error)
                self._receipt = _Receipt(name, step, problem, copy_s, time.monotonic() - started)

            self._writing = self._in_background(write_part)
        member.gather(f"the start of the snapshot of step {step}", lambda: None)  # Its flags say who is writing.

    def _publish(self, *, wait: bool, insists: bool) -> str | None:
        member = self._member
        self.finish_writing()
        own, self._receipt, self._writing = self._receipt, None, None
        sent = member.gather("the parts of a snapshot", lambda: own and tuple(own))
        receipts = [_Receipt._make(each) for each in sent.values() if each]
        self.fate = Fate.UNCONFIRMED
        if len(receipts) < member.workers:
            return None
        name, step = receipts[0][:2]
        problem = next(filter(None, (receipt.problem for receipt in receipts)), None)
        copy_s, spent_s = max(each.copy_s for each in receipts), max(each.seconds for each in receipts)

        def start() -> Future[None]:
            publish = functools.partial(self.schedule.publish_parts, name, member.workers)
            return self._in_background(lambda: self._write(publish, step, copy_s, problem, insists, spent_s))

        return self._have_leader_write(start, step, wait=wait)
