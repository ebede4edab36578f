"""Fine-tunes distilgpt2 on a text file. The same command again resumes.

python examples/distilgpt2/finetune.py --data.path book.txt --run-dir runs/book --kill-at 5
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path

if not __package__:  # run as a script: `examples` is not installed, and the working directory may be anywhere
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from typing_extensions import override

from examples.mingpt.cli import one_line_errors, tidy_console
from examples.mingpt.corpus import read_text
from examples.mingpt.errors import BadInput
from examples.mingpt.folders import require_writable
from examples.mingpt.progress import Progress
from examples.mingpt.report import weights_sha256
from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy, Snapshot, latest_snapshot


class FineTuner(LightningModule):
    def __init__(self, network: PreTrainedModel, settings: dict[str, object]) -> None:
        super().__init__()
        self.save_hyperparameters(settings)
        self.network = network.train()  # from_pretrained leaves dropout off

    @override
    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        (tokens,) = batch  # (batch, block)
        loss = self.network(input_ids=tokens, labels=tokens, use_cache=False).loss
        self.log("train/loss", loss)
        return loss

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])


def load(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    try:
        return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise BadInput(f"cannot load {name!r} ({reason}). Check --model, and the network.") from None


def cut_into_blocks(text: str, tokenizer: PreTrainedTokenizerBase, block_size: int) -> TensorDataset:
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < block_size:
        raise BadInput(f"the text is too short: {len(tokens)} tokens. Use a longer one, or lower --block-size.")
    return TensorDataset(tokens.unfold(0, block_size, block_size))


def check_resume(snapshot: str, settings: dict[str, object]) -> None:
    """The weights would load whatever the text, and the snapshot's learning rate would win in silence."""
    checkpoint = torch.load(snapshot, weights_only=True, mmap=True)
    saved = checkpoint.get("hyper_parameters", {})
    if changed := [name for name, value in settings.items() if saved.get(name) != value]:
        raise BadInput(f"cannot resume {snapshot}: {', '.join(changed)} changed. Use another --run-dir.")
    print(f"resuming from step {checkpoint['global_step']}")


def finetune(args: argparse.Namespace) -> None:
    text = read_text(args.path, args.encoding)
    require_writable(args.run_dir)
    settings = {name: vars(args)[name] for name in ("model", "block_size", "batch_size", "learning_rate", "seed")}
    settings["text"] = hashlib.sha256(text.encode()).hexdigest()
    snapshot = latest_snapshot(args.run_dir / "snapshots")
    if snapshot:
        check_resume(snapshot, settings)

    seed_everything(args.seed, verbose=False)
    network, tokenizer = load(args.model)
    if args.block_size > (longest := getattr(network.config, "max_position_embeddings", args.block_size)):
        raise BadInput(f"--block-size {args.block_size}: this model reads at most {longest} tokens.")
    loader = DataLoader(cut_into_blocks(text, tokenizer, args.block_size), args.batch_size, shuffle=True)
    trainer = Trainer(
        accelerator="cpu",
        devices=args.replicas,
        strategy=FaultTolerantStrategy(),
        callbacks=[
            Snapshot(args.run_dir / "snapshots", every_n_steps=args.snapshot_every, keep=1),  # 1 GB each
            FaultInjector([] if args.kill_at is None else [Fault(replica=0, step=args.kill_at)]),
        ],
        max_steps=args.steps,
        gradient_clip_val=1.0,
        default_root_dir=args.run_dir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    Progress(every_n_steps=1).add_to(trainer)
    trainer.fit(FineTuner(network, settings), loader, ckpt_path=snapshot)

    network.save_pretrained(args.run_dir / "model")
    tokenizer.save_pretrained(args.run_dir / "model")
    print(f"weights sha256: {weights_sha256(network)}", flush=True)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    # Named as in the minGPT example, whose text reader mentions them in its errors.
    add("--data.path", dest="path", required=True, help="a text file")
    add("--data.encoding", dest="encoding", default="utf-8", help="of a file with no byte order mark")
    add("--run-dir", type=Path, default=Path("runs/distilgpt2"), help="holds snapshots, events and the final model")
    add("--model", default="distilbert/distilgpt2", help="a causal language model on the Hub, or a folder")
    add("--replicas", type=int, default=2, help="processes that train")
    add("--steps", type=int, default=20, help="optimizer steps in all")
    add("--block-size", type=int, default=64, help="tokens in a sequence")
    add("--batch-size", type=int, default=2, help="sequences for each replica")
    add("--learning-rate", type=float, default=5e-5, help="of AdamW")
    add("--seed", type=int, default=0, help="for shuffling and dropout")
    add("--snapshot-every", type=int, default=100, metavar="STEPS", help="and at the end")
    add("--kill-at", type=int, metavar="STEP", help="rehearse: SIGKILL the leader after this many steps")
    args = parser.parse_args(arguments)
    for name, least in {"replicas": 1, "steps": 1, "block_size": 2, "batch_size": 1, "seed": 0}.items():
        if not least <= vars(args)[name] < 2**32:
            parser.error(f"--{name.replace('_', '-')}: expected a whole number from {least} to {2**32 - 1}")
    if not 0 < args.learning_rate < float("inf"):
        parser.error("--learning-rate: expected a positive number")
    if args.kill_at is not None and not 0 <= args.kill_at < args.steps:
        parser.error(f"--kill-at: expected a step from 0 to {args.steps - 1}")
    return args


if __name__ == "__main__":
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # replicas are forked, and its threads would not be
    tidy_console()
    with one_line_errors():
        finetune(parse())
