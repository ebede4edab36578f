import pytest

from lightning_ft.transport.roll_call import describe_absence, format_ranks


def test_the_message_says_who_is_missing_and_what_to_do():
    assert describe_absence([7, 5], [6, 0, 1, 2, 3, 4], 120.0, ["b", "a", "b"]) == (
        "2 of 8 ranks did not arrive within 120 s: 5, 7. Present: 0-4, 6 (hosts a, b).\n"
        "Check those ranks' logs, or raise pre_barrier_timeout."
    )
    assert describe_absence(iter([1]), iter([0]), 0.5, setting="quorum_timeout") == (
        "1 of 2 ranks did not arrive within 0.5 s: 1. Present: 0.\nCheck that rank's log, or raise quorum_timeout."
    )


@pytest.mark.parametrize(("ranks", "text"), [([], "none"), ([1, 0], "0, 1"), ([9, 2, 3, 4, 4, 0], "0, 2-4, 9")])
def test_runs_of_ranks_are_shortened(ranks, text):
    assert format_ranks(ranks) == text
