"""Loaders that only their own replica can read. Here they go on without a lost one, under the elastic policy."""

import os
import re
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from lightning_ft.errors import ConfigurationError
from tests.harness import KillIn, Points, assert_bit_equal
from tests.plugin.oracles import (
    Outage,
    Plain,
    Recorded,
    assert_both_replaced,
    assert_like_one_process,
    built_in_a_hook,
    like_ddp,
    loader,
    run,
)

DATA = Points(96)


class Half(IterableDataset):
    """Rank r streams the samples from 48 r on."""

    def __init__(self, lengths=(48, 48)):
        self.lengths = lengths

    def rank(self):
        return dist.get_rank()

    def __iter__(self):
        rank, worker = self.rank(), get_worker_info()
        batches = torch.arange(48 * rank, 48 * rank + self.lengths[rank]).split(6)
        own = batches[worker.id :: worker.num_workers] if worker else batches
        return (DATA[index] for batch in own for index in batch.tolist())


class SizedHalf(Half):
    def __len__(self):
        return self.lengths[self.rank()]


class OwnBatches:
    """A batch sampler that splits the data itself."""

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(torch.arange(96).view(2, 8, 6)[int(os.environ["LOCAL_RANK"])].tolist())


class FixedWhenBuilt(DistributedSampler):
    def __init__(self):
        super().__init__(DATA)
        self.indices = list(range(48 * self.rank, 48 * self.rank + 48))

    def __iter__(self):
        return iter(self.indices)


def program(make_loader, **options):
    defaults = {"make_model": Recorded, "use_distributed_sampler": False, "max_epochs": 2}
    defaults["strategy"] = {"batch_policy": "elastic"}
    return built_in_a_hook(lambda trainer: make_loader(), **defaults | options)


def step(number, *ranks):
    return [48 * rank + 12 * number + index for rank in ranks for index in range(12)]


def outages(root):
    return Outage(root, 1, [1, 2]), Outage(root, 0, [5, 6])


THROUGH_OUTAGES = [step(n, *ranks) for gone in (1, 0) for n, ranks in enumerate([(0, 1), *[(1 - gone,)] * 2, (0, 1)])]

STREAMS = {
    "an IterableDataset": lambda: loader(Half()),
    "one with a length": lambda: loader(SizedHalf()),
    "one with workers": lambda: loader(Half(), num_workers=2),
    "a batch sampler that splits the data": lambda: DataLoader(DATA, batch_sampler=OwnBatches()),
    "a sampler that is fixed when built": lambda: loader(DATA, sampler=FixedWhenBuilt()),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_goes_on_where_the_others_are(tmp_path, capfd, kind):
    like_ddp(tmp_path, program(STREAMS[kind]))
    faulty = run(tmp_path / "faulty", program(STREAMS[kind]), *outages(tmp_path))
    assert_both_replaced(faulty)
    assert faulty.model.updates == THROUGH_OUTAGES
    dropped = [(event["epoch"], *event["windows"]) for event in faulty.events("dropped")]
    assert dropped == [(0, [1, [2, 3]]), (0, [1, [4, 5]]), (1, [0, [2, 3]]), (1, [0, [4, 5]])]
    assert re.findall(r"replica (.) reads and discards (\d+)", capfd.readouterr().err) == [("1", "6"), ("0", "6")]
    assert_like_one_process(faulty, DATA)


@pytest.mark.parametrize("dataset", [Half, SizedHalf])
def test_unequal_streams_end_with_the_shortest(tmp_path, dataset):
    unequal = program(lambda: loader(dataset((48, 36))), max_epochs=3)
    healthy = run(tmp_path / "healthy", unequal)
    assert healthy.model.updates == [step(number, 0, 1) for number in range(3)] * 3
    assert [event["shards"] for event in healthy.events("dropped")] == [[0]] * 3
    assert_like_one_process(healthy, DATA)
    faulty = run(tmp_path / "faulty", unequal, Outage(tmp_path, 1, [0, 1]), Outage(tmp_path, 0, [3, 4]))
    assert_both_replaced(faulty)
    ranks = [(0,), (0,), (0, 1), (1,), (1,), (0, 1), (0, 1), (0, 1), (0, 1)]
    assert faulty.model.updates == [step(number % 3, *present) for number, present in enumerate(ranks)]


def test_a_replacement_that_joins_after_the_end_of_its_stream(tmp_path):
    faulty = run(tmp_path, program(lambda: loader(Half((48, 24)))), Outage(tmp_path, 1, [1, 2]))
    last = [*range(36, 42), *range(66, 72)]
    assert faulty.model.updates == [step(0, 0, 1), step(1, 0), step(2, 0), last, step(0, 0, 1), step(1, 0, 1)]


def test_a_stream_without_end(tmp_path):
    class Cycles(Half):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    endless = program(lambda: loader(Cycles()), max_epochs=-1, max_steps=8)
    assert run(tmp_path, endless, *outages(tmp_path)).model.updates == THROUGH_OUTAGES


def test_a_stream_combined_with_a_map_style_loader(tmp_path):
    class Both(Plain):
        def training_step(self, batch, batch_idx):
            return sum(Plain.training_step(self, part, batch_idx) for part in batch)

    def combined(mode):
        both = {"make_model": Both, "use_distributed_sampler": True}
        return program(lambda: CombinedLoader([loader(), loader(Half())], mode), **both)

    like_ddp(tmp_path, combined("min_size"))
    assert_both_replaced(run(tmp_path / "faulty", combined("min_size"), *outages(tmp_path)))
    with pytest.raises(ConfigurationError, match="mode='min_size'"):
        run(tmp_path, combined("max_size_cycle"))


class Resumable(Half):
    def __init__(self, log):
        self.log, self.position = log, 0

    def __iter__(self):
        while self.position < 48:
            index, self.position = 48 * self.rank() + self.position, self.position + 1
            with self.log.open("a") as file:
                print(index, file=file)
            yield DATA[index]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("kept", "workers"), [(0, 0), (3, 0), (1, 1)], ids=["in an epoch", "at its end", "workers"])
