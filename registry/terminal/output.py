"""Terminal, CSV and JSON output.

Text from users is never interpreted as Rich markup, a terminal control sequence or a spreadsheet formula.
"""

import csv
import io
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from registry.display import escape_control_characters, escape_formula, format_count, format_number
from registry.model.money import format_dollars
from registry.model.row_set import RowSet
from registry.model.states import Standing, Status, Verdict
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from registry.db.attempts.budgets import Spend

STYLES_BY_VALUE: dict[str, str] = {
    Standing.CONFIRMATORY: "bold green",
    Standing.PRESPECIFIED: "cyan",
    Standing.EXPLORATORY: "yellow",
    Standing.DEVELOPMENT: "dim",
    Verdict.SUPPORTED: "green",
    Verdict.OPPOSITE: "red",
    Verdict.INCOMPLETE: "yellow",
    Status.DONE: "green",
    Status.RUNNING: "cyan",
    Status.DIVERGED: "yellow",
    Status.INTERRUPTED: "yellow",
    Status.FAILED: "red",
    Status.LOST: "red",
}
_PAGE_ROWS = 1000
_PIPE_WIDTH = 200
_MAX_UNBROKEN_WORD_LENGTH = 32  # a longer word, such as a hash, may be split across lines


def create_console(*, stderr: bool = False) -> Console:
    """Return a Rich console that writes to standard output, or to standard error if `stderr` is true.

    The console does not interpret Rich markup in the text that it prints.
    """
    # A pipe has no width, and values wrapped at 80 columns could not be found with grep.
    stream = sys.stderr if stderr else sys.stdout
    has_width = stream.isatty() or os.environ.get("COLUMNS") or "ipykernel" in type(stream).__module__
    width = None if has_width else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def render_text(value: Any, style: str = "", digits: int = 4) -> Text:
    """Return `value` as Rich text, with control characters escaped and None shown as a dash.

    Args:
        style: The Rich style. If it is empty and `value` is the name of a status, standing or verdict, the
            colour for that name in `STYLES_BY_VALUE` is used.
        digits: The number of significant digits for a float.
    """
    if value is None:
        return Text("-", "dim")
    formatted = format_number(value, digits) if isinstance(value, float) else str(value)
    return Text(escape_control_characters(formatted), style or STYLES_BY_VALUE.get(formatted, ""))


def redact_message(message: str) -> str:
    """Return `message` with secrets, such as API keys, redacted.

    Text that might be a secret, but is not certain to be one, is left unchanged. Use this function for
    messages that may quote the user's input, or a setting that an earlier release stored.
    """
    from registry.redaction.scanner import SecretScanner

    return SecretScanner.from_directories().redact(message, certain_only=True)


def print_error(heading: str, message: str, out: Console | None = None) -> None:
    """Print `heading` in red, then `message` with secrets redacted, to `out` or else to standard error."""
    message = redact_message(message)
    line = Text.assemble(
        render_text(f"{heading}: " if message else heading, "bold red"), render_text(message, "none")
    )
    (out or create_console(stderr=True)).print(line, soft_wrap=True)


def build_table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None, digits: int = 4
) -> Table:
    """Return a Rich table of `rows`, with the headers `columns` and with numeric columns right-aligned.

    Floats are rounded to `digits` significant digits.
    """
    body = list(rows)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    if title:
        grid.title, grid.title_justify = render_text(title, "bold"), "left"
        grid.min_width = min(len(title), 78)
    for i, name in enumerate(columns):
        is_numeric = any(isinstance(row[i], int | float) for row in body)
        grid.add_column(render_text(name, "bold"), justify="right" if is_numeric else "left", overflow="fold")
    for row in body:
        grid.add_row(*(cell if isinstance(cell, Text) else render_text(cell, digits=digits) for cell in row))
    return grid


def build_spend_table(budgets: "Iterable[Spend]", title: str | None = None) -> Table:
    """Return a table with one row of dollar amounts for each of `budgets`.

    The columns are the amount that attempts reserved, the amount that the provider billed ("metered"), the
    amount at which work stops ("guard"), and the spending limit ("cap").
    """
    amounts = [
        (spend.budget, *map(format_dollars, (spend.reserved, spend.metered, spend.guard, spend.cap)))
        for spend in budgets
    ]
    return build_table(["budget", "reserved", "metered", "guard", "cap"], amounts, title)


def print_rows(row_set: RowSet, output_format: OutputFormat) -> None:
    """Stream `row_set` to standard output in `output_format`.

    A table rounds floats to eight digits. CSV and JSON do not round.
    """
    if output_format is OutputFormat.json:
        separator, encode = "[", json.JSONEncoder(default=_encode_non_json_value).encode
        for page in _iter_row_batches(row_set.to_dicts()):
            objects = (
                encode({name: _stringify_non_finite(cell) for name, cell in record.items()})
                for record in page
            )
            sys.stdout.write(separator + ",\n ".join(objects))
            separator = ",\n "
        print("[]" if separator == "[" else "]")
    elif output_format is OutputFormat.csv:
        for page in _iter_row_batches(chain([row_set.columns], row_set.rows)):
            sys.stdout.write(_format_csv(page))
    else:
        out, rows, row_count = create_console(), iter(row_set.rows), 0
        while (page := list(islice(rows, _PAGE_ROWS))) or not row_count:
            out.print(_build_table_for_width(row_set.columns, page, out.width))
            if not (row_count := row_count + len(page)):
                break
        create_console(stderr=True).print(format_count(row_count, "row"), style="dim")


def _iter_row_batches(rows: Iterable[Any]) -> Iterator[list[Any]]:
    """Return an iterator over `rows` in batches of at most `_PAGE_ROWS`.

    Writing a batch at a time avoids one system call for each row when standard output is unbuffered.
    """
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, _PAGE_ROWS)), [])


def _format_csv(rows: Sequence[Iterable[Any]]) -> str:
    strings = {cell for row in rows for cell in row if isinstance(cell, str)}
    if any(escape_formula(string) != string for string in strings):
        rows = [map(escape_formula, row) for row in rows]
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def _build_table_for_width(columns: Sequence[str], rows: Sequence[Sequence[Any]], width: int) -> Table:
    """Return a Rich table of `rows` that fits in `width` characters.

    If the columns would be so narrow that words are split, each row is laid out vertically, with one line for
    each column's name and value.
    """
    longest_word_lengths = (
        max(len(word) for cell in column for word in (*render_text(cell, digits=8).plain.split(), ""))
        for column in zip(columns, *rows, strict=True)
    )
    if (
        not rows
        or sum(min(longest, _MAX_UNBROKEN_WORD_LENGTH) + 2 for longest in longest_word_lengths) <= width + 2
    ):
        return build_table(columns, rows, digits=8)
    blocks = Table.grid(padding=(0, 2))
    blocks.add_column(style="bold")
    blocks.add_column(overflow="fold")
    for row in rows:
        for name, cell in zip(columns, row, strict=True):
            blocks.add_row(render_text(name), render_text(cell, digits=8))
        blocks.add_row()
    return blocks


def _stringify_non_finite(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _encode_non_json_value(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
