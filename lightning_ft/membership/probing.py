"""Whom a machine probes to find out whether the network lets it take part in a view."""

from enum import Enum

from lightning_ft.membership.records import Host, State

_MOST_PROBED_IN_FULL = 32


class Answer(Enum):
    ANSWERED = "answered"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"


def peers_to_probe(state: State, block: int) -> list[Host]:
    """All of a small view's machines. In a large one, the leader's and those at powers of two round the ring."""
    if state.view is None:
        return []
    others = sorted(state.hosts.keys() - {block, *state.absent})
    if len(others) >= _MOST_PROBED_IN_FULL:
        after = sum(other < block for other in others)
        hops = [2**power for power in range(len(others).bit_length())]
        chosen = {others[index % len(others)] for hop in hops for index in (after + hop - 1, after - hop)}
        others = sorted(chosen | ({state.view.leader // state.spec.block_size} & set(others)))
    return [state.hosts[other] for other in others]
