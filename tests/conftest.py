import abc
import gc
import os
import sys
from pathlib import Path
from unittest import mock

# Before torch is imported: replicas share few cores, and bit-equality needs one thread count throughout.
os.environ["OMP_NUM_THREADS"] = "1"
# Each TCPStore client looks its server up in DNS, even on loopback. This has glibc send no query.
os.environ["RES_OPTIONS"] = "attempts:0"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# No library may look for a newer release of itself, or report its use.
os.environ.update(
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    LITDATA_DISABLE_VERSION_CHECK="1",
)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)

import psutil
import pytest
import torch

from tests.huge_pages import move_to_huge_pages

torch.set_num_threads(1)  # Another package's pytest plugin may have imported torch already.
if torch.cuda.device_count():
    # After that call, each GPU's autograd thread would renew a fork's thread pool, and they race. Replicas see to
    # this themselves, but DDP's forks do not.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

_WARMED_UNDER = pytest.StashKey()
_FIRST_TO_START = (
    # These are long in one process, which gets little of the cores beside tests with many.
    "tests/simulation/",
    "tests/releases/",
    "tests/data/test_streams.py",
    "tests/test_installed.py",
    "tests/examples/test_train.py",
    "tests/snapshots/test_s3.py",
    "tests/faults/",
    "tests/transport/test_fast_rendezvous.py",
    "tests/benchmarks/",
    "tests/cli/test_rehearse.py",
    "tests/plugin/",
    "tests/rehearsal/",
    "tests/transport/",
)
"""The files that take long, so that the workers end together on short ones."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the most tests first.
    config.pluginmanager.import_plugin("tests.shared_fixtures")  # A hook in this file would miss session fixtures.


def pytest_collection_modifyitems(items):
    def turn(item):
        return [*map(item.nodeid.startswith, _FIRST_TO_START), True].index(True)

    items.sort(key=turn)
    if os.environ.get("LIGHTNING_FT_START_METHOD") == "script":
        for item in (item for item in items if "monkeypatch" in item.fixturenames):
            item.add_marker(pytest.mark.skip("only forks inherit its patches"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports over a million objects that stay, and each full collection would walk them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _warm(pytestconfig, tmp_path_factory):
    """Fills the caches of Python and torch with a fit in this process, or else each forked replica fills its own.

    An import that registers a class with an ABC empties those of `isinstance`, and changes the token.
    """
    harness = sys.modules.get("tests.harness")
    is_cold = pytestconfig.stash.get(_WARMED_UNDER, None) != abc.get_cache_token()
    # With a GPU, a backward pass starts threads without which no fork can make one.
    if harness and is_cold and not torch.cuda.device_count():
        harness.fit(tmp_path_factory.mktemp("warm-up"), strategy="auto", devices=1, max_epochs=1)
        pytestconfig.stash[_WARMED_UNDER] = abc.get_cache_token()


@pytest.fixture(autouse=True)
def _ready_to_fork():
    gc.collect()  # An earlier test's garbage may own threads that a fork lacks, and abort it when it is collected.
    gc.freeze()  # Or the next collection would walk all that has been imported since.
    move_to_huge_pages()


@pytest.fixture(autouse=True)
def _isolated():
    """Lightning writes to the environment and to torch's global settings, and no test may leave a process."""
    before = {child.pid for child in psutil.Process().children()}
    with mock.patch.dict(os.environ):
        yield
    torch.use_deterministic_algorithms(False)
    _forget_compiled_code()
    left = [child for child in psutil.Process().children() if child.pid not in before and not _is_shared(child)]
    for child in left:
        child.kill()
    assert not left


def _forget_compiled_code():
    """Forked replicas would inherit it, and would then not spread the batches of a model with BatchNorm."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo and dynamo.utils.counters["stats"]["unique_graphs"]:
        dynamo.reset()
        dynamo.utils.counters.clear()


def _is_shared(child):
    """Helpers that multiprocessing and torch start once for the whole interpreter."""
    try:
        command = " ".join(child.cmdline())
    except psutil.Error:
        return False
    return "resource_tracker" in command or "torch_shm_manager" in command
