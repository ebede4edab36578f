"""What only one replica knows: its attributes, its place in its streams, and what it has seen the program do.

Every member keeps every slot's, so that any donor can give a replacement its predecessor's, and a snapshot has all.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning_ft.attributes.records import Record, is_blank
from lightning_ft.engine.interfaces import Rewindable
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Findings, Policy, Trait
from lightning_ft.membership.replicas import twins_among

_Change = tuple[int, Record]
"""How many pieces of the last record stay, and what follows them."""


class Statement(NamedTuple):
    """A member's part of a census, which rides on a round."""

    findings: Findings
    changes: dict[str, _Change] | None
    """None if the member has not looked."""
    bookmarks: list[Any]


class Census:
    """Keeps the slots' own states alike on all members, and tells the policy what follows from them."""

    def __init__(self, model: Rewindable, member: Member, policy: Policy) -> None:
        self.attributes: dict[int, dict[str, Record]] = {}
        """By slot, those that have ever changed."""
        self.bookmarks: dict[int, list[Any]] = {}
        self.common: set[str] = set()
        """The attributes that several replicas were last seen to change alike."""
        self.personal: set[str] = set()
        """Those that they were last seen to differ in, or to which a takeover has added."""
        self.dormant: dict[str, dict[str, str]] = {}
        """By attribute and trait, what would have been found if the attribute mattered. A collective makes it."""
        self.is_current = False
        """Whether one has been held at this boundary."""
        self._model = model
        self._member = member
        self._policy = policy
        self._follows_commit = False

    def statement(self, *, looks: bool, thorough: bool = False) -> Statement:
        return self.begin_statement(looks=looks, thorough=thorough)()

    def begin_statement(self, *, looks: bool, thorough: bool = False) -> Callable[[], Statement]:
        """Of how things are now. Only the function that it returns waits for a device."""
        for name in filter(self._model.is_pooled, self.dormant):
            for trait, reason in self.dormant[name].items():
                self._policy.note(Trait[trait], reason)
        records = self._model.look(thorough=thorough) if looks else None
        news, bookmarks = self._policy.news, self._model.bookmarks()
        return lambda: Statement(news, None if records is None else self._changes(records), bookmarks)

    def hold(self, *, thorough: bool) -> None:
        own = self.statement(looks=True, thorough=thorough)
        self.take_in(self._member.gather("the start of a step", lambda: own))
        self.is_current = True

    def hold_alone(self) -> None:
        """When no round can be made. What follows for the other slots is worked out as for any that are absent."""
        self.take_in({self._member.slot: self.statement(looks=True, thorough=True)._replace(bookmarks=[])})

    def remember(self) -> Callable[[], None]:
        """Returns a function that forgets all that is taken in from now on."""
        attributes, bookmarks = copy_attributes(self.attributes), dict(self.bookmarks)

        def forget() -> None:
            self.attributes, self.bookmarks = attributes, bookmarks

        return forget

    def restore(self, attributes: Mapping[int, Mapping[str, Record]]) -> None:
        """From a snapshot. A step may be taken over before any of them is seen to change again."""
        self.attributes = copy_attributes(attributes)
        for name in sorted({name for own in attributes.values() for name in own}):
            size, workers = self._member.size, self._member.workers
            records = {(slot % workers, attributes.get(slot, {}).get(name)) for slot in range(size)}
            if len(records) > workers and self._model.matters(name):
                self._policy.note(Trait.OWN_STATE, f"{name} differs between the replicas")

    def set_apart(self, names: set[str]) -> None:
        self.common -= names
        self.personal |= names

    def take_in(self, statements: Mapping[int, Statement], *, of_commit: bool = False) -> None:
        """`of_commit`: they are from a step's commit, which hooks follow."""
        before: dict[str, dict[int, Record | None]] = {}
        for slot, statement in statements.items():
            if statement.bookmarks:
                self.bookmarks[slot] = statement.bookmarks
            for name in statement.changes or ():
                if name not in before:
                    before[name] = {each: own.get(name) for each, own in self.attributes.items()}
        findings = [statement.findings for statement in statements.values()]
        for slot, statement in statements.items():
            for name, (kept, pieces) in (statement.changes or {}).items():
                own = self.attributes.setdefault(slot, {})
                own[name] = own.get(name, ())[:kept] + pieces
        findings += [self._compare(name, old, list(statements)) for name, old in before.items()]
        self._follows_commit = of_commit and all(each.changes is not None for each in statements.values())
        self._policy.agree(*findings)

    def _changes(self, records: Mapping[str, Record]) -> dict[str, _Change]:
        known = self.attributes.get(self._member.slot, {})
        return {name: _change(known.get(name, ()), now) for name, now in records.items() if now != known.get(name)}

    def _compare(self, name: str, old: Mapping[int, Record | None], present: list[int]) -> Findings:
        """Judges an attribute that has changed, and works out what it would be on the absent slots, if it can."""
        workers, matters = self._member.workers, self._model.matters(name)
        twins = [twins_among(present, index, workers) for index in range(workers)]
        alikes = [self._alike_on(slots, name) for slots in twins]
        findings: Findings = {}
        if None in alikes:
            self.set_apart({name})
            findings[Trait.OWN_STATE] = f"{name} differs between the replicas"
            if self._follows_commit:
                findings[Trait.LATE] = f"{name} changes after the update"
        elif len(present) > workers:
            self.common.add(name)
            self.personal.discard(name)
        for slot in (slot for slot in range(self._member.size) if slot not in present):
            own, alike = self.attributes.setdefault(slot, {}), alikes[slot % workers]
            if alike == ():
                continue
            moves_along = old.get(slot) == old.get(min(twins[slot % workers], default=-1)) and name not in self.personal
            if alike is not None and (moves_along or is_blank(alike)):
                own[name] = alike
                if name in self.common or is_blank(alike):
                    continue
            elif not matters:
                own.pop(name, None)
            findings[Trait.INEXACT] = f"{name} has changed without replica {slot}, whose own value is unknown"
        if not matters:
            kept = self.dormant.get(name, {})
            if all(alike is not None and (not alike or is_blank(alike)) for alike in alikes):
                kept.pop(Trait.INEXACT.name, None)
            self.dormant[name] = {trait.name: reason for trait, reason in findings.items()} | kept
        return findings if matters else {}

    def _alike_on(self, slots: list[int], name: str) -> Record | None:
        """None if they differ, and empty if it has changed on none of these twins."""
        records = {self.attributes.get(slot, {}).get(name, ()) for slot in slots}
        return records.pop() if len(records) == 1 else None


def copy_attributes(attributes: Mapping[int, Mapping[str, Record]]) -> dict[int, dict[str, Record]]:
    """A census changes each slot's table in place, but never a record."""
    return {slot: dict(own) for slot, own in attributes.items()}


def _change(old: Record, new: Record) -> _Change:
    kept = len(old) if new[: len(old)] == old else 0
    return kept, new[kept:]
