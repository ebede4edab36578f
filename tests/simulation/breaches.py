"""Shows that the simulator notices a planted bug."""

from simulation.world import simulate


def assert_breached(monkeypatch, promise, scenario_of, most_seeds):
    """Some seed breaks the promise with the bug, and none once the bug is undone."""
    for seed in range(most_seeds):
        scenario = scenario_of(seed)
        if (simulate(seed, scenario=scenario).violation or "").startswith(promise):
            monkeypatch.undo()
            assert simulate(seed, scenario=scenario).violation is None
            return
    raise AssertionError(f"no breach of {promise!r} in {most_seeds} schedules")
