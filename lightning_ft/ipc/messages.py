"""What a replica and its supervisor tell each other, besides `Report`, `View` and `Saved`, and how it is framed.

They talk over a socket pair that no other process can reach, which is why pickle is safe here.
"""

import pickle
import struct

from msgspec import Struct

from lightning_ft.membership.records import Start

_LENGTH = struct.Struct("!Q")


class Started(Struct, frozen=True):
    """Replica: the founders' set-up is over. A joiner repeats it, for its own supervisor."""

    start: Start
    setup: bytes
    """What replacements have to know about that set-up."""


class Claim(Struct, frozen=True):
    """Replica: may I do the thing that happens once a run, at this step or later?"""

    key: str
    step: int


class Leaving(Struct, frozen=True):
    """Replica: I go, and stand between two steps."""

    cause: str


class Failed(Struct, frozen=True):
    """Replica: an exception ends me."""

    summary: str
    traceback: str
    origin: str | None
    """The exception's type and line; None if it says nothing about the user's code."""
    pickled: bytes | None
    fatal: bool
    """Whether any replacement would fail alike."""
    turned_away: bool = False
    is_from_device: bool = False
    """Whether CUDA has reported it."""


class Done(Struct, frozen=True):
    """Replica: I have passed the last round."""

    stopped: bool
    """Whether the run was stopped before its end."""


class Result(Struct, frozen=True):
    """Replica: the answer to `SendResult`, part by part, so that I need no second copy of the state."""

    part: bytes | None
    """None after the last."""
    at_once: bool = False
    """As in the request."""


class Interrupt(Struct, frozen=True):
    """Supervisor: this view is over; report."""

    view: int


class Abandon(Struct, frozen=True):
    """Supervisor: no view is coming. Save the last committed step if you can, and answer with `Saved`."""

    saved_step: int
    """What another replica has saved already, or -1."""
    only_if_exact: bool
    """The run will go on from a snapshot, and had rather redo some steps than change its bits."""
    sibling_wait_s: float = 0.0
    """How long a worker waits for the parts that other machines are writing."""


class Signalled(Struct, frozen=True):
    """Supervisor: I have got a signal that the program has a handler for."""

    signum: int


class Granted(Struct, frozen=True):
    """Supervisor: the answer to `Claim`."""

    granted: bool


class SendResult(Struct, frozen=True):
    """Supervisor: everyone is done."""

    at_once: bool = False
    """Or else the run has ended early, and I need the state as it is."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Deframer:
    """Collects bytes into messages, so that a sender frozen in mid-message blocks nobody."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[object]:
        self._pending += data
        messages = []
        while len(self._pending) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._pending)[0]
            if len(self._pending) < end:
                break
            with memoryview(self._pending) as view:
                messages.append(pickle.loads(view[_LENGTH.size : end]))
            del self._pending[:end]
        return messages
