"""Finds out whose link is down, when the devices of a view cannot form a group although their hosts can talk.

Each rank first tries a group of one. Then pairs try, on different machines if there are several, since GPUs of one
machine reach each other without its network. A rank is to blame if it fails with one that has succeeded with another.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import msgspec

from lightning_ft.transport.device_meeting import Outcome

Probe = Callable[[list[tuple[int, ...]]], list[Outcome]]
"""Tries groups of these ranks, all at once. Returns every rank's outcome."""

_MOST_BLIND_ROUNDS = 3
"""Without any pair that works. With one bad rank of three, the third pair does."""

_MOST_STRIKES = 3


class Standing(msgspec.Struct, array_like=True):
    """What a rank says of itself before a set-up."""

    host: str
    has_summed: bool
    strikes: int
    """In how many views in a row its backend has raised in a sum, after a set-up that went well."""
    has_waited_in_vain: bool = False
    """For a sum, since the last that succeeded."""


class Verdict(msgspec.Struct):
    culprits: dict[int, str]
    """By rank, an error that it had."""
    some_link_works: bool = True


def needs_load(standings: Sequence[Standing]) -> bool:
    """Whether tries should carry more than a few bytes. One strike is no reason, since a peer's loss may cause it."""
    return any(standing.has_waited_in_vain or standing.strikes > 1 for standing in standings)


def repeat_offenders(standings: Sequence[Standing]) -> list[int]:
    """A link can carry a probe, and still fail under load. If most do, the cause is elsewhere."""
    offenders = [rank for rank, standing in enumerate(standings) if standing.strikes >= _MOST_STRIKES]
    return offenders if 2 * len(offenders) <= len(standings) else []


def find_culprits(standings: Sequence[Standing], probe: Probe) -> Verdict:
    ranks = range(len(standings))
    alone = {rank: each.error for rank, each in enumerate(probe([(rank,) for rank in ranks])) if each.error}
    if alone:
        return Verdict(alone) if len(alone) < len(ranks) else Verdict({}, some_link_works=False)
    hosts = [standing.host for standing in standings]
    sides: Sequence[object] = hosts if len(set(hosts)) > 1 else ranks
    proven: set[int] = set()
    failed: dict[int, dict[int, Outcome]] = defaultdict(dict)
    rounds = 0
    while (proven or rounds < _MOST_BLIND_ROUNDS) and (pairs := _next_pairs(sides, proven, failed)):
        rounds, outcomes = rounds + 1, probe(pairs)
        for first, second in pairs:
            if error := outcomes[first].error or outcomes[second].error:
                failed[first][second] = Outcome(error, outcomes[first].is_own)
                failed[second][first] = Outcome(error, outcomes[second].is_own)
            else:
                proven |= {first, second}
    blamed = set(ranks) - proven if proven else _weaker_of_two_sides(standings, sides, failed)
    anybodys = next((outcome.error for each in failed.values() for outcome in each.values()), "")
    errors = {rank: next((each.error for each in failed[rank].values()), anybodys) for rank in sorted(blamed)}
    return Verdict(errors, some_link_works=bool(proven))


def _next_pairs(
    sides: Sequence[object], proven: set[int], failed: dict[int, dict[int, Outcome]]
) -> list[tuple[int, ...]]:
    """A partner for as many as possible of those about whom there is doubt: a proven one, once there are any."""
    seen: Counter[object] = Counter()
    turns = []  # so that neighbours in the order below are on different sides
    for side in sides:
        turns.append(seen[side])
        seen[side] += 1
    doubtful = [rank for rank in range(len(sides)) if rank not in proven and not failed[rank].keys() & proven]
    doubtful.sort(key=lambda rank: (len(failed[rank]), turns[rank]))
    free = dict.fromkeys(sorted(proven) or doubtful)
    pairs: list[tuple[int, ...]] = []
    for rank in doubtful:
        if proven or rank in free:
            partner = next((each for each in free if sides[each] != sides[rank] and each not in failed[rank]), None)
            if partner is not None:
                del free[partner]
                free.pop(rank, None)
                pairs.append((min(rank, partner), max(rank, partner)))
    return pairs


def _weaker_of_two_sides(
    standings: Sequence[Standing], sides: Sequence[object], failed: dict[int, dict[int, Outcome]]
) -> set[int]:
    """With no third to ask, either can go on without the other. Before any training, only evidence counts."""
    parties = [[rank for rank, each in enumerate(sides) if each == side] for side in dict.fromkeys(sides)]
    if len(parties) != 2:
        return set()

    def strength(party: list[int]) -> tuple[int, bool, bool]:
        has_raised = any(outcome.is_own for rank in party for outcome in failed[rank].values())
        return len(party), any(standings[rank].has_summed for rank in party), not has_raised

    first, second = map(strength, parties)
    if first == second and not first[1]:
        return set()
    return set(parties[first >= second])
