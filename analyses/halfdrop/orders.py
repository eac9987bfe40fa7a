"""Score the 24 orders in which random skipping in training can be enabled for four residual branches."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from analyses.halfdrop.outcomes import SeedOutcomes
from analyses.halfdrop.subsets import ORDERS, BranchOrder, list_prefix_subsets


@dataclass(frozen=True, order=True)
class OrderScore:
    """The validation score of one sequence in which to enable random skipping of branches in training.

    Instances sort by `errors` and then by `ce`, so the best sequence comes first.

    Attributes:
        errors: The number of wrong predictions, summed over the runs that were scored.
        ce: The mean cross-entropy of those runs.
        order: The numbers of the residual branches, in sequence.
        predictions: The total number of predictions.
    """

    errors: int
    ce: float
    order: BranchOrder
    predictions: int


def score_order(order: BranchOrder, seeds: Iterable[SeedOutcomes]) -> OrderScore:
    """Return the total errors and mean cross-entropy of the networks that correspond to `order`.

    These are the networks trained with random skipping of the first 1, 2 and 3 branches of `order`. The
    networks that skip no branch or all four are omitted, because they are the same for every order.

    Args:
        order: A permutation of the four residual branches.
        seeds: For each seed, the per-example outcomes of all its trained networks.
    """
    runs = [(outcomes, subset) for outcomes in seeds for subset in list_prefix_subsets(order)[1:-1]]
    return OrderScore(
        errors=sum(int((~outcomes.flag_correct(subset)).sum()) for outcomes, subset in runs),
        # An exact sum, so that a tie does not depend on which run is added first.
        ce=math.fsum(outcomes.ce[subset].mean() for outcomes, subset in runs) / len(runs),
        order=order,
        predictions=sum(len(outcomes.labels) for outcomes, _ in runs),
    )


def rank_orders(seeds: Collection[SeedOutcomes]) -> list[OrderScore]:
    """Return the scores of all 24 permutations of the four residual branches, fewest errors first.

    A permutation is scored on the networks trained with random skipping of its first 1, 2 and 3 branches.

    Args:
        seeds: For each seed, the per-example outcomes of all its trained networks.
    """
    return sorted(score_order(order, seeds) for order in ORDERS)
