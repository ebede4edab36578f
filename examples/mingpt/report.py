"""What the example prints about a trained model."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import SupportsFloat

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from examples.mingpt.data import TextData
from examples.mingpt.model import GPT

_PROMPT_CHARS = 16


@contextmanager
def _one_thread() -> Iterator[None]:
    """The work is too small to share, and on a busy machine threads that wait for each other take minutes over it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def print_report(model: GPT, data: TextData, *, sample_chars: int, seed: int) -> None:
    """Prints the validation metrics, a sample and, last, the hash of the weights."""
    # Measured afresh: fit's last validation may be many steps old, and a finished run that is resumed has none.
    validator = Trainer(
        accelerator="cpu",
        devices=1,
        plugins=[LightningEnvironment()],  # on its own, even as one of SLURM's or torchrun's tasks
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    (metrics,) = validator.validate(model, datamodule=data, verbose=False)
    print(f"final {describe_validation(metrics)}")
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        print("no sample: training diverged. Lower model.learning_rate.")
    elif sample_chars:
        prompt = data.val_set.text[:_PROMPT_CHARS]
        drawn = model.eval().generate(data.alphabet.encode(prompt), sample_chars, seed=seed)
        print(f"--- sample ---\n{prompt}{data.alphabet.decode(drawn)}\n--------------")
    print(f"weights sha256: {weights_sha256(model)}", flush=True)


def describe_validation(metrics: Mapping[str, SupportsFloat]) -> str:
    loss, perplexity, accuracy = (float(metrics[f"val/{name}"]) for name in ("loss", "perplexity", "accuracy"))
    return f"validation loss {loss:.4f}, perplexity {perplexity:.2f}, accuracy {accuracy:.1%}"


def weights_sha256(model: torch.nn.Module) -> str:
    """Hashes every tensor of the state dict: equal hashes mean equal models, bit for bit."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
