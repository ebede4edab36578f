"""The simulator has to notice each of these bugs, in schedules that the real code passes."""

import dataclasses
from random import Random
from unittest import mock

import pytest
from msgspec.structs import replace

from lightning_ft.engine import audit, takeover
from lightning_ft.engine.boundary import Boundary
from lightning_ft.engine.census import Census
from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.healing import Healer
from lightning_ft.engine.interfaces import SECTION, Phase
from lightning_ft.engine.member import Member
from lightning_ft.engine.phases import Phases
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.engine.snapshot_writer import SnapshotWriter
from lightning_ft.engine.state import ReplicaState
from lightning_ft.engine.step import Step
from lightning_ft.engine.takeover import Takeover
from lightning_ft.engine.training import Training
from lightning_ft.engine.verification import Verifier
from lightning_ft.membership import last_snapshot, recovery, rules, spares
from lightning_ft.membership.controller import Controller
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.records import Saved
from lightning_ft.membership.sealing import STATE
from lightning_ft.supervisor import worker_pool
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.memory import HostCopier
from simulation import loop
from simulation.coordinator import Client
from simulation.habits import Habit, Habits, Handling
from simulation.model import Toy
from simulation.scenario import Fault, Kind, Point, draw
from tests.simulation.breaches import assert_breached

MOST_SEEDS = 400
NO_HABITS = Habits()
KILL = Fault(Kind.KILL_REPLICA, 0.5, Point.COMPUTING, 0.0)


def scenario_with(
    seed, machines, faults, block_size=1, spares=0, habits=NO_HABITS, train_until=2.5, accumulates=None, **more
):
    scenario = draw(Random(seed))
    policy = {"batch_policy": "fixed", "reduction": "native", "verify_every": None, "replacement_timeout": 1.0} | more
    settings = dataclasses.replace(
        scenario.settings, **{"min_replicas": 1, "initial_replicas": None, "max_respawns": 10} | policy
    )
    shape = {"machines": machines, "block_size": block_size, "spares": spares, "embedded": False}
    program = {"snapshot_every": 3, "evaluates": False, "habits": habits, "train_until": train_until}
    program |= {"accumulates": accumulates, "epoch_batches": 2 * accumulates} if accumulates else {}
    program |= {"accumulates": 1} if Habit.MANUAL in habits else {}
    return dataclasses.replace(scenario, **shape, **program, settings=settings, faults=tuple(faults))


def assert_caught(monkeypatch, promise, *faults, machines=3, **settings):
    assert_breached(monkeypatch, promise, lambda seed: scenario_with(seed, machines, faults, **settings), MOST_SEEDS)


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
        self._state.model.fingerprint()  # Or the lack of an audit would be noticed first.
        checkpoint = self._state.save(for_peer=True)
        checkpoint[SECTION].update(snapshot_fate="WRITTEN", weights_flaw=None)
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
    monkeypatch.setattr(takeover, "deal", lambda *arguments: {})
    assert_caught(monkeypatch, "every batch once", KILL)


def test_a_takeover_of_only_the_last_accumulated_batch(monkeypatch):
    compute = Takeover.compute
    monkeypatch.setattr(Takeover, "compute", lambda self, window: compute(self, window[-1:]))
    assert_caught(monkeypatch, "every batch once", KILL)


def test_spread_batches_that_are_added_out_of_order(monkeypatch):
    bank_part = Gradients.bank_part
    monkeypatch.setattr(Gradients, "bank_part", lambda self, shard, start: bank_part(self, shard, -start))
    monkeypatch.setattr(Gradients, "drop_part", lambda self, s, start, drop=Gradients.drop_part: drop(self, s, -start))
    assert_caught(monkeypatch, "the same bits", KILL, machines=4, reduction="ordered", accumulates=6, max_respawns=0)


def test_spread_batches_that_are_used_in_spite_of_a_doubt(monkeypatch):
    monkeypatch.setattr(Toy, "doubt_about", lambda self, shard, parts: None)
    assert_caught(monkeypatch, "every batch once", KILL, machines=4, accumulates=6, max_respawns=0)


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


# Waiting for a replacement.


def waiting(*habits, batch_policy="auto", **more):
    return {"batch_policy": batch_policy, "reduction": "ordered", "habits": Habits(habits, **more)}


def test_a_lost_phase_that_the_others_are_not_told_of(monkeypatch):
    compare_rounds = Member._compare_rounds

    def keep_it_to_itself(self):
        is_lost = self.phase_is_lost
        outcome = compare_rounds(self)
        self.phase_is_lost = is_lost
        return outcome

    monkeypatch.setattr(Member, "_compare_rounds", keep_it_to_itself)
    kill = Fault(Kind.KILL_REPLICA, 0.5, Point.PLAIN_TRANSFER, 0.0)
    assert_caught(monkeypatch, ("crash", "waiting"), kill, **waiting(Habit.PAIR))


