"""A warm process by itself, mostly without torch. tests/plugin/test_scripts.py has it replace replicas."""

import fcntl
import os
import pickle
import select
import signal
import socket
import time
from contextlib import contextmanager

import psutil
import pytest
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_ft.supervisor.starting import script
from lightning_ft.supervisor.starting.starter import start_interpreter
from lightning_ft.supervisor.starting.warm import Role, WarmProcess

VARIABLES = {"RANK": "3", "GLOBAL_RANK": "3", "LOCAL_RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "4"}


@contextmanager
def warmed(folder, program):
    """Yields the process and its news, once it has come as far as it may."""
    (folder / "train.py").write_text(f"import os, signal, subprocess, sys\n{program}\nsys.stdout.flush()\nos._exit(0)")
    arguments = {"target": "train.py", "is_module": False, "words": (), "parent": os.getpid(), "seed": 0, "brief": b""}

    def start(line):
        own = arguments | {"line_fd": line, "archive_fd": line}
        return start_interpreter(script.__name__, own, [line], cwd=folder, variables=dict.fromkeys(VARIABLES, "0"))

    process = WarmProcess(start)
    try:
        while (warmth := process.news()) is None:
            time.sleep(0.01)
        yield process, warmth
    finally:
        process.end()


def give_a_role(process):
    with open(os.devnull) as unused:
        return process.give(Role(3, 1, VARIABLES, b"", unused.fileno(), unused.fileno()))


SPAWNS = """import multiprocessing
child = multiprocessing.get_context("spawn").Process(target=os.system, args=("echo $RANK",))
__file__ = None; child.start(); child.join()"""
LOGGING_RANK = """from lightning_utilities.core.rank_zero import rank_zero_only
rank_zero_only(print)("never")
print(rank_zero_only.rank)"""


@pytest.mark.parametrize(
    ("program", "obstacle"),
    [
        ("print(os.getenv('RANK', 0))", "reads its rank in line 3 of train.py"),
        ("print(os.environ.copy()['RANK'])", "reads all of its variables in line 3 of train.py"),
        ("print(os.environb[b'RANK'].decode())", "reads its rank in line 3 of train.py"),
        (LOGGING_RANK, "reads its rank in line 5 of train.py"),
        ("subprocess.run('echo $RANK', shell=True)", "starts a process in line 3 of train.py"),
        (SPAWNS, "starts a process in line 5 of train.py"),
    ],
    ids=["a variable", "all variables", "as bytes", "rank_zero_only", "a command", "multiprocessing"],
)
def test_it_waits_silently_where_the_rank_matters_and_goes_on_with_the_right_one(tmp_path, capfd, program, obstacle):
    with warmed(tmp_path, f"print('before', flush=True)\n{program}") as (process, warmth):
        assert (warmth.obstacle, capfd.readouterr().out) == (obstacle, "")
        assert give_a_role(process).wait() == 0
    assert capfd.readouterr().out == "before\n3\n"


@pytest.mark.parametrize("change", ["open('log', 'w')", "os.remove('log')", "os.replace('own', 'log')"])
def test_it_leaves_the_runs_files_alone_until_it_is_a_replica(tmp_path, change):
    (log := tmp_path / "log").write_text("steps")
    program = f"open('log', 'a'), open('own', 'w'), open('own', 'w')\n{change}"
    with warmed(tmp_path, program) as (process, warmth):
        assert (warmth.obstacle, log.read_text()) == ("changes log in line 3 of train.py", "steps")
        assert give_a_role(process).wait() == 0
    assert not log.exists() or not log.read_text()


def test_torch_loads_without_a_wait_and_saves_over_no_file_of_the_run(tmp_path):
    (weights := tmp_path / "weights").write_bytes(b"trained")
    program = "import torch; torch.save(1, 'own'); torch.save(2, 'own')\ntorch.save(3, 'weights')"
    with warmed(tmp_path, program) as (process, warmth):
        assert (warmth.obstacle, weights.read_bytes()) == ("changes weights in line 3 of train.py", b"trained")
        assert give_a_role(process).wait() == 0
    assert weights.read_bytes() != b"trained"


@pytest.mark.parametrize(
    "lock",
    [
        "import filelock; lock = filelock.FileLock('data.lock'); lock.acquire()",
        "fcntl.flock(data, fcntl.LOCK_EX)",
        "fcntl.lockf(data, fcntl.LOCK_EX)",
        "os.open('baton', os.O_CREAT | os.O_EXCL)",
        "open('data.lock', 'w')",
        "os.mkdir('lock')",
        "os.link('data', 'data.lock')",
        "os.symlink('data', 'LOCK')",
        "import sqlite3; base = sqlite3.connect('base'); base.execute('begin exclusive')",
    ],
)
def test_it_waits_before_it_takes_a_lock(tmp_path, lock):
    (tmp_path / "data").touch()
    harmless = "import fcntl, tempfile; tempfile.mkstemp(dir='.'); os.mkdir('blocks'); data = open('data', 'a')"
    with warmed(tmp_path, f"{harmless}\n{lock}\nos.getenv('RANK')") as (process, warmth):
        assert warmth.obstacle.endswith("in line 3 of train.py")
        assert {path.name for path in tmp_path.glob("[!t]*")} == {"data", "blocks"}
        with open(tmp_path / "data", "a") as data:
            fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert give_a_role(process).wait() == 0


def test_it_connects_only_once_it_is_a_replica(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket; socket.create_connection({server.getsockname()})"
        with warmed(tmp_path, program) as (process, warmth):
            assert warmth.obstacle == "opens a connection in line 2 of train.py"
            assert not select.select([server], [], [], 0)[0]
            assert give_a_role(process).wait() == 0


PICKLES = """import cloudpickle
from lightning_utilities.core.rank_zero import rank_zero_only
show = rank_zero_only(lambda: 1)
os.getenv("RANK")
with open("pickled", "wb") as file:
    cloudpickle.dump((show, rank_zero_only), file)"""


def test_as_a_replica_it_pickles_rank_zero_only_as_any_other_would(tmp_path):
    with warmed(tmp_path, PICKLES) as (process, _):
        assert give_a_role(process).wait() == 0
    show, decorator = pickle.loads((tmp_path / "pickled").read_bytes())
    assert decorator is show.__globals__["rank_zero_only"] is rank_zero_only


def test_the_programs_handlers_run_only_once_it_is_a_replica(tmp_path, capfd):
    program = "signal.signal(signal.SIGUSR1, lambda *_: print('saves'))\nos.getenv('RANK')\n"
    with warmed(tmp_path, program + "signal.raise_signal(signal.SIGUSR1)") as (process, warmth):
        os.kill(warmth.pid, signal.SIGUSR1)
        assert give_a_role(process).wait() == 0
    assert capfd.readouterr().out == "saves\n"


@pytest.mark.parametrize(
    ("program", "cause"), [("raise KeyError('data')", "KeyError('data')"), ("os.kill(os.getpid(), 9)", "status -9")]
)
def test_one_that_has_ended_says_why_and_takes_no_role(tmp_path, capfd, program, cause):
    with warmed(tmp_path, program) as (process, warmth):
        assert warmth[1:] == (cause, True) and process.news() is None
        assert give_a_role(process) is None and not psutil.pid_exists(warmth.pid)
    assert capfd.readouterr() == ("", "")
