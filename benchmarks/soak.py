"""Trains a model in four processes through real faults at random times, and compares it with a run that had none.

python -m benchmarks.soak --text book.txt --faults 1000
python -m benchmarks.soak --program contrastive --faults 300
python -m benchmarks.soak --program sharded --faults 200
"""

import os

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", RES_OPTIONS="attempts:0")

import argparse
import functools
import hashlib
import json
import multiprocessing
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import Callback, Trainer, seed_everything
from torch.distributed import TCPStore

from benchmarks import processes
from benchmarks.soak_programs import PROGRAMS, Program, sharded
from examples.mingpt.report import weights_sha256
from lightning_ft import FaultTolerantModelParallelStrategy, FaultTolerantStrategy, Snapshot, latest_snapshot
from lightning_ft.coordinator.store_client import StoreClient
from lightning_ft.errors import EXIT_RESUMABLE

_PROGRAMS = PROGRAMS | {"sharded": sharded}
_SLOTS = 4
_WORKERS = 2
"""Of a sharded replica."""
_KINDS = {"kill": 35, "freeze": 15, "pause": 10, "SIGTERM": 20, "several at once": 16, "all at once": 4}
_SHARDED_KINDS = _KINDS | {"several at once": 8, "siblings at once": 12, "twins at once": 8}
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "pause": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
_HEARTBEAT_S = 0.5
_MEAN_GAP_S = 0.15
_HANG_S = 60.0
_GROWTH_ALLOWED = 1.1


_furthest_step = multiprocessing.RawValue("q", 0)


