import pytest
from msgspec.structs import replace

from lightning_ft import FaultTolerantStrategy
from lightning_ft.membership.views import ReplicaId
from lightning_ft.supervisor.watchdog import Sample, Watchdog

SETTINGS = FaultTolerantStrategy(heartbeat_timeout=5, stall_timeout=30, quorum_timeout=60)._settings


def waiting(tick):
    return Sample(True, 0, True, True)


def frozen(tick):
    return Sample(False, 0, False, True)


def stuck(tick):
    return Sample(True, 0, False, True)


def busy(tick):
    return Sample(True, tick, False, True)


def first_evictions(*replicas, watchdog=None, elapsed_s=0.5, ticks=200, **news):
    """(ticks until then, slots), or None."""
    watchdog = watchdog or Watchdog(SETTINGS)
    for tick in range(1, ticks + 1):
        samples = {ReplicaId(slot, 0): replica(tick) for slot, replica in enumerate(replicas)}
        if evictions := watchdog.observe(elapsed_s, samples, training=True, **news):
            return tick, [eviction.id.slot for eviction in evictions]
    return None


def test_a_frozen_replica_goes_after_the_heartbeat_timeout():
    assert first_evictions(waiting, frozen) == (10, [1])


def test_the_last_holders_get_the_quorum_timeout():
    assert first_evictions(frozen, frozen) == (120, [0, 1])


def test_time_in_which_the_observer_was_away_hardly_counts():
    assert first_evictions(waiting, frozen, elapsed_s=1000) == (10, [1])


def test_whoever_keeps_the_others_waiting_goes_even_if_it_makes_progress():
    assert first_evictions(waiting, busy, waiting) == (61, [1])


def test_the_stall_timeout_also_fires_when_nobody_moves():
    assert first_evictions(stuck, stuck) == (61, [0, 1])


def test_working_and_waiting_together_are_no_stall():
    assert first_evictions(busy, busy) is None
    assert first_evictions(waiting, waiting) is None


def blocked(**facts):
    return lambda tick: replace(frozen(tick), blocked=True, **facts)


@pytest.mark.parametrize("when", [{"step_s": 0}, {"step_s": 1, "new_views": 1}])
def test_a_wait_for_a_driver_gets_the_deadline_of_the_start_and_a_stop_does_not(when):
    assert first_evictions(waiting, blocked(**when), watchdog=patient(), ticks=999) == (600 + 10, [1])
    assert first_evictions(waiting, lambda tick: replace(frozen(tick), **when)) == (10, [1])


def test_such_a_wait_in_a_later_step_is_a_freeze():
    assert first_evictions(waiting, blocked(step_s=1)) == (10, [1])


def patient(**arguments):
    return Watchdog(FaultTolerantStrategy(**arguments)._settings)


def hung(**facts):
    return lambda tick: replace(stuck(tick), **{"timed": True, "step_s": 1} | facts)


def test_a_hung_replica_goes_after_the_learnt_limit_and_the_next_after_twice_that():
    watchdog = patient()
    assert first_evictions(waiting, hung(), waiting, watchdog=watchdog) == (1 + 80, [1])
    assert first_evictions(waiting, waiting, hung(), watchdog=watchdog) == (160, [2])


def test_those_that_wait_may_be_on_another_machine():
    assert first_evictions(hung(), hung(), watchdog=patient(), awaited_elsewhere=True) == (1 + 80, [0, 1])


@pytest.mark.parametrize(
    "replicas",
    [
        [hung()],
        [hung(), hung()],
        [hung(), lambda tick: replace(waiting(tick), holds_state=False)],
        [hung(), lambda tick: (hung() if tick < 150 else waiting)(tick)],
        [waiting, hung(dispensable=False)],
        [waiting, hung(timed=False)],
        [waiting, hung(step_s=0)],
        [waiting, hung(new_views=1)],
        [waiting, lambda tick: hung(moves=tick // 9)(tick)],
    ],
    ids=["alone", "all", "last holder", "a bit later", "needed", "untimed", "first step", "new view", "moving"],
)
def test_whom_a_learnt_limit_spares(replicas):
    assert first_evictions(*replicas, watchdog=patient(), kept_elsewhere=True) is None


def test_a_pause_of_an_observer_that_was_away_hardly_counts():
    assert first_evictions(waiting, hung(), watchdog=patient(), elapsed_s=1000) == (1 + 80, [1])


def test_a_given_limit_drops_the_last_holder_too():
    assert first_evictions(hung(), watchdog=patient(step_timeout=7)) == (1 + 14, [0])
