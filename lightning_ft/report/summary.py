"""A history in short: as text for a terminal, and as plain data for programs."""

from dataclasses import asdict
from operator import attrgetter
from typing import Any

from lightning_ft.report.model import Fault, History, Launch
from lightning_ft.report.wording import duration, given_up, moment, one_line, percentage, policy, stall, verdict

JSON_VERSION = 1
RECENT = 5
_REPLICAS_LISTED = 32


def status_data(history: History, launch: Launch) -> dict[str, Any]:
    snapshot = history.last_snapshot
    # The JSON for a log of the first release stays as that release printed it.
    state_of = attrgetter("state") if launch.is_of_first_release else launch.state_of
    return {
        "v": JSON_VERSION,
        **_headline(launch),
        **_exactness(history.current_fit),
        "replicas": [
            {"slot": replica.slot, "host": replica.host, "state": state_of(replica), "faults": replica.faults}
            | {"of_replica": replica.slot // launch.workers}
            for replica in launch.replicas.values()
        ],
        "last_snapshot": asdict(snapshot) if snapshot else None,
        "recent_faults": [asdict(fault) for fault in launch.faults[-RECENT:]],
        "recent_notices": [asdict(notice) for notice in launch.notices[-RECENT:]],
        "damaged_lines": history.damaged_lines,
    }


def report_data(history: History) -> dict[str, Any]:
    launches = [
        {
            **_headline(launch),
            **_exactness(launch),
            "replicas": [
                asdict(replica) | {"of_replica": replica.slot // launch.workers} for replica in launch.replicas.values()
            ],
            "faults": [asdict(fault) for fault in launch.faults],
            "snapshots": [asdict(snapshot) for snapshot in launch.snapshots],
            "notices": [asdict(notice) for notice in launch.notices],
        }
        for launch in history.launches
    ]
    run = _exactness(history.current_fit)
    return {"v": JSON_VERSION, **run, "launches": launches, "damaged_lines": history.damaged_lines}


def _headline(launch: Launch) -> dict[str, Any]:
    names = ("state", "function", "start", "end", "step", "size", "members", "leader", "goodput", "wasted_seconds")
    more = {"fault_count": len(launch.faults), "given_up": [asdict(slot) for slot in launch.given_up.values()]}
    return {name: getattr(launch, name) for name in (*names, "workers", "whole_replicas")} | more


def _exactness(launch: Launch) -> dict[str, Any]:
    return {"policy": launch.policy and asdict(launch.policy), "verdict": launch.verdict and asdict(launch.verdict)}


def status_text(history: History, launch: Launch, now: float) -> str:
    def ago(time: float) -> str:
        return f"{duration(max(now - time, 0.0))} ago"

    snapshot = history.last_snapshot
    saved = f"step {snapshot.step}, {ago(snapshot.time)}: {one_line(snapshot.path or '', 400)}" if snapshot else "none"
    leader = "" if launch.leader is None else f", led by {launch.name_of(launch.leader)}"
    when = " at the end" if launch.members and launch.state != "running" else ""
    is_sharded, whole = launch.workers > 1, f"{len(launch.whole_replicas)} of {launch.size // launch.workers}"
    lines = _columns(
        [
            ("state", f"{launch.state} ({one_line(launch.function or 'launch')}), last event {ago(launch.end)}"),
            ("started", moment(launch.start)),
            ("step", str(launch.step)),
            ("members", f"{len(launch.members)} of {launch.size}{' workers' * is_sharded}{when}{leader}"),
            *[("replicas", f"{whole} whole, of {launch.workers} workers each")] * is_sharded,
            *_given_up_rows(launch),
            ("faults", f"{len(launch.faults)}, goodput {percentage(launch.goodput)}"),
            ("snapshot", saved),
            *_exactness_rows(history.current_fit),
        ]
    )
    if launch.replicas:
        lines += ["", *_replica_lines(launch)]
    if faults := launch.faults[-RECENT:]:
        rows = [("  " + ago(fault.time), _fault_line(fault, launch)) for fault in faults]
        lines += ["", "recent faults", *_columns(rows)]
    if notices := launch.notices[-RECENT:]:
        rows = [("  " + ago(notice.time), f"step {notice.step}: {one_line(notice.text)}") for notice in notices]
        lines += ["", "recent notices", *_columns(rows)]
    if history.damaged_lines:
        lines += ["", f"damaged lines skipped in the event log: {history.damaged_lines}"]
    return "\n".join(lines)


def _given_up_rows(launch: Launch) -> list[tuple[str, str]]:
    rows = [("no spare", one_line(given_up(slot, launch), 400)) for slot in launch.given_up.values()][:_REPLICAS_LISTED]
    advice = 'start a spare or replace that machine; with on_lost_device="leave" it would exit by itself'
    return [*rows, ("", advice)] if rows and launch.state == "running" else rows


def _exactness_rows(launch: Launch) -> list[tuple[str, str]]:
    rows = [("policy", one_line(policy(launch.policy), 400))] if launch.policy else []
    return [*rows, ("bit-exact", one_line(verdict(launch.verdict), 400))] if rows or launch.verdict else []


def _replica_lines(launch: Launch) -> list[str]:
    troubled_first = sorted(launch.replicas.values(), key=lambda r: (r.state == "training", -r.faults))
    numbers = {"replica": launch.workers} | ({"worker": 1} if launch.workers > 1 else {})
    rows = [
        (
            *(str(r.slot // slots) for slots in numbers.values()),
            *(one_line(r.host or "unknown", 64), launch.state_of(r) or "unknown", str(r.faults)),
        )
        for r in sorted(troubled_first[:_REPLICAS_LISTED], key=lambda replica: replica.slot)
    ]
    rest = len(launch.replicas) - len(rows)
    table = _columns([(*numbers, "host", "state", "faults"), *rows])
    return table + ([f"and {rest} more; --json lists all"] if rest else [])


def _fault_line(fault: Fault, launch: Launch) -> str:
    host = f" on {one_line(fault.host, 64)}" if fault.host else ""
    back = "not back" if fault.absent_seconds is None else f"back after {duration(fault.absent_seconds)}"
    lost = f"{launch.name_of(fault.replica)}{host} lost ({one_line(fault.cause)})"
    return f"step {fault.step}: {lost}; stall {stall(fault)}, {back}"


def _columns(rows: list[Any]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
