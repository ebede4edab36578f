"""CUDA devices and NCCL for a build of torch that has neither. `python -m tests.gpu.simulated` starts Python with them.

They compute real numbers with the CPU's kernels, refuse tensors of the wrong device and forks of a process that has
started CUDA, count host syncs and memory, and can be broken. A copy to pinned memory is garbage until it is waited for.
They do not model streams, other asynchrony, the caching allocator, cuDNN or Triton.
"""

import os

COUNT_VARIABLE = "SIMULATED_GPUS"
LIBRARY_VARIABLE = "SIMULATED_GPUS_LIBRARY"
IS_ON = COUNT_VARIABLE in os.environ


def install():
    """Call it before torch is imported, since torch asks only once whether there is CUDA."""
    from tests.gpu.simulated import library

    library.load(os.environ[LIBRARY_VARIABLE], int(os.environ[COUNT_VARIABLE]))

    from tests.gpu.simulated import batch_norm, nccl, runtime

    runtime.install()
    batch_norm.install()
    nccl.install()
