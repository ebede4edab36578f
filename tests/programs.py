"""Runs whole programs in processes of their own."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil

from lightning_ft.lifetime import die_with_parent
from tests.ports import reserve_port


def run_python(cwd, *arguments, python=sys.executable):
    """Runs Python as a user would, and checks that it succeeds and leaves no process behind."""
    command = [str(python), *map(str, arguments)]
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
    environment["STANDALONE_PORT"] = str(reserve_port())  # Lightning's ddp takes it, unless MASTER_PORT is set.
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


def run_in_forks(target, calls):
    """One process for each tuple of arguments, side by side. Returns their exit statuses."""
    processes = [multiprocessing.get_context("fork").Process(target=target, args=arguments) for arguments in calls]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]


def run_on_machines(folders, program):
    """Calls `program(node)` in one forked process for each folder, which is its working directory and gets its output.

    Returns the exit statuses and the outputs.
    """
    port = reserve_port()

    def machine(node, folder):
        die_with_parent()
        os.environ.update(NODE_RANK=str(node), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.chdir(folder)
        sys.stdout = sys.stderr = open(f"{node}.out", "w", buffering=1)  # noqa: SIM115
        program(node)

    for folder in folders:
        folder.mkdir(exist_ok=True)
    statuses = run_in_forks(machine, enumerate(folders))
    outputs = [(folder / f"{node}.out").read_text() for node, folder in enumerate(folders)]
    print(*outputs, sep="\n-----\n")
    return statuses, outputs


def _running_in_session(session):
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                pids.append(pid)
    return pids
