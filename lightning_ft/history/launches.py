"""Sorts log files into launches, merges each launch's files, and tells whether it is still alive."""

from collections.abc import Hashable

from lightning_ft.history.model import History, Launch, LaunchState
from lightning_ft.history.reader import Event, LogFile
from lightning_ft.history.replay import replay

SILENT_AFTER_S = 35.0
"""Three missed `progress` events."""

_ENDINGS: dict[str | None, LaunchState] = {"failed": "failed", "left": "left"}


def history_of(files: list[LogFile], now: float) -> History:
    groups: dict[Hashable, list[list[Event]]] = {}
    for file in files:
        if events := file.events:
            lineage = next((event.lineage for event in events if event.lineage is not None), file.path)
            groups.setdefault(lineage, []).append(events)
    launches = []
    for machines in groups.values():
        events = _merge(machines)
        launch = Launch(start=events[0].time, end=events[-1].time, state=_state(machines, now))
        replay(events, launch)
        launches.append(launch)
    return History(sorted(launches, key=lambda launch: launch.start), sum(file.damaged_lines for file in files))


def _merge(machines: list[list[Event]]) -> list[Event]:
    """In order of time. Of an event that several machines wrote, the first counts."""
    merged: dict[Hashable, Event] = {}
    for position, event in enumerate(sorted((e for events in machines for e in events), key=lambda e: e.time)):
        key: Hashable = position
        if event.event == "lost":
            key = (event.event, event.replica, event.incarnation)
        elif event.event in ("view", "generation") and event.number is not None:
            key = (event.event, event.number)
        merged.setdefault(key, event)
    return list(merged.values())


def _state(machines: list[list[Event]], now: float) -> LaunchState:
    endings = [event for events in machines for event in events if event.event == "finished"]
    if any(ending.outcome == "completed" for ending in endings):
        return "completed"
    unfinished = [events for events in machines if all(event.event != "finished" for event in events)]
    last_heard = max((event.time for events in unfinished for event in events), default=None)
    if last_heard is not None and now - last_heard < SILENT_AFTER_S:
        return "running"
    # One machine's end is the run's only if no other was heard from long afterwards.
    final = [ending for ending in endings if last_heard is None or last_heard - ending.time < SILENT_AFTER_S]
    if not final:
        return "silent"
    ending = max(final, key=lambda event: (event.outcome != "left", event.time))
    return _ENDINGS.get(ending.outcome, "stopped")
