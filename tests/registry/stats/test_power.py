import numpy as np
import pytest
from scipy import stats

from registry.stats.estimates import compute_estimate
from registry.stats.power import estimate_power
from tests.registry.stats.reference_statistics import SCORES

BY_SEED, BY_EXAMPLE, RESIDUAL = 0.0004861, 0.0229936, 0.0007242  # the reference variances of SCORES
FACTOR = 1 + 0.8416212 / 1.9599640  # the normal quantiles at 0.8 and 0.975


def compute_power(rehearsed, units, alpha=0.05, in_blocks=False, is_equivalence=False):
    return estimate_power(rehearsed, units, alpha, in_blocks=in_blocks, is_equivalence=is_equivalence)


def approximate_effect(seeds, over_seeds, units, over_units):
    t = stats.t.isf(0.025, [seeds - 1, units - 1])
    return pytest.approx(FACTOR * np.sqrt(t**2 @ [over_seeds, over_units]), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.6945667 - 0.3291667) * FACTOR),
        ({"alpha": 0.025}, (0.7746904 - 0.3291667) * (1 + 0.8416212 / 2.2414027)),
        ({"is_equivalence": True}, (0.6945667 - 0.3291667) * (1 + 1.2815516 / 1.9599640)),
    ],
)
def test_at_the_same_size_the_effect_is_a_multiple_of_the_reference_half_width(options, expected):
    assert compute_power(compute_estimate(SCORES), 8, **options).effect == pytest.approx(expected, rel=1e-6)


def test_more_examples_shrink_all_but_the_variance_between_seeds():
    shifted = SCORES + np.array([[-0.2], [0], [0.2]])
    seed_variance = shifted.mean(axis=1).var(ddof=1) / 3 - RESIDUAL
    result = compute_power(compute_estimate(shifted), 80)
    assert result.effect == approximate_effect(
        3, seed_variance + RESIDUAL / 10, 80, (BY_EXAMPLE - RESIDUAL) / 10
    )
    assert result.with_twice_the_examples == approximate_effect(
        3, seed_variance + RESIDUAL / 20, 160, (BY_EXAMPLE - RESIDUAL) / 20
    )


def test_seeds_that_vary_less_than_their_noise_are_expected_to_vary_by_the_noise():
    assert compute_power(compute_estimate(SCORES), 80).effect == approximate_effect(
        3, RESIDUAL / 10, 80, (BY_EXAMPLE - RESIDUAL) / 10
    )


def test_more_seeds_do_not_shrink_the_variance_between_examples():
    assert compute_power(compute_estimate(SCORES), 8).with_twice_the_seeds == approximate_effect(
        6, BY_SEED / 2, 8, BY_EXAMPLE - RESIDUAL
    )


def test_one_seed_scales_as_a_t_interval_and_says_nothing_of_more_seeds():
    result = compute_power(compute_estimate(SCORES[:1]), 200)
    assert result.effect == pytest.approx(
        FACTOR * stats.t.isf(0.025, 199) * SCORES[0].std(ddof=1) / np.sqrt(200)
    )
    assert result.with_twice_the_seeds is None


def test_with_groups_the_size_is_the_number_of_groups():
    rehearsed = compute_estimate(SCORES, groups=np.array([0, 0, 0, 1, 1, 2, 2, 3]))
    assert compute_power(rehearsed, 4).effect == pytest.approx((0.4585740 - 0.3291667) * FACTOR, rel=1e-5)


def test_a_statistic_in_blocks_keeps_the_degrees_of_freedom_of_fifty():
    rehearsed = compute_estimate(SCORES[:1], statistic="rmse", labels=np.zeros(8))
    in_blocks, in_examples = (compute_power(rehearsed, 800, in_blocks=flag).effect for flag in (True, False))
    assert in_blocks / in_examples == pytest.approx(stats.t.isf(0.025, 49) / stats.t.isf(0.025, 799))


def test_rare_events_widen_the_effect_only_while_the_held_out_split_would_have_few():
    all_correct = compute_power(compute_estimate(np.ones((1, 10))), 30)
    assert all_correct.effect == pytest.approx((1 - 0.8864866) / 2 * FACTOR, rel=1e-5)
    scores = np.arange(100) < 5
    half_width = stats.t.isf(0.025, 999) * scores.std(ddof=1) / np.sqrt(1000)
    assert compute_power(compute_estimate(scores[None]), 1000).effect == pytest.approx(FACTOR * half_width)
