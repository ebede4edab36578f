"""Who is blamed, for links that are down in the ways that clusters have."""

import itertools

import pytest

from lightning_ft.transport.blame import Standing, find_culprits, repeat_offenders
from lightning_ft.transport.device_meeting import Outcome


def blamed(hosts, *, ports=(), dead=(), new=(), raises=False):
    """`hosts` has a letter for each rank. Those in `ports` reach no other machine, and those in `dead` no other GPU."""

    def probe(groups):
        assert len(set(ranks := list(itertools.chain(*groups)))) == len(ranks)
        outcomes = [Outcome()] * len(hosts)
        for group in (group for group in groups if len(group) > 1):
            faulty = set(group) & {*dead, *(ports if hosts[group[0]] != hosts[group[1]] else ())}
            for rank in group if faulty else ():
                outcomes[rank] = Outcome("down", is_own=raises and rank in faulty)
        return outcomes

    return set(find_culprits([Standing(h, rank not in new, 0) for rank, h in enumerate(hosts)], probe).culprits)


@pytest.mark.parametrize("hosts", ["aaa", "aaaa", "aaaaaaaa", "abc", "aabb", "aaaabbbb", "aaaabbbcc"])
def test_one_bad_gpu_is_found_wherever_it_is(hosts):
    for rank in range(len(hosts)):
        assert blamed(hosts, dead=[rank]) == {rank}
        assert blamed(hosts, ports=[rank]) == ({rank} if len(set(hosts)) > 1 else set())


@pytest.mark.parametrize("hosts", ["aaaaaa", "aaabbb", "aabbcc"])
def test_so_are_two(hosts):
    for ranks in itertools.combinations(range(len(hosts)), 2):
        assert blamed(hosts, dead=ranks) == set(ranks)


@pytest.mark.parametrize("hosts", ["aabbcc", "aaaabbbbc", "aaaabbbbccccdddd"])
def test_a_machine_whose_network_is_down_is_blamed_whole(hosts):
    for host in set(hosts):
        ranks = {rank for rank, each in enumerate(hosts) if each == host}
        assert blamed(hosts, ports=ranks) == ranks


def test_of_two_sides_the_smaller_leaves_or_else_the_newer_or_else_the_one_that_raised():
    assert blamed("abb", ports=[1, 2]) == {0}
    assert blamed("aa", dead=[1], new=[0], raises=True) == {0}
    assert blamed("aa", dead=[0], raises=True) == {0}
    assert blamed("aabb", ports=[0, 1]) == {2, 3}


def test_nobody_is_blamed_when_no_link_works():
    assert not blamed("aabbcc", ports=range(6))
    assert not blamed("aabb", ports=range(4), new=range(4))


def test_errors_under_load_count_against_a_minority_only():
    assert repeat_offenders([Standing("a", True, strikes) for strikes in (3, 2, 0)]) == [0]
    assert repeat_offenders([Standing("a", True, strikes) for strikes in (3, 3, 0)]) == []
