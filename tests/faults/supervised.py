"""Runs `fit` in a process of its own, so that a test can send signals to the supervisor."""

import multiprocessing
import os
import signal
from contextlib import contextmanager

import psutil
import torch
from lightning.pytorch import Callback

from tests.harness import Once, fit, read_events, wait_until


class Gate(Callback):
    """Holds every replica at the start of `step` until the test opens it."""

    def __init__(self, root, step):
        self.step, self.reached, self.opened = step, Once(root), Once(root)

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            self.reached()
            wait_until(lambda: self.opened.fired)

    def wait(self):
        wait_until(lambda: self.reached.fired)


@contextmanager
def supervised(root, **options):
    def main():
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
        torch.save(fit(root, **options).model.state_dict(), root / "weights.pt")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    return wait_until(lambda: process.exitcode is not None and [process.exitcode])[0]


def assert_weights(root, reference):
    torch.testing.assert_close(torch.load(root / "weights.pt"), reference.model.state_dict(), rtol=0, atol=0)


def replica_pids(root):
    return [event["pid"] for event in read_events(root, "started")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
