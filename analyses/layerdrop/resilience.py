"""Test whether some digits withstand branch deletion better than others at equal logit margin (H2).

An image's resilience is its accuracy over the six ways to delete two of four branches. Every array here
covers only the images that the full network classifies correctly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from analyses.layerdrop import damage
from analyses.layerdrop.logits import compute_margins
from analyses.layerdrop.masks import FULL, Sweep
from analyses.layerdrop.values import (
    Floats,
    Ints,
    Undefined,
    Value,
    average_values,
    compute_mean,
    subtract_values,
)

Statistic = Callable[[Floats], float]

_UNSUPPORTED = Undefined("no margin bin has enough calibration images of each digit")


@dataclass(frozen=True, eq=False)
class CorrectImages:
    """The images that the full network classifies correctly.

    Attributes:
        margins: Each image's true-class logit minus its largest other logit.
        resilience: Each image's accuracy over the six ways to delete two of the four branches.
    """

    labels: Ints
    margins: Floats
    resilience: Floats

    @classmethod
    def from_sweep(cls, sweep: Sweep, full_logits: Floats) -> "CorrectImages":
        """Select the images that the full network classifies correctly, and compute their statistics.

        Args:
            sweep: The network's per-image outcomes under every branch mask.
            full_logits: The logits with no branch deleted, from which the logit margins are computed.
        """
        is_correct = sweep.correct[FULL]
        return cls(
            sweep.labels[is_correct],
            compute_margins(full_logits, sweep.labels)[is_correct],
            damage.compute_resilience(sweep)[is_correct],
        )


@dataclass(frozen=True)
class Strata:
    """Bins of logit margin, with weights, for comparing digit classes at equal margin.

    An image's logit margin is its true-class logit minus its largest other logit.

    Attributes:
        digits: The classes to compare.
        edges: The boundaries between the bins.
        support: The indices of the bins in which the calibration split has enough images of each of `digits`.
        weights: The weight of each bin in `support`. The weights sum to 1.
    """

    digits: list[int]
    edges: list[float]
    support: list[int]
    weights: list[float]

    def get_weight(self, index: int) -> float:
        """Return the weight of the margin bin `index`, or 0 if it is not in `support`."""
        return self.weights[self.support.index(index)] if index in self.support else 0.0


@dataclass(frozen=True)
class PermutationResult:
    """The result of a permutation test of whether digit classes differ in robustness to branch deletion.

    The test is stratified by bins of logit margin: the true-class logit minus the largest other logit.

    Attributes:
        adjusted: The observed statistic, computed from each class's weighted mean over the bins.
        p: The one-sided p-value.
        coverage: The fraction of the compared classes' images that lie in the bins that the test used.
    """

    adjusted: Value
    p: Value
    coverage: Value


@dataclass(frozen=True)
class Cell:
    """A summary of the images of one digit, either in one bin of logit margin or in all bins.

    Attributes:
        images: The number of images.
        raw: Their mean accuracy with two branches deleted, not adjusted for margin.
    """

    images: int
    raw: Value


def compute_margin_edges(fit: CorrectImages, bins: int) -> list[float]:
    """Return the boundaries that divide the logit margins of the images `fit` into `bins` quantile bins.

    The minimum and maximum are not included as boundaries, and duplicates are removed. The list is empty if
    `fit` has no images.
    """
    if not len(fit.margins):
        return []
    return [float(edge) for edge in np.unique(np.quantile(fit.margins, np.arange(1, bins) / bins))]


def assign_margin_bins(images: CorrectImages, edges: Sequence[float]) -> Ints:
    """Return the index of each image's margin bin between `edges`."""
    return np.searchsorted(edges, images.margins, side="right")


def build_strata(
    calibration: CorrectImages, edges: list[float], digits: Sequence[int], min_images: int
) -> Strata:
    """Return the margin bins between `edges` in which `digits` can be compared, with their weights.

    A bin is used if `calibration` has at least `min_images` images of each digit in it. Its weight is
    proportional to its number of calibration images.
    """
    bins, size = assign_margin_bins(calibration, edges), len(edges) + 1
    counts = np.array([np.bincount(bins[calibration.labels == digit], minlength=size) for digit in digits])
    support = np.flatnonzero(counts.min(axis=0) >= min_images)
    totals = np.bincount(bins, minlength=size)[support]
    return Strata(list(digits), edges, support.tolist(), (totals / totals.sum()).tolist())


def contrast_first_with_rest(by_digit: Floats) -> float:
    """Return the first digit's value in `by_digit` minus the mean of the others."""
    return float(by_digit[0] - by_digit[1:].mean())


def compute_digit_variance(by_digit: Floats) -> float:
    """Return the population variance of the digits' values in `by_digit`."""
    return float(by_digit.var())


