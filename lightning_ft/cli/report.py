"""`lightning-ft report`: what a run went through, as one HTML page."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from lightning_ft.errors import ConfigurationError
from lightning_ft.report.launches import history_of
from lightning_ft.report.page import render_page, render_timeline
from lightning_ft.report.reader import LogFolder
from lightning_ft.report.summary import report_data
from lightning_ft.report.wording import printable, show


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="write a page with a run's timeline, faults and goodput",
        description="Writes one self-contained HTML page with a timeline of each replica, the snapshots, each fault's "
        "cause and cost, and the goodput.",
        epilog="Exit status: 0 written (however the run ended), 1 cannot read or write, 2 bad arguments.",
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the Trainer's default_root_dir")
    form = parser.add_mutually_exclusive_group()
    kinds = "an .html file, or an .svg file for the timeline alone (default: RUN_DIR/report.html)"
    form.add_argument("-o", "--output", type=Path, metavar="FILE", help=kinds)
    form.add_argument("--json", action="store_true", help="print the report as JSON, and write no file")


def run(arguments: argparse.Namespace) -> int:
    history = history_of(LogFolder(arguments.run_dir).read(), time.time())
    if arguments.json:
        print(json.dumps(report_data(history)))
        return 0
    run_dir = arguments.run_dir if arguments.run_dir.is_dir() else arguments.run_dir.parent
    output = arguments.output or run_dir / "report.html"
    match output.suffix.lower():
        case ".html" | ".htm":
            text = render_page(history, title=run_dir.resolve().name)
        case ".svg":
            text = render_timeline(history.current)
        case _:
            raise ConfigurationError(f"--output {output}: expected a name that ends in .html or .svg.")
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigurationError(f"Cannot write {output}: {error.strerror}. Choose another with --output.") from None
    show(printable(str(output)))
    return 0
