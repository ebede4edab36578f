"""Sorts log files into launches, merges each launch's files, and tells whether it is still alive."""

from collections.abc import Hashable

from msgspec.structs import replace

from lightning_ft.report import verdicts
from lightning_ft.report.model import History, Launch, LaunchState
from lightning_ft.report.reader import Event, LogFile
from lightning_ft.report.replay import Replay

SILENT_AFTER_S = 35.0
"""Three missed `progress` events."""

_ENDINGS: dict[str | None, LaunchState] = {"failed": "failed", "left": "left"}


def history_of(files: list[LogFile], now: float) -> History:
    launches = []
    for machines in _by_launch([file.events for file in files]):
        events = _merge(machines)
        launch = Launch(start=events[0].time, end=events[-1].time, state=_state(machines, now))
        launch.verdict, launch.starts_afresh = verdicts.own_verdict(events), verdicts.starts_afresh(events)
        launches.append(Replay(launch, events).run())
    launches.sort(key=lambda launch: launch.start)
    verdicts.carry_over(launches)
    return History(launches, sum(file.damaged_lines for file in files))


def _by_launch(files: list[list[Event]]) -> list[list[list[Event]]]:
    """Files that share any lineage belong together. A launch gets a new one if its coordinator forgets it."""
    groups: list[tuple[set[Hashable], list[list[Event]]]] = []
    for events in filter(None, files):
        lineages: set[Hashable] = {event.lineage for event in events if event.lineage is not None}
        machines = [events]
        for known, others in groups:
            if known & lineages:
                lineages, machines = lineages | known, others + machines
        groups = [group for group in groups if not group[0] & lineages] + [(lineages, machines)]
    return [machines for _, machines in groups]


def _merge(machines: list[list[Event]]) -> list[Event]:
    """In order of time. Of an event that several machines wrote, the first counts, with any other's details."""
    merged: dict[Hashable, Event] = {}
    for position, event in enumerate(sorted((e for events in machines for e in events), key=lambda e: e.time)):
        key: Hashable = position
        if event.event == "lost":
            key = (event.event, event.replica, event.incarnation)
        elif event.event == "view" and event.number is not None:
            key = (event.event, event.lineage, event.number)
        first = merged.setdefault(key, event)
        if event.traceback or event.stacks:
            merged[key] = replace(event, time=first.time)
    return list(merged.values())


def _state(machines: list[list[Event]], now: float) -> LaunchState:
    endings = [event for events in machines for event in events if event.event == "finished"]
    if any(ending.outcome == "completed" for ending in endings):
        return "completed"
    unfinished = [events for events in machines if all(event.event != "finished" for event in events)]
    ended = max((ending.time for ending in endings if ending.outcome != "left"), default=None)
    if ended is not None:
        unfinished = [events for events in unfinished if not _was_gone(events, machines, ended)]
    last_heard = max((event.time for events in unfinished for event in events), default=None)
    if last_heard is not None and now - last_heard < SILENT_AFTER_S:
        return "running"
    # One machine's end is the run's only if no other was heard from long afterwards.
    final = [ending for ending in endings if last_heard is None or last_heard - ending.time < SILENT_AFTER_S]
    if not final:
        return "silent"
    ending = max(final, key=lambda event: (event.outcome != "left", event.time))
    return _ENDINGS.get(ending.outcome, "stopped")


def _was_gone(machine: list[Event], machines: list[list[Event]], time: float) -> bool:
    """Whether it has been silent since before `time`, and never saw the last view: every live supervisor logs that."""
    views = [event for events in machines for event in events if event.event == "view"]
    if not views or any(event.time > time for event in machine):
        return False
    last = max(views, key=lambda view: view.time)
    return not any((e.event, e.lineage, e.number) == ("view", last.lineage, last.number) for e in machine)
