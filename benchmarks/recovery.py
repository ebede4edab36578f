"""The longest gap between a survivor's commits after a SIGKILL, in healthy steps: `python -m benchmarks.recovery`."""

import argparse
import itertools
import json
import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader, TensorDataset

from examples.mingpt.model import GPT
from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy

REPLICAS, BATCH_SIZE, BLOCK_SIZE, VOCABULARY = 3, 8, 64, 65
STEPS_BETWEEN_KILLS = 20
TARGET_STEPS = 4.0


class CommitTimes(Callback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        with open(self._path, "a") as file:
            file.write(f"{trainer.global_rank} {trainer.global_step} {time.monotonic()}\n")


def train(root: Path, faults: list[Fault]) -> None:
    seed_everything(0, verbose=False)
    steps = faults[-1].step + STEPS_BETWEEN_KILLS
    tokens = torch.randint(VOCABULARY, (steps * REPLICAS * BATCH_SIZE, BLOCK_SIZE + 1))
    trainer = Trainer(
        accelerator="cpu",
        devices=REPLICAS,
        strategy=FaultTolerantStrategy(),
        max_steps=steps,
        callbacks=[FaultInjector(faults), CommitTimes(root / "commits")],
        default_root_dir=root,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(GPT(vocab_size=VOCABULARY), DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), BATCH_SIZE))


def measure(root: Path, faults: list[Fault]) -> tuple[float, list[float]]:
    """The median healthy step, and for each kill the longest gap on any survivor until the replacement works."""
    commits: dict[int, dict[int, float]] = {slot: {} for slot in range(REPLICAS)}
    for line in (root / "commits").read_text().splitlines():
        slot, step, moment = line.split()
        commits[int(slot)][int(step)] = float(moment)
    events = [json.loads(line) for file in root.glob("ft_events/*.jsonl") for line in file.read_text().splitlines()]
    heals = sorted(event["step"] for event in events if event["event"] == "healed")

    def gaps(steps: range, slots: set[int]) -> list[float]:
        return [
            commits[slot][after] - commits[slot][before]
            for slot in slots
            for before, after in itertools.pairwise(steps)
        ]

    everyone, healthy, longest = set(range(REPLICAS)), [], []
    for fault, healed in zip(faults, heals, strict=True):
        healthy += gaps(range(fault.step - STEPS_BETWEEN_KILLS // 2, fault.step + 1), everyone)
        longest.append(max(gaps(range(fault.step, healed + 3), everyone - {fault.replica})))
    return statistics.median(healthy), longest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=12, help="each slot in turn, the leader included")
    kills = max(parser.parse_args().kills, 1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    faults = [Fault(number % REPLICAS, (number + 1) * STEPS_BETWEEN_KILLS) for number in range(kills)]
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder), faults)
        healthy_s, longest_s = measure(Path(folder), faults)
    worst, median = max(longest_s) / healthy_s, statistics.median(longest_s) / healthy_s
    print(f"healthy step: {healthy_s * 1000:.0f} ms ({REPLICAS} replicas of the small GPT, default settings)")
    print(f"longest gap after a SIGKILL: {worst:.2f} healthy steps at worst, {median:.2f} in the median of {kills}")
    print(f"target of at most {TARGET_STEPS:g}: {'met' if worst <= TARGET_STEPS else 'MISSED'}")
    return int(worst > TARGET_STEPS)


if __name__ == "__main__":
    sys.exit(main())
