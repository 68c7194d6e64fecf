import fnmatch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight import GradsightError
from gradsight._core import patterns
from gradsight._core.patterns import ElementPattern

NAMES = ["dense", "dense/kernel", "dense_1/kernel", "block/dense/kernel", "a*", "ab"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("a/.*?(\n", max_size=5), st.text("a/.(\n", max_size=5))
def test_wildcards_match_as_in_a_shell_but_cross_slashes(pattern, name):
    assert patterns.matches(pattern, name) == fnmatch.fnmatchcase(name, pattern)


@pytest.mark.parametrize("name", ["dense", "dense/kernel", "dense#2", "dense:logits"])
def test_a_layer_covers_its_weights_calls_and_parts(name):
    assert patterns.covers("dense", name)


@pytest.mark.parametrize("name", ["dense_1", "block/dense", "dens"])
def test_a_layer_covers_no_namesake(name):
    assert not patterns.covers("dense", name)


def test_selecting_keeps_the_order_of_the_names_and_an_exact_name_wins():
    assert patterns.select(["*/kernel", "dense", "dense/*"], NAMES) == NAMES[:4]
    assert patterns.select("a*", NAMES) == ["a*"]


def test_no_match_offers_the_nearest_names():
    with pytest.raises(GradsightError, match="nearest names are 'dense/kernel'"):
        patterns.select("dense/kernal", NAMES)


def test_several_matches_are_listed_where_one_is_needed():
    with pytest.raises(GradsightError, match="could mean 'dense/kernel', 'dense_1/kernel'"):
        patterns.select_one("d*/kernel", NAMES)


@pytest.mark.parametrize("wrong", [3, "", ["a", None], b"a"])
def test_what_is_not_a_pattern_is_refused_by_its_arguments_name(wrong):
    with pytest.raises(GradsightError, match="include= takes a name"):
        patterns.as_patterns(wrong, "include")


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("w", np.s_[...]),
        ("w[2, 0]", np.s_[2, 0]),
        ("w[-1,-2]", np.s_[-1, -2]),
        ("w[1,]", np.s_[1]),
        ("w[:3]", np.s_[:3]),
        ("w[::-2, 1:]", np.s_[::-2, 1:]),
        ("w[..., 1]", np.s_[..., 1]),
        ("w[[0, 3], [1, 2]]", np.s_[[0, 3], [1, 2]]),
        ("w[2:2]", np.s_[2:2]),
    ],
)
def test_an_index_means_what_it_does_in_numpy(text, index):
    expected = sorted(np.arange(12).reshape(4, 3)[index].ravel())
    pattern = ElementPattern.parse(text)
    assert pattern.name == "w"
    assert pattern.places((4, 3)).tolist() == expected
    assert pattern.count((4, 3)) == len(expected)


def test_a_scalar_has_one_element_and_a_huge_weight_is_counted_without_listing():
    assert ElementPattern.parse("w").places(()).tolist() == [0]
    assert ElementPattern.parse("w").count((10**6, 10**6)) == 10**12


@pytest.mark.parametrize("text", ["w[]", "w[x]", "w[1.5]", "w[1:2:3:4]", "w[len('a')]"])
def test_an_index_that_cannot_be_read_is_refused(text):
    with pytest.raises(GradsightError, match="cannot be read"):
        ElementPattern.parse(text)


@pytest.mark.parametrize("text", ["w[4]", "w[0, 0, 0]", "w[[0, 1], [0, 1, 2]]"])
def test_an_index_that_does_not_fit_names_the_shape(text):
    with pytest.raises(GradsightError, match=r"shape \(4, 3\)"):
        ElementPattern.parse(text).places((4, 3))


def test_elements_are_labelled_by_their_index():
    assert patterns.element_labels(np.array([0, 7]), (4, 3)) == ["[0, 0]", "[2, 1]"]
