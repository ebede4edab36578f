"""Where a supervisor stands in its run: its slots, its coordinator, and the address that others reach it on."""

import ipaddress
import logging
import os
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.errors import ConfigurationError
from lightning_ft.supervisor import addresses

_log = logging.getLogger(__name__)

_LOOKUP_RETRY_S = 0.5
_LOOKUP_LIMIT_S = 10.0
"""For one lookup, so that a lost query does not use up the whole wait."""


@dataclass(frozen=True)
class Launch:
    """What the launcher says. A node is one supervisor: under torchrun or SLURM, a machine has one for each task."""

    size: int
    """The slots of the whole run."""
    block_size: int
    """How many replicas each supervisor runs. This one's slots start at `node * block_size`."""
    node: int
    local_rank_offset: int = 0
    """The index, among its machine's devices, of this supervisor's first replica."""
    several_machines: bool = False
    """As the user declared. Several supervisors on one machine may pretend to be machines."""
    machines_are_distinct: bool = False
    """Whether a scheduler vouches for that."""
    master: CoordinatorUrl | None = None
    """MASTER_ADDR and MASTER_PORT, if the run has several supervisors and no coordinator of its own."""
    agent_hosts_master: bool = False

    @property
    def nodes(self) -> int:
        """How many supervisors fill the slots."""
        return self.size // self.block_size


@dataclass(frozen=True, kw_only=True)
class Placement(Launch):
    """A launch, once the network has been looked at."""

    url: CoordinatorUrl | None
    """None for a lone supervisor that was given no coordinator."""
    hosts_coordinator: bool
    """Whether this supervisor must serve `url`, on `listen_address`."""
    external: bool
    """Whether the coordinator outlives every supervisor. That of torchrun's agent goes with its machine."""
    address: str
    """The IP address that all channels bind and advertise."""
    interface: str | None
    """The one that carries `address`, if it is known."""
    listen_address: str | None

    @property
    def variables(self) -> dict[str, str]:
        """For the replicas. NCCL, and any gloo group of the program's own, would listen where these say."""
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        return dict.fromkeys(names, self.interface) if self.url is None and self.interface else {}

    def alone(self) -> "Placement":
        """For a call that this supervisor makes without the others."""
        loopback = addresses.LOOPBACK
        private = replace(self, url=None, hosts_coordinator=False, listen_address=None)
        return replace(private, address=loopback, interface=addresses.interface_of(loopback))


def place(launch: Launch, coordinator: CoordinatorUrl | None, interface: str | None, timeout: float) -> Placement:
    """Waits up to `timeout` for a route to the coordinator: a pod's name resolves only once that pod is up."""
    url = coordinator or launch.master
    setting = "the coordinator's host" if coordinator else "MASTER_ADDR"
    chosen = _chosen_interface(interface)
    hosts = url is not None and not coordinator and launch.node == 0 and not launch.agent_hosts_master
    listen_address = None
    if url is None:
        address, chosen = addresses.LOOPBACK, None  # No other machine can take part, so none need reach this one.
    else:
        route = _await_route(url, setting, timeout)
        address = chosen.address_for(route) if chosen else route.source
        _check_reachable(launch, route, setting, chosen)
        if not coordinator:
            if route.is_misleading and not addresses.is_loopback(address):
                # Debian gives a machine's own name a loopback address. To the others, it means this interface.
                url, route = replace(url, endpoints=((address, url.endpoints[0][1]),)), Route(address, address, address)
            # MASTER_ADDR may belong to a service or a NAT in front of this machine.
            listen_address = route.destination if addresses.is_ours(route.destination) else address
    return Placement(
        **vars(launch),
        url=url,
        hosts_coordinator=hosts,
        external=coordinator is not None,
        address=address,
        interface=chosen.name if chosen else addresses.interface_of(address),
        listen_address=listen_address if hosts else None,
    )


class Route(NamedTuple):
    host: str
    destination: str
    source: str

    @property
    def is_misleading(self) -> bool:
        """Whether the host resolves to loopback although it does not say so."""
        if self.host in ("localhost", "localhost.") or not addresses.is_loopback(self.destination):
            return False
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return True
        return False


class _Interface(NamedTuple):
    name: str
    setting: str
    addresses: list[str]

    def address_for(self, route: Route) -> str:
        if route.source in self.addresses:
            return route.source
        family = addresses.family_of(route.source)
        return next((own for own in self.addresses if addresses.family_of(own) == family), self.addresses[0])


def _chosen_interface(argument: str | None) -> _Interface | None:
    if argument is not None:
        name, setting = argument, f"interface={argument!r}"
    elif variable := os.environ.get("GLOO_SOCKET_IFNAME", "").strip():
        name, setting = variable.partition(",")[0].strip(), f"GLOO_SOCKET_IFNAME={variable}"
    else:
        return None
    usable = {name: own for name, own in addresses.interfaces().items() if own}
    if not isinstance(name, str) or name not in usable:
        choices = ", ".join(f"{name} ({own[0]})" for name, own in usable.items())
        raise ConfigurationError(
            f"{setting}: this machine has no such interface with an IP address. Choose one of: {choices}."
        )
    return _Interface(name, setting, usable[name])


def _await_route(url: CoordinatorUrl, setting: str, timeout: float) -> Route:
    deadline, announced = time.monotonic() + timeout, False
    while True:
        problems = []
        for host, _ in url.endpoints:
            try:
                return _find_route(host, time.monotonic() + min(timeout, _LOOKUP_LIMIT_S))
            except OSError as error:
                problems.append(f"{host}: {error}")
        if time.monotonic() + _LOOKUP_RETRY_S >= deadline:
            raise ConfigurationError(
                f"This machine found no way to {setting} within {timeout:g} s ({'; '.join(problems)}). "
                "Check the name and the network, or raise pre_barrier_timeout."
            )
        if not announced:
            _log.warning("Waiting up to %g s for a way to %s (%s).", timeout, setting, "; ".join(problems))
            announced = True
        time.sleep(_LOOKUP_RETRY_S)


def _find_route(host: str, deadline: float) -> Route:
    for destination in addresses.resolve(host, deadline):
        if ipaddress.ip_address(destination).is_unspecified:
            raise ConfigurationError(
                f"The coordinator's address is given as {host}, which is no machine's. "
                "Set MASTER_ADDR, or the host in the coordinator's URL, to an address that all machines can reach."
            )
        if source := addresses.source_address(destination):
            return Route(host, destination, source)
    raise OSError("no route")


def _check_reachable(launch: Launch, route: Route, setting: str, chosen: _Interface | None) -> None:
    """Other machines would be told to call us on loopback, and reach themselves."""
    if not launch.several_machines:
        return
    if chosen is None:
        if route.is_misleading or (launch.machines_are_distinct and addresses.is_loopback(route.source)):
            raise ConfigurationError(
                f"This run spans machines, but {setting}, {route.host}, is the loopback address {route.destination} "
                "here, which no other machine can reach. Use an address that they can, or name the network with "
                "FaultTolerantStrategy(interface=...) or GLOO_SOCKET_IFNAME. If all is on one machine, use localhost."
            )
    elif (
        launch.master and addresses.is_loopback(chosen.address_for(route)) and not addresses.is_ours(route.destination)
    ):
        raise ConfigurationError(
            f"{chosen.setting} is the loopback interface, but {setting}, {route.host}, is another machine, which could "
            "not reach this one. Name the interface that leads there, or leave the setting out."
        )
