"""Array type aliases, and arithmetic on values that may be undefined."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Undefined:
    """A placeholder for a statistic that cannot be computed, such as the mean of no values.

    It is stored as NULL, with `reason` as a note.
    """

    reason: str


type Value = float | Undefined


def compute_mean(values: NDArray[Any], empty_reason: str) -> Value:
    """Return the mean of `values`, or `Undefined(empty_reason)` if there are none."""
    return float(values.mean()) if values.size else Undefined(empty_reason)


def average_values(values: Iterable[Value]) -> Value:
    """Return the mean of `values`, or the first undefined one: a partial mean would not be comparable."""
    terms = []
    for value in values:
        if isinstance(value, Undefined):
            return value
        terms.append(value)
    return float(np.mean(terms))


def subtract_values(first: Value, second: Value) -> Value:
    """Return `first` - `second`, or the first of them that is undefined."""
    if isinstance(first, Undefined):
        return first
    return second if isinstance(second, Undefined) else first - second


def compute_ratio(numerator: float, denominator: float, zero_reason: str) -> Value:
    """Return `numerator` / `denominator`, or `Undefined(zero_reason)` if the denominator is 0."""
    return float(numerator / denominator) if denominator else Undefined(zero_reason)
