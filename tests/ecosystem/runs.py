"""Runs a library's own program under ddp, under our strategy, and through the loss of each replica."""

import torch

from tests.harness import read_events
from tests.plugin.oracles import kills


def options_for(root, mode, package):
    """A trainer's. The strategy goes by name, since some libraries copy their arguments or look at it."""
    faults, waiter = kills()
    waits = package.callbacks.LambdaCallback(on_train_batch_start=waiter.on_train_batch_start)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    package.seed_everything(0, verbose=False)
    return quiet | {
        "accelerator": "cpu",
        "devices": 2,
        "strategy": "ddp_fork_find_unused_parameters_true" if mode == "ddp" else "ddp_fault_tolerant",
        "callbacks": [faults, waits] if mode == "faulty" else [],
        "default_root_dir": str(root / mode),
    }


def follows_ddp_and_keeps_its_bits(root, train, *, atol=1e-4):
    """`train(mode)` gives tensors by name."""
    oracle, healthy, faulty = map(train, ("ddp", "healthy", "faulty"))
    torch.testing.assert_close(healthy, oracle, rtol=0, atol=atol)
    torch.testing.assert_close(faulty, healthy, rtol=0, atol=0)
    assert [event["replica"] for event in read_events(root / "faulty", "healed")] == [1, 0]
    assert not read_events(root / "healthy", "lost")
    assert [event["cause"] for event in read_events(root / "faulty", "verdict")] == [None]
