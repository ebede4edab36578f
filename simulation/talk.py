"""The toy's own collectives, which take the ways through a member that those of `torch.distributed` take."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_ft.engine.exits import PhaseLost
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Trait
from lightning_ft.engine.step import Step
from simulation.habits import Habit, Habits, Handling, mix
from simulation.scenario import Point


class WrappedError(Exception):
    """What a library has made of an exception of ours."""


class Talk:
    """Each call says a word, and returns a digest of all that was said."""

    def __init__(self, member: Member, step: Step, habits: Habits, passes: Callable[[Point], None]) -> None:
        self._member, self._habits, self._passes = member, habits, passes
        self._phases, self._policy = step.phases, step.policy

    def in_step(self, word: int, step: int) -> int:
        heard = 0
        if self._habits.shows(Habit.COLLECTIVE, step):
            heard += self._transfer(Trait.COLLECTIVE, lambda channel: mix(*channel.all_gather(word)))
        if self._habits.shows(Habit.PAIR, step) and self._member.slot >= self._member.size - 2:
            heard += self._transfer(Trait.COLLECTIVE, lambda channel: _swap_within_pair(channel, word))
        return heard

    def in_hook(self, word: int) -> int:
        member = self._member

        def gather(channel: Any) -> list[int]:
            return list(channel.all_gather(word))

        self._phases.note(Trait.TALKS, "a hook's collective needs every replica")
        if member.needs_everyone:
            return self._transfer(Trait.TALKS, lambda channel: mix(*gather(channel)))
        words = member.commit("the agreement on a hook's collective", lambda: member.run(gather))
        if len(words) < member.size:
            self._policy.note(Trait.INEXACT, "a hook's collective lacks a rank's part")
        return mix(*words)

    def _transfer(self, trait: Trait, work: Callable[[Any], int]) -> int:
        self._passes(Point.PLAIN_TRANSFER)
        try:
            self._phases.note(trait, "a collective")
            return self._member.transfer(work)
        except PhaseLost as lost:
            if self._habits.handling is Handling.SWALLOWS:
                return -1
            if self._habits.handling is Handling.WRAPS:
                raise WrappedError from lost
            raise


def _swap_within_pair(channel: Any, word: int) -> int:
    peer, theirs = 2 * channel.size - 3 - channel.rank, torch.empty(1)
    channel.transfer([(peer, torch.tensor([float(word)]))], [(peer, theirs)])
    return mix(word, int(theirs)) if channel.rank < peer else mix(int(theirs), word)
