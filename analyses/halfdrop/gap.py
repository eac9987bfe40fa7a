"""Estimate how much of two networks' cross-entropy difference remains after temperature scaling."""

import math
from collections.abc import Sequence
from statistics import covariance, fmean, variance

from scipy.special import stdtrit

from sealbook import Interval, interval


def estimate_ratio_of_means(
    before: Sequence[float], after: Sequence[float]
) -> tuple[float, float, float] | None:
    """Return mean(`after`) / mean(`before`) over paired seeds, with 95% bounds by Fieller's method.

    The bounds enclose each ratio r for which the t interval of after - r * before includes zero. They are
    finite only if the t interval of `before` excludes zero. The result is None unless that interval is
    entirely above zero.
    """
    if _get_interval_sign(interval(before)) <= 0:
        return None
    n, x, y = len(before), fmean(before), fmean(after)
    weight = float(stdtrit(n - 1, 0.975)) ** 2 / n
    # The ends solve (y - r x)² = weight * variance(after - r * before), which is a r² - 2 b r + c = 0.
    a = x * x - weight * variance(before)
    b = x * y - weight * covariance(before, after)
    c = y * y - weight * variance(after)
    root = math.sqrt(max(0, b * b - a * c))  # Rounding can take it below zero when the seeds agree exactly.
    return y / x, (b - root) / a, (b + root) / a


def describe_cross_entropy_difference(before: Sequence[float], after: Sequence[float]) -> str:
    """Return sentences that say how temperature scaling changes two networks' cross-entropy difference.

    `before` and `after` hold each seed's difference without and with scaling. The text gives the fraction of
    the difference that remains only if `before` is significantly above zero.
    """
    gap, remaining_gap = interval(before), interval(after)
    figures = f"{_format_interval(gap)} before scaling and {_format_interval(remaining_gap)} after"
    if gap.n < 2:
        return f"{figures}. One seed gives no interval, so it cannot show a gap or how much of one survives."
    shift = interval(a - b for a, b in zip(after, before, strict=True))
    figures += f", so scaling moves it by {_format_interval(shift)}."
    if (share_estimate := estimate_ratio_of_means(before, after)) is None:
        reason = (
            "Dropping lowered the cross-entropy"
            if _get_interval_sign(gap)
            else "The first interval includes zero"
        )
        scaled = {1: "dropping is worse", 0: "no difference is shown", -1: "dropping is better"}[
            _get_interval_sign(remaining_gap)
        ]
        return f"{figures} {reason}, so there is no measured gap to explain. After scaling, {scaled}."
    share = "{:z.0%} [{:z.0%}, {:z.0%}]".format(*share_estimate)
    if _get_interval_sign(remaining_gap) > 0:
        meaning = "A gap remains, so overconfidence that one temperature can correct is not the whole cause."
    elif _get_interval_sign(remaining_gap) < 0:
        meaning = "Scaling reverses the gap: once both are scaled, dropping is better."
    elif _get_interval_sign(shift) < 0:
        meaning = "Scaling shrinks the gap, and what remains cannot be told from zero."
    else:
        meaning = "These seeds cannot tell whether all of it survives or none."
    return f"{figures} The share of the gap that survives is {share}. {meaning}"


def _get_interval_sign(estimate: Interval) -> int:
    """Return 1 or -1 if the whole interval of `estimate` is above or below zero, and otherwise 0."""
    if estimate.low is None or estimate.high is None:
        return 0
    return (estimate.low > 0) - (estimate.high < 0)


def _format_interval(estimate: Interval) -> str:
    bounds = "" if estimate.low is None else f" [{estimate.low:z.3g}, {estimate.high:z.3g}]"
    return f"{estimate.mean:z.3g}{bounds}"
