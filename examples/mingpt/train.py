"""Trains a character-level GPT; docs/example.md has the options.

python examples/mingpt/train.py data.path=book.txt faults=kill run_dir=runs/book
"""

import sys
from pathlib import Path

if not __package__:  # run as a script: `examples` is not installed, and the working directory may be anywhere
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import Trainer, seed_everything
from omegaconf import DictConfig, OmegaConf

from examples.mingpt.cli import one_line_errors, quote_paths, tidy_console
from examples.mingpt.data import TextData
from examples.mingpt.errors import BadInput
from examples.mingpt.folders import register_resolvers, require_writable
from examples.mingpt.model import GPT
from examples.mingpt.progress import Progress
from examples.mingpt.report import print_report
from examples.mingpt.resume import RunIdentity
from lightning_ft import FaultInjector, FaultTolerantModelParallelStrategy, FaultTolerantStrategy, latest_snapshot

CONF_DIR = Path(__file__).resolve().parents[2] / "conf"


def train(cfg: DictConfig) -> None:
    for name, least in {"seed": 0, "sample_chars": 0, "trainer.max_steps": -1}.items():
        value = OmegaConf.select(cfg, name)
        if type(value) is not int or not least <= value < 2**32:
            raise BadInput(f"{name}={value!r}: expected a whole number from {least} to {2**32 - 1}.")
    seed_everything(cfg.seed, workers=True, verbose=False)

    data: TextData = instantiate(cfg.data)
    model: GPT = instantiate(cfg.model, vocab_size=len(data.alphabet))
    identity = RunIdentity(model, data, cfg.seed)
    trainer = build_trainer(cfg, identity)
    print(f"run_dir: {HydraConfig.get().runtime.output_dir}")
    print(f"text: {data.source}, {len(data.train_set):,} training and {len(data.val_set):,} validation windows")
    print(f"model: {sum(p.numel() for p in model.parameters()):,} parameters, {len(data.alphabet)} characters")
    # Tensor-parallel workers read the same batch.
    readers = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    windows = readers * trainer.accumulate_grad_batches * data.batch_size
    print(f"step: {windows} windows of {model.block_size} characters, on {describe_replicas(trainer)}")

    snapshot = None
    if cfg.callbacks.get("snapshot"):
        require_writable(cfg.callbacks.snapshot.dirpath)
        snapshot = latest_snapshot(cfg.callbacks.snapshot.dirpath)
    if snapshot is not None:
        step = identity.check(snapshot)
        finished = "; the run has finished, so raise trainer.max_steps to train on"
        print(f"resuming from step {step} ({Path(snapshot).name}){finished if 0 <= trainer.max_steps <= step else ''}")

    trainer.fit(model, datamodule=data, ckpt_path=snapshot)
    print_report(model, data, sample_chars=cfg.sample_chars, seed=cfg.seed)


def describe_replicas(trainer: Trainer) -> str:
    if not isinstance(trainer.strategy, FaultTolerantModelParallelStrategy):
        return f"{trainer.world_size} replica(s)"
    return f"{trainer.world_size} worker(s)"


def build_trainer(cfg: DictConfig, identity: RunIdentity) -> Trainer:
    strategy = instantiate(cfg.strategy)
    callbacks = [instantiate(node, _convert_="all") for node in cfg.callbacks.values() if node]
    loggers = [instantiate(node) for node in cfg.logger.values() if node]
    # FaultInjector refuses this too, but from inside ddp's processes, with a traceback.
    if any(isinstance(c, FaultInjector) for c in callbacks) and not isinstance(strategy, FaultTolerantStrategy):
        raise BadInput("this strategy cannot survive faults. Use strategy=fault_tolerant, or faults=none.")
    trainer = instantiate(
        cfg.trainer, strategy=strategy, callbacks=[identity, *callbacks], logger=loggers or False, _convert_="all"
    )
    for callback in callbacks:
        if isinstance(callback, Progress):
            callback.add_to(trainer)
    return trainer


@hydra.main(config_path=str(CONF_DIR), config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> None:
    with one_line_errors():
        train(cfg)


if __name__ in ("__main__", "__mp_main__"):  # the second is this script in one of ddp's processes
    tidy_console()
if __name__ == "__main__":
    register_resolvers()
    sys.argv[1:] = quote_paths(sys.argv[1:])
    main()
