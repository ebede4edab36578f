"""What a step does about a lost replica, the reduction that it uses, and which promises then hold."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum

import torch

from lightning_ft.errors import ConfigurationError
from lightning_ft.membership.views import Patience
from lightning_ft.settings import Settings
from lightning_ft.transport.backend import uses_nccl

_MOST_REPLICAS_FOR_ORDERED = 32
Window = tuple[int, tuple[int, ...]]
"""A shard, and the positions of the batches that it owed to one optimizer step."""


def uses_ordered_reduction(settings: Settings, replicas: int, device: torch.device) -> bool:
    if settings.reduction != "auto":
        return settings.reduction == "ordered"
    on_gloo = not uses_nccl(device, settings.process_group_backend)
    is_cheap = on_gloo and replicas <= _MOST_REPLICAS_FOR_ORDERED
    return is_cheap or torch.are_deterministic_algorithms_enabled()


class Trait(str, Enum):
    """Something that the program has been seen to do. Each is noted with a clause that says where."""

    COLLECTIVE = "collective"
    """A step cannot be computed without every rank."""
    UNSHARED = "unshared"
    """No replica can compute another's batch, but a step can go without it."""
    RANKED = "ranked"
    """Another replica would get other gradients from the same batch."""
    OWN_STATE = "own state"
    """The replicas' attributes differ."""
    CHANGES = "changes"
    """A step changes more than gradients and buffers."""
    TALKS = "talks"
    """Hooks or evaluation steps make collectives."""
    LISTENS = "listens"
    """They make some that have no answer without one certain rank."""
    LATE = "late"
    """What cannot be done without a lost replica goes on after the update, so the update has to be undoable."""
    INEXACT = "inexact"
    """Not a reason to wait: a fault has changed the result, or would."""


Findings = dict[Trait, str]


