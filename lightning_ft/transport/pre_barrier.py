"""A barrier for plain `torch.distributed` scripts whose timeout really fires, and names who is missing."""

import errno
import ipaddress
import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError, Store, TCPStore

from lightning_ft.deadlines import Overdue, TimedCalls
from lightning_ft.errors import ConfigurationError, PreBarrierTimeout
from lightning_ft.settings import Duration, to_seconds
from lightning_ft.transport.channel import Channel, GroupBroken, describe_failure
from lightning_ft.transport.group import Group
from lightning_ft.transport.roll_call import RollCall

_NAMES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_GRACE_S = 0.9  # past the timeout: once to fetch the verdict, once for gloo after a last-moment arrival
_RECONNECT_PAUSE_S = 0.05
_PROBE_TIMEOUT_S = 5.0
_RELEASE_PATIENCE_S = 3.0
# Later than our own deadline: a store call that gave up just as the script exits would abort the interpreter.
_STORE_TIMEOUT_MARGIN_S = 60.0


class LaunchVariables(NamedTuple):
    """The variables of torch.distributed's `env://`, checked."""

    rank: int
    size: int
    host: str
    port: int
    agent_hosts_store: bool
    """Whether torchrun's agent hosts the store. Otherwise rank 0 does."""

    @classmethod
    def read(cls) -> "LaunchVariables":
        if unset := [name for name in _NAMES if not os.environ.get(name, "").strip()]:
            raise ConfigurationError(
                f"pre_barrier() needs {', '.join(unset)} in the environment. "
                "Start the script with torchrun, or set the variables as for init_method='env://'."
            )
        size = _read_integer("WORLD_SIZE", 1, 2**31 - 1)
        rank, port = _read_integer("RANK", 0, size - 1), _read_integer("MASTER_PORT", 1, 65535)
        return cls.of(rank, size, os.environ["MASTER_ADDR"].strip(), port)

    @classmethod
    def of(cls, rank: int, size: int, host: str, port: int) -> "LaunchVariables":
        """For launchers that do not set the variables, such as Lightning's own and SLURM."""
        return cls(
            rank=rank,
            size=size,
            host="127.0.0.1" if host.lower() == "localhost" else host,
            port=port,
            agent_hosts_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    @property
    def is_loopback(self) -> bool:
        """A name never counts: many machines resolve their own to loopback, while other machines can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def _read_integer(name: str, lowest: int, highest: int) -> int:
    value = os.environ[name].strip()
    if not value.isdecimal() or not lowest <= int(value) <= highest:
        raise ConfigurationError(f"{name}={value!r}: expected a whole number from {lowest} to {highest}.")
    return int(value)


def pre_barrier(timeout: Duration = 300) -> None:
    """Waits until every rank has called it and can be reached over gloo. Call it before `init_process_group`.

    It reads `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, and leaves the port as it found it.

    Args:
        timeout: In seconds, or a `timedelta`.

    Raises:
        PreBarrierTimeout: On every rank that is present, at most two seconds after the timeout.
        ConfigurationError: If a variable is missing or wrong, or another program has the port.
    """
    seconds = to_seconds("timeout", timeout)
    meet(LaunchVariables.read(), seconds, fast=True, setting="the timeout of pre_barrier()")


def meet(launch: LaunchVariables, timeout: float, *, fast: bool, setting: str) -> str | None:
    """`pre_barrier` for a caller that knows the launch by other means. Errors call the timeout `setting`.

    Returns a key prefix that all ranks share and no earlier call on this store has used. None for a lone rank.
    """
    return _PreBarrier(launch, timeout, fast, setting).meet() if launch.size > 1 else None


def _barrier(channel: Channel) -> None:
    channel.all_gather(b"")


class _PreBarrier:
    def __init__(self, launch: LaunchVariables, timeout: float, fast: bool, setting: str) -> None:
        self._launch = launch
        self._fast = fast
        self._setting = setting
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._store_timeout = timedelta(seconds=timeout + _STORE_TIMEOUT_MARGIN_S)
        self._server: Store | None = None  # the only reference: dropping it frees the port

    def meet(self) -> str:
        try:
            return self._meet_over_gloo(*self._await_roll_call())
        finally:
            self._server = None

    def _await_roll_call(self) -> tuple[Store, str]:
        """A `TCPStore` ignores its timeout when its server is frozen, so only another thread may touch one."""
        try:
            return TimedCalls().run(self._attend_roll_call, self._deadline + _GRACE_S)
        except Overdue:
            raise PreBarrierTimeout(self._describe_silent_store()) from None
        except Exception as error:
            raise error.with_traceback(None) from None  # its frames would keep the store's sockets open

    def _attend_roll_call(self) -> tuple[Store, str]:
        launch = self._launch
        if launch.rank == 0 and not launch.agent_hosts_store:
            self._server = self._host_store()
        while time.monotonic() < self._deadline:
            # The store may not be up yet, or may be an earlier call's that is about to go down.
            with suppress(OSError, DistError):
                # Torch's own retries are slow and fill the log, so it connects only once somebody listens.
                socket.create_connection((launch.host, launch.port), _PROBE_TIMEOUT_S).close()
                store = TCPStore(launch.host, launch.port, timeout=self._store_timeout)
                if time.monotonic() < self._deadline:
                    call = RollCall(store, launch.rank, launch.size, self._timeout, self._deadline, self._setting)
                    return store, call.attend()
            time.sleep(_RECONNECT_PAUSE_S)
        raise PreBarrierTimeout(self._describe_silent_store())

    def _host_store(self) -> Store:
        launch = self._launch
        try:
            return TCPStore(
                launch.host,
                launch.port,
                is_master=True,
                timeout=self._store_timeout,
                wait_for_workers=False,
                multi_tenant=True,  # shares the server of a process group that is already up
                master_listen_fd=self._listen_on_loopback() if launch.is_loopback else None,
            )
        except (OSError, DistError) as error:
            reason = describe_failure(error)
        raise ConfigurationError(
            f"Rank 0 cannot host the store at {launch.host}:{launch.port} ({reason}). "
            "Set MASTER_ADDR to an address of rank 0's machine, and MASTER_PORT to a free port."
        )

    def _listen_on_loopback(self) -> int | None:
        """Left to itself, torch listens on every interface."""
        family = socket.AF_INET6 if ":" in self._launch.host else socket.AF_INET
        try:
            return socket.create_server((self._launch.host, self._launch.port), family=family).detach()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None  # torch can tell whether the port is this process's own store

    def _meet_over_gloo(self, store: Store, prefix: str) -> str:
        launch = self._launch
        remaining_s = max(self._deadline - time.monotonic(), _GRACE_S)
        host = "127.0.0.1" if launch.is_loopback and not os.environ.get("GLOO_SOCKET_IFNAME") else None
        group = Group(
            lambda: store,
            f"{prefix}/gloo",
            launch.rank,
            launch.size,
            timeout=remaining_s + _GRACE_S,
            fast=self._fast,
            full_mesh=False,
            host=host,
        )
        # The group's own timeout starts afresh with each operation.
        alarm = threading.Timer(remaining_s, group.interrupt, [f"no answer within {self._timeout:g} s"])
        alarm.start()
        try:
            group.run(_barrier)
            # Others may still need the store to connect to each other. Once they enter a second barrier they do not.
            group.run(_barrier)
            self._server = None
            # Nobody leaves before our store is gone, or their `init_process_group` might connect to it.
            group.run(_barrier)
        except GroupBroken as error:
            raise PreBarrierTimeout(
                f"All {launch.size} ranks arrived, but rank {launch.rank} could not meet them over gloo: {error}.\n"
                "Check the other ranks' logs, and that GLOO_SOCKET_IFNAME names an interface that joins the machines."
            ) from None
        finally:
            alarm.cancel()
            alarm.join()
            group.close()
        group.wait_released(_RELEASE_PATIENCE_S)  # scripts fork next, which is safer without our threads
        return prefix

    def _describe_silent_store(self) -> str:
        launch = self._launch
        where = f"{launch.host}:{launch.port}"
        if launch.agent_hosts_store or launch.rank == 0:
            return (
                f"The store at {where} did not answer rank {launch.rank} within {self._timeout:g} s.\n"
                f"Check MASTER_ADDR, MASTER_PORT and the launcher's log, or raise {self._setting}."
            )
        return (
            f"At least 1 of {launch.size} ranks did not arrive within {self._timeout:g} s: 0. "
            f"Present: {launch.rank} (host {socket.gethostname()}). "
            f"Rank 0 hosts the store at {where}, which does not answer, so nothing is known of the others.\n"
            f"Check that rank's log, MASTER_ADDR and MASTER_PORT, or raise {self._setting}."
        )
