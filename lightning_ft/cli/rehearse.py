"""`lightning-ft rehearse`: whether kills change the bits of the user's own program."""

import argparse
import itertools
import math
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import say
from lightning_ft.rehearsal import runs
from lightning_ft.rehearsal.procedure import FEWEST_STEPS, rehearse
from lightning_ft.rehearsal.program import INTERRUPTS, uninterrupted
from lightning_ft.report.wording import printable, show

_DIFFERENT_BITS = 3
_MOST_STEPS = 10**9


class _Interrupted(BaseException):
    """Its argument is the signal's number."""


class _Command(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.command = values[1:] if values[:1] == ["--"] else values
        if not namespace.command:
            parser.error("the command is missing, as in `lightning-ft rehearse -- python train.py`")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "rehearse",
        help="check that kills do not change the bits of your program",
        usage="%(prog)s [-h] [--steps N] [--timeout SECONDS] -- COMMAND ...",
        description="Runs the first steps of the program's first fit twice, once with a kill of a follower and of the "
        "leader, and compares the bits after each step. Its snapshots, checkpoints and loggers are left alone.",
        epilog=f"Exit status: 0 the same bits, {_DIFFERENT_BITS} different bits, 1 the program failed or cannot be "
        "rehearsed, 2 bad arguments.",
    )
    how_many = f"how many steps to compare, {FEWEST_STEPS} or more (default: %(default)s)"
    parser.add_argument("--steps", type=_steps, default=30, metavar="N", help=how_many)
    patience = "give up if the start or a step takes longer (default: %(default)s)"
    parser.add_argument("--timeout", type=_seconds, default=3600, metavar="SECONDS", help=patience)
    program = "what starts the program, such as: python train.py"
    parser.add_argument("command", nargs=argparse.REMAINDER, action=_Command, metavar="COMMAND", help=program)


def run(arguments: argparse.Namespace) -> int:
    try:
        with _interruptible(), _temporary_folder() as folder:
            folders = (folder / str(number) for number in itertools.count())
            finding = rehearse(
                lambda plan: runs.perform(arguments.command, plan, next(folders), arguments.timeout), arguments.steps
            )
    except _Interrupted as interrupted:
        say("rehearsal: interrupted, so nothing is proved")
        return 128 + int(interrupted.args[0])
    show(printable("\n".join(["", *finding.lines])))
    return 0 if finding.same_bits else _DIFFERENT_BITS


@contextmanager
def _interruptible() -> Iterator[None]:
    def interrupt(signum: int, _: object) -> None:
        for each in heeded:
            signal.signal(each, signal.SIG_IGN)
        raise _Interrupted(signum)

    heeded = [signum for signum in INTERRUPTS if signal.getsignal(signum) != signal.SIG_IGN]  # as under nohup
    handlers = {signum: signal.signal(signum, interrupt) for signum in heeded}
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    try:
        folder = tempfile.mkdtemp(prefix="rehearse")
    except OSError as error:
        raise ConfigurationError(f"Cannot make a temporary folder: {error}. Set TMPDIR to a writable one.") from None
    try:
        yield Path(folder).resolve()
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)


def _steps(text: str) -> int:
    if not text.isdecimal() or not FEWEST_STEPS <= int(text) <= _MOST_STEPS:
        raise argparse.ArgumentTypeError(
            f"{text!r}: expected a whole number, {FEWEST_STEPS} or more, which two kills and two heals take"
        )
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a positive number of seconds, or inf for never")
    return seconds
