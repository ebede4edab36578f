"""Finds the subcommand. Each is a module of its name, with `add_parser(subparsers)` and `run(arguments) -> int`."""

import argparse
import sys
from collections.abc import Sequence

from lightning_ft.cli import coordinator, rehearse, report, snapshots, status
from lightning_ft.errors import FaultToleranceError

_SUBCOMMANDS = {
    "status": status,
    "report": report,
    "rehearse": rehearse,
    "snapshots": snapshots,
    "coordinator": coordinator,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-ft", description="Tools for fault-tolerant training runs.")
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for module in _SUBCOMMANDS.values():
        module.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return _SUBCOMMANDS[arguments.subcommand].run(arguments)
    except FaultToleranceError as error:
        print(f"lightning-ft {arguments.subcommand}: {error}", file=sys.stderr)
        return 1
