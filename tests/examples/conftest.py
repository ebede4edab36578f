import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import psutil
import pytest

from examples.mingpt import train
from examples.mingpt.cli import quote_paths
from examples.mingpt.folders import register_resolvers

TEXT = "".join(f"{n} green bottles, hanging on the wall; naïve café.\n" for n in range(100))


def run_script(cwd: Path, *arguments: str, script: str = train.__file__) -> subprocess.CompletedProcess[str]:
    """Runs a script as a user would, and checks that it succeeds and leaves no process behind."""
    command = [sys.executable, script, *arguments]
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=240)
            deadline = time.monotonic() + 5
            while _running_in_session(process.pid) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            left = _running_in_session(process.pid)
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    assert process.returncode == 0, stdout + stderr
    assert not left
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _running_in_session(session: int) -> list[int]:
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                pids.append(pid)
    return pids


@pytest.fixture
def run_here(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., None]]:
    """Runs the example's `main` in this process and in `tmp_path`, which saves the seconds that imports take."""
    monkeypatch.chdir(tmp_path)
    register_resolvers()

    def run(*arguments: str) -> None:
        monkeypatch.setattr(sys, "argv", [train.__file__, *quote_paths(list(arguments))])
        train.main()

    with mock.patch.dict(os.environ):  # seed_everything writes to it
        yield run