def test_a_stateful_loader_resumes_without_reading_again(tmp_path, kept, workers):
    def stateful(log):
        return program(lambda: StatefulDataLoader(Resumable(tmp_path / log), batch_size=6, num_workers=workers))

    whole = run(tmp_path, stateful("first"), Snapshot(tmp_path / "snapshots", every_n_steps=1, keep=10))
    assert whole.model.updates == [step(number, 0, 1) for number in range(4)] * 2
    for later in sorted(tmp_path.glob("snapshots/*.ckpt"))[kept + 1 :]:
        later.unlink()
    assert_bit_equal(run(tmp_path, stateful("second"), ckpt_path=latest_snapshot(tmp_path / "snapshots")), whole)
    reads = Counter(map(int, (tmp_path / "second").read_text().split()))
    assert reads == Counter(sample for update in whole.model.updates[kept + 1 :] for sample in update)


def test_a_stateful_loader_through_kills(tmp_path, capfd):
    stateful = program(lambda: StatefulDataLoader(Resumable(tmp_path / "reads"), batch_size=6))
    faulty = run(tmp_path, stateful, Snapshot(tmp_path / "snapshots", every_n_steps=1), *outages(tmp_path))
    assert faulty.model.updates == THROUGH_OUTAGES
    reads = Counter(map(int, (tmp_path / "reads").read_text().split()))
    assert [reads[sample] for sample in step(0, 0, 1)] == [2] * 24, "replacements start at the last snapshot's place"
    assert re.findall(r"reads and discards (\d+)", capfd.readouterr().err) == ["4", "4"]


class AlwaysRankZero(Half):
    def rank(self):
        return 0


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (AlwaysRankZero(), {}, "all would train on the same data"),
        (Half((48, 0)), {}, r"streams of replicas \[1\] are empty"),
        (Half(), {"strategy": {"batch_policy": "fixed"}}, "Use batch_policy='elastic'"),
    ],
    ids=["the same on all", "an empty one", "the fixed policy"],
)
def test_a_stream_that_cannot_work_is_refused(tmp_path, dataset, options, message):
    with pytest.raises(ConfigurationError, match=message):
        run(tmp_path, program(lambda: loader(dataset), **options))


@pytest.mark.parametrize("kind", ["one with workers", "a sampler that is fixed when built"])
def test_by_default_no_batch_of_a_stream_is_dropped(tmp_path, kind):
    waiting = program(STREAMS[kind], strategy={})
    faulty = run(tmp_path, waiting, FaultInjector([Fault(0, 4)]), KillIn(tmp_path, 1, 1, "on_train_batch_end"))
    assert_both_replaced(faulty)
    assert faulty.model.updates == [step(number, 0, 1) for number in range(4)] * 2
    assert faulty.events("verdict")[0]["exact"]


def test_a_dropped_batch_ends_the_claim_at_once(tmp_path, capfd):
    gives_up = program(STREAMS["an IterableDataset"], strategy={"max_respawns": 0, "replacement_timeout": 0.01})
    faulty = run(tmp_path, gives_up, FaultInjector([Fault(1, 6)]))
    assert faulty.model.updates[5:] == [step(1, 0, 1), step(2, 0), step(3, 0)]
    assert "step 6: bit-exact: no, because a batch of the lost replica 1 was dropped" in capfd.readouterr().err
    assert [(event["exact"], event["since"]) for event in faulty.events("verdict")] == [(False, 6)]
