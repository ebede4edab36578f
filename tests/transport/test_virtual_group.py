"""torch.distributed in processes with our default group, against the same programs on stock gloo."""

import io
import os
import pickle
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader

from lightning_ft.codec import Codec
from lightning_ft.errors import ConfigurationError, FaultToleranceError
from lightning_ft.plugin.collectives.default_group import install_default_group
from lightning_ft.transport.group import Group
from tests.transport.collective_cases import CASES, after, values
from tests.transport.processes import PATIENCE_S, Child, tell

SIZE = 3
KEY = b"k" * 32


def join_stock(rank, path):
    store = dist.FileStore(path, SIZE)
    dist.init_process_group("gloo", rank=rank, world_size=SIZE, store=store, timeout=timedelta(seconds=PATIENCE_S))


def join_ours(rank, path):
    group = Group(lambda: dist.FileStore(path, SIZE), "g", rank, SIZE, timeout=PATIENCE_S, fast=True, full_mesh=True)

    def route(operation):
        return group.run(lambda channel: operation.perform(channel, range(SIZE)))

    install_default_group(rank, SIZE, "gloo", Codec(KEY), route, lambda: None)
    distributed_c10d.ProcessGroupGloo = None  # so that building one fails


def serve(pipe, join, rank, path):
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join(rank, path)
    while True:
        try:
            torch.save(CASES[pipe.recv()](rank, SIZE), saved := io.BytesIO())
            tell(pipe, saved.getvalue())
        except Exception:
            tell(pipe, traceback.format_exc())


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    joins = (join_ours, join_stock)
    worlds = [[Child(serve, join, rank, str(folder / join.__name__)) for rank in range(SIZE)] for join in joins]
    yield worlds
    for world in worlds:
        for child in world:
            child.end()


def results_of(world, name):
    for child in world:
        child.send(name)
    answers = [child.receive() for child in world]
    assert not (failures := [answer for answer in answers if isinstance(answer, str)]), failures[0]
    return [torch.load(io.BytesIO(answer)) for answer in answers]


@pytest.mark.parametrize("name", CASES)
def test_as_under_stock_gloo(worlds, name):
    if name in ("all_to_all", "compiled") and torch.__version__ < "2.13":
        pytest.skip("this release of torch cannot do it under stock gloo")
    (ours, our_form), (stock, stock_form) = (tree_flatten(results_of(world, name)) for world in worlds)
    assert our_form == stock_form
    for number, (own, expected) in enumerate(zip(ours, stock, strict=True)):
        if isinstance(expected, torch.Tensor):
            assert own.dtype == expected.dtype and torch.equal(own, expected), (number, own, expected)
        else:
            assert own == expected, number


@pytest.fixture
def alone(fork):
    """Runs a check as rank 1 of 3, in a process that has no peers."""

    def run(check, route=lambda operation: operation.alone(), on_rank_read=lambda: None, backend="gloo", key=KEY):
        def main(pipe):
            warnings.simplefilter("ignore")
            os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
            install_default_group(1, SIZE, backend, Codec(key), route, on_rank_read)
            check()

        fork(main).receive()

    return run


def test_groups_pass_for_nccl_and_are_built_without_a_word_to_anybody(alone):
    def check():
        groups = [dist.new_group([0, 1], backend=backend) for backend in (None, "gloo", "nccl", "cpu:gloo,cuda:nccl")]
        assert [dist.get_backend(group) for group in groups] == ["nccl", "gloo", "nccl", "cpu:gloo,cuda:nccl"]
        assert after(dist.all_reduce, torch.ones(2), group=dist.new_group([1])).tolist() == [1, 1]

    alone(check, route=None, backend="nccl")


def test_the_router_is_told_what_each_call_is(alone):
    seen = []

    def route(operation):
        seen.append((operation.name, operation.ranks, operation.is_p2p, operation.is_alike, operation.source))
        return operation.alone()

    def check():
        pair, tensor = dist.new_group([1, 2]), torch.ones(2)
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 2, group=pair)
        dist.scatter(tensor, src=0)
        dist.reduce(tensor, 0)
        assert dist.recv(tensor, group=pair) == 2
        assert tensor.tolist() == [3, 3]
        assert seen == [
            ("all_reduce", (0, 1, 2), False, True, None),
            ("broadcast", (1, 2), False, True, 2),
            ("scatter", (0, 1, 2), False, False, 0),
            ("reduce", (0, 1, 2), False, False, None),
            ("send/recv", (1, 2), True, False, None),
        ]

    alone(check, route)


