"""Devices that are gone for good, until the scheduler replaces their computer."""

from dataclasses import replace
from enum import Enum
from random import Random

from simulation.scenario import Fault, Kind, Point, Scenario

REFILL_S = 4.0
"""By then, a slot that can be refilled has been."""
OF_DEVICES = {Kind.LOST_DEVICE, Kind.BAD_FROM_THE_START, Kind.BAD_SPARE}


class Symptom(Enum):
    """How far a new replica gets on a bad device."""

    LAUNCH = 0
    SET_UP = 1
    HEALED = 2
    COMPUTING = 3


def with_bad_devices(scenario: Scenario) -> Scenario:
    """For some scenarios: beside their faults, or in their place, so that it is known what has to happen."""
    rng = Random(f"devices {scenario.train_until}")
    needs_a_majority = any(fault.kind in (Kind.DRIFT, Kind.MISCOMPUTE) for fault in scenario.faults)
    if rng.random() > 0.2 or scenario.size > 8 or needs_a_majority:
        return scenario
    is_alone, faults = rng.random() < 0.4, list[Fault]()
    for _ in range(1 if is_alone else rng.choice((1, 1, 2, 3))):
        if rng.random() < 0.35:
            faults.append(Fault(Kind.BAD_FROM_THE_START, 0.0, None, 0.0))
        else:
            faults.append(Fault(Kind.LOST_DEVICE, rng.uniform(0.1, 0.8), rng.choice((None, *Point)), 0.0))
    if rng.random() < 0.4:
        faults.append(Fault(Kind.BAD_SPARE, 0.0, None, 0.0))
    # The others are put off, so that they meet the spare's arrival.
    delay_s = rng.uniform(0.0, 1.2)
    faults += [] if is_alone else [replace(fault, at=fault.at + delay_s) for fault in scenario.faults]
    settings = replace(
        scenario.settings, max_respawns=rng.choice((1, 2, 2)), on_lost_device=rng.choice(("stay", "stay", "leave"))
    )
    return replace(
        scenario,
        settings=settings,
        spares=rng.choice((0, 1, 1, 2)),
        faults=tuple(faults),
        train_until=REFILL_S + 1.5 if is_alone and rng.random() < 0.7 else scenario.train_until + 1.5,
    )
