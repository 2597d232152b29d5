import pytest

from fwdfwd.optim.schedules import Ramp, Schedule, expand_by_depth


def test_a_number_a_list_or_a_ramp_gives_a_value_for_each_layer():
    assert expand_by_depth(0.5, 3) == [0.5] * 3
    assert expand_by_depth([3, 1], 2) == [3, 1]
    assert expand_by_depth(Ramp(first=1, last=0), 3) == [1, 0.5, 0]
    assert expand_by_depth(Ramp(first=1, last=2), 1) == [1]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(), [1, 1, 1, 1]),
        (Schedule(to=0, after=0.5), [1, 1, 1, 0.5]),
        (Schedule(to=0, shape="cosine"), [1, 0.8536, 0.5, 0.1464]),
        (Schedule(to=1.1**3, shape="geometric", stairs=4), [1, 1.1, 1.21, 1.331]),
    ],
)
def test_a_schedule_gives_the_factors_of_its_shape(schedule, expected):
    factors = [schedule.compute_factor(step / 4) for step in range(4)]
    assert factors == pytest.approx(expected, abs=1e-4)
