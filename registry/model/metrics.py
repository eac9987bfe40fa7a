"""Converts logged metric values to and from their database representation.

Only a finite value is stored as a number. NaN, infinities and None are stored as NULL, and the column `kind`
says which of them it was.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any

MetricColumns = dict[str, list[Any]]  # the columns name, step, value and kind
# One call of `Job.log`: its names, step and values. A dict for each point would cost far more.
LogCall = tuple[Sequence[str], int | None, list[float | None]]

LIVE_POINTS = 2000  # the most values of one attempt that a heartbeat sends; the newest are kept


class ValueKind(StrEnum):
    """The column `kind` of a stored value: whether it was finite, NaN, infinite or None."""

    FINITE = "finite"
    NAN = "nan"
    INFINITY = "inf"
    NEGATIVE_INFINITY = "-inf"
    UNDEFINED = "undefined"


def classify_metric_values(values: Iterable[float | None]) -> list[str]:
    """Return a label for each of `values`: "finite", "nan", "inf", "-inf", or "undefined" for None."""
    finite, undefined = ValueKind.FINITE.value, ValueKind.UNDEFINED.value
    return [undefined if v is None else finite if math.isfinite(v) else str(v) for v in values]


def build_metric_columns(calls: Iterable[LogCall]) -> MetricColumns:
    """Convert logged metrics to the columns name, step, value and kind, with one row for each value.

    The column kind says whether a value is finite, NaN, infinite or None. The column value has None for any
    value that is not finite.

    Args:
        calls: One tuple `(metric names, step, values)` for each call of `Job.log`.
    """
    names: list[str] = []
    steps: list[int | None] = []
    values: list[Any] = []
    for call_names, step, call_values in calls:
        names += call_names
        steps += [step] * len(call_names)
        values += call_values
    finite = ValueKind.FINITE.value
    with suppress(TypeError):  # `sum` raises this if a value is None
        if math.isfinite(sum(values)):
            return {"name": names, "step": steps, "value": values, "kind": [finite] * len(values)}
    kinds = classify_metric_values(values)
    values = [value if kind == finite else None for value, kind in zip(values, kinds, strict=True)]
    return {"name": names, "step": steps, "value": values, "kind": kinds}


def decode_metric_value(stored_value: float | None, kind: ValueKind) -> float | None:
    """Return the metric value that a job originally logged, given its representation in the database.

    Args:
        stored_value: The value if it was finite, and otherwise None.
        kind: Whether the value was finite, NaN, positive or negative infinity, or None.
    """
    return stored_value if kind in (ValueKind.FINITE, ValueKind.UNDEFINED) else float(kind)
