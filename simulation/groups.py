"""Process groups whose collectives may complete on some members and not on others."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from lightning_ft.membership.views import View
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.scratch import Scratch
from simulation.kernel import Kernel
from simulation.network import Computer, Network
from simulation.scenario import Point

T = TypeVar("T")


class Fabric:
    """All groups. As with gloo, those who name the same store and prefix meet, whatever they take the view to be."""

    def __init__(self, kernel: Kernel, network: Network, passes: Callable[[Point], None], timeout_s: float) -> None:
        self.kernel = kernel
        self.network = network
        self.passes = passes
        self.timeout_s = timeout_s
        self.partial_collectives = 0
        """So many of the next ones fail on some of their members."""
        self._meetings: dict[object, _Meeting] = {}

    def connect(self, view: View, slot: int, computer: Computer) -> "Group":
        meeting = self._meetings.setdefault((view.store, view.store_prefix), _Meeting(len(view.members), view.number))
        return Group(self, meeting, view.rank_of(slot), computer)


class _Meeting:
    def __init__(self, size: int, view: int) -> None:
        self.view = view
        self.size = size
        self.ends: list[Group] = []
        self.messages: dict[int, dict[int, object]] = {}
        """By the collective's number, and then by rank."""
        self.parcels: dict[tuple[int, int], deque[Any]] = defaultdict(deque)
        """By sender and receiver."""


