"""What happened in a run: JSON lines for programs, and single console lines for people."""

import json
import os
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_ft.errors import ConfigurationError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EventLog:
    """One file that a supervisor and its replicas all append to."""

    path: Path

    @classmethod
    def create(cls, root: str) -> "EventLog":
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}.jsonl"
        path = Path(root).absolute() / "ft_events" / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise ConfigurationError(
                f"Cannot write the event log in {path.parent}: {error.strerror}. Choose another default_root_dir."
            ) from None
        return cls(path)

    def write(self, event: str, *, replica: int, incarnation: int, step: int, **details: object) -> None:
        record = {"v": FORMAT_VERSION, "time": time.time(), "event": event, "replica": replica}
        line = json.dumps({**record, "incarnation": incarnation, "step": step, **details}) + "\n"
        try:
            # A single appending write keeps lines from several processes whole.
            with open(self.path, "ab", buffering=0) as file:
                file.write(line.encode())
        except OSError as error:
            say(f"cannot write the {event!r} event to {self.path}: {error.strerror}; training goes on")


def say(line: str) -> None:
    """Prints one line on the console. A closed terminal must not end the run."""
    with suppress(OSError, ValueError):
        clear_progress_bar = "\r\x1b[K" if os.isatty(2) and sys.stderr.isatty() else ""
        sys.stderr.write(f"{clear_progress_bar}{line}\n")
        sys.stderr.flush()


def describe_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def flush_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
