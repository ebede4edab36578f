"""The simulator has to notice each of these bugs, in schedules that the real code passes."""

import dataclasses
from random import Random
from unittest import mock

from msgspec.structs import replace

from lightning_ft.engine import audit
from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.healing import Healer
from lightning_ft.engine.interfaces import SECTION
from lightning_ft.engine.member import Member
from lightning_ft.engine.state import ReplicaState
from lightning_ft.engine.step import Step
from lightning_ft.engine.training import Training
from lightning_ft.membership import recovery
from lightning_ft.membership.controller import Controller
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.sealing import STATE
from lightning_ft.supervisor import worker_pool
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.memory import HostCopier
from simulation.coordinator import Client
from simulation.scenario import Fault, Kind, Point, draw
from simulation.world import simulate

MOST_SEEDS = 400
KILL = Fault(Kind.KILL_REPLICA, 0.5, Point.COMPUTING, 0.0)


def scenario_with(seed, machines, faults, block_size=1, spares=0, **more):
    scenario = draw(Random(seed))
    policy = {"batch_policy": "fixed", "reduction": "native"} | more
    settings = dataclasses.replace(scenario.settings, min_replicas=1, initial_replicas=None, max_respawns=10, **policy)
    shape = {"machines": machines, "block_size": block_size, "spares": spares, "embedded": False}
    program = {"snapshot_every": 3, "evaluates": False, "obstacle": None, "train_until": 2.5}
    return dataclasses.replace(scenario, **shape, **program, settings=settings, faults=tuple(faults))


def assert_caught(monkeypatch, promise, *faults, machines=3, **settings):
    for seed in range(MOST_SEEDS):
        scenario = scenario_with(seed, machines, faults, **settings)
        if (simulate(seed, scenario=scenario).violation or "").startswith(promise):
            monkeypatch.undo()
            assert simulate(seed, scenario=scenario).violation is None
            return
    raise AssertionError(f"no breach of {promise!r} in {MOST_SEEDS} schedules")


def test_a_commit_without_agreement(monkeypatch):
    agree = Member.commit

    def commit(self, purpose, work):
        if self._intact:
            try:
                return work()
            except GroupBroken as error:
                self._give_up_group(error)
        return agree(self, purpose, work)

    monkeypatch.setattr(Member, "commit", commit)
    partial = Fault(Kind.PARTIAL_COLLECTIVE, 0.5, None, 0.0)
    assert_caught(monkeypatch, "one history", partial, Fault(Kind.KILL_REPLICA, 0.5, Point.COMMITTED, 0.0))


def test_a_view_without_compare_and_set(monkeypatch):
    compare_and_set = Client.swap

    def swap(self, key, expected, value):
        stored = compare_and_set(self, key, expected, value)
        return compare_and_set(self, key, stored, value) if key == STATE else stored

    monkeypatch.setattr(Client, "swap", swap)
    faults = (
        Fault(Kind.KILL_REPLICA, 0.5, None, 0.0),
        Fault(Kind.PAUSE_SUPERVISOR, 0.5, Point.BEFORE_DECISION, 0.9),
        Fault(Kind.KILL_REPLICA, 1.5, None, 0.0),
    )
    assert_caught(monkeypatch, "one history", *faults)


def test_silence_taken_for_death_after_the_coordinator_restarts(monkeypatch):
    absentees = FailureDetector.absentees

    def also_those_without_a_record(self, state, **arguments):
        silent = {block: "silent" for block in state.hosts if block not in self._machines and self.is_silent(block)}
        return absentees(self, state, **arguments) | silent

    def adopt_at_once(memory, machines):
        return replace(memory, version=memory.version + 1000, next_view=memory.next_view + 10)

    monkeypatch.setattr(FailureDetector, "absentees", also_those_without_a_record)
    monkeypatch.setattr(recovery, "adopt", adopt_at_once)
    faults = (
        Fault(Kind.PAUSE_MACHINE, 0.4, None, 0.75),
        Fault(Kind.CUT_FROM_COORDINATOR, 1.1, None, 1.5),
        Fault(Kind.EMPTY_COORDINATOR, 1.1, None, 0.0),
    )
    assert_caught(monkeypatch, "one history", *faults, machines=2)


def test_an_unverified_joiner_as_donor(monkeypatch):
    compare_rounds = Member._compare_rounds

    def count_as_healed_once_in_a_view(self):
        outcome = compare_rounds(self)
        self.mark_healed()
        return outcome

    def offer_what_it_has(self):
        checkpoint = self._state.save(for_peer=True)
        checkpoint[SECTION]["snapshot_unconfirmed"] = False
        return self._admission(checkpoint)

    monkeypatch.setattr(Member, "_compare_rounds", count_as_healed_once_in_a_view)
    monkeypatch.setattr(Healer, "join", offer_what_it_has)
    faults = (Fault(Kind.KILL_REPLICA, 0.4, None, 0.0), Fault(Kind.KILL_REPLICA, 0.4, Point.TRANSFER, 0.0))
    assert_caught(monkeypatch, "one history", *faults)


