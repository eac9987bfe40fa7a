"""`sealbook.compare`, which computes a claim's estimate, interval and verdict from plain arrays."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from registry.errors import InputError, suggest_name
from registry.formats.arrays import to_numeric_or_string_array
from registry.stats import significance
from registry.stats.estimates import WIDENED_REMARK, Estimate, compute_estimate
from registry.stats.jackknife import LABELLED_STATISTICS

Scores = ArrayLike | Mapping[Any, ArrayLike]


@dataclass(frozen=True)
class Comparison:
    """The result of `sealbook.compare`: an estimate with its confidence interval, p-value and verdict.

    Attributes:
        estimate: The statistic of the tested scores, minus that of the baseline scores if there are any,
            averaged over seeds.
        low: The lower bound of the confidence interval at level 1 - alpha, where alpha is the significance
            level passed to `compare`.
        high: The upper bound of that interval.
        p: The p-value of the test of `estimate` against the threshold passed to `compare` as `margin`. It is
            not adjusted for multiple testing.
        verdict: "unresolved" if `p` exceeds alpha. Otherwise "supported", or "opposite" if the estimate is on
            the unexpected side of the threshold.
        seeds: The number of seeds.
        examples: The number of examples.
        groups: The number of groups of dependent examples, or None if the examples were not grouped.
        interval_over: The sources of variation that the interval covers: "seeds and examples", or "examples"
            if there is only one seed.
        remarks: Limitations of the interval, as text.
    """

    estimate: float
    low: float
    high: float
    p: float
    verdict: str
    seeds: int
    examples: int
    groups: int | None
    interval_over: str
    remarks: tuple[str, ...]


def compare(
    arm: Scores,
    versus: Scores | None = None,
    *,
    groups: ArrayLike | None = None,
    statistic: str = "mean",
    label: ArrayLike | None = None,
    expect: str = "higher",
    margin: float = 0.0,
    alpha: float = 0.05,
) -> Comparison:
    """Estimate the difference between two sets of scores, with an interval over both seeds and examples.

    Args:
        arm: Per-example scores: an array of shape [seeds, examples], a dict of arrays by seed, or the array
            of a single run. They are predictions if `statistic` is not "mean".
        versus: The scores to subtract, in one of the same forms, on the same examples. A single run is
            compared with every seed of the other set. If None, `arm` is estimated alone.
        groups: A group identifier for each example, if the examples of a group are not independent.
        statistic: "mean", "rmse", "auc" or "macro_f1".
        label: The true value of each example. Required by every statistic except "mean", which rejects it.
        expect: "higher" or "lower" than `margin`, or "equivalent" for within `margin` of zero.
        margin: The value to test against. It must be above 0 for "equivalent".
        alpha: The significance level, between 0 and 1.

    Returns:
        The estimate with its interval, p-value and verdict.

    Raises:
        InputError: An option is invalid, the shapes or seeds do not match, a score is not finite, or there
            are too few examples or groups for the statistic.
    """
    _validate_options(statistic, label, expect, margin, alpha)
    if isinstance(arm, Mapping) and isinstance(versus, Mapping) and min(len(arm), len(versus)) > 1:
        if unpaired_seeds := arm.keys() ^ versus.keys():
            raise InputError(
                f"The arms pair by seed, but only one has the seed {min(map(str, unpaired_seeds))}."
            )
        versus = {seed: versus[seed] for seed in arm}
    arm_table = _validate_score_matrix("arm", arm)
    versus_table = None if versus is None else _validate_score_matrix("versus", versus)
    if versus_table is not None and (
        arm_table.shape[1] != versus_table.shape[1] or len({len(arm_table), len(versus_table)} - {1}) > 1
    ):
        raise InputError(
            f"The arms must have the same seeds and examples, not {arm_table.shape} and {versus_table.shape}."
        )
    labels, group_column = (
        _validate_per_example_array(*argument, arm_table.shape[1])
        for argument in (("label", label), ("groups", groups))
    )

    result = compute_estimate(arm_table, versus_table, statistic, labels, group_column)
    p = significance.compute_p_value(result, expect, margin)
    has_fixed_arm = versus_table is not None and len(arm_table) != len(versus_table)
    return Comparison(
        result.value,
        *result.compute_interval(alpha),
        p,
        significance.decide_verdict(result.value, expect, margin, p, alpha),
        result.seeds,
        result.examples,
        result.groups,
        result.interval_over,
        tuple(_generate_remarks(result, has_fixed_arm=has_fixed_arm)),
    )


def _validate_options(statistic: str, label: object, expect: str, margin: float, alpha: float) -> None:
    for parameter, choice, choices in (
        ("statistic", statistic, ("mean", *LABELLED_STATISTICS)),
        ("expect", expect, significance.EXPECTATIONS),
    ):
        if choice not in choices:
            raise InputError(f'{parameter} cannot be "{choice}". {suggest_name(str(choice), choices)}')
    if statistic != "mean" and label is None:
        raise InputError(f'The statistic "{statistic}" needs the true values. Pass them as label.')
    if statistic == "mean" and label is not None:
        raise InputError(
            f"label, the true values, goes with the statistics {', '.join(LABELLED_STATISTICS)} alone."
        )
    for parameter, value in (("alpha", alpha), ("margin", margin)):
        if not hasattr(value, "__float__"):
            raise InputError(f"{parameter} must be a number, not {type(value).__name__}.")
    if not 0 < alpha < 1:
        raise InputError("alpha must lie between 0 and 1, such as 0.05.")
    if not math.isfinite(margin) or (expect == "equivalent" and margin <= 0):
        raise InputError('margin must be finite, and above 0 for "equivalent".')


def _validate_score_matrix(parameter: str, scores: Scores) -> NDArray[Any]:
    """Validate `scores` and return them as an array with the shape [seeds, examples].

    Args:
        parameter: The name of the argument that held `scores`, for error messages.
    """
    table = to_numeric_or_string_array(
        parameter, list(scores.values()) if isinstance(scores, Mapping) else scores
    )
    if table.ndim not in (1, 2) or not table.size:
        raise InputError(
            f"{parameter} must have the shape [seeds, examples] or [examples], not {table.shape}."
        )
    if isinstance(scores, Mapping) and table.ndim == 1:
        raise InputError(
            f"{parameter} has one score for each seed, and needs one for each example.\n"
            "For an interval over seeds alone, use sealbook.interval."
        )
    if np.ma.is_masked(scores) or (table.dtype != object and not np.isfinite(table).all()):
        raise InputError(f"{parameter} has scores that are not finite, or are masked.")
    return np.atleast_2d(table)


def _validate_per_example_array(
    parameter: str, values: ArrayLike | None, example_count: int
) -> NDArray[Any] | None:
    if values is None:
        return None
    if (column := to_numeric_or_string_array(parameter, values)).shape != (example_count,):
        raise InputError(
            f"{parameter} needs one entry for each of {example_count:,} examples, not {column.shape}."
        )
    if column.dtype != object and np.isnan(column).any():
        raise InputError(f"{parameter} has entries that are NaN.")
    return column


def _generate_remarks(result: Estimate, *, has_fixed_arm: bool) -> Iterator[str]:
    if result.seeds == 1:
        yield "with one seed, the interval covers examples only"
    if has_fixed_arm:
        yield "conditional on the one run of the arm that has a single seed"
    if result.has_dominant_group:
        share = result.largest_group_share
        yield f"one group holds {share:.0%} of the examples, so the interval may be too narrow"
    if result.has_small_class:
        class_size = result.rarer_class_size
        yield f"the rarer class has only {class_size} examples, so the interval may be too narrow"
    if result.is_interval_widened:
        yield WIDENED_REMARK
    if not result.has_width:
        yield "the scores do not vary, so the interval has no width"
