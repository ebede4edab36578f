"""The process groups that torch.distributed sees.

Such a group owns no connection. It is a list of ranks that turns each call into an `Operation` for a router, so it
outlives every view, and a replacement builds it alone. A collective is over when its call returns, `async_op` or not.
"""

import math
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from lightning_ft.errors import ConfigurationError
from lightning_ft.transport import exchanges, folds
from lightning_ft.transport.operations import Operation, Router
from lightning_ft.transport.point_to_point import Message, SendReceive
from lightning_ft.transport.staging import HOST, copy_results, flat_on, flat_on_host

Tensors = Sequence[Tensor]

_MOST_BYTES_FOR_THE_HOST = 4096
"""So little is there and back sooner than the devices have met."""


class Linked(NamedTuple):
    """The ranks among which the router can keep tensors on the GPUs, and this rank's."""

    ranks: Collection[int] = ()
    device: torch.device = HOST


class Dispatcher:
    """What all the groups of one process share."""

    def __init__(self, rank: int, route: Router, on_rank_read: Callable[[], None], linked: Linked) -> None:
        self.rank = rank
        self.linked = linked
        self.on_rank_read = on_rank_read
        self._route = route
        self._pid = os.getpid()
        self._batch = _Batch(self)

    def results(self, operation: Operation) -> list[Tensor]:
        if len(operation.ranks) == 1:
            return operation.alone()
        if os.getpid() != self._pid:
            raise ConfigurationError(
                f"torch.distributed's {operation.name} was called in a process that rank {self.rank} has forked, such "
                "as a DataLoader's worker, which has no connection to the other ranks. Call it in the rank's own "
                "process, for example in setup(), or set num_workers=0."
            )
        return self._route(operation)

    def batch(self) -> "_Batch":
        """The one that sends and receives are posted to."""
        if self._batch.has_begun:
            self._batch = _Batch(self)
        return self._batch


