"""Finds out which machines can be reached, by opening connections that carry nothing."""

import errno
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from lightning_ft.errors import ConfigurationError
from lightning_ft.membership.failure_detector import Answer
from lightning_ft.membership.records import Host
from lightning_ft.supervisor.addresses import family_of

_MOST_ACCEPTED_AT_ONCE = 1000


class Prober:
    """Nothing here blocks. The kernel answers others' probes, so a busy supervisor is as reachable as an idle one."""

    def __init__(self, address: str, *, interval_s: float, timeout_s: float) -> None:
        try:
            self._listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        except OSError as error:
            raise ConfigurationError(f"Cannot listen on {address}: {error}. Choose another interface.") from None
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._interval_s = interval_s
        self._timeout_s = timeout_s
        self._attempts: dict[str, tuple[socket.socket, float]] = {}
        self._answers: dict[str, tuple[Answer, float]] = {}

    def poll(self, targets: Sequence[Host]) -> dict[str, Answer]:
        """The latest answers by id. Probing goes on for as long as a machine is among the targets."""
        self._hang_up_on_callers()
        now, wanted = time.monotonic(), {host.id for host in targets}
        for id_ in self._attempts.keys() - wanted:
            self._attempts.pop(id_)[0].close()
        self._answers = {id_: answer for id_, answer in self._answers.items() if id_ in wanted}
        for host in targets:
            is_due = host.id not in self._answers or now - self._answers[host.id][1] >= self._interval_s
            if is_due and host.id not in self._attempts:
                self._call(host, now)
        poller = select.poll()
        for connection, _ in self._attempts.values():
            poller.register(connection, select.POLLOUT)
        settled = {descriptor for descriptor, _ in poller.poll(0)}
        for id_, (connection, since) in list(self._attempts.items()):
            if connection.fileno() in settled:
                self._settle(id_, connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), now)
            elif now - since >= self._timeout_s:
                self._settle(id_, errno.ETIMEDOUT, now)
        return {id_: answer for id_, (answer, _) in self._answers.items()}

    def close(self) -> None:
        self._listener.close()
        for connection, _ in self._attempts.values():
            connection.close()

    def _call(self, host: Host, now: float) -> None:
        try:
            connection = socket.socket(family_of(host.address))
            self._attempts[host.id] = connection, now
            connection.setblocking(False)
            # A name would be looked up, which blocks.
            socket.inet_pton(connection.family, host.address.partition("%")[0])
            code = connection.connect_ex((host.address, host.probe_port))
        except (OSError, OverflowError, ValueError):
            code = errno.EHOSTUNREACH
        if code != errno.EINPROGRESS:
            self._settle(host.id, code, now)

    def _settle(self, id_: str, code: int, now: float) -> None:
        if id_ in self._attempts:
            self._attempts.pop(id_)[0].close()
        answer = {0: Answer.ANSWERED, errno.ECONNREFUSED: Answer.REFUSED}.get(code, Answer.UNREACHABLE)
        self._answers[id_] = answer, now

    def _hang_up_on_callers(self) -> None:
        with suppress(OSError):
            for _ in range(_MOST_ACCEPTED_AT_ONCE):
                self._listener.accept()[0].close()
