"""Chooses what carries the gradients: the view's gloo group, or a group of the devices that is built beside it."""

import functools
import threading
from collections.abc import Callable

import torch

from lightning_ft.errors import PreBarrierTimeout
from lightning_ft.transport import nccl
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.device_group import DeviceGroup, MakeBackend
from lightning_ft.transport.reduction import Transport

_MOST_FAILED_SET_UPS = 3
"""One or two may be due to a peer that died meanwhile."""


class GradientBackend:
    """One for a replica's whole life. Without `make_backend`, gloo carries everything, through the host if need be."""

    def __init__(self, device: torch.device, make_backend: MakeBackend | None, timeout: float) -> None:
        self.has_own_backend = make_backend is not None
        self.device = device
        self._make_backend = make_backend
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._group: DeviceGroup | None = None
        self._lock = threading.Lock()
        self._has_connected = False
        self._failures: list[str] = []

    @classmethod
    def choose(cls, device: torch.device, backend: str | None, timeout: float) -> "GradientBackend":
        """`backend` is `process_group_backend`. `timeout` is for setting a group up, and for each collective."""
        if not uses_nccl(device, backend):
            return cls(device, None, timeout)
        nccl.configure(timeout)
        return cls(device, functools.partial(nccl.make_backend, timeout=timeout), timeout)

    def await_own_kernels(self) -> None:
        """Call it before meeting the peers. A slow or failed kernel is then this replica's, and not the transport's."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def job(self, work: Callable[[Transport], None] = lambda transport: None) -> Callable[[Channel], None]:
        """Makes `work` fit for `Group.run`, where every rank has to run it. The default only sets the devices up."""
        self._check_set_ups()
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def run(channel: Channel) -> None:
            if stream is not None:
                # Both are each thread's own. On the caller's stream, our kernels stay in order with its.
                torch.cuda.set_device(self.device)
                torch.cuda.set_stream(stream)
            if self._make_backend is None or channel.size == 1:
                work(channel)
                return
            work(self._group_beside(channel, self._make_backend))
            # A peer's aborted kernel may have passed garbage on to ours, which then ended without an error.
            channel.all_gather(b"")

        return run

    def _group_beside(self, channel: Channel, make_backend: MakeBackend) -> DeviceGroup:
        with self._lock:  # an abandoned job of the last view may get here late
            if channel.cancelled.is_set():
                raise GroupBroken("the group was interrupted")
            last = self._group
            if last is not None and last.channel is channel:
                return last
            group = self._group = DeviceGroup(channel, self.device, self._timeout)
        group.connect(make_backend, last)
        self._has_connected = True
        return group

    def _check_set_ups(self) -> None:
        """A backend that has worked once is tried again with each view. One that never has is the user's to mend."""
        group = self._group
        if group is None or self._has_connected or not group.channel.cancelled.is_set():
            return
        self._group = None
        self._failures.append(group.channel.reasons[0])
        if group.is_overdue or len(self._failures) >= _MOST_FAILED_SET_UPS:
            raise PreBarrierTimeout(
                f"All {group.size} replicas met over gloo, but the one on {self.device} could not set NCCL up: "
                f"{'; '.join(dict.fromkeys(self._failures))}.\nRun with NCCL_DEBUG=INFO and check NCCL_SOCKET_IFNAME, "
                "raise pre_barrier_timeout, or pass process_group_backend='gloo'."
            )


def uses_nccl(device: torch.device, backend: str | None) -> bool:
    return device.type == "cuda" and backend != "gloo"
