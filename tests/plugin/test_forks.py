"""What the program has set up before `fit` holds in forked replicas, or is named."""

import gzip
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import LambdaCallback

from lightning_ft import Fault, FaultInjector, ReplicaFailed, Snapshot, latest_snapshot
from tests.harness import SAMPLES, AwaitReplacements, Once, Points, assert_bit_equal, fit, wait_until
from tests.plugin.oracles import loader

SHORT = {"max_epochs": 1, "val": False, "devices": 2}


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b", "w+b"])
def test_each_replica_reads_an_open_file_at_its_own_offset(tmp_path, mode):
    path, content = tmp_path / "records", bytes(range(SAMPLES))
    path.write_bytes(content)

    class Records(Points):
        def __getitem__(self, index):
            file.seek(index)
            torch.distributed.barrier()  # Both have sought before either reads.
            assert file.read(1)[0] == index
            return super().__getitem__(index)

    with open(path, mode, buffering=0) as file:
        if mode == "w+b":
            file.write(content)
        run = fit(tmp_path, train=loader(Records()), max_steps=2, **SHORT)
    assert run.trainer.global_step == 2 and not run.events("lost")


@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_lines_of_the_caller_and_of_each_leader_follow_each_other(tmp_path, mode):
    def write(trainer, *_):
        if trainer.is_global_zero:
            file.write(f"{trainer.global_step} ")

    with open(tmp_path / "log", mode) as file:
        file.write("before ")
        faults = FaultInjector([Fault(0, 3)])
        fit(
            tmp_path,
            callbacks=[LambdaCallback(on_before_backward=write), faults],
            accumulate_grad_batches=1,
            max_steps=3,
            **SHORT,
        )
        fit(
            tmp_path,
            callbacks=[LambdaCallback(on_train_epoch_end=write), FaultInjector([Fault(0, 8)])],
            **SHORT | {"max_epochs": 3},
        )
        file.write("after")
    assert (tmp_path / "log").read_text() == "before 0 1 2 6 12 18 after"


def test_a_file_that_a_hook_opens_and_never_closes_is_flushed(tmp_path):
    files = []

    def write(trainer, module):
        files.append(open(tmp_path / f"{trainer.global_rank}.txt", "w"))  # noqa: SIM115
        files[0].write("done")

    fit(tmp_path, callbacks=[LambdaCallback(on_train_end=write)], max_steps=1, **SHORT)
    assert [path.read_text() for path in tmp_path.glob("*.txt")] == ["done"] * 2


@pytest.fixture
def handle():
    before = {signum: signal.getsignal(signum) for signum in (signal.SIGTERM, signal.SIGUSR2)}
    yield signal.signal
    for signum, handler in before.items():
        signal.signal(signum, handler)


def signal_the_caller(root, signum):
    """At step 2, which ends once the supervisor has told the replicas."""
    once = Once(root)

    def hook(trainer, *_):
        if trainer.is_global_zero and trainer.global_step == 2 and once():
            os.kill(os.getppid(), signum)
            replica = trainer.strategy._replica
            wait_until(lambda: replica._link.signals and (signum == signal.SIGUSR2 or replica.member.vitals.stop))

    return LambdaCallback(on_train_batch_start=hook)


def test_a_signal_to_the_caller_runs_its_handler_there_and_between_two_steps(tmp_path, handle):
    seen, trainers = [], []

    def save_and_stop(*_):
        seen.append(os.getpid())
        trainers[0].save_checkpoint(tmp_path / f"{trainers[0].global_step}.ckpt")
        trainers[0].should_stop = True

    handle(signal.SIGUSR2, save_and_stop)
    callbacks = [signal_the_caller(tmp_path, signal.SIGUSR2)]
    run = fit(tmp_path, callbacks=callbacks, before=lambda trainer, _: trainers.append(trainer), **SHORT)
    assert seen == [os.getpid()] and not run.events("lost") and run.trainer.global_step < 6
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["3.ckpt"]


