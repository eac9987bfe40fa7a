"""What holds of a claim's interval whatever the scores."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from registry.stats.significance import apply_holm_correction
from sealbook import compare
from tests.registry.stats.reference_statistics import compute_crossed_interval, get_estimate_and_bounds

QUARTERS = st.integers(-20, 20).map(lambda count: count / 4)
BITS = st.sampled_from([0.0, 1.0])
ALPHAS = st.sampled_from([0.001, 0.05, 0.3])


@st.composite
def generate_arm_pairs(draw, values=(QUARTERS, BITS)):
    """Two arms, of reals or of zeros and ones."""
    shape = (2, draw(st.integers(2, 4)), draw(st.integers(4, 12)))
    return draw(arrays(float, shape, elements=draw(st.sampled_from(values)), fill=st.nothing()))


def generate_groups(arms):
    size = arms.shape[-1]
    return arrays(int, size, elements=st.integers(0, 4), fill=st.nothing()).filter(np.ptp)


def approximate_value(expected):
    return pytest.approx(expected, abs=1e-6)


@given(generate_arm_pairs([QUARTERS]), ALPHAS)
def test_the_interval_is_that_of_an_analysis_of_variance(arms, alpha):
    assume(not np.isin(arms, [0, 1]).all())
    assert get_estimate_and_bounds(compare(*arms, alpha=alpha)) == approximate_value(
        compute_crossed_interval(arms[0] - arms[1], alpha)
    )


@given(generate_arm_pairs(), ALPHAS, st.data())
def test_it_is_never_narrower_than_the_t_interval_over_seeds(arms, alpha, data):
    result = compare(*arms, alpha=alpha, groups=data.draw(st.none() | generate_groups(arms)))
    by_seed = (arms[0] - arms[1]).mean(axis=1)
    half_width = stats.t.isf(alpha / 2, len(by_seed) - 1) * by_seed.std(ddof=1) / np.sqrt(len(by_seed))
    assert result.low <= by_seed.mean() - half_width + 1e-9
    assert result.high >= by_seed.mean() + half_width - 1e-9


@given(generate_arm_pairs(), QUARTERS, st.data())
def test_swapping_the_arms_mirrors_the_interval(arms, margin, data):
    groups = data.draw(st.none() | generate_groups(arms))
    result = compare(*arms, groups=groups, margin=margin)
    swapped = compare(*arms[::-1], groups=groups, margin=-margin, expect="lower")
    assert (*get_estimate_and_bounds(swapped), swapped.p) == approximate_value(
        (-result.estimate, -result.high, -result.low, result.p)
    )
    assert swapped.verdict == result.verdict


@given(generate_arm_pairs(), ALPHAS, st.sampled_from(["higher", "lower", "equivalent"]), st.floats(0.01, 6))
def test_p_is_at_most_alpha_exactly_when_the_interval_clears_the_margin(arms, alpha, expect, margin):
    result = compare(*arms, alpha=alpha, expect=expect, margin=margin)
    assume(result.low < result.high)
    inside = -margin < result.low and result.high < margin
    clears = inside if expect == "equivalent" else not result.low <= margin <= result.high
    assert (result.p <= alpha) == clears == (result.verdict != "unresolved")


@given(generate_arm_pairs(), st.permutations(range(5)), st.data())
def test_recoding_the_groups_changes_nothing(arms, codes, data):
    groups = data.draw(generate_groups(arms))
    recoded = np.array(codes)[groups]
    for other in (recoded, recoded / 7, [f"ward {code}" for code in recoded]):
        assert compare(*arms, groups=other) == compare(*arms, groups=groups)


@given(st.permutations(range(70)))
def test_recoding_the_groups_does_not_change_their_blocks(codes):
    rng = np.random.default_rng(0)
    scores, groups = rng.normal(size=(2, 300)), rng.integers(0, 70, 300)
    options = {"statistic": "rmse", "label": np.zeros(300)}
    assert compare(scores, groups=np.array(codes)[groups], **options) == compare(
        scores, groups=groups, **options
    )


@given(generate_arm_pairs())
def test_groups_of_one_example_are_no_groups(arms):
    assert get_estimate_and_bounds(compare(*arms, groups=np.arange(arms.shape[-1]))) == approximate_value(
        get_estimate_and_bounds(compare(*arms))
    )


@given(generate_arm_pairs(), st.data())
def test_the_order_of_seeds_and_of_examples_plays_no_part_in_a_mean(arms, data):
    seeds, examples = (data.draw(st.permutations(range(size))) for size in arms.shape[1:])
    assert get_estimate_and_bounds(compare(*arms[:, seeds][:, :, examples])) == approximate_value(
        get_estimate_and_bounds(compare(*arms))
    )


@given(generate_arm_pairs([QUARTERS]))
def test_auc_depends_only_on_the_order_of_the_scores(arms):
    options = {"statistic": "auc", "label": np.arange(arms.shape[-1]) % 2}
    assert compare(*np.exp(arms), **options) == compare(*arms, **options)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), ALPHAS)
def test_holm_rejects_what_stepping_down_the_p_values_rejects(p_values, alpha):
    unrejected = sorted(p_values)
    while unrejected and unrejected[0] * len(unrejected) <= alpha:
        unrejected.pop(0)
    assert [adjusted > alpha for adjusted in apply_holm_correction(p_values)] == [
        p in unrejected for p in p_values
    ]
