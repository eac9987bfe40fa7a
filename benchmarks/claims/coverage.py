"""Simulate how often a claim's 95% interval contains the true value."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

import sealbook
from benchmarks.claims import populations
from benchmarks.claims.populations import SIX_SETTINGS, SimulatedTrial
from registry.stats.variance import Variances

TARGET = 0.93
DRAWS = 1500
DOMINANT_GROUP_CASE = "20 groups, one with half, real scores"
# (flip rate, example count). The last gives 30 events on average, at which intervals are no longer widened.
FLIP_SETTINGS = ((0.005, 500), (0.01, 500), (0.02, 500), (0.04, 500), (0.04, 750))
ARM_LABELS = {1: "one arm", 2: "two arms"}

TrialSampler = Callable[[Generator], SimulatedTrial]

CASES: dict[str, TrialSampler] = {
    **{f"accuracy, {setting}": partial(populations.sample_classifiers, setting) for setting in SIX_SETTINGS},
    **{
        f"40 {sizes} groups, {scores}": partial(
            populations.sample_grouped_trial, sizes, as_accuracy=scores == "accuracy"
        )
        for sizes in ("equal", "lognormal")
        for scores in ("real scores", "accuracy")
    },
    DOMINANT_GROUP_CASE: partial(populations.sample_grouped_trial, "dominant", as_accuracy=False),
    **{
        f"{name}, flips at {rate:.1%} of {examples}": partial(
            populations.sample_rare_error_trial, rate, examples, arms
        )
        for arms, name in ARM_LABELS.items()
        for rate, examples in FLIP_SETTINGS
    },
    **{
        f"{name}, {setting}": partial(draw, setting)
        for name, draw in (
            ("AUC", populations.sample_rankers),
            ("RMSE", populations.sample_regressors),
            ("macro F1", populations.sample_four_classes),
        )
        for setting in (SIX_SETTINGS[0], populations.DEFAULT_SETTING)
    },
    **{
        f"one seed, {name}, flips at {rate:.1%} of {examples}": partial(
            populations.sample_rare_error_trial, rate, examples, arms, seed_count=1
        )
        for arms, name in ARM_LABELS.items()
        for rate, examples in FLIP_SETTINGS
    },
    **{
        f"accuracy, {name}, {count} groups of SD {spread}": partial(
            populations.sample_equal_size_groups_trial, count, spread, arms
        )
        for arms, name in ARM_LABELS.items()
        for count in (10, 20)
        for spread in (0.3, 1)
    },
    **{
        f"AUC, {name}, {positives} positives of 500": partial(populations.sample_rare_class, positives, arms)
        for arms, name in ARM_LABELS.items()
        for positives in (5, 20, 30, 50, 100)
    },
}


@dataclass(frozen=True)
class Coverage:
    """The fractions of simulated experiments in which each kind of 95% interval contains the true value.

    Attributes:
        claim: The fraction for the interval that Sealbook computes for a claim.
        seeds_alone: The fraction for an interval that accounts only for variation between seeds. It is NaN
            with one seed.
        plain: The fraction for Sealbook's interval without its corrections for correlated groups of examples
            and for rare events. It is NaN unless the statistic is a mean.
        remarked: The fraction of experiments whose claim warns that one group of examples dominates the
            estimate, or that a class has few examples.
    """

    claim: float
    seeds_alone: float
    plain: float
    remarked: float


def simulate_coverage(sample_trial: TrialSampler, draw_count: int, rng: Generator) -> Coverage:
    """Return how often confidence intervals contain the true value, in `draw_count` simulated experiments.

    `sample_trial` generates one experiment from `rng`.
    """
    return Coverage(*np.mean([_evaluate_trial(sample_trial(rng)) for _ in range(draw_count)], axis=0))


def _evaluate_trial(trial: SimulatedTrial) -> tuple[float, ...]:
    """Return whether each kind of 95% interval contains the true value in the simulated experiment `trial`.

    Returns:
        Four values in the order of the fields of `Coverage`. The first three are for the claim's interval, an
        interval over seeds only, and an uncorrected interval; each is NaN if it does not apply. The fourth is
        whether the claim carries a warning.
    """
    estimate = trial.compute_estimate()
    low, high = estimate.compute_interval(0.05)
    seed_interval = sealbook.interval(estimate.by_seed)
    seeds_alone = plain = np.nan
    if seed_interval.low is not None and seed_interval.high is not None:
        seeds_alone = seed_interval.low <= trial.truth <= seed_interval.high
    if trial.statistic == "mean":
        table = trial.arms[0].astype(float) - trial.arms[1:].sum(axis=0)
        plain = abs(estimate.value - trial.truth) <= Variances.from_table(table).compute_half_width(0.05)
    return (
        low <= trial.truth <= high,
        seeds_alone,
        plain,
        estimate.has_dominant_group or estimate.has_small_class,
    )


def report_coverage() -> list[str]:
    """Simulate and print how often 95% intervals contain the true value, for each scenario in `CASES`.

    A scenario fails if that fraction is below `TARGET`, unless every simulated claim warns about its data.
    The scenario in which one group has half of the examples fails whenever a claim lacks such a warning.

    Returns:
        A description of each scenario that failed.
    """
    print(f"Coverage in {DRAWS:,} draws. The target is {TARGET:.0%}, or else a remark in every draw.")
    print(f"  {'':<44}{'claim':>8}{'seeds':>8}{'plain':>8}{'remark':>8}")
    missed = []
    for index, (name, draw) in enumerate(CASES.items()):
        rates = simulate_coverage(draw, DRAWS, np.random.default_rng([1, index]))
        shares = (rates.claim, rates.seeds_alone, rates.plain, rates.remarked)
        print(f"  {name:<44}" + "".join(f"{'' if np.isnan(s) else f'{s:.1%}':>8}" for s in shares))
        if rates.remarked < 1 and (name == DOMINANT_GROUP_CASE or rates.claim < TARGET):
            missed.append(f"coverage: {name}")
    return missed
