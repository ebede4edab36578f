"""A roll call through a store, and the words for ranks that did not arrive."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from itertools import count, groupby

from torch.distributed import Store

from lightning_ft.errors import ConfigurationError, PreBarrierTimeout
from lightning_ft.transport.records import wait_until

Ranks = Iterable[int]

_START_AGAIN = "again"
_MOST_CLASHES = 3
_LINGER_S = 0.5


class RollCall:
    """One rank's part in a roll call. Its store calls block while the store is frozen, so give it a thread.

    A store may outlive a call, and under torchrun the ranks too. So calls are made in numbered rounds: a round ends
    when it gets a verdict, and a rank that finds its own name in the open one ends it. Each rank answers twice, the
    second time after all have arrived, so that a name left behind by a dead or frozen process does not count.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: float, deadline: float, setting: str) -> None:
        """`deadline` is on the clock of `time.monotonic`. `timeout` and its name, `setting`, are for the error."""
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._deadline = deadline
        self._setting = setting

    def attend(self) -> str:
        """Returns a key prefix that all ranks share and no earlier call has used, or raises `PreBarrierTimeout`."""
        clashes = 0
        for number in count():
            prefix = f"lightning_ft/pre_barrier/{number}"
            if self._store.check([f"{prefix}/verdict"]):
                continue
            if self._store.add(f"{prefix}/rank/{self._rank}", 1) > 1:
                self._store.compare_set(f"{prefix}/verdict", "", _START_AGAIN)
                clashes += 1
                if clashes == _MOST_CLASHES:
                    break
            elif self._answer(prefix, "arrived") and self._answer(prefix, "confirmed"):
                return prefix
        raise ConfigurationError(f"Another process also has RANK={self._rank}. Give each one a rank of its own.")

    def _answer(self, prefix: str, stage: str) -> bool:
        """Waits until all have reached `stage`. Returns false if the round is to start again."""
        everyone, verdict = f"{prefix}/{stage}/all", f"{prefix}/verdict"
        name = f"{self._rank} {socket.gethostname()}\n"
        self._store.append(f"{prefix}/{stage}/names", name)  # type: ignore[attr-defined]
        if self._store.add(f"{prefix}/{stage}/count", 1) == self._size:
            self._store.set(everyone, "")
        _poll(lambda: self._store.check([everyone]) or self._store.check([verdict]), self._deadline)
        if self._store.check([everyone]):
            return True
        lines = self._store.get(f"{prefix}/{stage}/names").splitlines()
        hosts = {int(rank): host for rank, _, host in (line.decode().partition(" ") for line in lines)}
        missing = set(range(self._size)) - set(hosts)
        if not missing:
            return True
        # The first verdict stands, so every rank raises the same error, and at the same time.
        ours = describe_absence(missing, hosts, self._timeout, hosts.values(), self._setting)
        message = self._store.compare_set(verdict, "", ours).decode()
        if message == _START_AGAIN:
            return False
        self._store.add(f"{prefix}/informed", 1)
        if self._rank == 0:  # the store may go down with this rank, so let the others read the verdict first
            _poll(lambda: self._store.add(f"{prefix}/informed", 0) >= len(hosts), time.monotonic() + _LINGER_S)
        raise PreBarrierTimeout(message)


def _poll(is_done: Callable[[], bool], deadline: float) -> None:
    wait_until(lambda: is_done() or time.monotonic() > deadline, threading.Event())


def describe_absence(
    missing: Ranks, present: Ranks, timeout: float, hosts: Iterable[str] = (), setting: str = "pre_barrier_timeout"
) -> str:
    """The message of a `PreBarrierTimeout`. `hosts` are those of the present ranks, `setting` names the timeout."""
    absent, arrived, names = set(missing), set(present), sorted(set(hosts))
    where = f" ({'host' if len(names) == 1 else 'hosts'} {', '.join(names)})" if names else ""
    logs = "that rank's log" if len(absent) == 1 else "those ranks' logs"
    return (
        f"{len(absent)} of {len(absent | arrived)} ranks did not arrive within {timeout:g} s: {format_ranks(absent)}. "
        f"Present: {format_ranks(arrived)}{where}.\nCheck {logs}, or raise {setting}."
    )


def format_ranks(ranks: Ranks) -> str:
    """Writes runs of three or more as ranges: "0-4, 6, 7"."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts) or "none"
