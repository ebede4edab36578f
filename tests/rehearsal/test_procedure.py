"""The conclusions from runs that are written by hand: under the policy that waits, and with parts missing."""

import pytest

from lightning_ft.rehearsal.procedure import Inconclusive, rehearse
from lightning_ft.rehearsal.runs import Run
from lightning_ft.rehearsal.stage import Kill, Record
from lightning_ft.report.reader import Event

KILLS = [Kill("follower", 2, 2, 1, 0), Kill("leader", 6, 6, 0, 0)]
HEALS = [Event(0, "healed", kill.slot, 1) for kill in KILLS]


def run(kills=(), events=(), differs=lambda *_: False, away=0, steps=12, start=0):
    """`away`: for how many steps the others train on without a killed replica."""
    records = []
    for count in range(steps + 1):
        for slot in (0, 1):
            killed = next((kill.count for kill in kills if kill.slot == slot), 99)
            for incarnation in [0] * (count <= killed) + [1] * (count >= killed + away):
                buffers = {"buffer b": str(differs(count, slot, incarnation))}
                records.append(Record(count, start + count, slot, incarnation, {"w": str(count)}, buffers, {}))
    return Run(records, list(kills), list(events), None)


def conclude(struck):
    return rehearse(lambda plan: struck if plan.kills else run(), 12)


@pytest.mark.parametrize(
    ("away", "differs", "words"),
    [
        (0, lambda count, slot, incarnation: incarnation == 1, "heal did not give the replacement of the follower"),
        (0, lambda count, slot, incarnation: (slot, incarnation) == (0, 1), "give the replacement of the leader"),
        (0, lambda count, *_: count > 6, "in the step of the kill of the leader"),
        (2, lambda count, *_: count > 2, "in the step of the kill of the follower"),
        (2, lambda count, *_: count > 3, "between the kill and the heal"),
        (2, lambda count, *_: count > 4, "after the heal, at step 4"),
        (2, lambda count, *_: count > 1, "even with no fault"),
    ],
)
def test_the_time_of_a_difference_tells_its_cause(away, differs, words):
    finding = conclude(run(KILLS, HEALS, differs, away))
    assert not finding.same_bits and "buffer b" in finding.lines[0] and words in finding.lines[1]


@pytest.mark.parametrize("same_bits", [True, False])
def test_what_the_run_logged_is_passed_on(same_bits):
    events = [*HEALS, Event(0, "inexact", step=3, cause="a batch was dropped")]
    finding = conclude(run(KILLS, events, lambda count, *_: count > 3 and not same_bits))
    assert finding.same_bits == same_bits and "a batch was dropped" in finding.lines[-1]


def test_an_earlier_end_is_a_difference():
    assert not conclude(run(KILLS, HEALS, steps=11)).same_bits


@pytest.mark.parametrize(
    ("struck", "words"),
    [
        (run(KILLS[:1], HEALS), "leader was not killed"),
        (run(KILLS, HEALS[:1]), "leader's replacement was not healed"),
        (run(KILLS, HEALS, away=5), "not healed in time to train"),
        (run(KILLS, HEALS, start=100), "cannot be compared"),
    ],
)
def test_the_same_bits_are_claimed_only_after_both_kills_and_heals(struck, words):
    with pytest.raises(Inconclusive, match=words):
        conclude(struck)
