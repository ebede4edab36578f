import os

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

import psutil
import pytest
import torch

torch.set_num_threads(1)  # Another package's pytest plugin may have imported torch already.


@pytest.fixture(autouse=True)
def _isolated():
    """Lightning writes to the environment and to torch's global settings, and no test may leave a process."""
    environment, before = dict(os.environ), {child.pid for child in psutil.Process().children()}
    yield
    os.environ.clear()
    os.environ.update(environment)
    torch.use_deterministic_algorithms(False)
    left = [child for child in psutil.Process().children() if child.pid not in before and not _is_shared(child)]
    for child in left:
        child.kill()
    assert not left


def _is_shared(child):
    """Helpers that multiprocessing and torch start once for the whole interpreter."""
    try:
        command = " ".join(child.cmdline())
    except psutil.Error:
        return False
    return "resource_tracker" in command or "torch_shm_manager" in command
