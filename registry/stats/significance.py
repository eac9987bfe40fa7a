"""Computes a claim's p-value, adjusts p-values by Holm's method, and derives the claim's verdict."""

import math
from collections.abc import Sequence

from registry.stats.estimates import Estimate

EXPECTATIONS = ("higher", "lower", "equivalent")
MIN_P_VALUE = 1e-99


def compute_p_value(result: Estimate, expect: str, margin: float) -> float:
    """Return a p-value: the smallest alpha at which the confidence interval of `result` excludes `margin`.

    If `expect` is "equivalent", the interval must instead lie between -`margin` and `margin`.

    Args:
        expect: The claim's hypothesis: "higher", "lower" or "equivalent".
        margin: The threshold that the estimate is tested against.
    """
    from scipy.optimize import brentq

    def compute_margin_distance(log_alpha: float) -> float:
        low, high = result.compute_interval(math.exp(log_alpha))
        return (
            min(low + margin, margin - high) if expect == "equivalent" else max(low - margin, margin - high)
        )

    if not result.has_width or compute_margin_distance(0) <= 0:
        return 1.0
    if compute_margin_distance(math.log(MIN_P_VALUE)) > 0:
        return MIN_P_VALUE
    return math.exp(brentq(compute_margin_distance, math.log(MIN_P_VALUE), 0, maxiter=1000))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's step-down method, in their original order."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[index] = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return adjusted


def decide_verdict(value: float, expect: str, margin: float, p_adjusted: float, alpha: float) -> str:
    """Return the verdict on a claim that the estimate `value` is higher or lower than the threshold `margin`.

    Args:
        expect: "higher", "lower", or "equivalent" for a claim that the value is within `margin` of zero.

    Returns:
        "unresolved" if `p_adjusted` exceeds `alpha`. Otherwise "supported", or "opposite" if `value` is on
        the side of `margin` that the claim did not expect.
    """
    if p_adjusted > alpha:
        return "unresolved"
    return "supported" if expect == "equivalent" or (value > margin) == (expect == "higher") else "opposite"
