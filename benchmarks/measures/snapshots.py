"""How long a snapshot holds up training."""

import itertools
import statistics
from dataclasses import dataclass

from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Row, at_most
from benchmarks.lightning_jobs import LightningJob, ddp, ours
from benchmarks.processes import peak_bytes
from lightning_ft import Snapshot

_EVERY_STEPS = 7


@dataclass(frozen=True)
class _Cost:
    pause_s: float
    extra_bytes: int


def snapshot(effort: Effort) -> Findings:
    """the pause for a snapshot of 300 MB, against ModelCheckpoint's"""
    # One replica, so that the writer has a core, as it has beside a GPU.
    own_job, other_job = ours(effort.large, replicas=1), ddp(effort.large, replicas=1)
    own_job.callbacks = lambda folder: [Snapshot(folder / "saved", every_n_steps=_EVERY_STEPS, keep=1)]
    other_job.callbacks = lambda folder: [ModelCheckpoint(folder / "saved", every_n_train_steps=_EVERY_STEPS)]
    count = 2 * effort.repeats - 1
    own, other = _cost(own_job, count), _cost(other_job, count)
    detail = f"{own.pause_s:.3f} s against {other.pause_s:.3f} s; {count} snapshots"
    row = at_most(1 / 5, Row("Pause for a snapshot, over ModelCheckpoint's", own.pause_s / other.pause_s, "x", detail))
    row.met = own.pause_s <= other.pause_s / 5  # Noise can make a short pause negative.
    yield row
    yield Row("Peak memory that snapshots add to the leader", own.extra_bytes / 1e6, "MB")


def _cost(job: LightningJob, count: int) -> _Cost:
    """A pause is what the two steps around a snapshot take beyond the three before them."""
    with job:
        job.wait_for_step(_EVERY_STEPS - 2)
        healthy_bytes = peak_bytes(job.latest[0].pid)
        job.wait_for_step(count * _EVERY_STEPS + 1)
        job.wait_until(lambda: any(job.folder.glob("saved/*.ckpt")), "a file on disk")
        extra_bytes = peak_bytes(job.latest[0].pid) - healthy_bytes
    took_s = {after.step: after.time - before.time for before, after in itertools.pairwise(job.reached[0].values())}
    saved = range(_EVERY_STEPS, count * _EVERY_STEPS + 1, _EVERY_STEPS)
    healthy_s = statistics.median(took_s[step - back] for step in saved for back in (1, 2, 3))
    return _Cost(statistics.median(took_s[step] + took_s[step + 1] - 2 * healthy_s for step in saved), extra_bytes)
