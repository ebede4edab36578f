"""The pre-barrier, the initial sync, and founders whose devices are bad."""

import threading
import time

import pytest
import torch
from lightning.pytorch import Callback

from lightning_ft import FaultTolerantStrategy, InitMismatch, PreBarrierTimeout, QuorumTimeout, ReplicaFailed
from lightning_ft.errors import UnrelatedFailure
from lightning_ft.plugin.replica import Replica
from lightning_ft.transport.channel import Channel
from tests.harness import KillIn, Net, Once, assert_bit_equal, fit, read_events


class RankDependent(Net):
    """Forked replicas inherit equal weights, so they are made to differ in `setup`."""

    def setup(self, stage):
        if self.global_rank in (1, 3):
            with torch.no_grad():
                self.layers[4].weight += self.global_rank
                self.layers[4].bias += self.global_rank


@pytest.fixture
def received_bytes(tmp_path, monkeypatch):
    """What really arrives at each rank before the first step."""
    transfer, log = Channel.transfer, tmp_path / "received"
    log.touch()

    def counted(channel, sends=(), receives=()):
        weights = sum(tensor.nbytes for _, tensor in receives if tensor.dtype != torch.uint8)
        if not read_events(tmp_path, "init_sync") and not started.fired:
            with open(log, "a") as file:
                file.write(f"{channel.rank} {weights}\n")
        transfer(channel, sends, receives)

    started = Once(tmp_path)
    monkeypatch.setattr(Net, "on_train_start", lambda self: started())
    monkeypatch.setattr(Channel, "transfer", counted)
    lines = lambda: [tuple(map(int, line.split())) for line in log.read_text().splitlines()]  # noqa: E731
    return lambda: [sum(size for rank, size in lines() if rank == wanted) for wanted in range(4)]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("reference"), devices=4, max_epochs=1)


@pytest.mark.parametrize("mode", [False, "auto"])
def test_with_equal_seeds_no_weights_travel(tmp_path, mode, received_bytes):
    run = fit(tmp_path, devices=4, max_epochs=1, strategy={"init_sync": mode})
    assert [(event["bytes"], event["to"]) for event in run.events("init_sync")] == [(0, [])]
    assert received_bytes() == [0, 0, 0, 0]


def test_auto_sends_only_what_differs_to_those_where_it_does(tmp_path, reference, received_bytes):
    run = fit(tmp_path, RankDependent, devices=4, max_epochs=1)
    last_layer = 4 * (2 * 16 + 2)
    assert [(event["bytes"], event["to"]) for event in run.events("init_sync")] == [(2 * last_layer, [1, 3])]
    assert received_bytes() == [0, last_layer, 0, last_layer]
    assert_bit_equal(run, reference)


def test_true_sends_everything_to_all(tmp_path, reference, received_bytes):
    run = fit(tmp_path, RankDependent, devices=4, max_epochs=1, strategy={"init_sync": True})
    size = sum(tensor.nbytes for tensor in run.model.state_dict().values())
    assert [(event["bytes"], event["to"]) for event in run.events("init_sync")] == [(3 * size, [1, 2, 3])]
    assert received_bytes() == [0, size, size, size]
    assert_bit_equal(run, reference)


def test_false_with_unequal_weights_names_the_ranks_and_the_first_tensor(tmp_path):
    trained = Once(tmp_path)

    class Trains(Callback):
        def on_train_batch_start(self, *args):
            trained()

    with pytest.raises(InitMismatch, match=r"ranks \[1, 3\] differ from those of rank 0, first in 'layers.4.weight'"):
        fit(tmp_path, RankDependent, devices=4, strategy={"init_sync": False}, callbacks=[Trains()])
    assert not trained.fired


