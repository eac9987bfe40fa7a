"""Compare the accuracy and cross-entropy of two networks that share a seed and a kind of checkpoint."""

from collections.abc import Sequence
from statistics import fmean

from analyses.halfdrop.outcomes import SeedOutcomes

Measures = dict[str, float | None]

LEVELS = ("accuracy", "ce")
CHANGES = ("accuracy_change_pp", "ce_change", "harm_rate", "repair_rate", "conditional_harm_rate")


def compare_to_reference(outcomes: SeedOutcomes, subset: int, reference: int) -> Measures:
    """Return one network's accuracy and cross-entropy, and how they differ from another network's.

    In the result, `harm_rate` is the fraction of examples that only `reference` gets right, and `repair_rate`
    is the fraction that only `subset` gets right. `conditional_harm_rate` is the error rate of `subset` on
    the examples that `reference` gets right. A measure whose denominator is zero is None.

    Args:
        outcomes: The per-example predictions and losses of all networks trained with one seed.
        subset: The index in `outcomes` of the network to measure.
        reference: The index in `outcomes` of the network to compare it with.
    """
    n, reference_correct = len(outcomes.labels), int(outcomes.flag_correct(reference).sum())
    harmed = int(outcomes.flag_harmed(subset, reference).sum())
    repaired = int(outcomes.flag_repaired(subset, reference).sum())
    return {
        "accuracy": _divide_or_none(int(outcomes.flag_correct(subset).sum()), n),
        "ce": _divide_or_none(float(outcomes.ce[subset].sum()), n),
        "accuracy_change_pp": _divide_or_none(100 * (repaired - harmed), n),
        "ce_change": _divide_or_none(float((outcomes.ce[subset] - outcomes.ce[reference]).sum()), n),
        "harm_rate": _divide_or_none(harmed, n),
        "repair_rate": _divide_or_none(repaired, n),
        "conditional_harm_rate": _divide_or_none(harmed, reference_correct),
    }


def average_measures(comparisons: Sequence[Measures]) -> Measures:
    """Return the mean of each measure over `comparisons`, or None for one that is None in any of them.

    Callers average one seed's comparisons first, so that only seeds count as independent replicates.
    """
    means: Measures = {}
    for name in comparisons[0]:
        values = [value for comparison in comparisons if (value := comparison[name]) is not None]
        means[name] = fmean(values) if len(values) == len(comparisons) else None
    return means


def _divide_or_none(numerator: float, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
