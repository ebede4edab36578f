import math

from lightning_ft.supervisor.step_limit import StepLimit


def test_it_follows_the_steps_above_a_floor():
    limit = StepLimit(None, 300)
    assert [limit.seconds(step_s, 0) for step_s in (0, 0.01, 4, 30)] == [math.inf, 40, 40, 300]


def test_a_pause_raises_it_until_it_is_forgotten():
    limit, seen = StepLimit(None, 300), []
    limit.note_pause(100, in_first_step=False)
    limit.pass_time(90_000)
    limit.note_pause(30, in_first_step=False)
    for _ in range(3):
        seen.append(limit.seconds(1, 0))
        limit.pass_time(20_000)
    assert seen == [200, 60, 40]


def test_first_steps_learn_from_first_steps_alone_and_each_view_adds_time():
    limit = StepLimit(None, 300)
    assert [limit.seconds(1, views) for views in (1, 2)] == [340, 640]
    limit.note_pause(400, in_first_step=True)
    assert [limit.seconds(1, views) for views in (0, 1)] == [40, 840]


def test_a_given_one_stays():
    limit = StepLimit(7, 300)
    limit.note_pause(100, in_first_step=False)
    assert [limit.seconds(30, views) for views in (0, 1)] == [7, 307]
