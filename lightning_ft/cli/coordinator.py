"""`lightning-ft coordinator`: a coordinator that outlives any training machine."""

import argparse
import signal
import sys
import time
from contextlib import suppress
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
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; 0.0.0.0 or :: for all (default: %(default)s, this machine only)",
    )
    parser.add_argument(
        "--port", type=int, default=DEFAULT_PORTS["tcp"], help="0 picks a free one (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    # Here, since they load torch, which the other commands do without.
    from lightning_ft.coordinator.expiry import KeyExpiry
    from lightning_ft.coordinator.tcp import StoreServer

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _allow_many_connections()
    try:
        server = StoreServer(arguments.host, arguments.port)
        try:
            print(f"Listening on tcp://{format_endpoint(server.address)}", flush=True)
            expiry = KeyExpiry(server.store)
            while True:
                time.sleep(_EXPIRE_EVERY_S)
                expiry.expire(time.monotonic())
        finally:
            server.close()
    except KeyboardInterrupt:
        return 0


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is fewer than a large run has supervisors."""
    if sys.platform == "win32":
        return
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