class Policy:
    """The batch policy and the reduction. What the members do alike depends only on traits that they have agreed on."""

    def __init__(self, settings: Settings, size: int, device: torch.device, workers: int = 1) -> None:
        self.device = device
        self.ordered = uses_ordered_reduction(settings, size // workers, device)
        self._is_sharded = workers > 1
        self._has_twins = workers == 1 or size > workers
        self.verify_every = settings.verify_every
        self.replacement_timeout = settings.replacement_timeout
        self.traits: Findings = {}
        self.goes_without = False
        """Whether the wait for a replacement has been given up, until all slots are filled again."""
        self.on_agreement: Callable[[], None] = lambda: None
        self._chosen = settings.batch_policy
        self._news: Findings = {}
        if self.verify_every and self._rounds_freely:
            raise ConfigurationError(
                "verify_every compares bits, and GPU kernels round differently each time. Pass "
                "Trainer(deterministic=True)."
            )

    @property
    def news(self) -> Findings:
        """What this replica has seen, and the others may not know."""
        return dict(self._news)

    def note(self, trait: Trait, reason: str) -> None:
        is_alone = trait in (Trait.COLLECTIVE, Trait.UNSHARED)
        if is_alone and self._chosen == "fixed":
            raise ConfigurationError(
                f"batch_policy='fixed' needs survivors to compute a lost replica's batches, which they cannot with "
                f"{reason}. Use batch_policy='elastic', 'wait' or 'auto'."
            )
        if self.verify_every and (is_alone or trait is Trait.RANKED):
            raise ConfigurationError(
                f"verify_every needs each replica to compute another's batches, and here it cannot: {reason}. Leave "
                "verify_every at None."
            )
        if trait not in self.traits:
            self._news.setdefault(trait, f"no replica can stand in for another with {reason}" if is_alone else reason)

    def agree(self, *findings: Findings) -> None:
        """Every member calls this with the same findings, at the same point."""
        new = {trait: reason for each in reversed(findings) for trait, reason in each.items()}
        if new.keys() - self.traits.keys():
            self.traits = new | self.traits
            self._news = {trait: reason for trait, reason in self._news.items() if trait not in new}
            self.on_agreement()

    @property
    def name(self) -> str:
        if self._is_sharded and self.patience == "none":
            return self._chosen
        return "wait" if self.waits else "fixed" if self.fixed else "elastic"

    @property
    def obstacle(self) -> str | None:
        """Why one replica cannot compute another's batch. All see that at the same call, before they agree on it."""
        return self.traits.get(Trait.UNSHARED) or self._news.get(Trait.UNSHARED)

    @property
    def fixed(self) -> bool:
        """Whether a step that goes on without a replica takes over its batches."""
        return self.obstacle is None and self._chosen != "elastic"

    @property
    def waits(self) -> bool:
        return self._chosen == "wait" or self._is_sharded or self.reason_to_wait is not None

    @property
    def reason_to_wait(self) -> str | None:
        is_for_siblings = self._is_sharded and self._chosen == "auto"
        return self._reason_in(self.traits) or ("a lost worker's siblings need it" if is_for_siblings else None)

    @property
    def is_about_to_wait(self) -> bool:
        return self.waits or self._reason_in(self._news) is not None

    @property
    def patience(self) -> Patience:
        if self._chosen == "wait" or (self.waits and self.traits.keys() & {Trait.COLLECTIVE, Trait.LISTENS}):
            return "all"
        if self._is_sharded:
            return "none" if self._chosen != "auto" else "siblings" if self.goes_without else "replacements"
        return "replacements" if self.waits and not self.goes_without else "none"

    @property
    def other_bits(self) -> str | None:
        """Why a takeover may not give the bits that the lost replica would have."""
        seen = self._news | self.traits
        return seen.get(Trait.RANKED) or seen.get(Trait.OWN_STATE)

    @property
    def flaw(self) -> str | None:
        """Why the run is not bit-exact."""
        if self._chosen == "elastic":
            return "the elastic policy goes on without a lost replica's batches"
        if self._rounds_freely:
            return "GPU kernels round differently each time without Trainer(deterministic=True)"
        if not self.ordered and self._has_twins:
            return "the native reduction's order depends on who is alive"
        if self._chosen == "fixed" and (reason := self.traits.get(Trait.RANKED) or self.traits.get(Trait.OWN_STATE)):
            return f"{reason}, and batch_policy='fixed' has one replica stand in for another"
        return self.traits.get(Trait.INEXACT)

    def _reason_in(self, findings: Findings) -> str | None:
        calls_for_it = _REASONS_TO_WAIT.get(self._chosen, []) if findings else []
        return next((findings[trait] for trait in calls_for_it if trait in findings), None)

    @property
    def _rounds_freely(self) -> bool:
        return self.device.type == "cuda" and not _kernels_are_deterministic()


_REASONS_TO_WAIT: dict[str, list[Trait]] = {
    "auto": [trait for trait in Trait if trait is not Trait.INEXACT],
    "elastic": [Trait.COLLECTIVE],
}


def _kernels_are_deterministic() -> bool:
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    return strict and not torch.backends.cudnn.benchmark


class Backlog:
    """The batches that steps went without, until the members make them up within the epoch. All keep the same one."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.windows = list(windows)

    def share_of(self, slot: int, members: Sequence[int], size: int, steps_left: int) -> list[Window]:
        """What `slot` makes up in this step, one of `steps_left` in the epoch.

        A step takes as long with one member's extra window as with one for each. So while more are being missed,
        they are saved up until each member can take one.
        """
        count, owed, absent = len(members), len(self.windows), size - len(members)
        rounds = max(-(-owed // (count * max(steps_left, 1))), -(-absent // count))
        if absent and steps_left > 1:
            rounds = min(rounds, owed // count)
        return self.windows[: rounds * count][members.index(slot) :: count]

    def settle(self, made_up: Iterable[Window], missed: Iterable[Window]) -> None:
        done = set(made_up)
        self.windows = [window for window in self.windows if window not in done] + list(missed)

    def give_up(self) -> list[Window]:
        windows, self.windows = self.windows, []
        return windows