def test_a_commit_that_divides_by_the_world_size_whoever_took_part(monkeypatch):
    factors = Buckets.factors
    monkeypatch.setattr(Buckets, "factors", lambda self, weight: factors(self, self._shards))
    assert_caught(monkeypatch, "every batch once", KILL, batch_policy="elastic")


def test_a_takeover_that_leaves_the_lost_shard_out(monkeypatch):
    monkeypatch.setattr(Step, "_take_over_lost_shards", lambda self, effects: effects)
    assert_caught(monkeypatch, "every batch once", KILL)


def test_a_takeover_of_only_the_last_accumulated_batch(monkeypatch):
    take_over = Step._take_over_lost_shards

    def only_the_last(self, effects):
        with mock.patch.object(self, "window", self.window[-1:]):
            return take_over(self, effects)

    monkeypatch.setattr(Step, "_take_over_lost_shards", only_the_last)
    assert_caught(monkeypatch, "every batch once", KILL)


def test_a_takeover_that_adds_the_lost_shard_out_of_order(monkeypatch):
    bank = Gradients.bank

    def onto_its_own(self, shard, weight=1):
        bank(self, shard, weight)
        subtrees, own = self._layout.sums.subtrees, (self._member.slot, self._member.slot + 1)
        if shard != self._member.slot and {own, (shard, shard + 1)} <= subtrees.keys():
            subtrees[own][0].add_(subtrees.pop((shard, shard + 1))[0])

    monkeypatch.setattr(Gradients, "bank", onto_its_own)
    assert_caught(monkeypatch, "the same bits", KILL, machines=4, reduction="ordered")


def test_an_admission_that_does_not_load_what_it_received(monkeypatch):
    load = ReplicaState.load
    monkeypatch.setattr(
        ReplicaState, "load", lambda self, state, from_peer: from_peer or load(self, state, from_peer=False)
    )
    assert_caught(monkeypatch, "one history", KILL)


def test_an_admission_that_forgets_the_batches_that_are_owed(monkeypatch):
    load = ReplicaState.load

    def forgetful(self, checkpoint, *, from_peer):
        load(self, checkpoint, from_peer=from_peer)
        self._step.backlog.windows.clear()

    monkeypatch.setattr(ReplicaState, "load", forgetful)
    assert_caught(monkeypatch, "every batch once", KILL, batch_policy="elastic")


def test_an_audit_that_names_nobody(monkeypatch):
    monkeypatch.setattr(audit, "odd_ones_out", lambda digests, step: [])
    assert_caught(monkeypatch, "audits", Fault(Kind.DRIFT, 0.5, None, 0.0))


def test_a_snapshot_that_is_written_from_the_live_weights(monkeypatch):
    monkeypatch.setattr(HostCopier, "copy", lambda self, state: state)
    assert_caught(monkeypatch, "snapshots", Fault(Kind.DELAYS, 0.1, None, 0.0))


# Bugs that the code once had, and that random schedules reach once in tens of thousands.


def test_the_holder_that_is_asked_to_save_has_only_just_been_healed(monkeypatch):
    abandon = Training.abandon

    def join(self):
        self._boundary.enter()
        self.has_started = True

    monkeypatch.setattr(Training, "join", join)
    monkeypatch.setattr(Training, "abandon", lambda self: abandon(self) or True)
    faults = (
        Fault(Kind.FREEZE_COORDINATOR, 0.55, Point.TRANSFER, 1.4),
        Fault(Kind.PARTIAL_COLLECTIVE, 0.55, Point.HEALED, 0.0),
        Fault(Kind.STOP_SIGNAL, 1.0, None, 0.0),
    )
    assert_caught(monkeypatch, "no step lost", KILL, *faults, machines=1, block_size=2)


def test_the_holder_that_is_asked_to_save_is_a_step_behind(monkeypatch):
    monkeypatch.setattr(worker_pool, "sorted", lambda slots, key: slots, raising=False)
    faults = (
        Fault(Kind.FREEZE_COORDINATOR, 0.5, None, 1.4),
        Fault(Kind.PARTIAL_COLLECTIVE, 0.6, Point.REDUCTION, 0.0),
        Fault(Kind.STOP_SIGNAL, 0.9, None, 0.0),
    )
    assert_caught(monkeypatch, "no step lost", *faults, machines=1, block_size=2, reduction="ordered")


def test_a_spare_stands_in_at_an_emptied_coordinator_for_the_frozen_last_holder(monkeypatch):
    call_the_roll = Controller._call_the_roll

    def with_vacancies(self, state, present):
        successor = call_the_roll(self, state, present)
        return successor if successor.view else replace(successor, vacant=self._vacancies(()))

    monkeypatch.setattr(Controller, "_call_the_roll", with_vacancies)
    faults = (
        Fault(Kind.POWER_OFF, 0.7, None, 0.2),
        Fault(Kind.PAUSE_MACHINE, 0.9, None, 1.6),
        Fault(Kind.EMPTY_COORDINATOR, 0.9, None, 0.0),
    )
    assert_caught(monkeypatch, "no step lost", *faults, machines=1, block_size=2, spares=1)
