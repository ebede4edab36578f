"""The lease's rules, with a store in memory and a fake clock."""

import functools
import itertools
import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from greenlet import getcurrent, greenlet

from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots.format import Label, file_name
from lightning_ft.snapshots.holders import Holder, holders_in
from lightning_ft.snapshots.lease import EXPIRY_S, RENEW_S, Lease, is_held_by


class World:
    """One folder, and machines whose kernels cannot tell about each other."""

    path = "folder"

    def __init__(self):
        self.files, self.now, self._count = {}, 0.0, itertools.count(1)
        self.around_each_call = lambda: None

    def process(self, job):
        own = Holder.parse(f".lease-{next(self._count)}-{job}--7--0-host.{job}.ft1")
        return Lease(self, own, lambda: self.now, lambda holder: None)

    def holds(self, job):
        return is_held_by((job,), self.files)

    def add_snapshot(self):
        self.files[file_name(Label(next(self._count), 1, 0, 0, "run"), "0" * 16)] = 0

    def wait_for(self, lease, meanwhile=lambda: None):
        """Returns the seconds that it took."""
        started = self.now
        while not lease.hold():
            assert self.now - started < 2 * EXPIRY_S
            self.now += 1
            meanwhile()
        return self.now - started

    def names(self):
        return self._call(lambda: list(self.files))

    def touch(self, name):
        self._call(lambda: self.files.update({name: next(self._count)}))

    def remove(self, name):
        self._call(lambda: self.files.pop(name, None))

    def stamp_of(self, name):
        if (stamp := self._call(lambda: self.files.get(name))) is None:
            raise FileNotFoundError(name)
        return stamp

    def _call(self, action):
        self.around_each_call()
        result = action()
        self.around_each_call()
        return result


@pytest.fixture
def world():
    return World()


def test_a_holder_that_renews_is_named_and_nothing_is_written(world):
    first = world.process("a")
    assert world.wait_for(first) == 0
    names = set(world.files)
    with pytest.raises(SnapshotError, match=r"in use by another job: process 7 on host\.a, since 1970-01-01 00:00:00"):
        world.wait_for(world.process("b"), first.hold)
    assert set(world.files) == names


def test_a_silent_holder_is_removed_after_the_expiry(world):
    world.process("a").hold()
    second = world.process("b")
    assert world.wait_for(second) == EXPIRY_S
    second.give_up()
    assert not world.files


def test_the_time_of_an_outage_is_not_held_against_the_holder(world):
    world.process("a").hold()
    second = world.process("b")
    second.hold()
    world.now += 10 * EXPIRY_S
    assert not second.hold() and world.holds("a")


def test_a_later_format_is_respected(world):
    def renew():
        world.touch(".lease-anything.ft2.claim")

    renew()
    world.touch(".lease-anything.ft2.held")
    with pytest.raises(SnapshotError, match=r"a later release.*\.lease-anything\.ft2\.held"):
        world.wait_for(world.process("b"), renew)


def test_machines_share_the_lease_and_clear_away_their_lost_ones(world):
    lost, leaving, staying = (world.process(job) for job in ("a", "a_x", "y_a"))
    assert [world.wait_for(machine) for machine in (lost, leaving, staying)] == [0, 0, 0]
    leaving.give_up()
    while world.now <= EXPIRY_S + RENEW_S:
        assert staying.hold()
        world.now += RENEW_S
    assert len(holders_in(world.files)) == 1
    assert lost.hold()  # It was only frozen.


@pytest.mark.parametrize("has_written", [False, True])
def test_a_lost_lease_comes_back_only_if_the_other_job_has_left_no_snapshot(world, has_written):
    first, second = world.process("a"), world.process("b")
    first.hold()
    world.wait_for(second)
    if has_written:
        world.add_snapshot()
    second.give_up()
    with suppress(SnapshotError):
        first.hold()
    assert world.holds("a") != has_written


@pytest.mark.parametrize("deleted", [False, True], ids=["renewing", "taking it again"])
def test_wherever_a_holder_freezes_and_then_fails_it_never_trusts_the_next_jobs_snapshot(deleted):
    def check(freezes_at, fails_at):
        world, calls, overtaken = World(), itertools.count(), []
        first, second = world.process("a"), world.process("b")
        first.hold()
        if deleted:
            world.files.clear()

        def disturb():
            if (call := next(calls)) == freezes_at:
                world.around_each_call = lambda: None
                world.wait_for(second)
                world.add_snapshot()
                second.give_up()
                overtaken.append(True)
                world.around_each_call = disturb
            assert not (overtaken and world.holds("a")), (freezes_at, fails_at)
            if call == fails_at:
                raise OSError("outage")

        world.around_each_call = disturb
        for _ in range(4):
            with suppress(OSError, SnapshotError):
                first.hold()
        assert overtaken

    for freezes_at, fails_at in itertools.product(range(12), range(20)):
        check(freezes_at, fails_at)


def interleave(seed, seen, *, faults):
    """Three jobs of one or two machines start together. Any may freeze or fail before or after any call."""
    world, rng, hub = World(), random.Random(seed), getcurrent()
    jobs = [job for job in "abc" for _ in range(rng.choice((1, 2)))]
    writers, refused = [], set()

    def pause(seconds):
        hub.switch(world.now + seconds)

    def disturb():
        pause(rng.uniform(0, 3 * EXPIRY_S if faults and rng.random() < 0.04 else 0.05))
        if faults and rng.random() < 0.01:
            raise OSError("outage")

    def run(job):
        lease, since = world.process(job), None
        while world.now < (8 if faults else 1) * EXPIRY_S:
            try:
                holds = lease.hold()
            except OSError:
                holds = False
            except SnapshotError:
                refused.add(job)
                seen["lost" if since is not None else "refused"] += 1
                if not faults:
                    break
                holds = False
            if holds and since is None:
                since = len(writers)
            if since is not None and world.holds(job):
                if jobs.count(job) == 1:  # With more, a machine that starts late takes the folder afresh for all.
                    assert set(writers[since:]) <= {job}, f"seed {seed}: {job} would trust another job's snapshot"
                if rng.random() < 0.3:
                    world.add_snapshot()
                    writers.append(job)
            if faults and rng.random() < 0.02:
                break
            pause(RENEW_S if holds else rng.uniform(0, 0.5) + RENEW_S * (job in refused))
        with suppress(OSError):
            lease.give_up()

    world.around_each_call = disturb
    due = {greenlet(functools.partial(run, job)): 0.0 for job in jobs}
    have_held = set()
    while due:
        process = min(due, key=due.get)
        world.now = due.pop(process)
        if (wakes := process.switch()) is not None:
            due[process] = wakes
        holding = set(filter(world.holds, "abc"))
        assert len(holding) <= 1, f"seed {seed}: {holding} hold the folder at once"
        have_held |= holding
    seen["taken over"] += len(have_held) > 1
    return SimpleNamespace(have_held=have_held, refused=refused, files=world.files)


def test_of_jobs_that_start_together_one_wins_with_all_its_machines():
    for seed in range(60):
        end = interleave(seed, Counter(), faults=False)
        assert len(end.have_held) == 1 and end.refused == set("abc") - end.have_held, seed
        assert not holders_in(end.files)


def test_no_freeze_or_outage_lets_two_jobs_hold_the_folder():
    seen = Counter()
    for seed in range(120):
        interleave(seed, seen, faults=True)
    assert min(seen["lost"], seen["refused"], seen["taken over"]) > 10
