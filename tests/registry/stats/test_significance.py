import pytest
from scipy import stats

from registry.stats.significance import apply_holm_correction, decide_verdict
from sealbook import compare
from tests.registry.stats.reference_statistics import SCORES


@pytest.mark.parametrize(("margin", "p"), [(0, 0.0695317), (-0.1, 0.0286601)])
def test_the_p_values_are_the_reference_ones(margin, p):
    assert compare(SCORES, margin=margin).p == pytest.approx(p, abs=5e-8)


@pytest.mark.parametrize(
    ("expect", "margin", "expected"),
    [
        ("higher", 0, "unresolved"),
        ("higher", -0.1, "supported"),  # non-inferiority
        ("higher", 0.7, "opposite"),
        ("lower", 0.7, "supported"),
        ("lower", 0.69, "unresolved"),
        ("lower", -0.1, "opposite"),
        ("equivalent", 0.7, "supported"),
        ("equivalent", 0.69, "unresolved"),
    ],
)
def test_the_verdict_follows_from_where_the_margin_lies(expect, margin, expected):
    # The interval is [-0.036, 0.695].
    assert compare(SCORES, expect=expect, margin=margin).verdict == expected


@pytest.mark.parametrize("sign", [1, -1])
def test_with_one_seed_the_p_of_equivalence_is_twice_that_of_two_one_sided_t_tests(sign):
    scores = sign * SCORES[0]
    above = stats.ttest_1samp(scores, -0.8, alternative="greater").pvalue
    below = stats.ttest_1samp(scores, 0.8, alternative="less").pvalue
    assert compare(scores, expect="equivalent", margin=0.8).p == pytest.approx(2 * max(above, below))


def test_an_estimate_outside_the_margin_is_never_equivalent_nor_opposite():
    result = compare(SCORES + 5, expect="equivalent", margin=1)
    assert (result.p, result.verdict) == (1, "unresolved")


def test_an_estimate_on_the_margin_has_a_p_of_one():
    assert compare([-1, 1, -2, 2]).p == 1


def test_a_tiny_p_is_accurate_down_to_its_floor():
    scores = [9, 10, 11] * 10
    assert compare(scores).p == pytest.approx(stats.ttest_1samp(scores, 0).pvalue, rel=1e-6, abs=0)
    assert compare(scores * 100).p == 1e-99


@pytest.mark.parametrize(
    ("p_values", "adjusted"),
    [
        # In order: 4 x 0.005, 3 x 0.01, 2 x 0.03, and 1 x 0.04, which may not fall below the one before it.
        ([0.01, 0.04, 0.03, 0.005], [0.03, 0.06, 0.06, 0.02]),
        ([0.02, 0.02, 0.02], [0.06, 0.06, 0.06]),
        ([1.0, 0.03, 0.6], [1, 0.09, 1]),
        ([0.04], [0.04]),
        ([], []),
    ],
)
def test_holm_matches_a_hand_calculation(p_values, adjusted):
    assert apply_holm_correction(p_values) == pytest.approx(adjusted)


def test_an_adjusted_p_of_exactly_alpha_gives_a_verdict():
    assert [decide_verdict(1, "higher", 0, p, 0.05) for p in (0.05, 0.0501)] == ["supported", "unresolved"]
