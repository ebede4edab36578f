"""A supervisor's hold on its snapshot folder, which it shares with the other machines of its job."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_ft.events import say
from lightning_ft.plugin.accessors import snapshot_callback
from lightning_ft.snapshots import answers
from lightning_ft.snapshots.holders import Job, job_known_by, namespace
from lightning_ft.snapshots.keeper import LeaseKeeper
from lightning_ft.supervisor import addresses
from lightning_ft.supervisor.placement import Placement

_LOOKUP_LIMIT_S = 5.0


@contextmanager
def holding_the_folder(trainer: Trainer, placement: Placement, arguments: dict[str, Any]) -> Iterator[None]:
    """It may edit `arguments`, which are those of the call."""
    snapshot = snapshot_callback(trainer)
    if snapshot is None:
        yield
        return
    # One of several machines may have a disk of its own and never lead. The leader checks its own folder.
    with closing(LeaseKeeper(snapshot.folder, job_of(placement), creates=placement.node == 0)) as keeper:
        keeper.take(must_write=placement.url is None)
        update, given = answers.update_for(snapshot.folder), arguments.get("ckpt_path")
        if update and update.answered == (given and str(given)):
            say(f"a snapshot has been written since latest_snapshot looked, so that one is taken: {update.newest}")
            arguments["ckpt_path"] = update.newest
        yield


def job_of(placement: Placement) -> Job:
    """A job is its coordinator and run. Machines may spell the host differently, and its address may change."""
    if (url := placement.url) is None:
        return job_known_by([])
    here = namespace("net") or socket.gethostname()
    names, places = [], []
    for host, port in sorted(url.endpoints):
        found: list[str] = []
        with suppress(OSError):  # One of etcd's members may be away.
            found = addresses.resolve(host, time.monotonic() + _LOOKUP_LIMIT_S)
        if any(map(addresses.is_ours, found)):
            places.append((here, port))
        if any(map(addresses.is_loopback, found)):
            found = [placement.address]  # To another machine, loopback means another coordinator.
        else:
            names.append((host, port))
        places += [(address, port) for address in found if not addresses.is_loopback(address)]
    return job_known_by(f"{host} {port} {url.run}" for host, port in (*names, *places))
