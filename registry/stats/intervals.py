"""Means with t intervals over seeds, and paired differences by seed."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, cast

from registry.errors import InputError


@dataclass(frozen=True)
class Interval:
    """A mean over seeds with its 95% t interval.

    Attributes:
        mean: The mean of the finite values, or None if there are none.
        low: The lower bound, or None with fewer than two finite values.
        high: The upper bound, or None with fewer than two finite values.
        n: The number of finite values.
        missing: The number of values that were None or not finite.
    """

    mean: float | None
    low: float | None
    high: float | None
    n: int
    missing: int


def interval(values: Iterable[float | None] | Mapping[Any, float | None]) -> Interval:
    """Compute the mean and 95% t interval of one value per seed.

    Args:
        values: A number or None for each seed, in an iterable or a dict by seed. None and non-finite values
            count as missing.

    Returns:
        The mean, its bounds, and the numbers of values used and missing.

    Raises:
        InputError: `values` is not iterable, or contains something other than numbers and None.
    """
    try:
        all_values = list(values.values() if isinstance(values, Mapping) else values)
        finite_values = [float(value) for value in all_values if value is not None and math.isfinite(value)]
    except (TypeError, OverflowError):
        raise InputError("interval takes one number or None for each seed, such as [0.93, 0.95].") from None
    n, missing = len(finite_values), len(all_values) - len(finite_values)
    if n < 2:
        return Interval(finite_values[0] if finite_values else None, None, None, n, missing)

    from scipy.special import stdtrit

    mean = statistics.mean(finite_values)
    try:
        half_width = float(stdtrit(n - 1, 0.975)) * statistics.stdev(finite_values) / math.sqrt(n)
    except OverflowError:
        half_width = math.inf
    return Interval(mean, mean - half_width, mean + half_width, n, missing)


def drop_overflowing_bounds(result: Interval) -> Interval:
    """Return the interval `result`, with None for both bounds if its width overflows float64.

    The database rows that store an interval accept only finite numbers.
    """
    if result.low is None or result.high is None or math.isfinite(result.high - result.low):
        return result
    return replace(result, low=None, high=None)


def paired[Seed](
    treated: Mapping[Seed, float | None], control: Mapping[Seed, float | None]
) -> dict[Seed, float | None]:
    """Subtract `control` from `treated`, seed by seed.

    Args:
        treated: A number or None for each seed.
        control: The values to subtract, keyed by the same seeds.

    Returns:
        The difference for each seed of either mapping, ready for `interval`. It is None where either value is
        absent or None, so that the seed is counted as missing.

    Raises:
        InputError: An argument is not a mapping, or two values cannot be subtracted.
    """
    if not (isinstance(treated, Mapping) and isinstance(control, Mapping)):
        raise InputError("paired takes two dicts of values by seed, such as {1: 0.93, 2: 0.95}.")
    pairs = {seed: (treated.get(seed), control.get(seed)) for seed in (*treated, *control)}
    return {
        seed: None if a is None or b is None else _subtract_values(a, b) for seed, (a, b) in pairs.items()
    }


def _subtract_values(treated: Any, control: Any) -> float:
    if isinstance(treated, Integral) and isinstance(control, Integral):
        return int(treated) - int(control)  # NumPy's integers wrap around
    try:
        return cast(float, treated - control)
    except TypeError:
        types = f"{type(treated).__name__} and {type(control).__name__}"
        raise InputError(f"paired takes one number or None for each seed, not {types}.") from None
