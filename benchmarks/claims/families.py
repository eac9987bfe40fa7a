"""Simulate the family-wise error rate: how often any of several claims with no true effect is significant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from benchmarks.claims.populations import SIX_SETTINGS, Setting, SimulatedTrial, sample_classifiers
from registry.stats.significance import apply_holm_correction, compute_p_value, decide_verdict

TARGET = 0.06
DRAWS = 2000
CLAIM_COUNT = 20
ALPHA = 0.05

FamilySampler = Callable[[Generator], list[SimulatedTrial]]


def sample_random_label_family(rng: Generator) -> list[SimulatedTrial]:
    """Return `CLAIM_COUNT` simulated comparisons of two classifiers on the same 200 random labels.

    No classifier is better than chance, and the five seeds of a classifier mostly make the same predictions.
    """
    labels, setting = rng.random(200) < 0.5, Setting(5, 200, 0.02, 0.5, 0.3)
    return [
        SimulatedTrial((setting.sample_seed_shifts(rng) + setting.sample_deviations(rng) > 0) == labels)
        for _ in range(CLAIM_COUNT)
    ]


def sample_independent_family(setting: Setting, rng: Generator) -> list[SimulatedTrial]:
    """Return `CLAIM_COUNT` independent simulated comparisons of two equally accurate classifiers.

    Args:
        setting: The numbers of seeds and examples, and the standard deviations of the random effects.
    """
    return [sample_classifiers(setting, rng) for _ in range(CLAIM_COUNT)]


CASES: dict[str, FamilySampler] = {
    "random labels, 5 x 200": sample_random_label_family,
    **{
        f"accuracy, {SIX_SETTINGS[index]}": partial(sample_independent_family, SIX_SETTINGS[index])
        for index in (1, 4)
    },
}


@dataclass(frozen=True)
class FalseVerdictRates:
    """The family-wise error rates of simulated sets of claims, with and without Holm's adjustment."""

    adjusted: float
    unadjusted: float


def simulate_false_verdicts(
    sample_family: FamilySampler, draw_count: int, rng: Generator
) -> FalseVerdictRates:
    """Return how often a set of claims with no true effect has a verdict other than "unresolved".

    Args:
        sample_family: Generates the simulated experiments of one set of claims.
        draw_count: The number of sets to simulate.
    """
    outcomes = []
    for _ in range(draw_count):
        estimates = [trial.compute_estimate() for trial in sample_family(rng)]
        p_values = [compute_p_value(estimate, "higher", 0) for estimate in estimates]
        verdicts = (
            {
                decide_verdict(estimate.value, "higher", 0, p, ALPHA)
                for estimate, p in zip(estimates, family_p_values, strict=True)
            }
            for family_p_values in (apply_holm_correction(p_values), p_values)
        )
        outcomes.append([family_verdicts != {"unresolved"} for family_verdicts in verdicts])
    return FalseVerdictRates(*np.mean(outcomes, axis=0))


def report_false_verdicts() -> list[str]:
    """Simulate and print the family-wise error rate of each of `CASES`, and return those above `TARGET`."""
    print(
        f"Any false verdict among {CLAIM_COUNT} claims, in {DRAWS:,} draws. "
        f"The target is at most {TARGET:.0%}."
    )
    print(f"  {'':<44}{'Holm':>8}{'without':>8}")
    missed = []
    for index, (name, family) in enumerate(CASES.items()):
        rates = simulate_false_verdicts(family, DRAWS, np.random.default_rng([2, index]))
        print(f"  {name:<44}{rates.adjusted:>8.1%}{rates.unadjusted:>8.1%}")
        if rates.adjusted > TARGET:
            missed.append(f"false verdicts: {name}")
    return missed
