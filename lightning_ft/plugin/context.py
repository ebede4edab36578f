"""What all parts of a replica share."""

from dataclasses import dataclass

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_ft.data.seeds import derive, reseed
from lightning_ft.engine.member import Member
from lightning_ft.events import EventLog, say
from lightning_ft.ipc.vitals import Vitals
from lightning_ft.settings import Settings
from lightning_ft.transport.backend import GradientBackend


@dataclass
class Context:
    trainer: Trainer
    member: Member
    vitals: Vitals
    settings: Settings
    events: EventLog
    size: int
    seed: int
    gradient_backend: GradientBackend

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def slot(self) -> int:
        return self.member.replica_id.slot

    @property
    def callbacks(self) -> list[Callback]:
        return callbacks_of(self.trainer)

    @property
    def user_callbacks(self) -> list[Callback]:
        return [c for c in self.callbacks if type(c).__module__.partition(".")[0] not in ("lightning", "lightning_ft")]

    def reseed(self, *coordinates: int | str) -> None:
        reseed(derive(self.seed, *coordinates))

    def event(self, name: str, *, step: int | None = None, **details: object) -> None:
        step = self.trainer.global_step if step is None else step
        self.events.write(name, replica=self.slot, incarnation=self.member.replica_id.incarnation, step=step, **details)

    def announce(self, line: str) -> None:
        """Prints a line that every member would print."""
        if self.member.leads:
            say(line)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def set_logging_rank(rank: int) -> int:
    """Sets the rank that `rank_zero_only`, and so every logger, goes by. Returns the one before."""
    before: int = vars(rank_zero_only)["rank"]
    vars(rank_zero_only)["rank"] = rank
    return before
