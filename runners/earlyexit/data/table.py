"""Read a file of messages as named columns of text, detecting its format and its header row.

A cell may hold a private message, so errors here give line numbers and never quote a cell.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runners.earlyexit.data import column_names, delimited, formats
from runners.earlyexit.data.formats import MAX_BYTES, read_text
from sealbook import InputError

__all__ = ["MAX_BYTES", "Row", "Table", "read_table", "read_text"]

_PARQUET_MAGIC = (b"PAR1\x15",)
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Row:
    """The text cells of one row, and its line, row or item number in the file."""

    line: int
    cells: tuple[str, ...]

    @property
    def nonempty_cell_count(self) -> int:
        """The number of non-empty cells."""
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class Table:
    """A file's rows as text. Each row has one cell for each name in `header`."""

    name: str
    header: tuple[str, ...]
    rows: tuple[Row, ...]
    unit: str = "line"  # What `Row.line` counts.
    spilled_count: int = 0  # Rows that were emptied, since they have cells beyond the last column.
    may_lack_header: bool = True  # False if `header` cannot be a misread row of data.

    def get_column(self, index: int) -> list[str]:
        """Return the cells of column `index`, in row order."""
        return [row.cells[index] for row in self.rows]


def read_table(
    path: Path,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    header: bool = True,
    skip_spilled: bool = False,
) -> Table:
    """Read a delimited, JSON, Parquet or spreadsheet file as a `Table`, detecting its format.

    Args:
        encoding: The encoding of a text file. The default is UTF-8.
        sheet: The name of the sheet to read from a spreadsheet file.
        header: Whether a delimited file or a sheet has a header row. If not, columns are named 1, 2, ...
        skip_spilled: Whether a row with cells beyond the last column is replaced by empty cells, instead of
            raising an error.

    Raises:
        InputError: The file is unreadable or malformed, or has no data rows.
    """
    # Detect the format by content, because many programs export text under the name .xls.
    magic_bytes = formats.read_magic_bytes(path)
    if magic_bytes.startswith(_PARQUET_MAGIC):
        columns, cells = formats.read_parquet(path)
        table = Table(
            path.name,
            _normalise_cells(columns),
            tuple(_build_nonblank_rows(cells)),
            "row",
            may_lack_header=False,
        )
    elif magic_bytes.startswith(_WORKBOOK_MAGIC):
        table = _build_table(
            path.name, "row", _build_nonblank_rows(formats.read_workbook(path, sheet)), header, skip_spilled
        )
    elif not (text := read_text(path, encoding)).strip():
        table = Table(path.name, (), ())
    elif path.suffix.lower() in {".jsonl", ".ndjson", ".json"} or re.match(r'\s*(\{"|\[\s*\{\s*")', text):
        table = _parse_json_table(path.name, text)
    else:
        table = _build_table(
            path.name,
            "line",
            _build_nonblank_rows(delimited.parse_delimited(path.name, text)),
            header,
            skip_spilled,
        )
    if not table.rows:
        raise InputError(f"{path.name} has no data rows. It needs a message and a label on each row.")
    return table


def _normalise_cells(cells: Iterable[str]) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", cell).strip() for cell in cells)


def _build_nonblank_rows(cells: Mapping[int, Iterable[str]]) -> list[Row]:
    return [
        row
        for row in (Row(line, _normalise_cells(row_cells)) for line, row_cells in cells.items())
        if row.nonempty_cell_count
    ]


def _parse_json_table(name: str, text: str) -> Table:
    is_array = text.lstrip().startswith("[")
    unit = "item" if is_array else "line"
    raw_records = formats.stringify_records(
        name, unit, formats.parse_json_array(name, text) if is_array else formats.parse_json_lines(text)
    )
    records = {
        line: dict(zip(_normalise_cells(record), record.values(), strict=True))
        for line, record in raw_records.items()
    }
    header = formats.list_column_keys(name, records)
    rows = _build_nonblank_rows(
        {line: [record.get(key, "") for key in header] for line, record in records.items()}
    )
    return Table(name, header, tuple(rows), unit, may_lack_header=False)


