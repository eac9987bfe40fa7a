"""Computes a statistic from per-example scores, with a confidence interval over seeds and examples.

The audit recomputes every stored verdict with this module and those that it imports, so their results must
not change between releases. To change a method, add the new one beside the existing one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.errors import InputError
from registry.stats import jackknife
from registry.stats.rare_events import Rates
from registry.stats.variance import Table, Variances

WIDENED_REMARK = "the interval was widened, since events are few"
DOMINANT_SHARE = 0.1
_SMALL_CLASS_ALONE, _SMALL_CLASS_PAIRED = 100, 50  # one AUC is more skewed than a difference of two
UNIT_INTERVAL_STATISTICS = ("auc", "macro_f1")  # the statistics that lie between 0 and 1
# Relative to the largest score. A smaller spread is floating-point rounding error.
_RELATIVE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A statistic averaged over seeds, with the data needed for a confidence interval at any level.

    Attributes:
        value: The statistic, averaged over seeds.
        by_seed: The statistic of each seed.
        variances: The variance components of `value` that are due to the seeds and to the examples.
        rates: The proportions from which a binomial confidence interval is computed if an outcome is rare. It
            is None unless the statistic is a mean of scores that are all 0 or 1, or the AUC of a single
            model.
        bounds: The smallest and largest possible `value`, if they are known.
        rarer_class_size: For an AUC, the number of examples in the minority class.
        examples: The number of examples.
        groups: The number of groups of dependent examples, or None if the examples are not grouped.
        largest_group_share: The fraction of the examples that are in the largest group, or 0 without groups.
    """

    value: float
    by_seed: tuple[float, ...]
    variances: Variances
    rates: Rates | None
    bounds: tuple[float, float] | None
    rarer_class_size: int | None
    examples: int
    groups: int | None
    largest_group_share: float

    @property
    def seeds(self) -> int:
        """The number of seeds."""
        return self.variances.seeds

    @property
    def interval_over(self) -> str:
        """The sources of variation that the interval covers, as text."""
        return "seeds and examples" if self.seeds > 1 else "examples"

    @property
    def is_interval_widened(self) -> bool:
        """Whether the confidence interval is extended to cover a Wilson or Bonett-Price interval.

        This is done when a binary outcome is too rare for its variance to be estimated reliably.
        """
        return self.rates is not None and self.rates.has_few_events

    @property
    def has_dominant_group(self) -> bool:
        """Whether one group of dependent examples holds a fraction of the data above `DOMINANT_SHARE`."""
        return self.largest_group_share > DOMINANT_SHARE

    @property
    def has_small_class(self) -> bool:
        """Whether this is an AUC whose minority class is too small for a reliable confidence interval.

        It is False if the interval is already widened for the small class (`is_interval_widened`).
        """
        minimum_size = _SMALL_CLASS_ALONE if self.rates else _SMALL_CLASS_PAIRED
        return (
            self.rarer_class_size is not None
            and self.rarer_class_size < minimum_size
            and not self.is_interval_widened
        )

    @property
    def has_width(self) -> bool:
        """Whether the 95% interval is wider than a single point."""
        low, high = self.compute_interval(0.05)
        return low < high

    def is_margin_out_of_range(self, margin: float) -> bool:
        """Return whether the test threshold `margin` is at or beyond the statistic's possible range.

        If so, the statistic is on the same side of the threshold whatever the data are.
        """
        return self.bounds is not None and not self.bounds[0] < margin < self.bounds[1]

    def compute_interval(self, alpha: float) -> tuple[float, float]:
        """Return the lower and upper bounds of the confidence interval at level 1 - `alpha`."""
        half_width = self.variances.compute_half_width(alpha)
        low, high = self.value - half_width, self.value + half_width
        if self.rates and self.is_interval_widened:
            rare_low, rare_high = self.rates.compute_interval(alpha)
            return min(low, rare_low), max(high, rare_high)
        return low, high


