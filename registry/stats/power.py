"""The minimum detectable effect on a held-out split, extrapolated from a rehearsal on other examples."""

__lazy_modules__ = ["scipy.special"]

from dataclasses import dataclass, replace

from scipy.special import ndtri

from registry.stats.estimates import Estimate
from registry.stats.jackknife import MAX_BLOCKS

POWER = 0.8


@dataclass(frozen=True)
class Power:
    """The smallest effects that a claim's test would detect with probability `POWER`.

    Each is a distance from the threshold that the claim is tested against.

    Attributes:
        effect: The minimum detectable effect with the planned seeds and examples.
        with_twice_the_seeds: The same with twice as many seeds. It is None if there is only one seed, from
            which the variance over seeds cannot be estimated.
        with_twice_the_examples: The same with twice as many examples.
    """

    effect: float
    with_twice_the_seeds: float | None
    with_twice_the_examples: float


def estimate_power(
    rehearsal: Estimate, unit_count: int, alpha: float, *, in_blocks: bool, is_equivalence: bool
) -> Power:
    """Return the smallest effects that a claim's test could detect on the held-out split.

    Args:
        rehearsal: The claim's estimate from a rehearsal. Its variances are scaled to the held-out split's
            size.
        unit_count: The number of held-out examples, or the number of groups if the examples are grouped.
        alpha: The significance level of one claim.
        in_blocks: Whether the variance is estimated by a jackknife over at most `MAX_BLOCKS` blocks of
            examples.
        is_equivalence: Whether the test is an equivalence test.
    """
    # An equivalence test can fail at either margin, so each gets half of the type II error rate.
    target_power = (1 + POWER) / 2 if is_equivalence else POWER
    expected, larger = (
        _extrapolate_to_sample_size(rehearsal, size, in_blocks) for size in (unit_count, 2 * unit_count)
    )
    more_seeds = replace(expected, variances=expected.variances.scale_by_seed_count_factor(2))
    return Power(
        _compute_detectable_effect(expected, alpha, target_power),
        _compute_detectable_effect(more_seeds, alpha, target_power) if rehearsal.seeds > 1 else None,
        _compute_detectable_effect(larger, alpha, target_power),
    )


def _extrapolate_to_sample_size(rehearsal: Estimate, unit_count: int, in_blocks: bool) -> Estimate:
    factor = unit_count / (rehearsal.groups or rehearsal.examples)
    columns = max(2, min(unit_count, MAX_BLOCKS) if in_blocks else unit_count)
    return replace(
        rehearsal,
        variances=rehearsal.variances.scale_data(factor, columns),
        rates=rehearsal.rates and rehearsal.rates.scale_data(factor),
    )


def _compute_detectable_effect(expected: Estimate, alpha: float, target_power: float) -> float:
    low, high = expected.compute_interval(alpha)
    return (high - low) / 2 * (1 - float(ndtri(target_power) / ndtri(alpha / 2)))
