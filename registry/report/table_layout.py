"""Formatting of a report table's cells as aligned text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from registry.display import format_narrow_interval_cells, format_number
from registry.report.parts import Table

MAX_ROWS = 1000
_WRAP_LENGTH = 40  # characters, past which a cell wraps
_HALF_PAGE_WIDTH = 64  # characters that fit in a card of half the width


@dataclass(frozen=True)
class Cell:
    """The text of a table cell, and its CSS classes."""

    text: str
    css_class: str


@dataclass(frozen=True)
class TableLayout:
    """The formatted header and body of a table. `wide` is true if it needs the full width of the page."""

    head: list[Cell]
    body: list[tuple[Cell, ...]]
    wide: bool


def lay_out_table(table: Table) -> TableLayout:
    """Format the header and the first `MAX_ROWS` rows of `table` as text cells for an HTML report.

    The number of decimal places is chosen for each column as a whole.
    """
    rows = table.rows[:MAX_ROWS]
    names = list(dict.fromkeys(name for row in rows for name in row))
    display_rows = [format_narrow_interval_cells(names, [row.get(name) for name in names]) for row in rows]
    columns = [
        _format_column(
            str(name), [row.get(name) for row in rows], [display_row[i] for display_row in display_rows]
        )
        for i, name in enumerate(names)
    ]
    width = sum(2 + max(len(cell.text) for cell in column) for column in columns)
    body = list(zip(*(column[1:] for column in columns), strict=True))
    return TableLayout([column[0] for column in columns], body, width > _HALF_PAGE_WIDTH)


def format_cell(value: Any, decimals: int | None = None) -> str:
    """Format `value` as the text of a table cell.

    None becomes "undefined", and a float has `decimals` decimals if that is set.
    """
    if value is None:
        return "undefined"
    if not isinstance(value, Real) or isinstance(value, Integral):
        return str(value)
    return format_number(float(value)) if decimals is None else f"{float(value):z,.{decimals}f}"


def _format_column(name: str, values: Sequence[Any], display_values: Sequence[Any]) -> list[Cell]:
    """Return the header cell and the body cells of the table column `name`.

    Args:
        values: The column's raw values, which determine its alignment and number of decimals.
        display_values: The values to display. They equal `values`, except that some are already formatted as
            text.
    """
    numbers = [abs(float(value)) for value in values if isinstance(value, Real)]
    css_class = "number" if numbers else ""
    decimals = _choose_column_decimal_count([n for n in numbers if n and math.isfinite(n)])
    cells = [Cell(name, css_class)]
    for value in display_values:
        text = format_cell(value, decimals)
        cells.append(
            Cell(text, css_class + " muted" * (value is None) + " long" * (len(text) > _WRAP_LENGTH))
        )
    return cells


def _choose_column_decimal_count(magnitudes: Sequence[float]) -> int | None:
    """Return how many decimals to show in a table column whose nonzero absolute values are `magnitudes`.

    The count gives the largest value up to four significant digits. Return None if the values are too large,
    too small or too far apart for a fixed number of decimals.
    """
    if not magnitudes:
        return 0
    max_decimals = max(0, 3 - math.floor(math.log10(max(magnitudes))))
    if max_decimals > 6 or max(magnitudes) >= 1e15 or min(magnitudes) < 10**-max_decimals:
        return None
    return next(
        decimals
        for decimals in range(max_decimals + 1)
        if all(round(n, decimals) == round(n, max_decimals) for n in magnitudes)
    )
