"""The simulated devices refuse what real ones do, or the tests on them would prove nothing."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from lightning_ft.supervisor.starting.forks import cuda_has_started
from tests.gpu.runs import needs_simulated_gpus
from tests.gpu.simulated.library import gpu


def status_of_a_fork(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize(("never_skip", "status"), [("", 0), ("1", 1)])
def test_without_a_compiler_they_are_skipped_with_the_reason_except_in_ci(never_skip, status):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SIMULATED_GPUS")}
    environment |= {"CXX": "no-such-compiler", "LIGHTNING_FT_TESTS_NEVER_SKIP_GPU": never_skip}
    command = [sys.executable, "-m", "tests.gpu.simulated", "-c", "print('ran')"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (
        status,
        "",
    ) and "SKIPPED the run on simulated GPUs: they need" in done.stderr


@needs_simulated_gpus
def test_they_keep_cudas_rules():
    def use():
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda:0") + torch.ones(2)
        assert cuda_has_started() and status_of_a_fork(lambda: torch.ones(1, device="cuda")) == 1
        kept, before = torch.zeros(1024, device="cuda:1"), gpu(1).syncs
        assert (torch.cuda.memory_allocated(1), kept.sum().item(), gpu(1).syncs) == (4096, 0, before + 1)
        gpu(1).is_broken = True
        with pytest.raises(torch.AcceleratorError, match="ECC"):
            kept.add_(1)

    assert status_of_a_fork(use) == 0 and not cuda_has_started()


@needs_simulated_gpus
def test_an_abort_beside_a_call_ends_the_process():
    def abort():
        inside, options = threading.Event(), torch.distributed.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=60)

        class NeverAnswers:
            def get(self, key):
                inside.set()
                threading.Event().wait()

        group = torch.distributed.ProcessGroupNCCL(NeverAnswers(), 1, 2, options)
        threading.Thread(target=group.eager_connect_single_device, args=[torch.device("cuda", 0)], daemon=True).start()
        inside.wait(60)
        group.abort()

    assert status_of_a_fork(abort) == -signal.SIGABRT
