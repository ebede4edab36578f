"""For how long the controller lets members wait for replacements, and what it decides then."""

import inspect

import pytest
from msgspec.structs import replace

from lightning_ft import FaultTolerantStrategy
from lightning_ft.membership.controller import Controller
from lightning_ft.membership.records import Host, Machine, RunSpec, Start, State
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus, View
from lightning_ft.settings import Settings

REPLACEMENT_S, QUORUM_S = 10, 30
SPEC = RunSpec(size=2, block_size=2, call=0, fitting=True, can_restart=True)
HOST = Host("a", "a", "a", 1, 2)
VIEW = View(0, 0, (ReplicaId(0, 0), ReplicaId(1, 0)), (), 0, (0, 1))
RETIRED = SlotStatus(ReplicaId(1, 0), False, False)
STARTING = SlotStatus(ReplicaId(1, 1), True, True)
READY = SlotStatus(ReplicaId(1, 1), True, True, Report(-1, False, 0, True))


class Run:
    """One machine, whose first replica waits for a view, and whose second has been lost."""

    def __init__(self, patience, replacement_timeout=REPLACEMENT_S):
        defaults = {name: each.default for name, each in inspect.signature(FaultTolerantStrategy).parameters.items()}
        settings = Settings.of(defaults | {"replacement_timeout": replacement_timeout, "quorum_timeout": QUORUM_S})
        self.state = State("run", SPEC, 2, next_view=1, view=VIEW, hosts={0: HOST}, start=Start(0))
        self._controller = Controller(SPEC, settings, 2, lambda: "another run", is_private=True)
        self._survivor = SlotStatus(ReplicaId(0, 0), True, True, Report(0, True, 10, True, patience))
        self._machine = Machine(HOST, SPEC, "run", view_seen=0, veteran=True, start=Start(0), holds=True, step=7)

    def seconds_to_a_view(self, other, most=100, **record):
        for second in range(most):
            machine = self._machine
            self._machine = replace(machine, statuses=(self._survivor, other), beat=machine.beat + 1, **record)
            self.state = self._controller.decide(self.state, {0: self._machine}, 1.0)
            if self.state.view != VIEW:
                return second
        return None


def test_a_replacement_that_is_not_coming_is_given_up_after_the_timeout():
    run = Run("replacements")
    assert run.seconds_to_a_view(RETIRED) == REPLACEMENT_S
    assert (run.state.view.slots, run.state.stop) == ([0], None)


@pytest.mark.parametrize(("timeout_s", "waited_s"), [(REPLACEMENT_S, QUORUM_S), (50, 50)])
def test_a_replacement_that_is_on_its_way_gets_the_longer_timeout(timeout_s, waited_s):
    run = Run("replacements", timeout_s)
    assert run.seconds_to_a_view(STARTING) == waited_s
    assert (run.state.view.slots, run.state.stop) == ([0], None)


@pytest.mark.parametrize("patience", ["replacements", "all"])
def test_a_replacement_ends_the_wait_as_soon_as_it_reports(patience):
    run = Run(patience)
    assert run.seconds_to_a_view(STARTING, most=QUORUM_S - 1) is None
    assert run.state.too_few
    assert run.seconds_to_a_view(READY) == 0
    assert (run.state.view.joiners, run.state.too_few, run.state.stop) == ((1,), False, None)


@pytest.mark.parametrize(
    ("other", "waited_s", "why"), [(STARTING, QUORUM_S, "did not come back"), (RETIRED, 0, "not replaced any more")]
)
def test_a_run_that_needs_every_rank_stops_and_gets_a_view_to_save_in(other, waited_s, why):
    run = Run("all")
    assert run.seconds_to_a_view(other) == waited_s + 1
    assert run.state.stop.resumable
    assert "needs every rank at step 7" in run.state.stop.message
    assert why in run.state.stop.message


@pytest.mark.parametrize("patience", ["replacements", "all"])
def test_a_request_to_stop_ends_the_wait(patience):
    run = Run(patience)
    assert run.seconds_to_a_view(STARTING, stop="SIGUSR1") == 0
    assert run.state.stop.message == "SIGUSR1"