def test_a_loss_that_is_forgotten_when_the_program_swallows_its_exception(monkeypatch):
    transfer = Member.transfer

    def forgetful(self, work):
        try:
            return transfer(self, work)
        finally:
            self.needs_everyone &= not self.phase_is_lost
            self.phase_is_lost = False

    monkeypatch.setattr(Member, "transfer", forgetful)
    partial = Fault(Kind.PARTIAL_COLLECTIVE, 0.5, Point.PLAIN_TRANSFER, 0.0)
    program = waiting(Habit.COLLECTIVE, handling=Handling.SWALLOWS)
    assert_caught(monkeypatch, "the same bits", partial, machines=2, **program)


@pytest.mark.parametrize(("part", "habit"), [("attributes", Habit.OWN_STATE), ("bookmarks", Habit.STREAM)])
def test_a_replacement_that_gets_the_donors_own_state(monkeypatch, part, habit):
    save = ReplicaState.save

    def with_its_own_for_all(self, *, final=False, for_peer=False):
        checkpoint = save(self, final=final, for_peer=for_peer)
        by_slot = checkpoint[SECTION][part]
        if for_peer and by_slot:
            by_slot.update(dict.fromkeys(by_slot, by_slot[self._step._member.slot]))
        return checkpoint

    monkeypatch.setattr(ReplicaState, "save", with_its_own_for_all)
    assert_caught(monkeypatch, "own state", KILL, **waiting(habit))


def test_a_lost_step_that_is_not_rewound(monkeypatch):
    take_back = Phases.take_back

    def without_rewinding(self):
        with mock.patch.object(self._model, "rewind"):
            take_back(self)

    monkeypatch.setattr(Phases, "take_back", without_rewinding)
    assert_caught(monkeypatch, "own state", KILL, **waiting(Habit.TEACHER))


def test_a_lost_step_whose_gradients_stay_banked(monkeypatch):
    take_back = Step.take_back

    def without_discarding(self):
        with mock.patch.object(self._gradients, "discard"):
            take_back(self)

    monkeypatch.setattr(Step, "take_back", without_discarding)
    assert_caught(monkeypatch, ("every batch once", "crash"), KILL, **waiting(batch_policy="wait"))


def test_a_step_that_is_closed_before_its_last_hooks(monkeypatch):
    agree = Policy.agree

    def never_late(self, *findings):
        agree(self, *({trait: why for trait, why in each.items() if trait is not Trait.LATE} for each in findings))

    monkeypatch.setattr(Policy, "agree", never_late)
    kill = Fault(Kind.KILL_REPLICA, 0.7, Point.COMMITTED, 0.0)
    assert_caught(monkeypatch, "the same bits", kill, **waiting(Habit.STREAM, Habit.LATE_STATE))


def test_a_step_that_is_closed_while_gradients_are_kept(monkeypatch):
    monkeypatch.setattr(Toy, "keeps_gradients", False)
    assert_caught(monkeypatch, "the same bits", KILL, **waiting(Habit.MANUAL, Habit.KEEPS))


def test_a_joiner_that_always_enters_at_a_step(monkeypatch):
    save = ReplicaState.save

    def before_a_step(self, **options):
        with mock.patch.object(self, "phase", Phase.STEP):
            return save(self, **options)

    monkeypatch.setattr(ReplicaState, "save", before_a_step)
    kill = Fault(Kind.KILL_REPLICA, 0.3, Point.HOOKS, 0.0)
    assert_caught(monkeypatch, "own state", kill, **waiting(Habit.STREAM, Habit.HOOKS))


def test_a_heal_without_an_audit(monkeypatch):
    cross = Boundary.cross

    def as_if_audited(self):
        self.auditor.is_current = True
        cross(self)

    monkeypatch.setattr(Boundary, "cross", as_if_audited)
    assert_caught(monkeypatch, "audits", KILL)


def test_a_replacement_that_is_given_up_at_once(monkeypatch):
    monkeypatch.setattr(Controller, "_gives_up", lambda self, wait, *_: wait.patience == "replacements")
    assert_caught(monkeypatch, "waiting", Fault(Kind.POWER_OFF, 0.5, None, 1.8), **waiting(Habit.STREAM))


def test_a_replacement_that_is_never_given_up(monkeypatch):
    monkeypatch.setattr(Controller, "_gives_up", lambda *_: False)
    assert_caught(monkeypatch, "progress", KILL, max_respawns=0, **waiting(Habit.STREAM))


def test_a_verification_that_is_never_made(monkeypatch):
    monkeypatch.setattr(Verifier, "verify", lambda *_: None)
    assert_caught(monkeypatch, "verification", Fault(Kind.MISCOMPUTE, 0.5, None, 0.0), verify_every=1)


def test_a_verification_that_always_blames_the_checker(monkeypatch):
    monkeypatch.setattr(Verifier, "_decide", lambda self, checks, checker, *_: checker)
    assert_caught(monkeypatch, "verification", Fault(Kind.MISCOMPUTE, 0.5, None, 0.0), verify_every=1)


# A device that is gone for good.


def assert_refill_is_missed(monkeypatch, **cluster):
    lost = Fault(Kind.LOST_DEVICE, 0.5, None, 0.0)
    assert_caught(monkeypatch, "progress: a slot", lost, block_size=2, max_respawns=1, train_until=5.0, **cluster)


