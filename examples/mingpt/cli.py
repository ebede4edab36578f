"""The console's manners: paths as people type them, errors in one line, and no chatter."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import InstantiationException
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.mingpt.errors import BadInput
from lightning_ft import FaultToleranceError


def quote_paths(arguments: list[str]) -> list[str]:
    """Quotes paths such as `Bücher (1).txt`, which Hydra's grammar rejects. In a sweep, commas still separate them.

    A coordinator's URL is quoted whole: its commas separate the servers of one cluster.
    """
    sweep = "-m" in arguments or "--multirun" in arguments

    def quote(path: str) -> str:
        plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", path, flags=re.ASCII)
        return path if plain else QuotedString(path, Quote.single).with_quotes()

    def quote_argument(argument: str) -> str:
        key, equals, value = argument.partition("=")
        is_url = key == "strategy.coordinator"
        if not (is_url or key in ("data.path", "run_dir")) or not equals or value.startswith(("'", '"', "${")):
            return argument
        return f"{key}={','.join(map(quote, value.split(',') if sweep and not is_url else [value]))}"

    return [quote_argument(argument) for argument in arguments]


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the process with the message of an expected error. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except (BadInput, FaultToleranceError, MisconfigurationException, InstantiationException) as error:
        cause = (error.__cause__ or error) if isinstance(error, InstantiationException) else error
        if not isinstance(error, SystemExit):  # the library has printed those
            print(f"error: {cause}", file=sys.stderr, flush=True)
        # A plain SystemExit, since Hydra turns every Exception into status 1, and 75 means "run me again".
        raise SystemExit(error.code if isinstance(error, SystemExit) else 1) from None


def tidy_console() -> None:
    """Drops Lightning's notes that do not apply to this example."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        r".*does not have many workers",  # the text is in memory
        r".*isinstance\(treespec, LeafSpec\)",  # Lightning's own use of torch
        r".*is smaller than the logging interval",  # steps are counted across epochs
        r"GPU available but not used",
        r"The `srun` command is available",
    ):
        warnings.filterwarnings("ignore", message)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The sample may hold characters that the console lacks; and forked replicas must inherit no buffered lines.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
