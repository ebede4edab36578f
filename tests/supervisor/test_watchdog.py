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


def first_evictions(*replicas, watchdog=None, elapsed_s=0.5):
    """(ticks until then, slots), or None within 200 ticks."""
    watchdog = watchdog or Watchdog(SETTINGS)
    for tick in range(1, 201):
        samples = {ReplicaId(slot, 0): replica(tick) for slot, replica in enumerate(replicas)}
        if evictions := watchdog.observe(elapsed_s, samples, training=True):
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
