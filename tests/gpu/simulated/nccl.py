"""`ProcessGroupNCCL` over gloo on loopback, for our groups and for DDP's.

Like NCCL, it meets through one key, waits for a lost peer until it is aborted, and then ends as if all were well.
"""

import functools
import os
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.gpu.simulated.library import gpu

LINK_ERROR = "NCCL error: unhandled system error (ibv_modify_qp failed)"
_LONG = timedelta(hours=1)
_kept = []  # Gloo's destructor waits for a collective that it has not noticed failing.

links = {}
"""By device index, what is wrong with its link in this process. Gloo's own groups are not affected.

"error": every collective raises. "peers": those with peers raise. "silence": those with peers never end.
"large": those of more than 256 bytes raise. "large silence": those never end.
"""


def _call(method):
    """An abort while another thread is inside a call is undefined in NCCL. Here it ends the process."""

    @functools.wraps(method)
    def counted(self, *arguments, **keywords):
        callers = self.callers
        callers.append(threading.get_ident())
        try:
            return method(self, *arguments, **keywords)
        finally:
            callers.remove(threading.get_ident())

    return counted


class _Work:
    """Gloo works on copies, which reach `outputs` when somebody sees that it has finished."""

    def __init__(self, group, inner, outputs, copies):
        self.callers, self._group, self._inner = group.callers, group, inner
        self._outputs, self._copies = outputs, copies

    @_call
    def is_completed(self):
        if self._group.is_aborted or self._copies is None:
            return True
        try:
            if self._inner is None or not (self._inner.is_completed() and self._inner.wait()):
                return False
        except RuntimeError:  # a peer is gone
            return False
        with torch.inference_mode():
            for output, copy in zip(self._outputs, self._copies, strict=True):
                output.data.copy_(copy, non_blocking=True)
        self._copies = None
        return True

    @_call
    def wait(self, timeout=None):
        deadline = time.monotonic() + self._group.timeout.total_seconds()
        while not self.is_completed():
            if time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL error: the collective timed out")
            time.sleep(1e-4)
        return True

    def finished(self):
        """For torch's own callers, who pass options. DDP's C++ would outlive an object of a Python class."""
        self.wait()
        future = torch.futures.Future()
        future.set_result(list(self._outputs))
        return torch._C._distributed_c10d._create_work_from_future(future)


class ProcessGroupNCCL(dist.ProcessGroup):
    class Options:
        def __init__(self):
            self.config = SimpleNamespace()

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.callers, self.is_aborted, self.timeout = [], False, options._timeout
        self._store, self._device, self._gloo = store, None, None

    def getBackendName(self):
        return "nccl"

    def _set_sequence_number_for_group(self):
        pass

    @property
    def _device_types(self):
        return [torch.device("cuda")]

    def _get_backend(self, device):
        return SimpleNamespace(supports_splitting=False)

    @_call
    def eager_connect_single_device(self, device):
        if self.rank() == 0:
            meeting = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=self.timeout)
            self._store.set("0", str(meeting.port).encode())
        else:
            meeting = dist.TCPStore("127.0.0.1", int(self._store.get("0")), timeout=self.timeout)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=False)]
        options._timeout, options._threads = self.timeout, 1
        self._device, self._gloo = device, dist.ProcessGroupGloo(meeting, self.rank(), self.size(), options)
        self._gloo._set_default_timeout(_LONG)
        _kept.append((meeting, self._gloo))

    def abort(self):
        if set(self.callers) - {threading.get_ident()}:
            print("NCCL was aborted while another thread was inside one of its calls.", file=sys.stderr, flush=True)
            os.abort()
        self.is_aborted = True

    def shutdown(self):
        pass

    def allreduce(self, tensors, opts=None):
        (copy,), operation = self._on_host(tensors), getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        if operation == dist.ReduceOp.AVG:
            copy, operation = copy / self.size(), dist.ReduceOp.SUM
        work = self._launch(tensors, [copy], lambda: self._gloo.allreduce(copy, operation))
        return work if opts is None else work.finished()

    def alltoall_base(self, output, whole, output_sizes, sizes):
        copies = self._on_host([output, whole])
        return self._launch([output], copies[:1], lambda: self._gloo.alltoall_base(*copies, output_sizes, sizes))

    def alltoall(self, outputs, inputs):
        sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
        inbox, outbox = (torch.cat(self._on_host(tensors)) for tensors in (outputs, inputs))
        return self._launch(outputs, inbox.split(sizes[0]), lambda: self._gloo.alltoall_base(inbox, outbox, *sizes))

    def broadcast(self, tensors, opts):
        copies = self._on_host(tensors)
        return self._launch(tensors, copies, lambda: self._gloo.broadcast(copies, opts)).finished()

    def allgather(self, outputs, inputs, opts=None):
        copies = self._on_host(outputs[0])
        return self._launch(
            outputs[0], copies, lambda: self._gloo.allgather([copies], self._on_host(inputs))
        ).finished()

    def all_gather_single(self, output, own, opts=None):
        return self.allgather([output.view(self.size(), *own.shape).unbind()], [own])

    def reduce_scatter(self, outputs, inputs, opts):
        (total,) = self._on_host([torch.stack(inputs[0])])
        return self._launch(
            outputs, [total[self.rank()]], lambda: self._gloo.allreduce(total, opts.reduceOp)
        ).finished()

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device="cuda")]).finished()
        torch.cuda.synchronize()
        return work

    def _on_host(self, tensors):
        for tensor in tensors:
            if not (tensor.is_cuda and tensor.is_contiguous()):
                raise ValueError("Tensors must be CUDA, dense and contiguous")
            if self._gloo is None:
                self.eager_connect_single_device(tensor.device)
            if tensor.device != self._device:
                raise ValueError(f"A tensor is on {tensor.device}, and the communicator on {self._device}")
            gpu(self._device).downloaded_bytes -= tensor.nbytes
        return [torch.empty_like(tensor, device="cpu").copy_(tensor.detach(), non_blocking=True) for tensor in tensors]

    @_call
    def _launch(self, outputs, copies, start):
        link, has_peers = links.get(self._device.index), self.size() > 1
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        is_large = sum(output.nbytes for output in outputs) > 256
        if link == "error" or (has_peers and (link == "peers" or (link == "large" and is_large))):
            raise dist.DistBackendError(LINK_ERROR)
        never_starts = gpu(self._device).is_hung or (
            has_peers and (link == "silence" or (link == "large silence" and is_large))
        )
        return _Work(self, None if never_starts else start(), outputs, copies)


def install():
    dist.distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    for module in (dist, dist.distributed_c10d):
        module.ProcessGroupNCCL, module.is_nccl_available = ProcessGroupNCCL, lambda: True
