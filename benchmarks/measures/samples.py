"""What it costs to open a very large dataset, for the first step and for a takeover, beside ddp's start."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, at_most, median_of
from benchmarks.lightning_jobs import LightningJob, as_loaded, ddp, ours
from benchmarks.processes import peak_bytes
from benchmarks.workloads import MLP, Sequences
from lightning_ft import Fault, FaultInjector

_SAMPLES = 20_000_000
_MOST = 1.2

_Loader = Callable[[Sequences], DataLoader[Any]]
_loader = partial(DataLoader, batch_size=MLP.batch_size, collate_fn=as_loaded)
_LOADERS: dict[str, _Loader] = {
    "shuffled": partial(_loader, shuffle=True),
    # The sampler that Lightning injects for training always shuffles. Which rank this one has changes no cost.
    "in order": lambda dataset: _loader(dataset, sampler=DistributedSampler(dataset, 2, 0, shuffle=False)),
}


class _Cost(NamedTuple):
    processor_s: float
    peak_bytes: float


class _NoteCosts(Callback):
    """Replica 0's, since its fork."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_rank == 0 and trainer.global_step <= 2:
            (self._folder / f"cost-{trainer.global_step}").write_text(
                f"{time.process_time()} {peak_bytes(os.getpid())}"
            )


def samples(effort: Effort) -> Findings:
    """the first step and a takeover with 20 M samples, over ddp's start"""
    count = round(_SAMPLES * effort.growth)
    for name, loader in _LOADERS.items():
        yield from _compare(f"{count:,} samples, {name}", count, loader, effort.stretches)


def _compare(label: str, count: int, loader: _Loader, pairs: int) -> Findings:
    runs = []
    for _ in range(pairs):
        (stock,) = _costs(ddp(MLP, replicas=2), count, loader, steps=1)
        runs.append((stock, *_costs(ours(MLP, replicas=2, max_respawns=0), count, loader, steps=2)))
    stocks, *spans = zip(*runs, strict=True)
    for span, costs in zip(("first step", "first step and a takeover"), spans, strict=True):
        for index, (name, unit, scale) in enumerate((("Processor time", "s", 1), ("Peak memory", "MB", 1e6))):
            ratios = [own[index] / stock[index] for own, stock in zip(costs, stocks, strict=True)]
            detail = f"{costs[-1][index] / scale:.4g} {unit} against {stocks[-1][index] / scale:.4g}, in the last pair"
            yield at_most(_MOST, median_of(f"{name} of the {span} over ddp's start, {label}", ratios, "x", detail))


def _costs(job: LightningJob, count: int, loader: _Loader, steps: int) -> list[_Cost]:
    """Replica 1 is killed in the second step, if there is one."""
    faults = [FaultInjector([Fault(1, 1)])] if steps > 1 else []
    job.dataset, job.loader = lambda folder: Sequences(MLP.length, count), loader
    job.callbacks = lambda folder: [_NoteCosts(folder), *faults]
    with job:
        job.wait_until(lambda: steps + 1 in job.reached[0], "the end of the steps that count")
        return [_Cost(*map(float, (job.folder / f"cost-{step + 1}").read_text().split())) for step in range(steps)]
