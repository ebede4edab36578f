"""GuardedDDPStrategy against stock DDP. Run as a script, this file is the program for the launchers' tests."""

import ctypes
import os
import signal
import socket
import struct
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader

from lightning_ft import ConfigurationError, GuardedDDPStrategy
from lightning_ft.transport import gloo_flags
from lightning_ft.transport.records import Record
from tests.harness import Net, Once, Points, make_trainer, read_events
from tests.ports import reserve_port
from tests.programs import run_python

BALLAST = 2**18
BALLAST_BYTES = 4 * BALLAST
CHATTER_BYTES = 50_000
"""More than the rendezvous, the barriers and the digests take."""


class Heavy(Net):
    """`shift_on`: the ranks whose ballast differs from the others'. `freeze_on`: those that train one layer less."""

    def __init__(self, shift_on=(), freeze_on=()):
        super().__init__()
        self.ballast = torch.nn.Parameter(torch.randn(512, BALLAST // 512).t(), requires_grad=False)  # not contiguous
        self.shift_on, self.freeze_on = shift_on, freeze_on

    def setup(self, stage):
        if self.global_rank in self.shift_on:
            self.ballast += self.global_rank
        self.layers[0].requires_grad_(self.global_rank not in self.freeze_on)


def bytes_received():
    """The kernel's count over all of this process's TCP connections."""
    total = 0
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr:
            with socket.fromfd(each.fd, each.family, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
            total += struct.unpack_from("Q", info, 128)[0]
    return total


class Probe(Callback):
    """Each rank notes what it has received before its first batch, its environment, and its weights at the end."""

    def __init__(self, root):
        self.root = Path(root)

    def on_train_start(self, trainer, module):
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        self.notes = {
            "received": bytes_received(),
            "flags": [
                getenv(name.encode()) is not None for name in (gloo_flags.RANK_AS_SEQUENCE_NUMBER, gloo_flags.LAZY_INIT)
            ],
            "variables": sorted(os.environ),
            "timeout": dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds(),
        }
        record = dist.distributed_c10d._get_default_store().get(f"cpu//0/{trainer.global_rank}")
        self.notes["long_record"] = Record.parse(record).has_sequence_numbers

    def on_train_end(self, trainer, module):
        self.root.mkdir(exist_ok=True)
        torch.save(self.notes | {"weights": module.state_dict()}, self.root / f"{trainer.global_rank}.pt")

    def on_validation_start(self, trainer, module):
        if not hasattr(self, "notes"):
            self.on_train_start(trainer, module)
            self.on_train_end(trainer, module)


def run(root, strategy, *, devices=2, stage="fit", **model_options):
    seed_everything(0, verbose=False)
    model = Heavy(**model_options)
    trainer = make_trainer(root, strategy=strategy, devices=devices, max_epochs=1, callbacks=[Probe(root)])
    getattr(trainer, stage)(model, DataLoader(Points(), batch_size=4, shuffle=stage == "fit"))
    return trainer, model


def notes(root):
    return [torch.load(path) for path in sorted(Path(root).glob("*.pt"))]


def forked(root, *, devices=2, stage="fit", model=None, **options):
    run(root, GuardedDDPStrategy(start_method="fork", **options), devices=devices, stage=stage, **model or {})
    return notes(root)


def synced(root):
    return [(event["bytes"], event["to"]) for event in read_events(root, "init_sync")]


def assert_same_weights(ranks, reference):
    torch.testing.assert_close([r["weights"] for r in ranks], [r["weights"] for r in reference], rtol=0, atol=0)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    run(root, DDPStrategy(start_method="fork"))
    return notes(root)


def test_equal_seeds_send_no_weights_and_train_as_ddp_does(tmp_path, stock):
    ranks = forked(tmp_path)
    assert stock[1]["received"] > BALLAST_BYTES
    assert all(rank["received"] < CHATTER_BYTES for rank in ranks)
    assert synced(tmp_path) == [(0, [])]
    assert_same_weights(ranks, stock)
    for ours, theirs in zip(ranks, stock, strict=True):
        assert ours["flags"] == [False, False]
        assert (ours["variables"], ours["timeout"]) == (theirs["variables"], theirs["timeout"])


@pytest.mark.parametrize("launcher", ["popen", "spawn", "torchrun"])
def test_every_launcher_gives_ddps_result(tmp_path, stock, launcher, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    if launcher == "torchrun":
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={reserve_port()}"]
        run_python(tmp_path, "-m", "torch.distributed.run", *options, __file__, "popen")
    else:
        run_python(tmp_path, __file__, launcher)
    ranks = notes(tmp_path)
    assert_same_weights(ranks, stock)
    assert all(rank["received"] < CHATTER_BYTES and rank["flags"] == [False, False] for rank in ranks)
    assert synced(tmp_path)[0] == (0, [])
    if launcher in ("popen", "torchrun"):
        # The same processes went on to validate, with BatchNorm statistics of their own, under init_sync=False.
        assert synced(tmp_path)[1] == (2 * 16 * 4, [1])


@pytest.mark.parametrize("shift_on", [[2], [1, 2]])
def test_only_what_differs_is_sent_and_only_there(tmp_path, shift_on):
    ranks = forked(tmp_path, devices=3, model={"shift_on": shift_on})
    assert [rank["received"] // BALLAST_BYTES for rank in ranks] == [rank in shift_on for rank in range(3)]
    assert synced(tmp_path) == [(BALLAST_BYTES * len(shift_on), shift_on)]
    assert all(torch.equal(rank["weights"]["ballast"], ranks[0]["weights"]["ballast"]) for rank in ranks)


def test_true_sends_everything(tmp_path, stock):
    ranks = forked(tmp_path, init_sync=True)
    size = sum(tensor.nbytes for tensor in ranks[0]["weights"].values())
    assert synced(tmp_path) == [(size, [1])]
    assert size < ranks[1]["received"] < size + CHATTER_BYTES
    assert_same_weights(ranks, stock)


@pytest.mark.parametrize("shift_on", [[], [1]])
def test_evaluation_alone_is_synced_the_same_way(tmp_path, shift_on):
    ranks = forked(tmp_path, stage="validate", model={"shift_on": shift_on})
    assert ranks[1]["received"] // BALLAST_BYTES == len(shift_on)
    assert_same_weights(ranks[1:], ranks[:1])


@pytest.mark.parametrize(
    ("init_sync", "model", "message"),
    [(False, {"shift_on": [1]}, r"ranks \[1\] differ.*'ballast'"), ("auto", {"freeze_on": [1]}, "another model")],
)
def test_a_mismatch_raises_before_the_first_step(tmp_path, init_sync, model, message):
    with pytest.raises(ProcessRaisedException, match=f"InitMismatch: .*{message}"):
        forked(tmp_path, init_sync=init_sync, model=model)
    assert not notes(tmp_path)


@pytest.mark.parametrize(
    ("options", "variable", "long_record"),
    [
        ({}, None, False),
        ({"pre_barrier": False}, None, False),
        ({"fast_rendezvous": False}, None, True),
        ({}, "0", True),
    ],
)
def test_fast_rendezvous_shortens_the_records(tmp_path, monkeypatch, options, variable, long_record):
    if variable:
        monkeypatch.setenv(gloo_flags.RANK_AS_SEQUENCE_NUMBER, variable)
    for rank in forked(tmp_path, stage="validate", **options):
        assert (rank["long_record"], rank["flags"][0]) == (long_record, variable is not None)


class Stalling(GuardedDDPStrategy):
    """Rank 1 waits for a signal, before the pre-barrier or after it. Torch sends it SIGTERM once rank 0 has failed."""

    def __init__(self, once, late, **options):
        super().__init__(**options)
        self.once, self.late = once, late

    def setup_environment(self):
        if self.local_rank == 1 and self.late:
            self._set_up_group_in_time = self._stall
        elif self.local_rank == 1:
            self._stall()
        super().setup_environment()

    def _stall(self):
        self.once()
        signal.pause()


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (False, r"1 of 2 ranks did not arrive within 3 s: 1\. Present: 0.*\n.*raise pre_barrier_timeout"),
        (True, "All 2 ranks passed the pre-barrier, but rank 0 could not set up .* 3 s. Rank 1 is in _stall"),
    ],
)
def test_a_stalled_rank_ends_the_start_in_time(tmp_path, late, message):
    once = Once(tmp_path)
    with pytest.raises(ProcessRaisedException, match=f"PreBarrierTimeout: {message}"):
        run(tmp_path, Stalling(once, late, start_method="fork", pre_barrier_timeout=3))
    assert once.fired


def test_it_is_registered_and_leaves_ddp_alone(tmp_path):
    assert type(make_trainer(tmp_path, strategy="guarded_ddp").strategy) is GuardedDDPStrategy
    assert type(make_trainer(tmp_path, strategy="ddp").strategy) is DDPStrategy


@pytest.mark.parametrize("name", ["pre_barrier", "pre_barrier_timeout", "fast_rendezvous", "init_sync"])
def test_bad_arguments_are_refused(name):
    with pytest.raises(ConfigurationError, match=f"{name}='yes'"):
        GuardedDDPStrategy(**{name: "yes"})


if __name__ == "__main__":
    trainer, model = run(Path.cwd(), GuardedDDPStrategy(start_method=sys.argv[1], init_sync=False))
    if sys.argv[1] == "popen":
        trainer.validate(model, DataLoader(Points(8), batch_size=4), verbose=False)
        dist.destroy_process_group()
