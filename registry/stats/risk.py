"""Finite-sample tests that the risk of a prediction rule is at most alpha, applied to rules in a fixed order.

The framework is Learn-then-Test (Angelopoulos, Bates, Candes, Jordan and Lei). A rule "harms" an example that
only a baseline gets right, and "repairs" an example that only the rule gets right.
"""

__lazy_modules__ = ["scipy.special"]

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from scipy.special import betaincc, betaincinv

from registry.errors import InputError


def _validate_alpha_and_delta(alpha: float, delta: float) -> None:
    if not (0 < alpha < 1 and 0 < delta < 1):
        raise InputError(f"alpha and delta must lie strictly between 0 and 1, not {alpha} and {delta}.")


def harm_p_value(harmed: int, n: int, alpha: float) -> float:
    """Compute the exact binomial p-value of the null hypothesis that a model's harm rate exceeds `alpha`.

    The harm rate is the probability that a baseline gets an example right and the model gets it wrong.

    Args:
        harmed: The number of examples that the baseline gets right and the model gets wrong.
        n: The number of examples.
        alpha: The largest acceptable harm rate.

    Returns:
        P[Binomial(n, alpha) <= harmed].
    """
    return 1.0 if harmed >= n else float(betaincc(harmed + 1, n - harmed, alpha))


def net_bound(harmed: int, repaired: int, n: int, delta: float) -> float:
    """Compute an upper confidence bound on how much a model's error rate exceeds that of a baseline.

    Args:
        harmed: The number of examples that only the baseline gets right.
        repaired: The number of examples that only the model gets right.
        n: The number of examples.
        delta: The largest acceptable probability that the bound is too low.

    Returns:
        The upper Clopper-Pearson bound on the rate of `harmed` minus the lower one on the rate of `repaired`,
        each at `delta` / 2.
    """
    upper = 1.0 if harmed >= n else betaincinv(harmed + 1, n - harmed, 1 - delta / 2)
    lower = 0.0 if repaired == 0 else betaincinv(repaired, n - repaired + 1, delta / 2)
    return float(upper - lower)


def certify(
    harmed: Sequence[int],
    n: int | Sequence[int],
    alpha: float,
    delta: float,
    repaired: Sequence[int] | None = None,
) -> int:
    """Test candidate models in order, and stop at the first whose risk may exceed `alpha`.

    The order must have been fixed before the examples were seen. The risk is the rate of `harmed` examples,
    minus the rate of `repaired` ones if those are passed.

    Args:
        harmed: For each candidate, the number of examples that it gets wrong and a baseline gets right.
        n: The number of examples. It may be one number for each candidate, for example if candidates can
            abstain and only the examples that they answer count.
        alpha: The largest acceptable risk.
        delta: The largest acceptable probability of passing a candidate whose risk exceeds `alpha`.
        repaired: For each candidate, the number of examples that it gets right and the baseline gets wrong.

    Returns:
        The number of leading candidates that pass.

    Raises:
        InputError: `alpha` or `delta` is not strictly between 0 and 1, the sequences differ in length, or the
            counts are not non-negative integers that fit in `n`.
    """
    _validate_alpha_and_delta(alpha, delta)
    sizes = list(n) if isinstance(n, Sequence) or getattr(n, "ndim", 0) else [n] * len(harmed)  # type: ignore[arg-type]
    repairs = [0] * len(harmed) if repaired is None else repaired
    if not len(harmed) == len(sizes) == len(repairs):
        raise InputError("harmed, repaired and n must have one entry for each candidate.")
    counts = list(zip(harmed, repairs, sizes, strict=True))
    for h, r, size in counts:
        if not all(isinstance(count, Integral) and count >= 0 for count in (h, r, size)) or h + r > size:
            raise InputError.quoting(
                "Pass whole counts that fit in n", f": got {h} harmed and {r} repaired of {size}"
            )
    for passed, (h, r, size) in enumerate(counts):
        if repaired is None:
            passes = harm_p_value(h, size, alpha) <= delta
        else:
            passes = net_bound(h, r, size, delta) <= alpha
        if not passes:
            return passed
    return len(counts)