def test_a_spare_that_sits_idle(monkeypatch):
    monkeypatch.setattr(spares, "_can_run", lambda machine, slot: False)
    assert_refill_is_missed(monkeypatch, machines=1, spares=1)


def test_a_machine_that_stays_though_it_should_leave(monkeypatch):
    monkeypatch.setattr(spares, "choose_leavers", lambda state, present: ())
    assert_refill_is_missed(monkeypatch, machines=2, on_lost_device="leave")


# The end of a run.


def test_an_end_that_does_not_save_first(monkeypatch):
    monkeypatch.setattr(last_snapshot, "may_follow", lambda error: False)
    assert_caught(monkeypatch, "no step lost", Fault(Kind.BUG, 0.7, None, 1.0))


def test_a_failed_snapshot_that_counts_as_saved(monkeypatch):
    monkeypatch.setattr(SnapshotWriter, "take_last", lambda self, flaw, final: self.take(wait=True, flaw=flaw))
    assert_caught(monkeypatch, "snapshots", Fault(Kind.FULL_DISK, 0.6, None, 1.5), Fault(Kind.STOP_SIGNAL, 1, None, 0))


def test_a_snapshot_of_weights_that_are_not_finite(monkeypatch):
    monkeypatch.setattr(Toy, "non_finite", lambda self: None)
    assert_caught(monkeypatch, "snapshots", Fault(Kind.POISON, 0.5, None, 0.0))


def test_a_last_holder_that_does_not_wait_for_its_heir(monkeypatch):
    monkeypatch.setattr(rules, "heirs_are_coming", lambda state, present: False)
    faults = (Fault(Kind.SIGTERM_REPLICA, 0.5, None, 0.0), Fault(Kind.KILL_REPLICA, 0.5, None, 0.0))
    assert_caught(monkeypatch, "progress", *faults, machines=2)


def test_a_stop_that_waits_for_the_end_of_a_validation(monkeypatch):
    monkeypatch.setattr(loop, "heed_a_stop", lambda member: None)
    assert_caught(monkeypatch, "a prompt stop", Fault(Kind.STOP_SIGNAL, 0.45, None, 0.0))


# Bugs that the code once had, and that random schedules reach once in tens of thousands.


def test_the_holder_that_is_asked_to_save_has_only_just_been_healed(monkeypatch):
    abandon = Training.abandon

    def join(self):
        self._boundary.enter()
        self.has_started = True

    monkeypatch.setattr(Training, "join", join)
    monkeypatch.setattr(
        Training, "abandon", lambda self, request: abandon(self, request) if self.has_started else Saved(99)
    )
    faults = (
        Fault(Kind.FREEZE_COORDINATOR, 0.55, Point.TRANSFER, 1.4),
        Fault(Kind.PARTIAL_COLLECTIVE, 0.55, Point.HEALED, 0.0),
        Fault(Kind.STOP_SIGNAL, 1.0, None, 0.0),
    )
    assert_caught(monkeypatch, "no step lost", KILL, *faults, machines=1, block_size=2)


def test_the_holder_that_is_asked_to_save_is_a_step_behind(monkeypatch):
    sources = worker_pool.WorkerPool.sources.fget
    monkeypatch.setattr(worker_pool.WorkerPool, "sources", property(lambda self: sources(self)[-1:]))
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
        return successor if successor.view else replace(successor, vacant=self._vacancies(state, ()))

    monkeypatch.setattr(Controller, "_call_the_roll", with_vacancies)
    faults = (
        Fault(Kind.POWER_OFF, 0.7, None, 0.2),
        Fault(Kind.PAUSE_MACHINE, 0.9, None, 1.6),
        Fault(Kind.EMPTY_COORDINATOR, 0.9, None, 0.0),
    )
    assert_caught(monkeypatch, "no step lost", *faults, machines=1, block_size=2, spares=1)


def test_a_resume_forgets_that_the_replicas_attributes_differ(monkeypatch):
    monkeypatch.setattr(Census, "restore", lambda self, attributes: setattr(self, "attributes", dict(attributes)))
    faults = (Fault(Kind.KILL_ALL_REPLICAS, 1.0, None, 0.0), Fault(Kind.POWER_OFF, 1.0, None, 2.5))
    assert_caught(monkeypatch, "the same bits", *faults, **waiting(Habit.LATE_STATE))


def test_a_snapshot_that_is_written_alone_misses_what_the_last_hooks_changed(monkeypatch):
    monkeypatch.setattr(Census, "hold_alone", lambda self: None)
    faults = (Fault(Kind.FREEZE_COORDINATOR, 0.5, None, 3.0), Fault(Kind.KILL_REPLICA, 0.6, Point.COMMITTED, 0.0))
    assert_caught(monkeypatch, "own state", *faults, **waiting(Habit.STREAM, Habit.LATE_TEACHER))


def test_a_member_that_was_a_round_behind_votes_on_an_overlap_that_the_others_have_lost(monkeypatch):
    monkeypatch.setattr(Member, "is_in_line", True)
    assert_caught(monkeypatch, "crash", Fault(Kind.PARTIAL_COLLECTIVE, 0.6, Point.REDUCTION, 0.0), reduction="ordered")
