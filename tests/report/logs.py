"""Event logs written by hand, for what a short real run cannot show."""

import json
from pathlib import Path

from lightning_ft.report.launches import history_of
from lightning_ft.report.reader import LogFolder

START = 1_700_000_000.0


def event(at, name, replica=0, incarnation=0, step=0, **details):
    common = {"v": 1, "time": START + at, "event": name}
    return common | {"replica": replica, "incarnation": incarnation, "step": step} | details


def view(at, number, members, joiners=(), step=0, lineage="first"):
    details = {"members": members, "joiners": list(joiners), "hosts": [f"host{slot}" for slot in members]}
    leader = next(slot for slot in members if slot not in joiners)
    return event(at, "view", leader, step=step, number=number, leader=leader, lineage=lineage, **details)


def opening(slots=(0, 1, 2), size=3, at=0, lineage="first"):
    """The replicas meet one second after the launch."""
    return [
        event(at, "launch", function="fit", size=size, slots=list(slots)),
        *(event(at, "started", slot, host=f"host{slot}") for slot in slots),
        view(at + 1, 0, list(range(size)), lineage=lineage),
    ]


def survived_fault(at, slot, count=0, cause="killed by SIGKILL", **details):
    """The run's fault number `count`, of three replicas. Its stall and its heal each take 0.5 s, and a step 0.1 s."""
    step = round(at * 10) - 10 * count
    return [
        event(at, "lost", slot, count, step, cause=cause, **details),
        view(at + 0.1, 2 * count + 1, [other for other in range(3) if other != slot], step=step),
        event(at + 0.2, "started", slot, count + 1, step, host=f"host{slot}"),
        event(at + 0.5, "recovered", (slot + 1) % 3, step=step + 1, stall_seconds=0.5, step_seconds=0.1),
        view(at + 1.5, 2 * count + 2, [0, 1, 2], [slot], step=step + 11),
        event(at + 2, "healed", slot, count + 1, step + 11, seconds=0.5),
    ]


def many_faults(count):
    faults = [event for number in range(count) for event in survived_fault(5 + 5 * number, number % 3, number)]
    return [*opening(), *faults, event(6 + 5 * count, "finished", step=40 * count + 60, outcome="completed")]


def write(root, events, name="a"):
    """Appends, as a supervisor does."""
    path = Path(root) / "ft_events" / f"{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        file.writelines(json.dumps(event) + "\n" for event in events)
    return path


def read(root, at=1e6):
    return history_of(LogFolder(Path(root)).read(), START + at)