def test_a_handler_that_saves_stops_and_exits_on_sigterm_costs_no_snapshot(tmp_path, handle):
    trainers = []

    def save_and_exit(*_):
        if trainers[0].is_global_zero:
            torch.save(trainers[0].global_step, tmp_path / "step")
        trainers[0].save_checkpoint(tmp_path / "own.ckpt")
        trainers[0].should_stop = True
        raise SystemExit(0)

    handle(signal.SIGTERM, save_and_exit)
    callbacks = [signal_the_caller(tmp_path, signal.SIGTERM), Snapshot(tmp_path / "snapshots")]
    with pytest.raises(SystemExit) as end:
        fit(tmp_path, callbacks=callbacks, before=lambda trainer, _: trainers.append(trainer), **SHORT)
    assert end.value.code == 75
    assert torch.load(tmp_path / "own.ckpt")["global_step"] == torch.load(tmp_path / "step") == 3
    resumed = fit(tmp_path / "resumed", ckpt_path=latest_snapshot(tmp_path / "snapshots"), **SHORT)
    assert_bit_equal(resumed, fit(tmp_path / "reference", **SHORT))


def test_an_open_compressor_is_named_and_stays_readable(tmp_path, capfd):
    with gzip.open(tmp_path / "log.gz", "wt") as file:
        file.write("before ")
        fit(tmp_path, callbacks=[LambdaCallback(on_train_end=lambda *_: file.write("lost "))], max_steps=1, **SHORT)
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"before "
    assert "a GzipFile is open" in capfd.readouterr().err


@pytest.mark.parametrize("moment", ["at once", "later"])
def test_a_replicas_forks_end_with_it(tmp_path, moment):
    once = Once(tmp_path)

    def fork_and_die(trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == 1 and once():
            if not (pid := os.fork()):
                (tmp_path / "running").touch()
                signal.pause()
            (tmp_path / "pid").write_text(str(pid))
            if moment == "later":
                wait_until((tmp_path / "running").exists)
            os.kill(os.getpid(), signal.SIGKILL)

    def has_ended():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    fit(tmp_path, callbacks=[LambdaCallback(on_train_batch_start=fork_and_die), AwaitReplacements(3)], **SHORT)
    wait_until(has_ended, timeout=5)


class Fetched(Points):
    def __init__(self, fetch):
        super().__init__()
        self.fetch = fetch
        fetch()

    def __getitem__(self, index):
        self.fetch()
        return super().__getitem__(index)


def test_a_thread_pool_in_use_is_named_at_the_start_and_in_the_stall(tmp_path, capfd):
    strategy = {"stall_timeout": 0.3, "max_respawns": 0}
    with ThreadPoolExecutor(1) as pool, pytest.raises(ReplicaFailed, match=r"a pool of threads.*start_method='script'"):
        fit(tmp_path, train=loader(Fetched(lambda: pool.submit(int).result())), strategy=strategy, **SHORT)
    lines = capfd.readouterr().err.splitlines()
    assert next(line for line in lines if "a pool of threads" in line).startswith("forked replicas lack")
    assert any("stalled" in line and "a pool of threads" in line for line in lines)


def test_an_asynchronous_file_system_is_named_in_the_error(tmp_path):
    files = AsyncFileSystemWrapper(LocalFileSystem(), asynchronous=False, skip_instance_cache=True)
    with pytest.raises(ReplicaFailed, match=r"asynchronous file system \(AsyncFileSystemWrapper\).*'script'"):
        fit(tmp_path, train=loader(Fetched(lambda: files.exists(tmp_path))), **SHORT)


def test_a_thread_is_named_only_while_it_runs(tmp_path, capfd):
    over = threading.Event()
    thread = threading.Thread(target=lambda: over.wait(60), name="prefetcher")
    thread.start()
    fit(tmp_path, max_steps=1, **SHORT)
    assert "the thread 'prefetcher'" in capfd.readouterr().err
    over.set()
    thread.join()
    fit(tmp_path, max_steps=1, **SHORT)
    assert "prefetcher" not in capfd.readouterr().err
