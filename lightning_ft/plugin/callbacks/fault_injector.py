"""Real faults on a schedule, for rehearsing."""

import os
import random
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_ft.errors import ConfigurationError, UnrelatedFailure
from lightning_ft.events import flush_console
from lightning_ft.plugin.sharding.sizes import sizes_of
from lightning_ft.settings import check_choice, check_count

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "leave": signal.SIGTERM}


class InjectedFault(UnrelatedFailure):
    """What a fault of the kind "raise" raises."""


@dataclass(frozen=True)
class Fault:
    """Strikes the replica in slot `replica` at the start of a batch, once `step` steps are committed.

    If that slot is empty just then, it strikes the next replica there. Where replicas are sharded, a slot is one
    worker, and its number is that worker's global rank.
    """

    replica: int
    step: int
    kind: Literal["kill", "freeze", "leave", "raise"] = "kill"

    def __post_init__(self) -> None:
        check_count("replica", self.replica, least=0)
        check_count("step", self.step, least=0)
        check_choice("kind", self.kind, *_SIGNALS, "raise")


class FaultInjector(Callback):
    """Fires each fault once a run. A resumed run skips those that were due before the step that it starts from."""

    def __init__(self, faults: Iterable[Fault | Mapping[str, Any]] = ()) -> None:
        self.faults = [fault if isinstance(fault, Fault) else _from_mapping(fault) for fault in faults]
        self._draw: tuple[int, int] | None = None
        self._asked: set[str] = set()

    @classmethod
    def random(cls, every: int, seed: int = 0) -> "FaultInjector":
        """Kills one replica, or worker, in each stretch of `every` steps. Which, and when, follows from `seed`."""
        check_count("every", every, least=1)
        injector = cls()
        injector._draw = (every, seed)
        return injector

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (self.faults or self._draw) and not hasattr(trainer.strategy, "_claim"):
            raise ConfigurationError(
                f"FaultInjector needs FaultTolerantStrategy: under {type(trainer.strategy).__name__} the first fault "
                "would end the run."
            )
        for fault in self.faults:
            if fault.replica >= trainer.world_size:
                slots = "workers" if sizes_of(trainer).workers > 1 else "replicas"
                raise ConfigurationError(f"{fault}: the run has {slots} 0 to {trainer.world_size - 1} only.")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for key, fault in self._candidates(trainer).items():
            if fault.replica == trainer.global_rank and fault.step <= trainer.global_step and key not in self._asked:
                self._asked.add(key)
                if trainer.strategy._claim(key, fault.step):  # type: ignore[attr-defined]
                    _strike(fault)

    def _candidates(self, trainer: Trainer) -> dict[str, Fault]:
        if self._draw is None:
            return {f"{index}: {fault}": fault for index, fault in enumerate(self.faults)}
        every, seed = self._draw
        stretch = trainer.global_step // every
        generator = random.Random(f"{seed}/{stretch}")
        fault = Fault(generator.randrange(trainer.world_size), stretch * every + generator.randrange(every))
        return {f"drawn: {fault}": fault}


def _from_mapping(fields: Mapping[str, Any]) -> Fault:
    try:
        return Fault(**fields)
    except TypeError:
        raise ConfigurationError(f"{fields!r}: expected a Fault, or a mapping with replica, step and kind.") from None


def _strike(fault: Fault) -> None:
    if fault.kind == "raise":
        raise InjectedFault(f"as scheduled for step {fault.step}")
    flush_console()
    os.kill(os.getpid(), _SIGNALS[fault.kind])
