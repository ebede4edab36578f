"""Sets groups of devices up, while their ranks stay in touch over gloo.

NCCL's set-up and first collectives ignore their timeouts, and a rank does not learn that a peer's have failed. So they
run on a thread that can be left behind, and meanwhile all ranks of the view keep telling each other how theirs stand.
"""

import threading
import time
from collections.abc import Callable, Sequence

import msgspec
from torch.distributed import Store

from lightning_ft.transport.channel import GroupBroken, describe_failure
from lightning_ft.transport.device_group import DeviceGroup

AllGather = Callable[[bytes], list[bytes]]
Connect = Callable[[DeviceGroup, Store], None]

_SHORTEST_PAUSE_S = 1e-3
_LONGEST_PAUSE_S = 0.05


class Outcome(msgspec.Struct, array_like=True):
    error: str = ""
    is_own: bool = False
    """Whether this rank's backend has raised it."""


class _News(msgspec.Struct, array_like=True):
    entries: dict[str, bytes]
    outcome: Outcome | None


def meet(
    all_gather: AllGather, group: DeviceGroup | None, ranks: Sequence[int], connect: Connect, timeout: float
) -> list[Outcome]:
    """Every rank of the view calls it, and gets every rank's outcome. A group that has failed is closed.

    `ranks` are those of the view that share `group`. A rank that sits out has neither.
    """
    mailbox, outcomes = _Mailbox(), [Outcome()] if group is None else []

    def attempt(group: DeviceGroup) -> None:
        try:
            connect(group, mailbox)
            outcomes.append(Outcome())
        except Exception as error:
            outcomes.append(Outcome(group.own_error or describe_failure(error), is_own=bool(group.own_error)))

    def give_up(reason: str) -> None:
        outcomes.append(Outcome(reason))
        mailbox.close()
        if group is not None:
            group.close()

    try:
        all_gather(b"")  # A rank whose last abort took long would use the others' time up, and they would be blamed.
        if group is not None:
            threading.Thread(target=attempt, args=[group], name="device set-up", daemon=True).start()
        start = time.monotonic()
        while True:
            waited_s = time.monotonic() - start
            if not outcomes and waited_s > timeout:
                give_up(f"no answer within {timeout:g} s")
            own = msgspec.msgpack.encode(_News(mailbox.take_outgoing(), outcomes[0] if outcomes else None))
            news = [msgspec.msgpack.decode(each, type=_News) for each in all_gather(own)]
            mailbox.deliver({key: value for rank in ranks for key, value in news[rank].entries.items()})
            if errors := [outcome.error for rank in ranks if (outcome := news[rank].outcome) and outcome.error]:
                give_up(errors[0])
            if len(decided := [each.outcome for each in news if each.outcome is not None]) == len(news):
                return decided
            time.sleep(min(max(waited_s / 16, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
    except BaseException:
        give_up("the group was interrupted")
        raise


class _Mailbox(Store):
    """What a backend needs to find its peers, without a coordinator, keys to delete or an endless wait."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._outgoing: dict[str, bytes] = {}
        self._delivered: dict[str, bytes] = {}
        self._is_closed = False

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        with self._changed:
            self._outgoing[key] = value

    def get(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._delivered or self._is_closed)
            if self._is_closed:
                raise GroupBroken("the set-up was given up")
            return self._delivered[key]

    def wait(self, *arguments: object) -> None:
        """Does nothing, since `get` waits."""

    def take_outgoing(self) -> dict[str, bytes]:
        with self._changed:
            outgoing, self._outgoing = self._outgoing, {}
        return outgoing

    def deliver(self, entries: dict[str, bytes]) -> None:
        with self._changed:
            self._delivered |= entries
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
