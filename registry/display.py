"""Formatting of numbers, labels and users' text, shared by the terminal, the pages and the exports."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_RELATIVE_TOLERANCE = 1e-12  # values whose relative difference is less differ only by rounding
_TINY, _SMALL, _HUGE = 1e-300, 1e-4, 1e15


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that no terminal or browser interprets them."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized with "s" unless `count` is 1, such as "1,200 jobs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits.

    A value whose integer part has more than `digits` digits is instead rounded to an integer and written with
    thousands separators. Values from 1e15 upward use scientific notation.
    """
    return f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < _HUGE else f"{value:.{digits}g}"


def choose_decimal_precision(
    estimate: float | None, low: float | None, high: float | None, digits: int
) -> int | None:
    """Choose how many decimal places are needed to distinguish an estimate from its confidence bounds.

    The JavaScript function `sealbook.estimate` in page.js follows the same rule.

    Args:
        estimate: The point estimate.
        low: The lower bound of the confidence interval.
        high: The upper bound of the confidence interval.
        digits: The number of significant digits that is printed by default.

    Returns:
        The number of decimal places that shows two significant digits of the distance from `estimate` to the
        nearer bound. The result is None if `digits` significant digits are enough, meaning that one unit in
        the last printed digit is at most half of that distance. It is also None if the interval is missing,
        unbounded or of zero width.
    """
    if low is None or high is None or not math.isfinite(width := high - low):
        return None
    magnitude = max(abs(low), abs(high))
    if width <= max(_RELATIVE_TOLERANCE * magnitude, _TINY):
        return None
    arm = width / 2
    if estimate is not None and low < estimate < high:
        arm = max(min(estimate - low, high - estimate), width / 100)
    last_digit_exponent = _get_decimal_exponent(magnitude) + 1 - digits
    if 10.0 ** (min(last_digit_exponent, 0) if magnitude < _HUGE else last_digit_exponent) <= arm / 2:
        return None
    return 1 - _get_decimal_exponent(arm)


def format_decimal(value: float, decimal_count: int | None, digits: int = 4) -> str:
    """Format `value` with `decimal_count` decimal places.

    If `decimal_count` is None, `value` is formatted with `digits` significant digits instead. Very small and
    very large values use scientific notation.
    """
    if decimal_count is None or not math.isfinite(value):
        return format_number(value, digits)
    if 0 < abs(value) < _SMALL or abs(value) >= _HUGE:
        return f"{value:.{max(0, _get_decimal_exponent(abs(value)) + decimal_count)}e}"
    return f"{value:z,.{max(0, decimal_count)}f}"


def format_estimate(
    estimate: float | None, low: float | None, high: float | None, digits: int = 3, *, extra_digits: int = 0
) -> str:
    """Format the point estimate `estimate` precisely enough to distinguish it from its confidence bounds.

    Return "undefined" if `estimate` is None.

    Args:
        low: The lower bound of the confidence interval.
        high: The upper bound of the confidence interval.
        digits: The number of significant digits with which the bounds are printed by default. A narrow
            interval gets more.
        extra_digits: How many significant digits to add to `digits` for `estimate`. It is ignored if the
            interval is too narrow for `digits` digits.
    """
    if estimate is None:
        return "undefined"
    return format_decimal(
        estimate, choose_decimal_precision(estimate, low, high, digits), digits + extra_digits
    )


def format_interval(
    low: float | None, high: float | None, estimate: float | None = None, digits: int = 3
) -> str | None:
    """Return the text "[low, high]" for a confidence interval, or None if either bound is None.

    The bounds get `digits` significant digits, or more if they would otherwise look equal to each other or to
    the point estimate `estimate`.
    """
    if low is None or high is None:
        return None
    decimal_count = choose_decimal_precision(estimate, low, high, digits)
    return f"[{format_decimal(low, decimal_count, digits)}, {format_decimal(high, decimal_count, digits)}]"


def format_narrow_interval_cells(columns: Sequence[str], row: Sequence[Any]) -> list[Any]:
    """Return the cells of the table row `row`, formatting its confidence interval if that is very narrow.

    If four significant digits are too few to tell the columns "estimate", "low" and "high" apart, those cells
    become text with more digits. All other cells are returned unchanged.

    Args:
        columns: The name of the column of each cell in `row`.
    """
    floats = {name: cell for name, cell in zip(columns, row, strict=True) if isinstance(cell, float)}
    decimal_count = choose_decimal_precision(floats.get("estimate"), floats.get("low"), floats.get("high"), 4)
    formatted_columns = set() if decimal_count is None else floats.keys() & {"estimate", "low", "high"}
    return [
        format_decimal(floats[name], decimal_count) if name in formatted_columns else cell
        for name, cell in zip(columns, row, strict=True)
    ]


def _get_decimal_exponent(magnitude: float) -> int:
    return int(f"{magnitude:.12e}".partition("e")[2])


def format_labels(labels: str) -> list[str]:
    """Parse the JSON object `labels`, and return each of its entries as a "key=value" string.

    If `labels` is not a valid JSON object, it is returned as the only item of the list.
    """
    try:
        return [f"{key}={value}" for key, value in json.loads(labels).items()]
    except (ValueError, AttributeError):  # a damaged row, which the audit reports
        return [labels]


def escape_formula(cell: Any) -> Any:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def describe_omitted_files(counts: Mapping[str, int]) -> str:
    """Return a phrase such as "3 files of data and 1 file of weights" for the files that an export omits.

    Args:
        counts: The number of omitted files in each category, "data" or "weights".
    """
    return " and ".join(f"{format_count(count, 'file')} of {part}" for part, count in sorted(counts.items()))


def extract_summary_line(reason: str) -> str:
    """Return the one line that best summarizes `reason`, the text that explains a failure.

    If `reason` contains a Python traceback, this is the line that names the last exception. Otherwise it is
    the first line that is not indented.
    """
    lines = reason.split("\n")
    frame_indices = [index for index, line in enumerate(lines[:-1]) if line.startswith('  File "')]
    candidates = lines[frame_indices[-1] :] if frame_indices else lines
    return next((line for line in candidates if not line.startswith(" ")), lines[-1])