class Group:
    """One member's end, and also the channel that its work is given."""

    is_mesh = True
    released = threading.Event()
    released.set()  # Abandoned work has no thread here to go on in.
    cancelled = fail = note_activity = None  # A `Subchannel` passes these on, for the groups of devices.

    def __init__(self, fabric: Fabric, meeting: _Meeting, rank: int, computer: Computer) -> None:
        self._fabric = fabric
        self._meeting = meeting
        self.rank = rank
        self.size = meeting.size
        self._computer = computer
        self._awaited: int | None = None
        self._unsent: dict[int, list[object]] = defaultdict(list)
        self._thread = fabric.kernel.current
        self._count = 0
        self._answer: list[object] | None = None
        self._broken: str | None = None
        self._is_shut = False
        self.subchannels: dict[tuple[int, ...], object] = {}
        self.scratch = Scratch()
        meeting.ends.append(self)

    def run(self, work: Callable[["Group"], T]) -> T:
        if self._broken:
            raise GroupBroken(self._broken)
        return work(self)

    def start(self, work: Callable[["Group"], object]) -> None:
        """Nothing runs beside a simulated thread, so the work waits for `finish`."""
        self._started = work

    def finish(self) -> None:
        self.run(self._started)

    def all_gather(self, message: object) -> list[object]:
        fabric, meeting, kernel = self._fabric, self._meeting, self._fabric.kernel
        fabric.passes(Point.BEFORE_COLLECTIVE)
        if self._broken:
            raise GroupBroken(self._broken)
        self._count, self._answer = self._count + 1, None
        messages = meeting.messages.setdefault(self._count, {})
        messages[self.rank] = message
        fabric.passes(Point.IN_COLLECTIVE)
        if len(messages) == meeting.size and self._count in meeting.messages:
            del meeting.messages[self._count]
            self._complete([messages[rank] for rank in sorted(messages)])
        deadline = kernel.now + fabric.timeout_s
        while self._answer is None and not self._broken and kernel.now < deadline:
            kernel.wait(deadline - kernel.now + 1e-9)
        # An answer and an interrupt that are both there race.
        if self._answer is None or (self._broken and kernel.rng.random() < 0.5):
            raise GroupBroken(self._broken or "timed out")
        return self._answer

    def all_reduce(self, tensor: Tensor) -> None:
        """Like a real one, it rounds differently in each view."""
        if self.size == 1:
            return
        parts: list[Any] = self.all_gather(tensor.numpy().copy())
        total = tensor.numpy()
        total[:] = sum(parts)
        total[0] += self._meeting.view % 16 / 64

    def transfer(self, sends: Sequence[tuple[int, Tensor]] = (), receives: Sequence[tuple[int, Tensor]] = ()) -> None:
        fabric, kernel = self._fabric, self._fabric.kernel
        for peer, tensor in sends:
            self._send(peer, tensor.clone())
        fabric.passes(Point.REDUCTION if sends and receives else Point.TRANSFER)
        deadline = kernel.now + fabric.timeout_s
        for peer, tensor in receives:
            try:
                tensor.copy_(self._receive(peer, deadline))
            except GroupBroken:
                tensor.fill_(-1)  # It was on its way.
                raise

    def swap(self, peers: Sequence[int], message: object) -> list[object]:
        if len(peers) == self.size - 1:
            return [each for rank, each in enumerate(self.all_gather(message)) if rank != self.rank]
        for peer in peers:
            self._send(peer, message)
        self._fabric.passes(Point.IN_COLLECTIVE)
        deadline = self._fabric.kernel.now + self._fabric.timeout_s
        return [self._receive(peer, deadline) for peer in peers]

    def confirm(self, peers: Sequence[int]) -> None:
        """What is sent here is copied at once."""

    def route(self, source: int, target: int) -> list[int]:
        return [source, target]

    def interrupt(self, reason: str) -> None:
        self._break(reason, 0.0)
        self.shut()

    def close(self) -> None:
        self.interrupt("closed")

    def shut(self) -> None:
        """Only some peers notice a closed socket, as only a ring's neighbours would."""
        if self._is_shut:
            return
        self._is_shut, network = True, self._fabric.network
        for end in self._meeting.ends:
            if (
                not end._broken
                and self._fabric.kernel.rng.random() < 0.5
                and network.carries(self._computer, end._computer)
            ):
                end._break("connection reset", network.latency_s())

    def _send(self, peer: int, parcel: object) -> None:
        self._unsent[peer].append(parcel)
        self._post(peer)

    def _receive(self, peer: int, deadline: float) -> Any:
        kernel, parcels, self._awaited = self._fabric.kernel, self._meeting.parcels[peer, self.rank], peer
        while not parcels and not self._broken and kernel.now < deadline:
            kernel.wait(deadline - kernel.now + 1e-9)
        self._awaited = None
        if self._broken or not parcels:
            raise GroupBroken(self._broken or "timed out")
        return parcels.popleft()

    def _post(self, peer: int) -> None:
        """Delivers, in order, all that waits for `peer`."""
        network = self._fabric.network
        end = next((end for end in self._meeting.ends if end.rank == peer), None)
        if end and network.cuts and (self._computer, end._computer) in network.cuts:
            network.after_next_repair(lambda: self._post(peer))
            return
        self._meeting.parcels[self.rank, peer].extend(self._unsent.pop(peer, ()))
        if end and end._awaited == self.rank:
            self._fabric.kernel.wake(end._thread, network.latency_s())

    def _break(self, reason: str, delay_s: float) -> None:
        if not self._broken:
            self._broken = reason
            self._fabric.kernel.wake(self._thread, delay_s)

    def _complete(self, answer: list[object]) -> None:
        fabric, ends = self._fabric, self._meeting.ends
        partial = fabric.partial_collectives > 0
        fabric.partial_collectives -= partial
        # What a member had sent just before it died may or may not have left its machine.
        uncertain = any(not end._thread.process.alive for end in ends)
        computers = list({end._computer: None for end in ends})
        for end in ends:
            if not (partial or uncertain) or fabric.kernel.rng.random() < 0.5:
                end._deliver(answer, self._count, computers)
            elif partial:
                end._break("transport error", 0.0)

    def _deliver(self, answer: list[object], count: int, sources: list[Computer]) -> None:
        network = self._fabric.network
        if network.cuts and any((source, self._computer) in network.cuts for source in sources):
            network.after_next_repair(lambda: self._deliver(answer, count, sources))
        elif count == self._count and not self._broken:
            self._answer = answer
            self._fabric.kernel.wake(self._thread, network.latency_s())
