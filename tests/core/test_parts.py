"""Reading an index as NumPy does."""

import numpy as np
import pytest

from gradsight._core.errors import GradsightError
from gradsight._core.parts import Part


def part(index):
    return Part.of("V", (4, 3), index, lambda item: item)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ([0, 4], "index 4 is out of range on axis 0"),
        (np.s_[:, -4], "index -4 is out of range on axis 1"),
        (np.ones(3, bool), r"mask has shape \(3,\)"),
        ([0.5], "float64"),
        ((0, 0, 0), "too many axes"),
        (([0, 1], [0, 1, 2]), "np.ix_"),
        ("rows", "'touched'"),
    ],
)
def test_a_bad_index_names_the_variable_and_the_cause(index, cause):
    with pytest.raises(GradsightError, match=f"'V'.*{cause}"):
        part(index)


@pytest.mark.parametrize("index", [..., np.s_[:], np.s_[:, :], np.s_[None, ...], ()])
def test_an_index_may_choose_everything(index):
    assert part(index).is_whole


def test_negative_positions_count_from_the_end():
    [pick] = part(np.s_[..., [-1, 0]]).picks
    assert (pick.axes, pick.values.tolist()) == ((1,), [2, 0])
