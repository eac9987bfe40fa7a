"""Validating the numbers and labels that a stage passes to a `Job`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from registry import limits
from registry.errors import InputError
from registry.formats.values import to_json_text

_NUMPY_TYPES = (np.ndarray, np.generic)  # a union would be rebuilt for each logged value


def to_optional_float(description: str, value: Any) -> float | None:
    """Convert `value`, a number or a one-element array or tensor, to a float.

    None is returned unchanged, and a masked NumPy value becomes NaN.

    Args:
        description: The name of `value`, with which an error message begins.

    Raises:
        InputError: `value` is anything else, or exceeds the range of float64.
    """
    if value is None or type(value) is float:
        return value
    try:
        if isinstance(value, _NUMPY_TYPES):
            # `item` gives the data under a mask, and an integer for a time in nanoseconds.
            if isinstance(value, np.ma.MaskedArray) and value.size == 1 and np.ma.is_masked(value):
                return math.nan
            scalar: Any = None if value.dtype.kind in "Mm" else value.item()
        else:
            scalar = value.item() if hasattr(value, "item") else value
        if type(scalar) is float:
            return scalar
        if not isinstance(scalar, str | bytes):
            converted = float(scalar)
            # A Decimal or a longdouble beyond the range of float64 would become infinite.
            if not math.isinf(converted) or converted == scalar:
                return converted
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InputError.quoting(f"{description} must be one number or None", f", not {_describe_value(value)}")


def _describe_value(value: Any) -> str:
    """Return a short description of `value`, which could not be converted to a float, for an error message.

    An integer is described by a fixed text, because `repr` raises for one with more than 4,300 digits.
    """
    return "an integer beyond the range of float64" if isinstance(value, int) else f"{value!r:.50}"


def serialize_labels(labels: Mapping[str, Any] | None) -> str:
    """Return the dict `labels` as JSON text, or `{}` for None. Raise `InputError` for a non-dict."""
    if not isinstance(labels or {}, Mapping):
        raise InputError('labels must be a dict, such as {"arm": "deep"}.')
    return to_json_text("labels", labels or {}, limits.MAX_TEXT_LENGTH)
