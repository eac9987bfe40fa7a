"""Score predictors of the loss increase, called damage, that deleting a branch causes (hypothesis H3).

Deleting a branch displaces the hidden state. The question is whether that displacement's direction predicts
the damage better than its norm.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import spearmanr

from analyses.layerdrop.values import (
    Floats,
    Undefined,
    Value,
    average_values,
    compute_mean,
    compute_ratio,
    subtract_values,
)


@dataclass(frozen=True)
class PredictorScores:
    """How well three predictors match the loss increase from deleting a branch, averaged over branches.

    The predictors are the first-order estimate from the gradient, the norm of the change in the hidden state,
    and the angle by which the hidden state turns. Each field that ends in `_correlation` is Spearman's
    correlation of one predictor with the loss increase.

    Attributes:
        gradient_minus_norm: The gradient's correlation minus the norm's.
        gradient_minus_angle: The gradient's correlation minus the angle's.
        sign_agreement: The fraction of cases in which the gradient's estimate has the right sign.
        gradient_score: The uncentred R² of the gradient's estimate.
    """

    gradient_correlation: Value
    norm_correlation: Value
    angle_correlation: Value
    gradient_minus_norm: Value
    gradient_minus_angle: Value
    sign_agreement: Value
    gradient_score: Value


@dataclass(frozen=True)
class DirectionScores:
    """The rank correlations of two predictors with the loss increase from deleting a branch.

    Below, g is the loss gradient and d is the change in the hidden state that the deletion causes.

    Attributes:
        slope_correlation: The correlation of the dot product g . d.
        size_correlation: The correlation of the product of norms |g| |d|.
        beyond_size: `slope_correlation` minus `size_correlation`.
    """

    slope_correlation: Value
    size_correlation: Value
    beyond_size: Value


def compute_rank_correlation(predictor: Floats, damage: Floats) -> Value:
    """Return Spearman's correlation of `predictor` and `damage`, or `Undefined` if either is constant.

    Args:
        predictor: One value for each image. Images whose value is NaN are omitted.
        damage: Each image's loss increase from deleting a residual branch.
    """
    defined = ~np.isnan(predictor)
    predictor, damage = predictor[defined], damage[defined]
    if len(np.unique(predictor)) < 2 or len(np.unique(damage)) < 2:
        return Undefined("a predictor or the damage is constant")
    return float(spearmanr(predictor, damage).statistic)


def compute_uncentred_r_squared(gradient: Floats, damage: Floats) -> Value:
    """Return the uncentred R² of the estimates `gradient` for the actual loss increases `damage`.

    This is 1 - sum((gradient - damage)²) / sum(damage²). It is 1 for exact estimates, and 0 for estimates
    that are no better than zero.
    """
    unexplained = compute_ratio(
        float(np.sum((gradient - damage) ** 2)), float(damage @ damage), "there is no damage"
    )
    return subtract_values(1.0, unexplained)


def score_predictors(damage: Floats, *, gradient: Floats, norm: Floats, angle: Floats) -> PredictorScores:
    """Score three predictors of `damage`, the loss increase from deleting a branch.

    All arrays are [branch, image].

    Args:
        gradient: The first-order estimate of the loss increase.
        norm: The norm of the change in the hidden state that the deletion causes.
        angle: The angle by which the deletion turns the hidden state.
    """
    by_gradient, by_norm, by_angle = (
        average_values(map(compute_rank_correlation, predictor, damage))
        for predictor in (gradient, norm, angle)
    )
    return PredictorScores(
        gradient_correlation=by_gradient,
        norm_correlation=by_norm,
        angle_correlation=by_angle,
        gradient_minus_norm=subtract_values(by_gradient, by_norm),
        gradient_minus_angle=subtract_values(by_gradient, by_angle),
        sign_agreement=compute_mean(np.sign(gradient) == np.sign(damage), "no images"),
        gradient_score=average_values(map(compute_uncentred_r_squared, gradient, damage)),
    )


def compare_dot_and_norm_products(damage: Floats, *, slope: Floats, size: Floats) -> DirectionScores:
    """Return the rank correlations of `slope` and `size` with `damage`, and their difference.

    All arrays are [branch, image], and the correlations are averaged over branches.

    Args:
        damage: The loss increase from deleting a branch.
        slope: The dot product of the loss gradient and the change in the hidden state that the deletion
            causes.
        size: The product of the norms of those two vectors.
    """
    by_slope, by_size = (
        average_values(map(compute_rank_correlation, predictor, damage)) for predictor in (slope, size)
    )
    return DirectionScores(by_slope, by_size, subtract_values(by_slope, by_size))


def compute_correlation_gap_fraction(part: Value, gap: Value) -> Value:
    """Return `part` / `gap`, or `Undefined` if either is undefined or `gap` is not positive.

    Both arguments compare predictors of the loss increase from deleting a branch. Let g be the loss gradient,
    and d the change in the hidden state that the deletion causes. The ratio exceeds 1 if the product of norms
    |g| |d| is a worse predictor than |d|.

    Args:
        part: The rank correlation of the dot product g . d with the loss increase, minus that of |g| |d|.
        gap: The rank correlation of the dot product g . d with the loss increase, minus that of |d|.
    """
    if isinstance(part, Undefined):
        return part
    if isinstance(gap, Undefined):
        return gap
    return part / gap if gap > 0 else Undefined("the gradient predicts no better than the norm")


def compute_mean_derivative_norm(response: Floats) -> float:
    """Return the Euclidean norm of `response` over classes, averaged over branches and images.

    Args:
        response: A directional derivative of the logits, as [branch, image, class], with its mean over
            classes subtracted.
    """
    return float(np.linalg.norm(response, axis=-1).mean())


def compute_relative_error(response: Floats, reference: Floats) -> Value:
    """Return the norm of `response` - `reference` relative to that of `reference`, averaged over branches."""
    return average_values(
        compute_ratio(
            float(np.linalg.norm(actual - expected)),
            float(np.linalg.norm(expected)),
            "the logits do not respond",
        )
        for actual, expected in zip(response, reference, strict=True)
    )