def test_reads_of_the_rank_are_reported(alone):
    reads = []

    def check():
        dist.all_reduce(torch.ones(dist.get_world_size()))
        assert not reads
        assert dist.get_rank() == dist.group.WORLD.rank() == 1
        assert len(reads) == 2
        assert torch.compile(lambda x: x + dist.get_rank(), backend="eager", fullgraph=True)(torch.ones(())) == 2
        assert len(reads) > 2

    alone(check, on_rank_read=lambda: reads.append(None))


def test_what_the_router_raises_gets_through_and_leaves_the_tensors_alone(alone):
    class Lost(BaseException):
        pass

    def route(operation):
        raise Lost

    def check():
        tensor, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
        leaf.register_hook(lambda gradient: dist.all_reduce(gradient))
        for call in (
            lambda: dist.all_reduce(tensor),
            lambda: functional.all_reduce(tensor, "sum", dist.group.WORLD),
            lambda: dist.recv(tensor, 0),
            leaf.sum().backward,
        ):
            with pytest.raises(Lost):
                call()
        assert tensor.tolist() == [1, 1]

    alone(check, route)


def test_any_layout_is_read_and_written(alone):
    def check():
        table = values(0, 4, 3)
        expected = table * torch.tensor([1, 3, 1])
        dist.all_reduce(table[:, 1])
        assert torch.equal(table, expected)
        assert torch.equal(after(dist.all_gather_into_tensor, torch.empty(4, 3).t(), table[:, 0]), table.t()[[0] * 3])
        as_in_sync_batch_norm = after(dist.all_gather_into_tensor, torch.empty(1, 6), torch.ones(2))
        assert as_in_sync_batch_norm.tolist() == [[1] * 6]
        assert after(dist.all_reduce, torch.ones(1), dist._make_nccl_premul_sum(0.5)).item() == 1.5

    alone(check)


def test_wrong_arguments_are_refused_before_anything_is_sent(alone):
    def check():
        one = torch.ones(2)
        for error, words, call in (
            (RuntimeError, "Cannot use ReduceOp.BOR", lambda: dist.all_reduce(one, dist.ReduceOp.BOR)),
            (ValueError, "for each of 3 ranks", lambda: dist.all_gather([one], one)),
            (ValueError, "Tensor 2 in the list", lambda: dist.gather(one, [one, one, one[:1]], 1)),
            (ValueError, "needs 3 times", lambda: dist.all_gather_into_tensor(torch.empty(5), one)),
            (ValueError, "cannot split 2 rows", lambda: dist.all_to_all_single(one, one)),
            (ValueError, "no rank 3", lambda: dist.broadcast(one, 3)),
            (ValueError, "to itself", lambda: dist.isend(one, 1)),
            (ConfigurationError, "without a source", lambda: dist.recv(one)),
        ):
            with pytest.raises(error, match=words):
                call()

    alone(check, route=None)


def test_a_loaders_worker_knows_its_rank_and_is_refused_a_collective(alone):
    def check():
        assert list(DataLoader([0], num_workers=1, collate_fn=lambda _: dist.get_rank())) == [1]
        with pytest.raises(ConfigurationError, match="barrier was called in a process that rank 1 has forked"):
            list(DataLoader([0], num_workers=1, collate_fn=lambda _: dist.barrier()))

    alone(check)


@pytest.mark.parametrize("key", [KEY, None], ids=["signed", "plain"])
def test_an_object_survives_the_loss_of_a_rank_between_its_size_and_its_data(alone, key):
    def route(operation):
        results = operation.alone()
        return [results[0] - 9, results[1], results[2] + 9] if results[0].dtype == torch.int64 else results

    def check():
        assert after(dist.all_gather_object, [None] * SIZE, {"a": (1, 2)}) == [{"a": (1, 2)}] * SIZE

    alone(check, route, key=key)


def test_a_pickle_that_the_run_has_not_signed_is_not_opened(alone):
    def check():
        unsigned = pickle.dumps("text")
        for data in (unsigned, b"FTO1" + len(unsigned).to_bytes(8, "little") + unsigned):
            with pytest.raises(FaultToleranceError, match=r"received no object|not signed"):
                distributed_c10d._tensor_to_object(torch.tensor(list(data), dtype=torch.uint8), len(data), None)

    alone(check)