def summarize_digit(test: CorrectImages, digit: int) -> Cell:
    """Return the number of `test` images of `digit`, and their mean accuracy with two branches deleted."""
    scores = test.resilience[test.labels == digit]
    return Cell(len(scores), compute_mean(scores, f"no correct image of digit {digit}"))


def summarize_digit_by_bin(test: CorrectImages, edges: Sequence[float], digit: int) -> list[Cell]:
    """Return, for each bin of logit margin, the number and mean resilience of the images of `digit`.

    An image's resilience is its accuracy over the six ways to delete two of four residual branches.

    Args:
        test: The test images that the full network classifies correctly.
        edges: The boundaries between the bins.
    """
    bins, is_digit = assign_margin_bins(test, edges), test.labels == digit
    by_bin = [test.resilience[is_digit & (bins == index)] for index in range(len(edges) + 1)]
    return [
        Cell(len(scores), compute_mean(scores, _describe_empty_bin(index, digit)))
        for index, scores in enumerate(by_bin)
    ]


def compute_standardised_resilience(test: CorrectImages, strata: Strata, digit: int) -> Value:
    """Return the mean resilience of the `test` images of `digit`, adjusted for their logit margins.

    An image's resilience is its accuracy over the six ways to delete two of four residual branches. The
    result is a weighted average of the mean resilience in each margin bin. It is `Undefined` if no bin has a
    weight, or if a bin with a weight has no image of `digit`.

    Args:
        strata: The margin bins and their weights. `digit` need not be in `strata.digits`.
    """
    if not strata.support:
        return _UNSUPPORTED
    by_bin, total = summarize_digit_by_bin(test, strata.edges, digit), 0.0
    for index, weight in zip(strata.support, strata.weights, strict=True):
        if isinstance(raw := by_bin[index].raw, Undefined):
            return raw
        total += weight * raw
    return total


def compute_raw_contrast(test: CorrectImages, digits: Sequence[int]) -> Value:
    """Return the mean resilience of the first of `digits`, minus the average of the other digits' means.

    An image's resilience is its accuracy over the six ways to delete two of four residual branches. The means
    are over the images in `test`, and are not adjusted for logit margin.
    """
    first, *rest = (summarize_digit(test, digit).raw for digit in digits)
    return subtract_values(first, average_values(rest))


def run_permutation_test(
    test: CorrectImages, strata: Strata, statistic: Statistic, *, rounds: int, seed: int
) -> PermutationResult:
    """Test whether digit classes differ in resilience when compared at equal logit margin.

    An image's resilience is its accuracy over the six ways to delete two of four residual branches.

    Args:
        test: The test images that the full network classifies correctly.
        strata: The digits to compare, the bins of logit margin, and the bins' weights.
        statistic: Computes the test statistic from an array of each digit's weighted mean resilience over the
            bins.
        rounds: The number of times that the digit labels are permuted within each bin.

    Returns:
        The observed statistic, its one-sided p-value, and the fraction of those digits' images that were
        used.
    """
    bins, compared = assign_margin_bins(test, strata.edges), np.isin(test.labels, strata.digits)
    coverage = compute_mean(np.isin(bins[compared], strata.support), "no correct image of these digits")
    groups = [compared & (bins == index) for index in strata.support]
    if undefined := _find_empty_stratum_reason(test, bins, strata):
        return PermutationResult(undefined, undefined, coverage)

    digit_indices = [np.argmax(test.labels[group, None] == strata.digits, axis=1) for group in groups]
    scores = [test.resilience[group] for group in groups]
    # The image counts [bin, digit], which the permutations do not change.
    sizes = np.array([np.bincount(indices) for indices in digit_indices])
    weights = np.array(strata.weights)

    def compute_adjusted_statistic(assigned: Sequence[Ints]) -> float:
        sums = np.array(
            [np.bincount(indices, score) for indices, score in zip(assigned, scores, strict=True)]
        )
        return statistic(weights @ (sums / sizes))

    observed, generator = compute_adjusted_statistic(digit_indices), np.random.default_rng(seed)
    null = np.array(
        [
            compute_adjusted_statistic([generator.permutation(indices) for indices in digit_indices])
            for _ in range(rounds)
        ]
    )
    return PermutationResult(observed, (1 + int(np.sum(null >= observed - 1e-15))) / (1 + rounds), coverage)


def _find_empty_stratum_reason(test: CorrectImages, bins: Ints, strata: Strata) -> Undefined | None:
    if not strata.support:
        return _UNSUPPORTED
    for index in strata.support:
        for digit in strata.digits:
            if not np.any(test.labels[bins == index] == digit):
                return Undefined(_describe_empty_bin(index, digit))
    return None


def _describe_empty_bin(index: int, digit: int) -> str:
    return f"margin bin {index} has no correct image of digit {digit}"
