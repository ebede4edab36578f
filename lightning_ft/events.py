"""What happened in a run: JSON lines for programs, and single console lines for people."""

import json
import os
import secrets
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_ft.errors import ConfigurationError
from lightning_ft.storage import Spool, storage_problem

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
        _UNWRITTEN.write(self.path, line.encode())

    def catch_up(self) -> None:
        """Writes the events of this process for which there was no room."""
        if self.path in _UNWRITTEN.spools:
            _UNWRITTEN.write(self.path)


class _Unwritten:
    """This process's events that wait for room. A fork starts with none, and does not say again what has been said."""

    def __init__(self) -> None:
        self._reporters: dict[Path, int] = {}
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def write(self, path: Path, line: bytes | None = None) -> None:
        with self._lock:
            spool = self.spools.pop(path, None) or Spool(path)
            if line is not None:
                spool.add(line)
            try:
                spool.write()
            except OSError as error:
                self.spools[path] = spool
                if path not in self._reporters:
                    self._reporters[path] = os.getpid()
                    say(f"cannot write the event log {path}: {error.strerror}; training goes on, and events are kept")
            else:
                if self._reporters.pop(path, None) == os.getpid():
                    say("the event log can be written again")

    def _forget(self) -> None:
        self.spools: dict[Path, Spool] = {}
        self._lock = threading.RLock()  # Saying something may cause an event.


_UNWRITTEN = _Unwritten()


def say(line: str) -> None:
    """Prints one line on the console. A closed terminal or a full disk must not end the run."""
    with suppress(OSError, ValueError):
        clear_progress_bar = "\r\x1b[K" if os.isatty(2) and sys.stderr.isatty() else ""
        try:
            sys.stderr.write(f"{clear_progress_bar}{line}\n")
            sys.stderr.flush()
        except OSError as error:
            if storage_problem(error):
                _empty_stderr()


def _empty_stderr() -> None:
    """Each fork would write what its buffer holds again, and Python would end with status 120 instead of the run's."""
    descriptor = sys.stderr.fileno()
    with open(os.dup(descriptor), "wb") as console, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            sys.stderr.flush()
        finally:
            os.dup2(console.fileno(), descriptor)


def describe_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def flush_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
