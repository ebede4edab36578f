"""Programs that use torch.distributed. Each takes its rank and the world's size, and returns what it has got."""

import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

CASES = {}
COUNTS = (0, 1, 5, 3000, 300_001)
"""Nothing, what rides in a header, what is sent whole, and what is folded in shares."""


def case(function):
    CASES[function.__name__] = function
    return function


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums are the same in any order."""
    drawn = torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(seed))
    return (drawn + 1j * (3 - drawn) if dtype.is_complex else drawn).to(dtype)


def after(collective, tensor, *args, **kwargs):
    collective(tensor, *args, **kwargs)
    return tensor


@case
def all_reduce_of_each_op_and_dtype(rank, size):
    real = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    ops = dict.fromkeys([torch.half, torch.bfloat16, torch.float, torch.double], (*real, ReduceOp.AVG))
    ops |= dict.fromkeys([torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64], (*real, *bitwise))
    ops[torch.complex64] = (ReduceOp.SUM, ReduceOp.AVG)
    results = [after(dist.all_reduce, values(rank, 9, dtype=dtype), op) for dtype in ops for op in ops[dtype]]
    return [result.to(torch.uint8) if result.dtype == torch.bool else result for result in results]


@case
def all_reduce_of_each_shape(rank, size):
    tensors = [values(rank), values(rank, 2, 0), values(rank, 4, 3).t()]
    return [after(dist.all_reduce, tensor) for tensor in (*tensors, *(values(rank, count) for count in COUNTS))]


@case
def all_reduce_of_a_sparse_tensor(rank, size):
    return after(dist.all_reduce, values(rank, 4, 3).to_sparse(1)).to_dense()


@case
def autograd_sees_no_write(rank, size):
    parameter = torch.nn.Parameter(values(rank, 3))
    loss = parameter.square().sum()
    dist.all_reduce(parameter)
    loss.backward()
    return parameter._version, parameter.grad


@case
def inference_tensors(rank, size):
    with torch.inference_mode():
        inside, outside = after(dist.all_reduce, values(rank, 3000)), values(rank, 3)
    return inside, after(dist.broadcast, outside, 1)


@case
def broadcast_and_scatter(rank, size):
    results = [after(dist.broadcast, values(rank, 3, dtype=torch.complex64), 0)]
    for count in COUNTS:
        parts = [values(each, count) for each in range(size)] if rank == 1 else None
        results += [after(dist.broadcast, values(rank, count), 2), after(dist.scatter, torch.empty(count), parts, 1)]
    return results


@case
def gathers(rank, size):
    results = []
    for count in COUNTS[1:]:
        own, parts = values(rank, count), [torch.empty(count) for _ in range(size)]
        dist.gather(own, parts if rank == 1 else None, 1)
        results.append(parts if rank == 1 else None)
        results.append(after(dist.all_gather, [torch.empty(count) for _ in range(size)], own))
        results.append(after(dist.all_gather_into_tensor, torch.empty(size * count), own))
    results.append(after(dist.all_gather, [torch.empty(3, 2) for _ in range(size)], values(rank, 2, 3).t()))
    return results, after(dist.all_gather, [torch.tensor(False) for _ in range(size)], torch.tensor(rank == 1))


@case
def reductions_to_some(rank, size):
    results = []
    for count in COUNTS[1:]:
        total = after(dist.reduce, values(rank, count), 2, ReduceOp.MAX)
        results.append(total if rank == 2 else None)
        results.append(after(dist.reduce_scatter_tensor, torch.empty(count), values(rank, size * count)))
        results.append(after(dist.reduce_scatter, torch.empty(count), list(values(rank, size, count))))
    return results


@case
def all_to_all(rank, size):
    results = [after(dist.all_to_all, list(torch.empty(size, 2)), list(values(rank, size, 2)))]
    for width in (1, 150, 3000):
        results.append(after(dist.all_to_all_single, torch.empty(size, width), values(rank, size, width)))
        sent, expected = [rank * (each + 1) for each in range(size)], [each * (rank + 1) for each in range(size)]
        output = torch.empty(sum(expected), width)
        results.append(after(dist.all_to_all_single, output, values(rank, sum(sent), width), expected, sent))
    return results


@case
def asynchronous(rank, size):
    first, second = values(rank, 3), values(rank, 4)
    works = [dist.all_reduce(first, async_op=True), dist.broadcast(second, 1, async_op=True)]
    halved = works[0].get_future().then(lambda future: future.value()[0] / 2).wait()
    works.append(dist.barrier(async_op=True))
    return [work.wait() for work in works], works[0].is_completed(), works[1].result(), first, second, halved


@case
def coalesced(rank, size):
    tensors, own = [values(rank, 3), values(rank, 2, 2)], [values(rank, 2), values(rank, 3)]
    dist.all_reduce_coalesced(tensors, async_op=True).wait()
    parts = after(dist.all_gather_coalesced, [[torch.empty(2), torch.empty(3)] for _ in range(size)], own)
    wholes = [torch.empty(2 * size), torch.empty(3 * size)]
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, own, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    return tensors, parts, wholes


@case
def methods_of_the_group(rank, size):
    group, first, second = dist.group.WORLD, values(rank, 3), values(rank, 3)
    group.allreduce(first, ReduceOp.MAX).wait()
    group.broadcast(second, 1).wait()
    group.barrier().wait()
    return first, second, group.rank(), group.size(), group.name(), group._get_backend_name(), group.group_name


@case
def rings(rank, size):
    results, right, left = [], (rank + 1) % size, (rank - 1) % size
    for count in COUNTS[1:]:
        first, second = torch.empty(count), torch.empty(count)
        work = dist.isend(values(rank, count), right)
        results.append(dist.recv(first, left))
        work.wait()
        batch = [dist.P2POp(dist.irecv, second, right), dist.P2POp(dist.isend, first, left)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        results += [first, second]
    return results


@case
def messages_taken_one_by_one_by_tag(rank, size):
    if rank == 0:
        for work in [dist.isend(values(tag, count), 2, tag=tag) for tag, count in ((1, 3000), (2, 5), (1, 7))]:
            work.wait()
    elif rank == 2:
        return [after(dist.recv, torch.empty(count), 0, tag=tag) for tag, count in ((2, 5), (1, 3000), (1, 7))]


@case
def objects(rank, size):
    own = {"rank": rank, "text": "x" * 900 * rank, "tensor": values(rank, 2)}
    everyones = after(dist.all_gather_object, [None] * size, own)
    dist.gather_object(own, gathered := [None] * size if rank == 1 else None, 1)
    scattered = after(dist.scatter_object_list, [None], everyones[::-1] if rank == 0 else None, 0)
    sent = [own, rank]
    if rank < 2:
        dist.recv_object_list(sent, 0) if rank else dist.send_object_list(sent, 1)
    return everyones, gathered, scattered, sent, after(dist.broadcast_object_list, [own, rank], 2)


@case
def subgroups(rank, size):
    pair, single, whole = dist.new_group([0, 2], backend="gloo"), dist.new_group([1]), dist.new_group()
    if rank == 1:
        time.sleep(0.05)
    own = single if rank == 1 else pair
    results = [after(dist.all_reduce, values(rank, count), group=own) for count in COUNTS]
    results.append(after(dist.broadcast, values(rank, 3), 1 if rank == 1 else 2, group=own))
    results += [dist.get_rank(own), dist.get_rank(pair), dist.get_backend(own), dist.get_process_group_ranks(own)]
    dist.monitored_barrier(whole)
    dist.destroy_process_group(own)
    return results, dist.is_initialized(), dist.get_backend(), dist.get_backend_config()


@case
def meshes(rank, size):
    mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("outer", "inner"))
    sums = [after(dist.all_reduce, values(rank, 3), group=mesh.get_group(name)) for name in ("outer", "inner")]
    return sums, list(mesh.get_coordinate()), functional.all_reduce(values(rank, 3), "sum", mesh["inner"]) + 0


@case
def with_autograd(rank, size):
    programs = [
        lambda x: torch.cat(differentiable.all_gather(x)),
        lambda x: differentiable.all_reduce(x),
        lambda x: differentiable.broadcast(x, 1),
        lambda x: differentiable.reduce_scatter(torch.empty(2), list(x)),
        lambda x: differentiable.all_to_all_single(torch.empty(size, 2), x),
        lambda x: torch.stack(differentiable.all_to_all([torch.empty(2) for _ in range(size)], list(x))),
        lambda x: functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD),
    ]
    results = []
    for program in programs:
        output = program(leaf := values(rank, size, 2).requires_grad_())
        (output * values(rank + 9, *output.shape)).sum().backward()
        results += [output.detach() + 0, leaf.grad + 0]
    return results


@case
def functional_collectives(rank, size):
    own, group = values(rank, size, 2), dist.group.WORLD
    results = [
        functional.all_reduce(own, "max", group),
        functional.broadcast(own, 1, group),
        functional.all_gather_tensor(own, 1, group),
        functional.reduce_scatter_tensor(own, "sum", 0, group),
        functional.all_to_all_single(own, None, None, group),
        *functional.all_reduce_coalesced([own, own[0]], "sum", group),
        after(dist.all_reduce, functional.all_reduce(own, "sum", group)),
    ]
    return [result + 0 for result in results]


@case
def compiled(rank, size):
    def program(x):
        y = functional.all_reduce(x * (dist.get_rank() + 1), "sum", dist.group.WORLD)
        dist.all_reduce(z := y.detach() + dist.get_world_size())
        dist.all_gather_into_tensor(whole := torch.empty(3 * size), z)
        return y.sum() + whole

    def with_breaks(x):
        dist.all_reduce(y := x + 1, async_op=True).wait()
        dist.barrier()
        dist.broadcast(z := y * (rank + 1), 1)
        return z + 1

    output = torch.compile(program, backend="aot_eager", fullgraph=True)(leaf := values(rank, 3).requires_grad_())
    output.sum().backward()
    return output.detach(), leaf.grad + 0, torch.compile(with_breaks, backend="aot_eager")(values(rank, 3))
