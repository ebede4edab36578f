"""How long a replacement takes to receive the state, against the wire's own time."""

import os
import signal
import statistics
import time
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch import Tensor, nn
from typing_extensions import override

from benchmarks import links
from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Row, at_most, median_of
from benchmarks.gates import Gate
from benchmarks.jobs import Job, Machine
from benchmarks.lightning_jobs import LightningJob, ours
from benchmarks.workloads import Workload

_GBIT_S = 1
_SENDS_ON_LOOPBACK = 4
_MOST_STEPS_AWAY = 200


class _Heal(NamedTuple):
    bytes: int
    seconds: float
    pause_s: float
    """How long the survivors stood between two steps: also for the audit, the save and the new view."""


class _BareTransfers(Job):
    """In each step rank 0 sends one tensor over gloo, into memory that is already in use."""

    def __init__(self, size_bytes: int, machines: Sequence[Machine]) -> None:
        super().__init__("a bare transfer", replicas=2)
        self._size_bytes = size_bytes
        self._machines = machines

    @override
    def launch(self) -> None:
        self._gate = Gate(self.folder)
        for rank in range(self.replicas):
            self.fork(partial(self._transfer, rank))

    def time_next(self, count: int) -> float:
        """The mean of so many."""
        last = self.step + count
        began = self._gate.open(until_step=last)
        self.wait_for_step(last)
        return (self.latest[1].time - began) / count

    def _transfer(self, rank: int) -> None:
        self._machines[rank % len(self._machines)]()
        dist.init_process_group("gloo", f"file://{self.folder}/store", rank=rank, world_size=self.replicas)
        tensor, step = torch.ones(self._size_bytes, dtype=torch.uint8), 0
        while True:
            self._gate.go_through(rank, step)
            dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
            step += 1
            self.commits.append(rank, step, self.replicas)


class _NotePauses(Callback):
    _ended: ClassVar[dict[int, float]] = {}
    """By process. An attribute of the instance would be taken for the run's state."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "pauses"

    @override
    def on_train_batch_end(self, *_: Any) -> None:
        self._ended[os.getpid()] = time.monotonic()

    @override
    def on_train_batch_start(self, *_: Any) -> None:
        if ended := self._ended.get(os.getpid()):
            with self._path.open("a") as file:
                print(time.monotonic() - ended, file=file)


class _Tensors(nn.Module):
    def __init__(self, length: int, *, count: int, size: int) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(torch.ones(size) for _ in range(count))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat(list(self.tensors)).mean()


def heal(effort: Effort) -> Findings:
    """healing 300 MB of state over an unlimited loopback, against a bare gloo transfer of as many bytes"""
    yield from _against_bare("", 1.2, _job(effort.large, 2), effort.stretches, _SENDS_ON_LOOPBACK)


def on_links(effort: Effort) -> Findings:
    """the same from one donor and from three, each machine on a limited link of its own"""
    machines = links.machines(4, _GBIT_S)
    for replicas, donors, limit in ((2, "one donor", 1.2), (4, "three donors", 0.6)):
        job = _job(effort.large, replicas)
        job.machines = machines[:replicas]
        yield from _against_bare(f" from {donors} at {_GBIT_S} Gbit/s", limit, job, effort.stretches, sends=1)


def many_tensors(effort: Effort) -> Findings:
    """healing 2,000 tiny parameters, against 10 large ones"""
    count, size = round(2000 * effort.growth), round(2_000_000 * effort.growth)
    shapes = partial(_Tensors, count=count, size=4), partial(_Tensors, count=10, size=size)
    first, second = (_job(Workload(shape, length=8, batch_size=1), 2) for shape in shapes)
    with first, second:
        for job in (first, second):
            _begin(job)
        pairs = [(_heal_once(first, turn), _heal_once(second, turn)) for turn in range(effort.stretches)]
    detail = " against ".join(map(_describe, zip(*pairs, strict=True)))
    ratios = [many.seconds / few.seconds for many, few in pairs]
    yield at_most(3, median_of(f"Healing {count:,} tiny parameters, over 10 large ones", ratios, "x", detail))


def _against_bare(scene: str, limit: float, job: LightningJob, count: int, sends: int) -> Findings:
    with job:
        _begin(job)
        heals, bare_s = [_heal_once(job, 0)], []
        with _BareTransfers(heals[0].bytes, job.machines) as bare:
            bare.time_next(1)
            for turn in range(1, count + 1):
                bare_s.append(bare.time_next(sends))
                heals += [_heal_once(job, turn)] if turn < count else []

    def over_bare(label: str, times_s: Sequence[float], detail: str) -> Row:
        ratios = [own / wire for own, wire in zip(times_s, bare_s, strict=True)]
        return median_of(f"{label}{scene}, over a bare transfer", ratios, "x", detail)

    detail = f"{_describe(heals)} against {statistics.median(bare_s):.3f} s"
    yield at_most(limit, over_bare("Healing", [each.seconds for each in heals], detail))
    pauses_s = [each.pause_s for each in heals]
    yield over_bare("The survivors' pause for healing", pauses_s, f"{statistics.median(pauses_s):.3f} s")


def _job(workload: Workload, replicas: int) -> LightningJob:
    job = ours(workload, replicas)
    job.holds_first_step, job.callbacks = True, lambda folder: [_NotePauses(folder)]
    return job


def _begin(job: LightningJob) -> None:
    job.wait_for_arrivals()
    job.time_stretch(1)


def _heal_once(job: LightningJob, turn: int) -> _Heal:
    """The job stands at its gate before and afterwards."""
    (pauses := job.folder / "pauses").write_text("")
    starts = [event for event in job.events("started") if event["replica"] == turn % job.replicas]
    os.kill(max(starts, key=itemgetter("time"))["pid"], signal.SIGKILL)
    before, last_step = len(job.events("healed")), job.step + _MOST_STEPS_AWAY
    while len(job.events("healed")) == before:
        if job.step >= last_step:
            raise job.failure(f"healed nobody within {_MOST_STEPS_AWAY} steps")
        job.step_on()
    job.wait_for_arrivals()
    event = max(job.events("healed"), key=itemgetter("time"))
    return _Heal(event["bytes"], event["seconds"], max(map(float, pauses.read_text().split())))


def _describe(heals: Sequence[_Heal]) -> str:
    return f"{heals[0].bytes / 1e6:.3g} MB in {statistics.median(each.seconds for each in heals):.3f} s"
