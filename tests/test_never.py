"""Durations that are meant as "never"."""

import math
from datetime import timedelta

import pytest
from hydra import compose, initialize_config_module
from hydra.utils import instantiate

from lightning_ft import ConfigurationError, GuardedDDPStrategy, Snapshot
from lightning_ft.deadlines import NEVER_S
from lightning_ft.settings import to_seconds
from tests.cluster.hosts import PROGRAM, Hosts
from tests.cluster.servers import Standalone
from tests.harness import AwaitReplacements, KillIn, fit

NEVER = {
    "heartbeat_timeout": math.inf,
    "stall_timeout": 1e12,
    "quorum_timeout": timedelta.max,
    "replacement_timeout": 10**400,
    "pre_barrier_timeout": math.inf,
}


@pytest.mark.parametrize("value", [math.nan, -math.inf, 0, True, timedelta.min])
def test_what_is_no_duration_is_refused(value):
    with pytest.raises(ConfigurationError, match=r"^timeout="):
        to_seconds("timeout", value)


def test_variables_and_hydra_can_say_never(monkeypatch):
    monkeypatch.setenv("LIGHTNING_FT_PRE_BARRIER_TIMEOUT", "Inf")
    assert GuardedDDPStrategy()._pre_barrier_timeout == NEVER_S
    with initialize_config_module("lightning_ft.conf", version_base=None):
        config = compose("strategy/fault_tolerant", ["strategy.stall_timeout=inf"])
    assert instantiate(config.strategy)._settings.stall_timeout == NEVER_S


def test_a_run_without_deadlines_starts_and_replaces_a_dead_replica(tmp_path):
    snapshot = Snapshot(tmp_path / "snapshots", train_time_interval=timedelta.max)
    callbacks = [KillIn(tmp_path, slot=1, step=1), AwaitReplacements(2), snapshot]
    run = fit(tmp_path, strategy=NEVER, devices=2, max_steps=4, val=False, callbacks=callbacks)
    assert (run.trainer.global_step, len(run.events("healed"))) == (4, 1)
    assert [event["step"] for event in run.events("snapshot")] == [4]


def test_it_notices_a_dead_machine_and_does_not_await_one_that_it_can_do_without(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_ft.settings._PACE_OF_NEVER_S", 1.0)
    settings = NEVER | {"initial_replicas": 2, "batch_policy": "fixed"}
    with Standalone() as server, Hosts(tmp_path, 3, 1, coordinator=server.url(), **settings) as hosts:
        hosts.start(0, 1, max_steps=2, val=False)
        hosts.throttle.run_to(1)
        hosts.kill(1)
        hosts.throttle.allow()
        assert hosts.exit_codes(0) == [0]
        assert hosts.members(0) == [0]


def test_guarded_ddp_trains_without_deadlines(tmp_path):
    strategy = GuardedDDPStrategy(start_method="fork", pre_barrier_timeout=math.inf, timeout=timedelta.max)
    run = fit(tmp_path, strategy=strategy, devices=2, max_steps=1, val=False, **PROGRAM)
    assert run.model.commits.sum() == 8
