"""Which runs a rehearsal makes, and what it concludes from them."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_ft.errors import FaultToleranceError
from lightning_ft.events import say
from lightning_ft.membership.replicas import count_of
from lightning_ft.rehearsal import causes
from lightning_ft.rehearsal.comparison import Difference, first_difference, first_divergence
from lightning_ft.rehearsal.runs import Run
from lightning_ft.rehearsal.stage import Plan

FEWEST_STEPS = 8
"""One before the first kill; two from each kill to its heal; one between that and the next kill; two at the end."""
_STEPS_AFTER_A_HEAL = 2


class Inconclusive(FaultToleranceError):
    """The rehearsal has shown neither the same bits nor different ones."""


@dataclass(frozen=True)
class Finding:
    same_bits: bool
    lines: list[str]


def rehearse(perform: Callable[[Plan], Run], steps: int) -> Finding:
    say(f"rehearsal: the first {steps} steps, without faults")
    reference = perform(Plan(steps))
    if finding := _divergence(reference, "even with no fault"):
        return finding
    _check_ending(reference, "without faults")
    if reference.steps < FEWEST_STEPS:
        raise Inconclusive(
            f"fit ended after {reference.steps} steps, which is too short: two kills and two heals take "
            f"{FEWEST_STEPS}. Raise max_steps or max_epochs, or start from an earlier checkpoint."
        )
    say("rehearsal: the same steps, with a kill of a follower and of the leader")
    struck = perform(Plan(steps, {"follower": reference.steps // 6, "leader": reference.steps // 2}))
    _check_start(reference, struck)
    if difference := first_difference(reference, struck):
        return _explain(difference, reference, struck, lambda: perform(Plan(steps)))
    if finding := _divergence(struck, "in the run with kills"):
        return finding
    _check_ending(struck, "with kills")
    if struck.steps != reference.steps:
        ends = f"fit ends at step {_last_step(struck)} with kills, and at step {_last_step(reference)} without"
        cause = causes.logged_by(struck) or "what ends it depends on the clock, or on state that a replacement lacks."
        return _differs(ends, cause)
    return _same_bits(struck)


def _explain(difference: Difference, reference: Run, struck: Run, repeat: Callable[[], Run]) -> Finding:
    where = f"they first differ {difference}"
    if not any(difference.follows(kill) for kill in struck.kills):
        return _differs(where, causes.without_faults(difference))
    say("rehearsal: they differ after a kill, so once more without faults, to see whether the kill is the cause")
    again = repeat()
    _check_start(reference, again)
    if by_itself := first_difference(reference, again):
        return _differs(where, causes.without_faults(by_itself), f"Two runs without faults first differ {by_itself}.")
    notes = []
    if again.steps < difference.count and again.ending:
        notes.append(f"The second run without faults failed, so the kill may not be the cause. {again.ending.message}")
    if (apart := first_divergence(reference)) and apart.count <= difference.count:
        return _differs(where, causes.DIVERGED, f"Even with no fault, they first differ from each other {apart}.")
    if struck.ending and struck.ending.diverged:
        notes.append(f"The run with kills ended in a divergence: {struck.ending.message}")
    return _differs(where, causes.of_the_kills(struck, difference), *notes)


def _divergence(run: Run, when: str) -> Finding | None:
    """The run's audit finds one only some steps later, and names no tensor."""
    audits = [f"{run.name_of(e.replica)} was outvoted at step {e.step}" for e in run.logged("diverged")]
    if run.ending and run.ending.diverged:
        audits.append(run.ending.message)
    if not audits:
        return None
    if apart := first_divergence(run):
        where = f"{when}, the replicas first differ from each other {apart}"
        return _differs(where, causes.DIVERGED, f"The run noticed too: {audits[0]}")
    return _differs(f"{when}, {audits[0]}", causes.DIVERGED)


def _check_ending(run: Run, which: str) -> None:
    if run.ending:
        raise Inconclusive(f"nothing is proved by the run {which}. {run.ending.message}")


def _check_start(reference: Run, run: Run) -> None:
    if run.records and (first := run.records[0].global_step) != (expected := reference.records[0].global_step):
        raise Inconclusive(
            f"one run started at step {expected} and the next at step {first}, so they cannot be compared. If a live "
            "run writes the snapshots that the program resumes from, rehearse with a copy of one."
        )


def _same_bits(run: Run) -> Finding:
    first, last = run.records[0], run.records[-1]
    tensors = len(last.weights) + len(last.others) + len(last.caches)
    lines = [
        f"Same bits: {tensors} tensors on {count_of(last.slot + 1, run.workers)}, at each step from "
        f"{first.global_step} to {last.global_step}, with and without kills."
    ]
    for role in ("follower", "leader"):
        kill = next((kill for kill in run.kills if kill.role == role), None)
        if kill is None:
            raise Inconclusive(f"the {role} was not killed before the last step, so nothing is proved. Raise --steps.")
        heals = [e for e in run.logged("healed") if e.replica == kill.slot and e.incarnation > kill.incarnation]
        trained = run.of_replacement(kill)
        if not heals or len(trained) <= _STEPS_AFTER_A_HEAL:
            raise Inconclusive(
                f"the {role}'s replacement was not healed in time to train, so nothing is proved. Raise --steps."
            )
        lines.append(
            f"The {role} ({run.name_of(kill.slot)}) was killed at step {kill.global_step}, and its replacement was "
            f"healed at step {trained[0].global_step}."
        )
    if logged := causes.logged_by(run):
        lines.append(f"Other faults may yet change the bits, since {logged}")
    return Finding(True, lines)


def _differs(where: str, cause: str, *notes: str) -> Finding:
    return Finding(False, [f"Different bits: {where.rstrip('.')}.", f"Likely cause: {cause}", *notes])


def _last_step(run: Run) -> int:
    return run.records[-1].global_step