def test_unequal_shapes_cannot_be_synced(tmp_path):
    class Wider(Net):
        def setup(self, stage):
            self.extra = torch.nn.Linear(2, 2 + self.global_rank // 2)

    with pytest.raises(InitMismatch, match=r"Rank 2 has another model than rank 0: 'extra.weight'"):
        fit(tmp_path, Wider, strategy={"init_sync": True})


@pytest.mark.parametrize("where", ["before the roll call", "in setup"])
def test_the_pre_barrier_names_a_sleeping_rank_in_time(tmp_path, monkeypatch, where):
    def sleep_on_rank_2(rank):
        if rank == 2:
            threading.Event().wait()

    if where == "in setup":
        monkeypatch.setattr(Net, "setup", lambda self, stage: sleep_on_rank_2(self.global_rank))
    else:
        run = Replica.run
        monkeypatch.setattr(Replica, "run", lambda self, *a: (sleep_on_rank_2(self.member.slot), run(self, *a)))
    with pytest.raises(PreBarrierTimeout, match=r"1 of 4 ranks did not arrive within 2 s: 2\. Present: 0, 1, 3"):
        fit(tmp_path, devices=4, strategy={"pre_barrier_timeout": 2})
    assert 2 <= time.time() - read_events(tmp_path, "started")[0]["time"] < 2 + 2


def test_without_the_pre_barrier_the_quorum_timeout_bounds_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(Net, "setup", lambda self, stage: self.global_rank == 1 and threading.Event().wait())
    with pytest.raises(QuorumTimeout, match=r"(?s)within 1 s: 1\..* raise quorum_timeout"):
        fit(tmp_path, strategy={"pre_barrier": False, "pre_barrier_timeout": 0.01, "quorum_timeout": 1})


def test_a_founder_that_is_killed_before_the_roll_call_is_replaced(tmp_path, reference, monkeypatch):
    once, run = Once(tmp_path), Replica.run
    monkeypatch.setattr(Replica, "run", lambda self, *a: (self.member.slot == 0 and once.kill(), run(self, *a)))
    result = fit(tmp_path, devices=4, max_epochs=1, strategy=FaultTolerantStrategy(fast_rendezvous=False))
    assert [view["members"] for view in result.events("view")] == [[0, 1, 2, 3]]
    assert len(result.events("lost")) == 1
    assert_bit_equal(result, reference)


def test_a_founder_that_is_killed_in_set_up_has_arrived_all_the_same(tmp_path, reference):
    kill = KillIn(tmp_path, 1, hook="on_fit_start")
    run = fit(tmp_path, devices=4, max_epochs=1, strategy={"max_respawns": 0}, callbacks=[kill])
    assert [event["replica"] for event in run.events("lost")] == [1]
    assert_bit_equal(run, reference)


DEVICE_ERRORS = {
    "before the roll call": UnrelatedFailure("its device has failed the check"),
    "in setup": RuntimeError("CUDA error: an illegal memory access was encountered"),
}


def spoil_device(monkeypatch, where, is_bad):
    def touch(slot):
        if is_bad(slot):
            raise DEVICE_ERRORS[where]

    if where == "in setup":
        monkeypatch.setattr(Net, "setup", lambda self, stage: touch(self.global_rank))
    else:
        run = Replica.run
        monkeypatch.setattr(Replica, "run", lambda self, *a: (touch(self.member.slot), run(self, *a)))


def test_a_founder_whose_device_fails_once_is_replaced_before_the_first_step(tmp_path, reference, monkeypatch):
    once = Once(tmp_path)
    spoil_device(monkeypatch, "in setup", lambda slot: slot == 0 and once())
    run = fit(tmp_path, devices=4, max_epochs=1)
    assert [event["replica"] for event in run.events("lost")] == [0]
    assert [event["step"] for event in run.events("healed")] == [0]
    assert_bit_equal(run, reference)


@pytest.mark.parametrize("where", DEVICE_ERRORS)
def test_a_run_starts_without_a_bad_device_if_initial_replicas_allows(tmp_path, reference, monkeypatch, where):
    spoil_device(monkeypatch, where, lambda slot: slot == 0)
    # The slot would be given up long after the deadline.
    strategy = {"initial_replicas": 3, "max_respawns": 1000, "pre_barrier_timeout": 30}
    run = fit(tmp_path, devices=4, max_epochs=1, strategy=strategy)
    assert {event["replica"] for event in run.events("lost")} == {0}
    assert run.events("view")[-1]["members"] == [1, 2, 3]
    assert_bit_equal(run, reference)


@pytest.mark.parametrize("where", DEVICE_ERRORS)
def test_a_run_that_needs_a_bad_device_names_it_and_the_cause(tmp_path, monkeypatch, where):
    spoil_device(monkeypatch, where, lambda slot: slot == 1)
    named = rf"cannot start.* Replica 1 on \S+ is given up .*{DEVICE_ERRORS[where]}.* lower initial_replicas"
    with pytest.raises(ReplicaFailed, match=named):
        fit(tmp_path, strategy={"max_respawns": 2})
    assert [event["replica"] for event in read_events(tmp_path, "lost")] == [1, 1, 1]
    assert not read_events(tmp_path, "policy"), "a step was taken"


def test_founders_that_start_again_for_anothers_device_are_not_given_up(tmp_path):
    class Talks(Net):
        def setup(self, stage):
            if self.global_rank == 1:
                raise RuntimeError("CUDA error: invalid device ordinal")
            self.all_gather(torch.ones(1))

    with pytest.raises(ReplicaFailed, match=r"cannot start.* Replica 1 .*invalid device ordinal"):
        fit(tmp_path, Talks, devices=2, strategy={"max_respawns": 2})
    assert [event["replica"] for event in read_events(tmp_path, "no_spare")] == [1]
