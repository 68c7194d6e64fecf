import numpy as np
import pytest

from gradsight._stats.profile import Profile
from gradsight._stats.reach import Reach, reach


@pytest.mark.parametrize(
    ("norms", "expected"),  # in the order in which the gradient meets them
    [
        (0.5 ** np.arange(20), Reach("falls", 0, 7, 1)),
        (2.0 ** -np.arange(1000, 1100), Reach("falls", 0, 7, 1)),
        ([0, 0, 1, 0.1, 0.001, 0], Reach("falls", 2, 2, 1)),
        ([1, 0.001, 0.5, 0.001], Reach("falls", 0, 1, 1, returns=True)),
        ([1, 64, 8, 0.5], Reach("falls", 1, 2, 64)),
        ([4e-38, 2e-38, 0, 0], Reach("stops", 0, 2, 1)),
        ([1, 2, 0.5, 0.03], Reach("lasts", 1, 2, 2)),
        ([0, 1, 1], Reach("lasts", 1, 1, 1)),
        ([3], Reach("lasts", 0, 0, 1)),
        ([1, 8, 64], Reach("grows", 2, 0, 64)),
        ([0, 0], Reach("zero")),
        ([], Reach("zero")),
        ([1, 1e-9, np.inf, np.nan], Reach("not-finite", 2)),
    ],
)
def test_reach_is_the_same_in_either_direction(norms, expected):
    norms, time = np.array(norms, float), np.arange(len(norms))
    assert reach(Profile(time, norms), backwards=True) == expected
    mirrored = reach(Profile(time, norms[::-1]))
    assert (mirrored.outcome, mirrored.growth) == (expected.outcome, expected.growth)
    assert expected.start is None or mirrored.start == len(norms) - 1 - expected.start


def test_padding_is_not_a_step():
    assert reach(Profile(np.array([0, 1, 50]), np.array([0.001, 0.1, 1]))) == Reach(
        "falls", 50, 2, 1
    )
