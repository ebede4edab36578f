"""Finds where two runs first differ."""

from dataclasses import dataclass

from lightning_ft.rehearsal.runs import Run
from lightning_ft.rehearsal.stage import Kill, Record


@dataclass(frozen=True)
class Difference:
    count: int
    global_step: int
    tensors: list[str]
    """Those of the first replica that differs: weights first, in the model's order."""
    slots: list[int]
    workers: int = 1

    def follows(self, kill: Kill) -> bool:
        """If the others wait for it, a replacement is healed at the very step of the kill."""
        return self.count > kill.count or (self.count == kill.count and self.slots == [kill.slot])

    def __str__(self) -> str:
        when = f"after step {self.global_step}" if self.count else f"at step {self.global_step}, before any training"
        more = f" and {len(self.tensors) - 1} more" if len(self.tensors) > 1 else ""
        noun = "replica" if self.workers == 1 else "worker"
        whose = f"{noun}{'s' * (len(self.slots) > 1)} {', '.join(map(str, self.slots))}"
        return f"{when}, in {self.tensors[0]}{more}, on {whose}"


def first_difference(reference: Run, other: Run) -> Difference | None:
    """Each replica is compared with the one in its slot, since some state is a replica's own."""
    by_slot = {(record.count, record.slot): record for record in reference.records}
    by_part = {_part(record, reference): record for record in reference.records}
    pairs = [(by_slot.get((r.count, r.slot)) or by_part.get(_part(r, other)), r) for r in other.records]
    return _first([(record, _differing(expected, record)) for expected, record in pairs if expected], other)


def first_divergence(run: Run) -> Difference | None:
    """Where the replicas of one run first hold different weights."""
    firsts: dict[tuple[int, int], Record] = {}
    return _first([(r, _unequal(firsts.setdefault(_part(r, run), r).weights, r.weights)) for r in run.records], run)


def _part(record: Record, run: Run) -> tuple[int, int]:
    """The same for twins at one step. A worker's siblings hold other parts of the model."""
    return record.count, record.slot % run.workers


def _first(compared: list[tuple[Record, list[str]]], run: Run) -> Difference | None:
    for record, tensors in compared:
        if tensors:
            slots = {other.slot for other, differing in compared if differing and other.count == record.count}
            return Difference(record.count, record.global_step, tensors, sorted(slots), run.workers)
    return None


def _differing(expected: Record, record: Record) -> list[str]:
    caches = [name for name, digest in record.caches.items() if expected.caches.get(name, digest) != digest]
    step = ["global_step"] if expected.global_step != record.global_step else []
    return [*_unequal(expected.weights, record.weights), *_unequal(expected.others, record.others), *caches, *step]


def _unequal(expected: dict[str, str], digests: dict[str, str]) -> list[str]:
    return [name for name in expected | digests if expected.get(name) != digests.get(name)]