def examples_needed(alpha: float, delta: float, harmed: int = 0, *, net: bool = False) -> int:
    """Compute the smallest sample size with which `certify` can show that a model's risk is at most `alpha`.

    The risk is the probability that the model gets an example wrong and a baseline gets it right.

    Args:
        alpha: The largest acceptable risk.
        delta: The largest acceptable probability of passing a model whose risk exceeds `alpha`.
        harmed: The assumed number of examples that the model gets wrong and the baseline gets right. The
            model is assumed to correct none of the baseline's errors.
        net: Whether the risk is instead the model's error rate minus the baseline's. `harmed` is then tested
            at the significance level `delta` / 2.

    Returns:
        The number of examples.

    Raises:
        InputError: `alpha` or `delta` is not strictly between 0 and 1.
    """
    _validate_alpha_and_delta(alpha, delta)
    level = delta / 2 if net else delta
    low, high = harmed, harmed + math.ceil(math.log(level) / math.log1p(-alpha))
    while harm_p_value(harmed, high, alpha) > level:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if harm_p_value(harmed, middle, alpha) > level else (low, middle)
    return high


def count_passing_candidates(risk: Mapping[str, Any], delta: float) -> int:
    """Test candidate models in order against a limit on an error rate, and return how many pass.

    Testing stops at the first candidate that fails.

    Args:
        risk: A mapping with the limit "alpha", the sample size "n", and the "loss" that defines the error
            rate. "harmed" lists each candidate's error count. The loss "net" also needs "repaired", the
            counts of baseline errors corrected. The loss "error" needs "answered", which replaces "n" as each
            candidate's sample size.
        delta: The largest acceptable probability of passing a candidate whose error rate exceeds the limit.
    """
    repaired = risk["repaired"] if risk["loss"] == "net" else None
    sizes = risk["answered"] if risk["loss"] == "error" else risk["n"]
    return certify(risk["harmed"], sizes, risk["alpha"], delta, repaired)


def choose_passing_candidate(certificate: Mapping[str, Any]) -> tuple[int, int | None]:
    """Run the risk tests stored in `certificate`, and choose the cheapest candidate model that passes.

    With several risks, a candidate must pass the test of each one at the full error probability delta. No
    multiple-testing correction is needed, because a bad candidate passes only if the test of a risk that it
    violates makes an error.

    Args:
        certificate: The risk limits and delta, with each candidate's error counts and cost.

    Returns:
        The number of leading candidates that pass, and the index of the cheapest of them (the last on ties).
        The index is None if no candidate passes.
    """
    risks = certificate["risks"].values() if "risks" in certificate else [certificate]
    passed = min(count_passing_candidates(risk, certificate["delta"]) for risk in risks)
    return passed, min(reversed(range(passed)), key=certificate["costs"].__getitem__, default=None)


def describe_insufficient_sample_size(
    declared: Mapping[str, Any], n: int, examples: str = "examples"
) -> str | None:
    """Return a message if `n` examples are too few to show that a model's error rate is within a limit.

    The sample is too small if even a model that makes no errors on it would fail the test.

    Args:
        declared: The test's settings: the limit "alpha", the significance level "delta", and the "loss" that
            defines the error rate.
        examples: The phrase that follows the number `n` in the message, such as "examples".

    Returns:
        The message, or None if `n` is large enough.
    """
    needed = examples_needed(declared["alpha"], declared["delta"], net=declared["loss"] == "net")
    if n >= needed:
        return None
    return (
        f"{n:,} {examples} cannot certify alpha {declared['alpha']:g} at delta {declared['delta']:g}; "
        f"{needed:,} would do, if none were harmed"
    )