class _Odometer(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        _furthest_step.value = max(_furthest_step.value, trainer.global_step)


def _train(make: Callable[[], Program], folder: Path, max_steps: int, *, shards: bool, goes_on: bool) -> None:
    """With `goes_on`, the same process resumes whenever the run is stopped, until the file `enough` exists."""
    signal.alarm(0)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    options: dict[str, Any] = {"heartbeat_timeout": _HEARTBEAT_S, "quorum_timeout": 5, "max_respawns": 100}
    strategy = functools.partial(FaultTolerantModelParallelStrategy, _WORKERS, 1) if shards else FaultTolerantStrategy
    while True:
        seed_everything(0, verbose=False)
        model, data = make()
        trainer = Trainer(
            accelerator="cpu",
            devices=_SLOTS,
            strategy=strategy(**options),
            callbacks=[Snapshot(folder / "snapshots", every_n_steps=10), _Odometer()],
            default_root_dir=folder,
            max_steps=max_steps,
            max_epochs=-1,
            gradient_clip_val=1.0,
            val_check_interval=50,
            check_val_every_n_epoch=None,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(model, datamodule=data, ckpt_path=latest_snapshot(folder / "snapshots"))
        except SystemExit as stop:
            if stop.code != EXIT_RESUMABLE or not goes_on:
                raise
            if (folder / "enough").exists():
                return
        else:
            (folder / "hash").write_text(_shards_sha256(trainer, folder) if shards else weights_sha256(model))
            return


def _shards_sha256(trainer: Trainer, folder: Path) -> str:
    """The caller has no weights, so these are read by Lightning's own code from what it saves."""
    trainer.save_checkpoint(folder / "result.ckpt")
    digest = hashlib.sha256()
    for name, weight in sorted(_load_distributed_checkpoint(folder / "result.ckpt")["state_dict"].items()):
        digest.update(name.encode() + weight.numpy().tobytes())
    return digest.hexdigest()


class _Chaos:
    def __init__(self, supervisor: BaseProcess, folder: Path, seed: int, kinds: dict[str, int]) -> None:
        self.struck: Counter[str] = Counter()
        self.samples: list[dict[str, float]] = []
        self._supervisor = supervisor
        self._process = psutil.Process(supervisor.pid)
        self._folder = folder
        self._random = random.Random(seed)
        self._kinds = kinds

    def strike(self) -> None:
        # Half of the faults fall into the recovery from the last one. The others wait, or nothing would be trained.
        if self._random.random() < 0.5:
            self._await_step(_furthest_step.value + self._random.randint(1, 8))
        time.sleep(self._random.expovariate(1 / _MEAN_GAP_S))
        running = []
        for child in self._process.children():
            with suppress(psutil.Error):
                running += [child] * (child.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        if not running:
            return
        (kind,) = self._random.choices(list(self._kinds), list(self._kinds.values()))
        if not (victims := self._victims(kind, running)):
            return
        for victim in victims:
            mixed = self._random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGKILL if kind == "all at once" else _SIGNALS.get(kind, mixed))
        if kind == "pause":
            # Around the moment of its eviction.
            time.sleep(self._random.uniform(0, 1.5 * _HEARTBEAT_S))
            with suppress(psutil.NoSuchProcess):
                victims[0].resume()
        self.struck[kind] += 1

    def _victims(self, kind: str, running: list[psutil.Process]) -> list[psutil.Process]:
        """Empty if a pair is asked for, and one of them is away."""
        if kind not in ("siblings at once", "twins at once"):
            count = {"several at once": self._random.randint(2, 3), "all at once": _SLOTS}.get(kind, 1)
            return self._random.sample(running, min(count, len(running)))
        slots = {event["pid"]: event["replica"] for event in _events(self._folder) if event["event"] == "started"}
        first = self._random.randrange(_SLOTS)
        pair = first, first ^ (1 if kind == "siblings at once" else _WORKERS)
        victims = [child for child in running if slots.get(child.pid) in pair]
        return victims if len(victims) == len(pair) else []

    def sample(self) -> None:
        with suppress(psutil.Error, OSError, RuntimeError, ValueError):
            supervisor, replicas = self._process, self._process.children()
            maps = Path(f"/proc/{supervisor.pid}/maps").read_text()
            self.samples.append(
                {
                    "supervisor's memory, MB": supervisor.memory_info().rss / 1e6,
                    "supervisor's threads": supervisor.num_threads(),
                    "supervisor's descriptors": supervisor.num_fds(),
                    "supervisor's shared mappings": maps.count("memfd:") + maps.count("/dev/shm"),
                    "coordinator's keys": self._count_keys(),
                    "replica processes": len(replicas),
                    "largest replica's memory, MB": max(replica.memory_info().rss for replica in replicas) / 1e6,
                    "most threads of a replica": max(replica.num_threads() for replica in replicas),
                    "most descriptors of a replica": max(replica.num_fds() for replica in replicas),
                }
            )

    def _count_keys(self) -> int:
        for connection in self._process.net_connections():
            if connection.status == psutil.CONN_LISTEN and connection.laddr:
                with suppress(OSError):
                    StoreClient(connection.laddr, 1).check(["is this the store?"])
                    return TCPStore(*connection.laddr, timeout=timedelta(seconds=5), wait_for_workers=False).num_keys()
        raise OSError("the store is not up")

    def _await_step(self, step: int) -> None:
        deadline = time.monotonic() + _HANG_S
        while _furthest_step.value < step:
            if not self._supervisor.is_alive() or time.monotonic() > deadline:
                raise SystemExit(f"The run has ended or hangs before step {step}. See {self._folder / 'console'}.")
            time.sleep(0.005)


def _finish(process: BaseProcess, timeout_s: float) -> None:
    process.join(timeout_s)
    status = process.exitcode
    processes.end([process])
    if status != 0:
        raise SystemExit(f"A run ended with status {status}, or not within {timeout_s:g} s.")


def _events(folder: Path) -> list[dict[str, Any]]:
    """Without a line that is still being written."""
    return [json.loads(line) for path in folder.glob("ft_events/*.jsonl") for line in path.read_text().split("\n")[:-1]]


def _report_growth(samples: list[dict[str, float]]) -> bool:
    """Compares the second tenth of the run with the last, by their medians."""
    tenth, flat = max(len(samples) // 10, 1), True
    for name in samples[0]:
        early, late = (statistics.median(s[name] for s in part) for part in (samples[tenth:][:tenth], samples[-tenth:]))
        grew = late > early * _GROWTH_ALLOWED + 3
        flat &= not grew
        print(f"{name}: {early:.0f} early, {late:.0f} late{'  GREW' if grew else ''}")
    return flat


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--program", choices=_PROGRAMS, default="mingpt", help="sharded has 2 x 2 workers under FSDP2")
    parser.add_argument("--text", help="for mingpt, a text file (default: Python's language reference)")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs", "soak", time.strftime("%Y%m%dT%H%M%S")))
    arguments = parser.parse_args(argv)
    shards = arguments.program == "sharded"
    train = functools.partial(_train, functools.partial(_PROGRAMS[arguments.program], arguments.text), shards=shards)
    harmed, unharmed = arguments.out / "faults", arguments.out / "none"
    for folder in (harmed, unharmed):
        folder.mkdir(parents=True)

    began = time.monotonic()
    supervisor = processes.fork(lambda: train(harmed, -1, goes_on=True), harmed / "console")
    try:
        chaos = _Chaos(supervisor, harmed, arguments.seed, _SHARDED_KINDS if shards else _KINDS)
        while chaos.struck.total() < arguments.faults:
            chaos.strike()
            chaos.sample()
        (harmed / "enough").touch()
        # Repeated, since the supervisor may be between two runs, where the signal is ignored.
        deadline = time.monotonic() + _HANG_S
        while supervisor.is_alive() and time.monotonic() < deadline:
            os.kill(supervisor.pid or 0, signal.SIGUSR1)
            supervisor.join(1)
        _finish(supervisor, 0)
    finally:
        processes.end([supervisor])
    seconds, events = time.monotonic() - began, _events(harmed)
    steps = max(event["step"] for event in events) + 10
    for folder in (harmed, unharmed):
        run = processes.fork(functools.partial(train, folder, steps, goes_on=False), folder / "console")
        _finish(run, _HANG_S + 2 * seconds)

    counts = Counter(event["event"] for event in events)
    print(f"{chaos.struck.total()} faults in {seconds:.0f} s and {steps} steps: {dict(chaos.struck)}")
    print(f"processes lost: {counts['lost']}, healed: {counts['healed']}; state lost: {counts['generation']} times")
    print(f"stopped and resumed, because the state's last holders had SIGTERM: {counts['launch'] - 1} times")
    flaws = [event for event in _events(harmed) if event["event"] == "inexact"]
    print(f"phases abandoned: {counts['abandoned']}")
    for flaw in sorted(flaws, key=lambda event: event["step"])[:1]:
        print(f"no longer claimed to be exact from step {flaw['step']}, because {flaw['cause']}")
    flat = _report_growth(chaos.samples)
    hashes = [(folder / "hash").read_text() for folder in (harmed, unharmed)]
    print(f"with faults: {hashes[0]}\nwithout:     {hashes[1]}")
    return 0 if flat and hashes[0] == hashes[1] and not (counts["diverged"] or flaws) else 1


if __name__ == "__main__":
    sys.exit(main())
