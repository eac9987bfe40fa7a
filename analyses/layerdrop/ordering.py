"""Rank candidate policies, on development data, for sequential hypothesis tests of their added error.

Testing stops at the first failure. The ranking therefore affects how much computation the selected policy
saves, but not the validity of its error bound.
"""

import math
from collections.abc import Sequence

from scipy.optimize import brentq

from analyses.layerdrop.routing import Candidate, PolicyCounts
from analyses.risk import net_bound

MIN_P_VALUE = 1e-12  # below this, rounding in 1 - delta / 2 loses most of delta's precision


def find_pareto_frontier(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the branch-skipping `candidates` that are Pareto-optimal in compute cost and error count.

    The cheapest comes first. Candidates that save no computation relative to the full network are omitted.
    """
    efficient: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda item: (-item.tally.mac_saving, item.tally.net_errors)):
        if candidate.tally.mac_saving and (
            not efficient or candidate.tally.net_errors < efficient[-1].tally.net_errors
        ):
            efficient.append(candidate)
    return efficient


def compute_error_increase_p_value(tally: PolicyCounts, alpha: float) -> float:
    """Return a p-value for the null hypothesis that a policy raises the error rate by more than `alpha`.

    It is the smallest significance level at which the upper confidence bound on the increase in error rate is
    at most `alpha`. It is never below `MIN_P_VALUE`.

    Args:
        tally: The number of images, and the numbers that the branch-skipping policy changes from correct to
            wrong and from wrong to correct, relative to the full network.
    """

    def compute_upper_bound_minus_alpha(log_delta: float) -> float:
        return net_bound(tally.harmed, tally.repaired, tally.n, math.exp(log_delta)) - alpha

    if compute_upper_bound_minus_alpha(0) > 0:
        return 1.0
    if compute_upper_bound_minus_alpha(math.log(MIN_P_VALUE)) <= 0:
        return MIN_P_VALUE
    return math.exp(brentq(compute_upper_bound_minus_alpha, math.log(MIN_P_VALUE), 0))


def rank_by_p_value(candidates: Sequence[Candidate], alpha: float) -> list[Candidate]:
    """Return the `candidates` that are Pareto-optimal in cost and errors, lowest p-value first.

    A low p-value is evidence that a candidate raises the error rate by at most `alpha`. Ties go to fewer
    errors.
    """
    return sorted(
        find_pareto_frontier(candidates),
        key=lambda candidate: (
            compute_error_increase_p_value(candidate.tally, alpha),
            candidate.tally.net_errors,
        ),
    )
