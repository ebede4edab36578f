"""Records each replica's state between steps, makes the planned kills, and holds the run at its last step."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_ft.engine.member import Member
from lightning_ft.errors import ReplicaFailed
from lightning_ft.events import flush_console
from lightning_ft.plugin.rehearsal.digests import digests_of
from lightning_ft.rehearsal.stage import ENDED_WITHIN_S, Kill, Plan, Record, Stage, Start

_POLL_EVERY_S = 0.005


class Recorder(Callback):
    """The first callback. It acts as a step begins, when all hooks of the last one have run, and any heal is over.

    It asks the engine who it is, and not the trainer, where reading the rank could change the batch policy.
    """

    def __init__(self, stage: Stage, plan: Plan, start_timeout_s: float) -> None:
        self._stage = stage
        self._plan = plan
        self._start_timeout_s = start_timeout_s
        self._start: Start | None = None
        self._recorded: int | None = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        member = _member_of(trainer)
        # Accumulated batches, and a step that is done again, find their step recorded.
        if (count := self._record(trainer, member)) is None:
            return
        if count >= self._plan.steps:
            self._finish(member)
        if len(member.live) == member.size:
            self._kill_if_due(member, count, trainer.global_step)
        # Or else fast steps would all be over before the replacement is up. It is healed at the end of this one.
        elif not _hold(member, lambda: bool(member.vitals.joiners_waiting), self._start_timeout_s):
            self._stage.give_up(
                f"No replacement was ready within {self._start_timeout_s:g} s. See the output above, or raise "
                "pre_barrier_timeout."
            )

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """`fit` is shorter than the plan. The user's own hooks of this name often save, so they do not get to run."""
        member = _member_of(trainer)
        self._record(trainer, member)
        self._finish(member)

    def _record(self, trainer: Trainer, member: Member) -> int | None:
        """Returns how many steps have been made, unless that is recorded already."""
        # Unlike `global_step`, this rises by one for each commit, however many optimizers there are.
        steps = trainer.fit_loop.epoch_loop._batches_that_stepped
        if self._start is None:
            self._start = self._stage.read("start", Start) or Start(steps, member.size, member.workers)
            self._stage.write("start", self._start)
        if (count := steps - self._start.steps_before) == self._recorded:
            return None
        self._recorded = count
        self._stage.add(Record(count, trainer.global_step, *member.id, *digests_of(trainer)))
        return count

    def _kill_if_due(self, member: Member, count: int, global_step: int) -> None:
        kills = self._stage.kills()
        for role, due in list(self._plan.kills.items())[len(kills) :][:1]:
            is_chosen = member.leads if role == "leader" else member.slot == member.size - 1 and not member.leads
            if is_chosen and count >= due and all(kill.count < count for kill in kills):
                self._stage.write(role, Kill(role, count, global_step, *member.id))
                flush_console()
                os.kill(os.getpid(), signal.SIGKILL)

    def _finish(self, member: Member) -> NoReturn:
        """Not by `should_stop`, which `min_epochs` overrules, and which goes on to the hooks that end training."""
        if len(member.live) < member.size:
            self._stage.give_up("A replica was lost too near the last step to be healed. See the output above.")
        flush_console()
        self._stage.mark_finished(member.slot)
        _hold(member, lambda: False, self._start_timeout_s + ENDED_WITHIN_S)
        raise ReplicaFailed("Some replicas did not reach the rehearsal's last step. See the output above.")


def _member_of(trainer: Trainer) -> Member:
    return vars(trainer.strategy)["_replica"].member


def _hold(member: Member, until: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not until():
        if time.monotonic() > deadline:
            return False
        member.vitals.progress += 1  # This is no stall.
        time.sleep(_POLL_EVERY_S)
    return True
