"""Callbacks that a job under SLURM adds from its command line. Each acts only before the job's first requeue."""

import os
import signal
import subprocess
import threading

from lightning.pytorch import Callback


class _Strike(Callback):
    def __init__(self, replica, step):
        self.replica, self.step = replica, step

    def on_train_batch_start(self, trainer, *args):
        due = (trainer.global_rank, trainer.global_step) == (self.replica, self.step)
        if due and "SLURM_RESTART_COUNT" not in os.environ:
            self.strike()


class KillTask(_Strike):
    def strike(self):
        os.kill(int(os.environ["SLURM_TASK_PID"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


class WarnOfTimeLimit(_Strike):
    """Has SLURM send what `--signal=USR1` does, and holds the step until that has arrived."""

    def strike(self):
        arrived = threading.Event()
        before = signal.signal(signal.SIGUSR1, lambda *_: arrived.set())
        # The signal goes to every process of the step, so scancel may die of it.
        subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]], timeout=60)
        assert arrived.wait(60)
        signal.signal(signal.SIGUSR1, before)
