"""Parses the timestamp column of a split (the protocol's `data.time`) into values that can be ordered."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.errors import InputError
from registry.formats.arrays import mask_missing_values
from registry.formats.tables import was_converted_to_utc

_SUGGESTION = "Give datetimes, numbers such as Unix times, or ISO 8601 text such as 2024-03-31T14:05:00Z."


def parse_time_columns(columns: Mapping[str, NDArray[Any]], name: str) -> dict[str, NDArray[Any]]:
    """Convert each split's timestamps to values that can be compared, and return them by split name.

    Args:
        columns: The timestamp column of each split, by split name.
        name: The column's name, for error messages.

    Raises:
        InputError: A time is missing or invalid, or the splits mix kinds of time. The message gives the index
            and not the value, which may be held out.
    """
    times: dict[str, NDArray[Any]] = {}
    split_by_kind: dict[str, str] = {}
    for split, column in columns.items():
        location = f'The data.time column "{name}" of split "{split}"'
        times[split] = _parse_time_column(column.ravel(), location)
        for kind in _classify_timestamp_types(times[split]):
            split_by_kind.setdefault(kind, split)
    if len(split_by_kind) > 1:
        description = " and ".join(
            f'{kind} (split "{split}")' for kind, split in sorted(split_by_kind.items())
        )
        raise InputError(
            f'The data.time column "{name}" cannot be ordered: it has {description}. Use one form.'
        )
    return times


def _parse_time_column(column: NDArray[Any], location: str) -> NDArray[Any]:
    if (absent := mask_missing_values(column)).any():
        raise InputError(f"{location} has no time at position {absent.argmax()}. {_SUGGESTION}")
    if column.dtype == object:
        column = _parse_numbers_or_dates(column, location)
    if column.dtype.kind == "f" and not (finite := np.isfinite(column)).all():
        raise InputError(f"{location} has no time at position {finite.argmin()}. {_SUGGESTION}")
    return column


def _parse_numbers_or_dates(texts: NDArray[Any], location: str) -> NDArray[Any]:
    for dtype in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            return texts.astype(dtype)
    dates = np.empty(len(texts), dtype=object)
    for position, text in enumerate(map(str.strip, texts)):
        is_month = len(text) == len("2024-03") and text[4] == "-"
        try:
            dates[position] = datetime.fromisoformat(f"{text}-01" if is_month else text)
        except ValueError:
            raise InputError(
                f"{location} has text that is not a valid time, at position {position}. {_SUGGESTION}"
            ) from None
    return dates


def _classify_timestamp_types(times: NDArray[Any]) -> set[str]:
    if times.dtype.kind == "M":
        return {"datetimes with a zone" if was_converted_to_utc(times) else "datetimes without a zone"}
    if times.dtype != object:
        return {"numbers"}
    return {"times with a zone" if time.tzinfo else "times without a zone" for time in times}
