"""Runs whole programs in interpreters of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil


def run_python(cwd, *arguments, python=sys.executable):
    """Runs Python as a user would, and checks that it succeeds and leaves no process behind."""
    command = [str(python), *map(str, arguments)]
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


def _running_in_session(session):
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                pids.append(pid)
    return pids