def compute_estimate(
    arm: NDArray[Any],
    versus: NDArray[Any] | None = None,
    statistic: str = "mean",
    labels: NDArray[Any] | None = None,
    groups: NDArray[Any] | None = None,
) -> Estimate:
    """Compute `statistic` from per-example scores, with its variances over seeds and over examples.

    Args:
        arm: Finite scores with the shape [seeds, examples].
        versus: The scores of a baseline, whose statistic is subtracted from that of `arm`. If either array
            has a single row, that row is compared with every row of the other.
        labels: The ground truth of each example, which every statistic except "mean" needs.
        groups: A group identifier for each example, if the examples of a group are not independent.

    Raises:
        InputError: There are fewer than two examples or groups, or the scores do not suit `statistic`.
    """
    examples = arm.shape[1]
    codes = None if groups is None else jackknife.factorize_values(groups)
    sizes = None if codes is None else np.bincount(codes)
    if (examples if sizes is None else len(sizes)) < 2:
        raise InputError(f"An interval needs at least two {'examples' if sizes is None else 'groups'}.")
    arms = [_coerce_score_dtype(scores, statistic) for scores in (arm, versus) if scores is not None]
    with np.errstate(over="ignore", invalid="ignore"):
        tables = _build_pseudo_value_matrices(arms, statistic, labels, codes)
        table = tables[0] - tables[1] if tables[1:] else tables[0]
        variances = Variances.from_table(table)
    if not np.isfinite([variances.by_seed, variances.by_unit, variances.residual]).all():
        raise InputError("The scores are too large to compute with.")
    if np.ptp(table) <= _RELATIVE_TOLERANCE * max(float(np.abs(arm_table).max()) for arm_table in tables):
        variances = Variances(0.0, 0.0, 0.0, *table.shape)
    rates = Rates.from_scores(arms[0], arms[1] if arms[1:] else None, codes) if statistic == "mean" else None
    rarer_class = None
    if statistic == "auc" and labels is not None:
        rarer_class = int(np.unique(labels, return_counts=True)[1].min())
        rates = Rates.from_auc(float(table.mean()), rarer_class) if versus is None else None
    is_share = rates is not None or statistic in UNIT_INTERVAL_STATISTICS
    return Estimate(
        value=float(table.mean()),
        by_seed=tuple(table.mean(axis=1).tolist()),
        variances=variances,
        rates=rates,
        bounds=(0.0 if versus is None else -1.0, 1.0) if is_share else None,
        rarer_class_size=rarer_class,
        examples=examples,
        groups=None if sizes is None else len(sizes),
        largest_group_share=0.0 if sizes is None else float(sizes.max()) / examples,
    )


def _coerce_score_dtype(scores: NDArray[Any], statistic: str) -> NDArray[Any]:
    if scores.dtype != object:
        return scores.astype(np.float64, copy=False)
    if statistic != "macro_f1":
        raise InputError(f'The scores are text, and the statistic "{statistic}" needs numbers.')
    return scores


def _build_pseudo_value_matrices(
    arms: list[NDArray[Any]], statistic: str, labels: NDArray[Any] | None, groups: jackknife.Codes | None
) -> list[Table]:
    """Convert each score array in `arms` to a 2-D array in which each row's mean is one seed's statistic.

    For the statistic "mean" with ungrouped examples, the score arrays are returned unchanged. Otherwise each
    result holds jackknife pseudo-values, with a column for each group or block of examples.

    Args:
        arms: The scores of each experimental condition, with the shape [seeds, examples].
        statistic: The name of the statistic, such as "mean" or "auc".
        labels: The ground truth of each example.
        groups: The group index of each example, or None if the examples are independent.
    """
    if statistic == "mean":
        if groups is None:
            return arms
        seed_statistic = jackknife.make_mean_statistic(groups)
    else:
        if labels is None:
            raise InputError(f'The statistic "{statistic}" needs the true values.')
        if labels.dtype != object and not np.isfinite(labels).all():
            raise InputError("Some of the true values are not finite.")
        blocks = jackknife.assign_jackknife_blocks(np.arange(len(labels)) if groups is None else groups)
        seed_statistic = jackknife.LABELLED_STATISTICS[statistic](blocks, labels)
    return [jackknife.compute_pseudo_values(seed_statistic, scores) for scores in arms]
