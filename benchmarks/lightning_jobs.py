"""Jobs under Lightning: with our strategy, or with stock DDP. Only public hooks and the event log are used."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor, nn
from torch.utils.data import DataLoader
from typing_extensions import override

from benchmarks.commits import Commit, CommitLog
from benchmarks.gates import Gate
from benchmarks.jobs import Job, Machine
from benchmarks.workloads import Sequences, Workload, optimizer_for
from lightning_ft import FaultTolerantStrategy


class WorkloadModule(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @override
    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.network(batch)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.network)


class _ReportCommits(Callback):
    def __init__(self, commits: CommitLog) -> None:
        self._commits = commits

    @override
    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self._commits.append(trainer.global_rank, trainer.global_step, trainer.world_size)


class _Hold(Callback):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._gate.go_through(trainer.global_rank, trainer.global_step)


class LightningJob(Job):
    def __init__(self, name: str, workload: Workload, replicas: int, strategy: Callable[[], Strategy]) -> None:
        super().__init__(name, replicas)
        self._workload = workload
        self._strategy = strategy
        # A measure may change these before it enters the job.
        self.callbacks: Callable[[Path], Sequence[Callback]] = lambda folder: ()
        self.dataset: Callable[[Path], Sequences] = lambda folder: workload.dataset()
        self.loader: Callable[[Sequences], DataLoader[Any]] = lambda dataset: DataLoader(
            dataset, workload.batch_size, shuffle=True, collate_fn=as_loaded
        )
        self.prepare: Callable[[], None] = lambda: None
        self.machines: Sequence[Machine] = [lambda: None]
        self.nodes: int | None = None
        """None: one for each of `machines`."""
        self.module: Callable[[], LightningModule] = lambda: WorkloadModule(workload.network())
        self.holds_first_step = False
        self.accumulate_grad_batches = 1

    @override
    def launch(self) -> None:
        self._gate = Gate(self.folder)
        for machine in self.machines:
            self.fork(partial(self._fit_on, machine))

    def _fit_on(self, machine: Machine) -> None:
        machine()
        self.fit()

    def fit(self) -> None:
        """In this process."""
        self.prepare()
        seed_everything(0, verbose=False)
        callbacks = [_ReportCommits(self.commits), *self.callbacks(self.folder)]
        if self.holds_first_step:
            callbacks.append(_Hold(self._gate))
        nodes = self.nodes or len(self.machines)
        trainer = Trainer(
            accelerator="cpu",
            devices=self.replicas // nodes,
            num_nodes=nodes,
            strategy=self._strategy(),
            max_epochs=-1,
            accumulate_grad_batches=self.accumulate_grad_batches,
            callbacks=callbacks,
            default_root_dir=self.folder,
            logger=False,
            enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = self.module()
        loader = self.loader(self.dataset(self.folder))
        if trainer.is_global_zero:
            (self.folder / "began").write_text(str(time.monotonic()))
        trainer.fit(module, loader)

    @property
    def began(self) -> float:
        """When `fit` was called."""
        return float((self.folder / "began").read_text())

    def wait_for_arrivals(self) -> list[Commit]:
        """With `holds_first_step`: until every replica stands at the gate."""
        arrivals: list[Commit] = []

        def all_there() -> bool:
            arrivals.extend(each for each in self._gate.arrivals.read_new() if each.step >= self.step)
            return len({arrival.slot for arrival in arrivals}) == self.replicas

        self.wait_until(all_there, "the gate")
        return arrivals

    def release(self) -> None:
        self._gate.open(until_step=sys.maxsize)

    def step_on(self) -> None:
        """Lets those who stand at the gate, or come to it, do one step."""
        step = self.step + 1
        self._gate.open(until_step=step)
        self.wait_until(lambda: self.step >= step, f"step {step}")

    def time_stretch(self, steps: int) -> float:
        """Lets a job that stands at the gate do so many steps. Returns their mean, with all that lies between them."""
        began = self._gate.open(until_step=self.step + steps)
        return (max(self.wait_for_arrivals()).time - began) / steps

    def events(self, name: str) -> list[dict[str, Any]]:
        return events_in(self.folder, name)


def events_in(folder: Path, name: str) -> list[dict[str, Any]]:
    lines = [line for file in folder.glob("ft_events/*.jsonl") for line in file.read_text().split("\n")[:-1]]
    return [event for event in map(json.loads, lines) if event["event"] == name]


def as_loaded(batch: Any) -> Any:
    return batch


def ours(workload: Workload, replicas: int, **settings: Any) -> LightningJob:
    return LightningJob("lightning_ft", workload, replicas, lambda: FaultTolerantStrategy(**settings))


def ddp(workload: Workload, replicas: int) -> LightningJob:
    """`strategy="ddp"`, but for the way in which its processes start."""
    return LightningJob("Lightning ddp", workload, replicas, lambda: DDPStrategy(start_method="fork"))
