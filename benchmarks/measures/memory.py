"""The most resident memory that a replica needs."""

import resource
import tempfile
from pathlib import Path

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from typing_extensions import override

from benchmarks.efforts import Effort
from benchmarks.faults import replace
from benchmarks.findings import Findings, Row, at_most
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import ddp, ours
from benchmarks.processes import peak_bytes
from lightning_ft import FaultTolerantStrategy

_SETTLED_STEP = 6


def memory(effort: Effort) -> Findings:
    """the peak memory of a healthy replica against ddp's, and of a donor and a joiner"""
    with ddp(effort.large, replicas=2) as job:
        stock = _healthy_peak(job)
    with ours(effort.large, replicas=2) as job:
        healthy = _healthy_peak(job)
        job.wait_for_step(replace(job, slot=1).step + 2)
        peaks = {"donor": peak_bytes(job.latest[0].pid), "joiner": peak_bytes(job.latest[1].pid)}
        state_bytes = job.events("healed")[0]["bytes"]
    # Last, because memory that this process has used would count towards every job that it forks.
    gradient_bytes = effort.large.parameter_bytes()
    detail = f"{healthy / 1e6:.0f} MB against {stock / 1e6:.0f} MB"
    yield at_most(1, Row("Peak memory, healthy, beyond ddp's", (healthy - stock) / gradient_bytes, "gradients", detail))
    for role, peak in peaks.items():
        # A second copy of the optimizer's state alone would be two thirds.
        extra = (peak - healthy) / state_bytes
        yield at_most(
            0.5, Row(f"Peak memory, {role}, beyond a healthy replica's", extra, "states", f"{peak / 1e6:.0f} MB")
        )


def hand_back(effort: Effort) -> Findings:
    """what sending 1 GB of state to the caller adds to a replica's peak memory"""
    with tempfile.TemporaryDirectory() as folder:
        model = _Heavy(Path(folder, "resident"))
        trainer = Trainer(
            accelerator="cpu",
            strategy=FaultTolerantStrategy(),
            max_steps=1,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, DataLoader(TensorDataset(torch.ones(1))))
        before = int(model.report.read_text())
    # In kilobytes. The replica is this process's only child, and has reset the kernel's count as training ended.
    extra = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 - before
    state = 3 * sum(weight.nbytes for weight in model.parameters())
    detail = f"{extra / 1e6:.0f} MB for {state / 1e6:.0f} MB of weights and Adam's state"
    yield at_most(0.25, Row("Peak memory of a replica, added by handing back", extra / state, "states", detail))


class _Heavy(LightningModule):
    """Half of it is one tensor, so that a copy of each in turn would show too."""

    def __init__(self, report: Path) -> None:
        super().__init__()
        self.report = report
        self.weights = nn.ParameterList(torch.ones(size) for size in (42_000_000, *[1_000_000] * 42))

    @override
    def training_step(self, batch: Tensor) -> Tensor:
        return torch.stack([weight[0] for weight in self.weights]).sum()

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    @override
    def teardown(self, stage: str) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.report.write_text(str(psutil.Process().memory_info().rss))


def _healthy_peak(job: Job) -> int:
    job.wait_for_step(_SETTLED_STEP)
    return max(peak_bytes(commit.pid) for commit in job.latest.values())
