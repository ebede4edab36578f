"""`lightning-ft coordinator`: a coordinator that outlives any training machine."""

import argparse
import resource
import signal
import time
from contextlib import closing, suppress
from typing import Any

from lightning_ft.coordinator.url import DEFAULT_PORTS, format_endpoint

_EXPIRE_EVERY_S = 60.0


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "coordinator",
        help="serve as the coordinator of any number of runs",
        description="Serves as the coordinator of any number of runs. It keeps nothing on disk, and trusts all who "
        "can reach its port.",
    )
    where = "the address to listen on; 0.0.0.0 or :: for all (default: %(default)s, this machine only)"
    parser.add_argument("--host", default="127.0.0.1", help=where)
    parser.add_argument("--port", type=int, default=DEFAULT_PORTS["tcp"], help="0: a free one (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    # Here, since they load torch, which the other commands do without.
    from lightning_ft.coordinator.tcp import KeyExpiry, StoreServer

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(ValueError, OSError):  # The usual soft limit of open files is less than a large run's supervisors.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with suppress(KeyboardInterrupt), closing(StoreServer(arguments.host, arguments.port)) as server:
        print(f"Listening on tcp://{format_endpoint(server.address)}", flush=True)
        expiry = KeyExpiry(server.store)
        while True:
            time.sleep(_EXPIRE_EVERY_S)
            expiry.expire(time.monotonic())
    return 0
