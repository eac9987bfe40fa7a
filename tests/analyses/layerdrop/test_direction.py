import math

import numpy as np
import pytest

from analyses.layerdrop.direction import (
    compare_dot_and_norm_products,
    compute_correlation_gap_fraction,
    compute_mean_derivative_norm,
    compute_rank_correlation,
    compute_relative_error,
    compute_uncentred_r_squared,
    score_predictors,
)
from analyses.layerdrop.logits import compute_cross_entropy_slope, compute_stable_cross_entropy
from analyses.layerdrop.values import Undefined


def test_ties_get_average_ranks_and_nan_predictors_are_left_out():
    # Ranks 1.5, 1.5, 3 against 1, 2, 3.
    actual = compute_rank_correlation(np.array([0, 0, 5, np.nan]), np.array([1.0, 2, 30, -4]))
    assert actual == pytest.approx(math.sqrt(3) / 2)


def test_one_constant_branch_makes_the_mean_correlation_undefined():
    damage = np.array([[1.0, 2, 3], [-1, 2, 3]])
    actual = score_predictors(
        damage, gradient=np.abs(damage), norm=-damage, angle=np.array([[1.0, 2, 3], [7, 7, 7]])
    )
    assert (actual.gradient_minus_norm, actual.sign_agreement) == pytest.approx((2, 5 / 6))
    assert actual.gradient_score == pytest.approx((1 + 1 - 4 / 14) / 2)
    assert isinstance(actual.angle_correlation, Undefined)
    assert isinstance(actual.gradient_minus_angle, Undefined)


def test_no_damage_gives_no_score():
    assert isinstance(compute_uncentred_r_squared(np.ones(3), np.zeros(3)), Undefined)


def test_a_confident_image_keeps_its_loss_and_its_slope():
    logits, labels = np.array([[60.0, 0.0]]), np.array([0])
    assert compute_stable_cross_entropy(logits, labels) == pytest.approx([math.exp(-60)], rel=1e-12, abs=0)
    slope = compute_cross_entropy_slope(logits, labels, np.array([[-3.0, -1.0]]))
    assert slope == pytest.approx([2 * math.exp(-60)], rel=1e-12, abs=0)


def test_responses_are_compared_branch_by_branch():
    reference = np.array([[[3.0, 4.0]], [[30.0, 40.0]]])
    assert compute_mean_derivative_norm(reference) == 27.5
    assert compute_relative_error(reference + np.array([0, 1]), reference) == pytest.approx(
        (1 / 5 + 1 / 50) / 2
    )


def test_direction_beyond_size_is_a_difference_of_mean_rank_correlations():
    damage = np.array([[1.0, 2, 3], [-3, 1, 2]])
    # Against the ranks 1, 2, 3, the ranks 1, 3, 2 correlate 1/2 and the ranks 3, 1, 2 correlate -1/2.
    actual = compare_dot_and_norm_products(
        damage, slope=np.array([[1.0, 3, 2], [-2, 0, 1]]), size=np.array([[4.0, 9, 5], [9, 1, 2]])
    )
    assert (actual.slope_correlation, actual.size_correlation) == pytest.approx(((0.5 + 1) / 2, 0))
    assert actual.beyond_size == pytest.approx(0.75)
    assert isinstance(
        compare_dot_and_norm_products(damage, slope=damage, size=np.ones((2, 3))).beyond_size, Undefined
    )


def test_only_a_positive_gap_has_shares():
    assert compute_correlation_gap_fraction(0.2, 0.8) == 0.25
    for part, gap in ((0.2, 0), (-0.2, -0.8), (Undefined("constant"), 0.8), (0.2, Undefined("constant"))):
        assert isinstance(compute_correlation_gap_fraction(part, gap), Undefined)