class _Batch:
    """`isend` and `irecv` must not block, so they are collected, and all go when one of them is waited for."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.sends: list[Message] = []
        self.receives: list[Message] = []
        self.has_begun = False
        self._has_failed = False

    def finish(self) -> None:
        if self._has_failed:
            raise RuntimeError("This send or receive was abandoned, with the others that were posted with it.")
        if self.has_begun:
            return
        self.has_begun = self._has_failed = True
        sends, receives, self.sends, self.receives = self.sends, self.receives, [], []
        buffers = [message._replace(tensor=flat_on_host(message.tensor)) for message in receives]
        results = self._dispatcher.results(SendReceive(self._dispatcher.rank, sends, buffers))
        copy_results([message.tensor for message in receives], results)
        self._has_failed = False


class _Work(Work):
    def __init__(self, outputs: Tensors = (), batch: _Batch | None = None, source: int = -1) -> None:
        super().__init__()
        self._outputs, self._batch, self._source = list(outputs), batch, source
        self._stream = torch.cuda.current_stream(outputs[0].device) if outputs and outputs[0].is_cuda else None

    @torch.compiler.disable
    def wait(self, timeout: object = None) -> bool:
        if self._batch is not None:
            self._batch.finish()
        elif self._stream is not None and (waiting := torch.cuda.current_stream(self._stream.device)) != self._stream:
            waiting.wait_stream(self._stream)  # which may still be copying the results
        return True

    def is_completed(self) -> bool:
        return self.wait()

    is_success = is_completed

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(self.result())
        return future

    def _source_rank(self) -> int:
        return self._source


_Base: Any = ProcessGroup  # torch's stubs describe the overloads of its bindings, which no Python method can match
_opaque = torch.compiler.disable  # After a graph break, Dynamo would trace into the methods.


class VirtualGroup(_Base):
    def __init__(self, dispatcher: Dispatcher, ranks: Sequence[int]) -> None:
        self._index = ranks.index(dispatcher.rank)
        super().__init__(self._index, len(ranks))
        self.backend_name = ""
        """What the group passes for."""
        self._dispatcher = dispatcher
        self._ranks = tuple(ranks)
        self._place = (dispatcher.rank, self._ranks)
        self._name = self._description = ""
        self._device = dispatcher.linked.device if all(rank in dispatcher.linked.ranks for rank in ranks) else HOST

    # What torch would ask the group's backend, of which it has none

    def rank(self) -> int:
        self._dispatcher.on_rank_read()
        return self._index

    def getBackendName(self) -> str:
        return self.backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device) -> Work:
        return _Work(batch=self._dispatcher.batch())

    # Reductions

    @_opaque
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        for tensor in (tensors := _listed(tensors)):
            if tensor.is_sparse:
                self.allreduce(dense := tensor.detach().to_dense(), opts)
                with torch.no_grad():
                    tensor.copy_(dense.to_sparse(tensor.sparse_dim()))
            else:
                op, (own,) = _to_reduce(opts, self._flats([tensor], [tensor]))
                self._run(folds.AllReduce(*self._place, own, op), [tensor])
        return _Work(tensors)

    @_opaque
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        root, (op, (own,)) = self._root(opts), _to_reduce(opts, self._flats(tensors, tensors))
        return self._run(folds.Reduce(*self._place, own, op, root), tensors if opts.rootRank == self._index else [])

    @_opaque
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        for output, parts in zip(outputs, inputs, strict=True):
            self._check_parts("reduce_scatter", parts, output, are_equal=False)
            op, flats = _to_reduce(opts, self._flats(parts, parts))
            self._run(folds.ReduceScatter(*self._place, flats, op), [output])
        return _Work(outputs)

    @_opaque
    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        self._check_whole("reduce_scatter", whole, output)
        return self.reduce_scatter([output], [self._flat(whole).tensor_split(len(self._ranks))], opts)

    @_opaque
    def reduce_scatter_single_coalesced(self, outputs: Tensors, wholes: Tensors, opts: Any = None) -> Work:
        for output, whole in zip(outputs, wholes, strict=True):
            self.reduce_scatter_single(output, whole, opts)
        return _Work(outputs)

    # Exchanges

    @_opaque
    def barrier(self, opts: Any = None) -> Work:
        return self._run(exchanges.Barrier(*self._place), [])

    @_opaque
    def monitored_barrier(self, timeout: object = None, wait_all_ranks: bool = False) -> None:
        """The strategy's own timeouts find a rank that does not come."""
        self.barrier()

    @_opaque
    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        (tensor,) = _listed(tensors)
        operation = exchanges.Broadcast(*self._place, self._flat(tensor), self._root(opts))
        return self._run(operation, [tensor])

    @_opaque
    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        (parts,), (own,) = [outputs] if isinstance(inputs, Tensor) else outputs, _listed(inputs)
        self._check_parts("all_gather", parts, own, are_equal=False)
        (flat,) = self._flats([own], parts)
        return self._run(exchanges.AllGather(*self._place, flat, [p.numel() for p in parts]), parts)

    @_opaque
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """`outputs` are by rank, and then by input."""
        for parts, own in zip(zip(*outputs, strict=True), inputs, strict=True):
            self.allgather([parts], [own])
        return _Work([output for parts in outputs for output in parts])

    @_opaque
    def all_gather_single(self, whole: Tensor, own: Tensor, opts: Any = None) -> Work:
        self._check_whole("all_gather", whole, own)
        (flat,), counts = self._flats([own], [whole]), [own.numel()] * len(self._ranks)
        return self._run_into(exchanges.AllGather(*self._place, flat, counts), whole, counts)

    @_opaque
    def all_gather_single_coalesced(self, wholes: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        for whole, own in zip(wholes, inputs, strict=True):
            self.all_gather_single(whole, own)
        return _Work(wholes)

    @_opaque
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        root, (own,), parts = self._root(opts), inputs, outputs[0] if outputs else []
        if opts.rootRank == self._index:
            self._check_parts("gather", parts, own, are_equal=True)
        return self._run(exchanges.Gather(*self._place, self._flat(own), root), parts)

    @_opaque
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        root, (output,), parts = self._root(opts), outputs, inputs[0] if inputs else []
        if opts.rootRank == self._index:
            self._check_parts("scatter", parts, output, are_equal=True)
        buffer, *flats = self._flats([output, *parts], [output])
        return self._run(exchanges.Scatter(*self._place, buffer, root, flats), outputs)

    @_opaque
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        for parts in (outputs, inputs):
            self._check_parts("all_to_all", parts, inputs[min(self._index, len(inputs) - 1)], are_equal=False)
        flats = self._flats(inputs, None)
        return self._run(exchanges.AllToAll(*self._place, flats, [output.numel() for output in outputs]), outputs)

    @_opaque
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_rows: Sequence[int], rows: Sequence[int], opts: Any = None
    ) -> Work:
        parts = self._flats([whole], None)[0].split_with_sizes(self._counts(whole, rows))
        counts = self._counts(output, output_rows)
        return self._run_into(exchanges.AllToAll(*self._place, parts, counts), output, counts)

    # Point to point

    @_opaque
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        (tensor,), batch = tensors, self._dispatcher.batch()
        batch.sends.append(Message(self._peer(peer), tag, flat_on_host(tensor)))
        return _Work(tensors, batch)

    @_opaque
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        (tensor,), batch = tensors, self._dispatcher.batch()
        batch.receives.append(Message(self._peer(peer), tag, tensor))
        return _Work(tensors, batch, source=peer)

    @_opaque
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if len(self._ranks) != 2:
            raise ConfigurationError(
                "torch.distributed's recv was called without a source. Which rank's message comes first differs from "
                "run to run, so FaultTolerantStrategy could not repeat it. Pass src."
            )
        return self.recv(tensors, 1 - self._index, tag)

    allreduce_coalesced = allreduce
    # The names before torch 2.13
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _flat(self, tensor: Tensor) -> Tensor:
        return self._flats([tensor], [tensor])[0]

    def _flats(self, inputs: Tensors, measure: Tensors | None) -> list[Tensor]:
        """All ranks have to choose the same place, so they go by tensors whose size they agree on, if there are any."""
        device = self._device
        if device != HOST:
            size = math.inf if measure is None else sum(each.numel() * each.itemsize for each in measure)
            if size <= _MOST_BYTES_FOR_THE_HOST or not inputs[0].is_cuda:
                device = HOST
        return [flat_on(device, tensor) for tensor in inputs]

    def _run(self, operation: Operation, outputs: Tensors) -> Work:
        copy_results(outputs, self._dispatcher.results(operation))
        return _Work(outputs)

    def _run_into(self, operation: Operation, whole: Tensor, counts: list[int]) -> Work:
        """The results are laid end to end."""
        results = self._dispatcher.results(operation)
        if whole.is_contiguous():
            copy_results(whole.detach().view(-1).split_with_sizes(counts), results)
        else:
            copy_results([whole], [torch.cat(results)])
        return _Work([whole])

    def _root(self, opts: Any) -> int:
        return self._global_rank(getattr(opts, "rootRank", opts))

    def _peer(self, index: int) -> int:
        if index == self._index:
            raise ValueError(f"Rank {self._dispatcher.rank} cannot send to itself, or receive from itself.")
        return self._global_rank(index)

    def _global_rank(self, index: int) -> int:
        if not 0 <= index < len(self._ranks):
            raise ValueError(f"There is no rank {index} in a group of {len(self._ranks)}.")
        return self._ranks[index]

    def _counts(self, whole: Tensor, rows: Sequence[int]) -> list[int]:
        """The elements in each rank's part."""
        size = len(self._ranks)
        rows = rows or [len(whole) // size] * size
        if len(rows) != size or sum(rows) != len(whole) or min(rows) < 0:
            raise ValueError(f"all_to_all cannot split {len(whole)} rows among {size} ranks as {list(rows)}.")
        return [count * whole.shape[1:].numel() for count in rows]

    def _check_parts(self, name: str, parts: Tensors, own: Tensor, *, are_equal: bool) -> None:
        if len(parts) != len(self._ranks):
            raise ValueError(f"{name} needs a tensor for each of {len(self._ranks)} ranks, and got {len(parts)}.")
        for index, part in enumerate(parts):
            if part.dtype != own.dtype or (part.numel() != own.numel() and (are_equal or index == self._index)):
                raise ValueError(f"Tensor {index} in the list for {name} is {_sized(part)}, and not {_sized(own)}.")

    def _check_whole(self, name: str, whole: Tensor, part: Tensor) -> None:
        if whole.dtype != part.dtype or whole.numel() != part.numel() * len(self._ranks):
            raise ValueError(f"{name} needs {len(self._ranks)} times {_sized(part)}, and got {_sized(whole)}.")


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _sized(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _to_reduce(opts: Any, flats: list[Tensor]) -> tuple[str, list[Tensor]]:
    """The name of the reduction, and its inputs. `opts` is a call's options, or only its `ReduceOp`."""
    op: Any = ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    name = getattr(op, "op", op).name
    if name != "PREMUL_SUM":
        return name, flats
    factor = op.__getstate__()[1]
    return "SUM", [flat * float(factor) for flat in flats]
