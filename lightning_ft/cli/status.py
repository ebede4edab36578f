"""`lightning-ft status`: where a run stands."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

from lightning_ft.errors import EXIT_RESUMABLE
from lightning_ft.report.launches import history_of
from lightning_ft.report.model import LaunchState
from lightning_ft.report.reader import LogFolder
from lightning_ft.report.summary import status_data, status_text
from lightning_ft.report.wording import show

_EXIT_STATUS: dict[LaunchState, int] = {
    "running": 0,
    "completed": 0,
    "failed": 3,
    "silent": 4,
    "stopped": EXIT_RESUMABLE,
    "left": EXIT_RESUMABLE,
}
_WATCH_EVERY_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show a run's members, step, last snapshot and recent faults",
        description="Shows a run's members, hosts, leader, step, last snapshot and recent faults, from its event log.",
        epilog="Exit status: 0 running or completed, 1 no readable event log, 2 bad arguments, 3 failed, "
        f"4 silent (no end was recorded, and nothing writes any more), {EXIT_RESUMABLE} stopped before its end.",
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the Trainer's default_root_dir")
    parser.add_argument("--watch", action="store_true", help="follow the run until it ends or falls silent")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line for each change")


def run(arguments: argparse.Namespace) -> int:
    folder = LogFolder(arguments.run_dir)
    redraw = arguments.watch and not arguments.json and sys.stdout.isatty()
    shown = None
    try:
        while True:
            now = time.time()
            history = history_of(folder.read(), now)
            launch = history.current
            data = status_data(history, launch)
            if redraw:
                show(_CLEAR_SCREEN + status_text(history, launch, now))
            elif data != shown:
                gap = "\n" if shown else ""
                show(json.dumps(data) if arguments.json else gap + status_text(history, launch, now))
            if not arguments.watch or launch.state != "running":
                return _EXIT_STATUS[launch.state]
            shown = data
            time.sleep(_WATCH_EVERY_S)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        sys.stdout = None  # Otherwise Python tries to flush it again at exit, and complains.
        return 128 + signal.SIGPIPE
