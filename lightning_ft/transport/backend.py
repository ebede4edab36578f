"""Chooses what carries the gradients: the view's gloo group, or a group of the devices that is built beside it."""

import functools
import math
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec
import torch
from torch import Tensor
from torch.distributed import Store

from lightning_ft.errors import PreBarrierTimeout, QuorumTimeout, UnrelatedFailure
from lightning_ft.transport import buckets, nccl
from lightning_ft.transport.blame import Standing, find_culprits, needs_load, repeat_offenders
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.device_group import DeviceGroup, MakeBackend
from lightning_ft.transport.device_meeting import AllGather, Connect, Outcome, meet

_MOST_FAILED_SET_UPS = 3
"""For which nobody was to blame."""

_LONGEST_PROBE_S = 60.0
"""A group of one or two connects within seconds."""

_LONGEST_UNWINDING_S = 5.0


class GradientBackend:
    """One for a replica's whole life. Without `make_backend`, gloo carries everything, through the host if need be."""

    def __init__(
        self, device: torch.device, make_backend: MakeBackend | None, timeout: float, *, ordered: bool = True
    ) -> None:
        self.has_own_backend = make_backend is not None
        self.device = device
        self.side_stream: torch.cuda.Stream | None = None
        self._make_backend = make_backend
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._ordered = ordered
        self._beside: tuple[Channel, DeviceGroup] | None = None
        self._lock = threading.Lock()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._has_summed = False
        self._strikes: list[str] = []
        self._has_waited_in_vain = False
        self._failed_set_ups: list[float] = []

    @classmethod
    def choose(cls, device: torch.device, backend: str | None, timeout: float, *, ordered: bool) -> "GradientBackend":
        """`backend` is `process_group_backend`. `timeout` is for setting a group up, and for each collective."""
        if not uses_nccl(device, backend):
            return cls(device, None, timeout)
        nccl.configure(timeout)
        return cls(device, functools.partial(nccl.make_backend, timeout=timeout), timeout, ordered=ordered)

    def for_other_ranks(self) -> "GradientBackend":
        """Each keeps one group of the devices."""
        return GradientBackend(self.device, self._make_backend, self._timeout)

    def await_own_kernels(self) -> None:
        """Call it before meeting the peers. A slow or failed kernel is then this replica's, and not the transport's."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def try_alone(self) -> None:
        """Raises if this replica cannot form a group of the devices even by itself."""
        if self.has_own_backend and (error := self._probe(self._connect, lambda own: [own], 0, [(0,)])[0].error):
            raise ConnectionError(f"NCCL cannot be set up: {error}")

    def job(self, work: Callable[[DeviceGroup | None], None] | None = None) -> Callable[[Channel], None]:
        """Makes `work` fit for `Group.run`, where every rank has to run it. Without any, it only sets the devices up.

        A rank that is alone gets no group. The job raises `UnrelatedFailure` where this rank's link is down.
        """
        self.await_release()
        # On the caller's stream, our kernels stay in order with its.
        return self.job_on(torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None, work)

    def job_on(
        self, stream: torch.cuda.Stream | None, work: Callable[[DeviceGroup | None], None] | None
    ) -> Callable[[Channel], None]:
        def run(channel: Channel) -> None:
            self.enter(stream)
            self.run(channel, work)
            if work is not None:
                self.forgive()

        return run

    def enter(self, stream: torch.cuda.Stream | None) -> None:
        """The device and the stream are each thread's own."""
        if stream is not None:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(stream)

    def run(self, channel: Channel, work: Callable[[DeviceGroup | None], None] | None) -> None:
        """The core of a job, on the group's thread."""
        group = self._group_beside(channel) if channel.size > 1 else None
        if work is not None:
            self._do(work, group)
            # A peer's aborted kernel may have passed garbage on to ours, which then ended without an error.
            channel.all_gather(b"")

    def forgive(self) -> None:
        """The link has carried all that a step asks of it."""
        self._has_summed, self._strikes, self._has_waited_in_vain = True, [], False

    def overlaps(self, parameters: Iterable[Tensor]) -> bool:
        """Whether their gradients are summed beside the backward pass: on the host, or on `side_stream`."""
        if sum(parameter.nbytes for parameter in parameters) <= buckets.FULL_BYTES.get(self.device.type, math.inf):
            return False
        if self.device.type == "cuda" and self.has_own_backend and self.side_stream is None:
            with suppress(RuntimeError):  # a device with a single stream
                self.side_stream = torch.cuda.Stream(self.device, priority=-1)
        return self.device.type == "cpu" or self.side_stream is not None

    def mark(self) -> Callable[[], bool]:
        """What it returns says, without waiting, whether the kernels that have been launched so far have ended."""
        if self.device.type != "cuda":
            return lambda: True
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.query

    def await_release(self) -> None:
        """Once a view has ended: until its kernels are aborted, and its job holds no device memory of its own."""
        if (beside := self._beside) is not None and beside[0].cancelled.is_set():
            self._beside = None
            beside[1].close()
            if beside[1].await_abort():
                self._is_idle.wait(_LONGEST_UNWINDING_S)
            if self.side_stream is not None:  # Its last kernels may use what the caller is about to free.
                torch.cuda.current_stream(self.device).wait_stream(self.side_stream)

    def _do(self, work: Callable[[DeviceGroup | None], None], group: DeviceGroup | None) -> None:
        self._is_idle.clear()
        try:
            return work(group)
        except GroupBroken as error:
            reason = str(error)  # Its traceback would keep the tensors.
        finally:
            self._is_idle.set()
        self._strikes = [*self._strikes, group.own_error] if group is not None and group.own_error else []
        self._has_waited_in_vain |= group is not None and group.has_timed_out
        raise GroupBroken(reason)

    def _group_beside(self, channel: Channel) -> DeviceGroup:
        if self._beside is not None and self._beside[0] is channel:
            return self._beside[1]
        own = Standing(socket.gethostname(), self._has_summed, len(self._strikes), self._has_waited_in_vain)
        sent = channel.all_gather(msgspec.msgpack.encode(own))
        standings = [msgspec.msgpack.decode(each, type=Standing) for each in sent]
        if offenders := repeat_offenders(standings):
            self._part_with(channel, dict.fromkeys(offenders, "".join(self._strikes[-1:])))
        group = DeviceGroup(channel.rank, channel.size, self.device, self._timeout)
        connect = functools.partial(self._connect, under_load=needs_load(standings))
        outcomes = meet(channel.all_gather, group, range(channel.size), connect, self._timeout)
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            group.await_abort()
            self._explain(channel, standings, connect, "; ".join(dict.fromkeys(errors)))

        def close_with_the_view() -> None:
            channel.cancelled.wait()
            group.close()

        threading.Thread(target=close_with_the_view, name="device group's end", daemon=True).start()
        group.on_launch = channel.note_activity
        with self._lock:  # An abandoned job may get here after the next view's.
            if channel.cancelled.is_set():
                raise GroupBroken("the group was interrupted")
            self._beside, self._failed_set_ups = (channel, group), []
        return group

    def _connect(self, group: DeviceGroup, store: Store, *, under_load: bool = False) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self._make_backend is not None:
            group.connect(self._make_backend, store, all_to_all=self._ordered, under_load=under_load)

    def _probe(
        self, connect: Connect, all_gather: AllGather, rank: int, groups: Sequence[tuple[int, ...]]
    ) -> list[Outcome]:
        ranks, timeout = next((each for each in groups if rank in each), ()), min(self._timeout, _LONGEST_PROBE_S)
        group = DeviceGroup(ranks.index(rank), len(ranks), self.device, timeout) if ranks else None
        outcomes = meet(all_gather, group, ranks, connect, timeout)
        if group is not None:
            group.close()
            group.await_abort()
        return outcomes

    def _explain(self, channel: Channel, standings: Sequence[Standing], connect: Connect, errors: str) -> NoReturn:
        """After a failed set-up. Where nobody is to blame, the next view tries again, but not for ever."""
        verdict = find_culprits(standings, functools.partial(self._probe, connect, channel.all_gather, channel.rank))
        if verdict.culprits:
            self._part_with(channel, verdict.culprits)
        times = self._failed_set_ups = [*self._failed_set_ups, time.monotonic()]
        finding = (
            f"All {channel.size} replicas met over gloo, but could not set NCCL up, and no single one is to blame: "
            f"{errors}.\nRun with NCCL_DEBUG=INFO and check NCCL_SOCKET_IFNAME, raise pre_barrier_timeout, or pass "
            "process_group_backend='gloo'."
        )
        is_lasting = len(times) >= _MOST_FAILED_SET_UPS
        if not any(standing.has_summed for standing in standings) and (is_lasting or not verdict.some_link_works):
            channel.all_gather(b"")  # so that all say the same
            raise PreBarrierTimeout(finding)
        if is_lasting and times[-1] - times[0] > self._timeout:
            raise QuorumTimeout(finding)
        raise GroupBroken(f"NCCL could not be set up: {errors}")

    def _part_with(self, channel: Channel, culprits: dict[int, str]) -> NoReturn:
        if channel.rank in culprits:
            raise UnrelatedFailure(
                f"NCCL fails on {self.device} of {socket.gethostname()}: {culprits[channel.rank]}\n"
                "Its machine still reaches the others over TCP. Check that GPU's link, with NCCL_DEBUG=INFO."
            )
        # Its loss ends the view. If we did, it might not learn that it is meant.
        channel.cancelled.wait(min(self._timeout, _LONGEST_PROBE_S))
        raise GroupBroken("NCCL fails on a peer")


def uses_nccl(device: torch.device, backend: str | None) -> bool:
    return device.type == "cuda" and backend != "gloo"