def _build_table(name: str, unit: str, rows: list[Row], has_header: bool, skip_spilled: bool) -> Table:
    if not rows:
        return Table(name, (), ())
    if all(row.nonempty_cell_count < 2 for row in rows):
        raise InputError(f"{name} has only one column with anything in it. It needs messages and labels.")
    if has_header:
        start = _find_header_index(rows)
        header, rows = rows[start].cells, rows[start + 1 :]
    else:
        header = _generate_numbered_header(rows)
    named_indices = [i for i, cell in enumerate(header) if cell]
    body, spilled_lines = [], []
    for row in rows:
        cells = row.cells + ("",) * (len(header) - len(row.cells))
        if any(cells[named_indices[-1] + 1 :]):
            # The row keeps its index, so that correcting it later changes no other row's ID.
            spilled_lines.append(row.line)
            body.append(Row(row.line, ("",) * len(named_indices)))
        elif not has_header or cells[: len(header)] != header:  # Files joined end to end repeat their header.
            body.append(Row(row.line, tuple(cells[i] for i in named_indices)))
    if spilled_lines and (not skip_spilled or len(spilled_lines) == len(body)):
        raise _build_extra_cells_error(name, unit, spilled_lines, len(body))
    return Table(
        name, tuple(header[i] for i in named_indices), tuple(body), unit, len(spilled_lines), has_header
    )


def _find_header_index(rows: Sequence[Row]) -> int:
    modal_width = Counter(row.nonempty_cell_count for row in rows).most_common(1)[0][0]
    # Skip title rows, which fill fewer cells than the data. The header may be one cell short, because an
    # index column has no name.
    start = next(i for i, row in enumerate(rows) if row.nonempty_cell_count >= max(2, modal_width - 1))
    if column_names.match_column_names(rows[start].cells, column_names.TEXT_COLUMN_NAMES):
        return start
    # A title such as "Export, May" is as wide as a header, so look for a row that names both columns.
    for i, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if column_names.match_column_names(row.cells, column_names.TEXT_COLUMN_NAMES) and (
            labels := column_names.match_column_names(row.cells, column_names.LABEL_COLUMN_NAMES)
        ):
            label_index = labels[0]
            others = {
                other.cells[label_index]
                for other in rows
                if other.cells != row.cells and len(other.cells) > label_index
            }
            if column_names.normalise_name(row.cells[label_index]) not in map(
                column_names.normalise_name, others
            ):  # Otherwise the cell is a label value, such as "spam".
                return i
    return start


def _generate_numbered_header(rows: Sequence[Row]) -> tuple[str, ...]:
    """Return the column names "1", "2", ... for a table that has no header row.

    The number of columns is the most common length of `rows`, ignoring trailing empty cells. Rows with fewer
    than two non-empty cells are not counted.
    """
    ends = Counter(
        max(i for i, cell in enumerate(row.cells) if cell) for row in rows if row.nonempty_cell_count > 1
    )
    return tuple(str(i + 1) for i in range(ends.most_common(1)[0][0] + 1))


def _build_extra_cells_error(name: str, unit: str, lines: Sequence[int], total: int) -> InputError:
    if len(lines) == total:
        return InputError(
            f"Every row of {name} from {unit} {lines[0]} on has more cells than the header above it. "
            "Name every column, and remove any title."
        )
    line_list = ", ".join(map(str, lines[:5])) + ", ..." * (len(lines) > 5)
    rows = f"{len(lines):,} rows" if len(lines) > 1 else "1 row"
    return InputError(
        f"{name} has cells beyond its last column in {rows} of {total:,}, starting on {unit} {line_list}, "
        "as when a message holds the separator and is not in quotes. "
        "Leave such rows out with --set data.skip_spilled=true."
    )
