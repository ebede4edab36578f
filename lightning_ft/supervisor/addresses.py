"""Questions about this machine's network. Apart from name lookups, none sends a packet."""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from lightning_ft.deadlines import TimedCalls

LOOPBACK = "127.0.0.1"

_ANY_PORT = 9


def resolve(host: str, deadline: float) -> list[str]:
    """IPv4 first, because gloo needs all machines to choose the same family. Raises `OSError` by the deadline."""
    found = TimedCalls().run(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), deadline)
    return _in_order_of_preference([str(address[0]) for *_, address in found])


def source_address(destination: str) -> str | None:
    """The address from which this machine would reach `destination`. None if there is no route."""
    with suppress(OSError), socket.socket(family_of(destination), socket.SOCK_DGRAM) as probe:
        probe.connect((destination, _ANY_PORT))
        return probe.getsockname()[0]
    return None


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that others can be told, in order of preference."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: _in_order_of_preference([entry.address for entry in entries if entry.family in families])
        for name, entries in psutil.net_if_addrs().items()
    }


def interface_of(address: str) -> str | None:
    return next((name for name, own in interfaces().items() if address in own), None)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_ours(address: str) -> bool:
    return is_loopback(address) or any(address in addresses for addresses in interfaces().values())


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _in_order_of_preference(addresses: Sequence[str]) -> list[str]:
    # A link-local IPv6 address means nothing without the name of an interface, which differs between machines.
    parsed = [ipaddress.ip_address(address) for address in dict.fromkeys(addresses)]
    usable = [address for address in parsed if address.version == 4 or not address.is_link_local]
    return [str(address) for address in sorted(usable, key=lambda address: (address.is_loopback, address.version))]
