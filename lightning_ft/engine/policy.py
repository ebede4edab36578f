"""What a step does about a lost replica, the reduction that it uses, and which promises then hold."""

from collections.abc import Iterable, Sequence

import torch

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.errors import ConfigurationError
from lightning_ft.settings import Settings
from lightning_ft.transport.backend import uses_nccl

_MOST_REPLICAS_FOR_ORDERED = 32
Window = tuple[int, tuple[int, ...]]
"""A shard, and the positions of the batches that it owed to one optimizer step."""

_GOLDEN_RATIO = 0.6180339887498949
"""The fractional parts of its multiples are spread evenly over any run of steps."""


def uses_ordered_reduction(settings: Settings, size: int, device: torch.device) -> bool:
    if settings.reduction != "auto":
        return settings.reduction == "ordered"
    on_gloo = not uses_nccl(device, settings.process_group_backend)
    is_cheap = on_gloo and size <= _MOST_REPLICAS_FOR_ORDERED
    return is_cheap or torch.are_deterministic_algorithms_enabled()


class Policy:
    """The batch policy and the reduction. They change only on facts that every member learns in the same step."""

    def __init__(self, settings: Settings, size: int, device: torch.device, log: ReplicaLog) -> None:
        self._chosen = settings.batch_policy
        self._device = device
        self._log = log
        self.ordered = uses_ordered_reduction(settings, size, device)
        self.obstacle: str | None = None
        """Why one replica cannot compute another's batch."""

    @property
    def fixed(self) -> bool:
        return self.obstacle is None and self._chosen != "elastic"

    def rule_out_takeover(self, obstacle: str, *, announce: bool = False) -> None:
        if self._chosen == "fixed":
            raise ConfigurationError(
                f"batch_policy='fixed' needs survivors to compute a lost replica's batches, which they cannot with "
                f"{obstacle}. Use batch_policy='elastic' or 'auto'."
            )
        if self.obstacle is None:
            self.obstacle = obstacle
            if announce:
                self._log.announce(self.describe())

    def describe(self) -> str:
        if self.obstacle:
            exact = f"no, because a lost replica's batches cannot be redone with {self.obstacle}"
        elif not self.fixed:
            exact = "no, because the elastic policy moves a lost replica's batches to later steps"
        elif self._device.type == "cuda" and not _kernels_are_deterministic():
            exact = "no, because GPU kernels round differently each time without Trainer(deterministic=True)"
        else:
            exact = "yes" if self.ordered else "no, because the native reduction's order depends on who is alive"
        policy, reduction = "fixed" if self.fixed else "elastic", "ordered" if self.ordered else "native"
        return f"batch policy: {policy}; reduction: {reduction}; bit-exact: {exact}"


def _kernels_are_deterministic() -> bool:
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    return strict and not torch.backends.cudnn.benchmark


class Backlog:
    """The batches that steps went without, spread over the members and the epoch's rest. All keep the same one."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.windows = list(windows)

    def share_of(self, slot: int, members: Sequence[int], steps_left: int, turn: int) -> list[Window]:
        """What `slot` makes up in this step, one of `steps_left` in the epoch. `turn` rotates the extra work."""
        # Rounding the rate up would slow every step of an outage, and rounding it down would leave all to the end.
        due = self.windows[: int(len(self.windows) / max(steps_left, 1) + turn * _GOLDEN_RATIO % 1)]
        return [window for number, window in enumerate(due) if members[(turn + number) % len(members)] == slot]

    def settle(self, made_up: Iterable[Window], missed: Iterable[Window]) -> None:
        done = set(made_up)
        self.windows = [window for window in self.windows if window not in done] + list(missed)

    def give_up(self) -> list[Window]:
        windows, self.windows = self.windows, []
        return windows
