"""Parse CSV and TSV text with the `csv` module, after detecting its separator and quoting."""

import csv
import io
from collections import Counter
from itertools import islice

from sealbook import InputError

NumberedRows = dict[int, list[str]]
"""Each row's cells, keyed by the number of the line that the row starts on."""

_SEPARATORS = ",\t;|"
_SAMPLE_LINES = 1000
_MAX_CELLS = 200_000_000


def parse_delimited(name: str, text: str) -> NumberedRows:
    """Parse the delimited `text` of the file `name` and return its non-blank rows.

    Raises:
        InputError: No separator is found, a row is misquoted, or the table is too large.
    """
    # The limit on the length of a cell is global to the process, so restore it afterwards.
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        separator = _detect_separator(name, text)
        if separator != "\t" or not _has_uniform_tab_count(text):
            return _parse_table(name, text, separator, quoted=True)
        # Spreadsheets quote the cells of a TSV. Most programs don't, and there a quote is part of a message.
        unquoted_rows = _parse_table(name, text, separator, quoted=False)
        try:
            quoted_rows = _parse_table(name, text, separator, quoted=True)
        except InputError:
            return unquoted_rows
        return quoted_rows if len(quoted_rows) == len(unquoted_rows) else unquoted_rows
    finally:
        csv.field_size_limit(limit)


def _read_rows(text: str, separator: str, quoted: bool) -> tuple[NumberedRows, list[int]]:
    """Split `text` into rows of cells at `separator`, and return the rows and the malformed lines.

    Args:
        quoted: Whether double quotes delimit cells. If not, they are ordinary characters.

    Returns:
        The well-formed rows by line number, and the first line number of each row with invalid quoting.
    """
    # Without `strict`, `"No" she said` loses its quotes, and an unclosed quote absorbs the following rows.
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    parsed_rows: NumberedRows = {}
    error_lines: list[int] = []
    while True:
        line = reader.line_num + 1
        try:
            parsed_rows[line] = next(reader)
        except csv.Error:
            error_lines.append(line)
        except StopIteration:
            return parsed_rows, error_lines


def _has_uniform_tab_count(text: str) -> bool:
    """Return whether all non-blank lines of `text` have the same number of tabs.

    If so, the text can be parsed as TSV without interpreting quotes.
    """
    return len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1


def _detect_separator(name: str, text: str) -> str:
    """Return the separator that splits the most rows of `text` into the same number of cells, at least two.

    `csv.Sniffer` is not used because a title line, or punctuation in the messages, misleads it.

    Args:
        name: The file's name, for the error message.
    """
    sample = "".join(islice(io.StringIO(text), _SAMPLE_LINES))
    scores = {}
    for separator in _SEPARATORS:
        quoted = separator != "\t" or not _has_uniform_tab_count(sample)
        sample_rows, _ = _read_rows(sample, separator, quoted)
        widths = Counter(len(cells) for cells in sample_rows.values() if len(cells) > 1)
        scores[separator] = max(widths.values(), default=0)
    if not any(scores.values()):
        raise InputError(
            f"{name} has one column: no comma, tab, semicolon or bar divides its rows. "
            "It needs a column of messages and a column of labels."
        )
    return max(scores, key=scores.__getitem__)


def _parse_table(name: str, text: str, separator: str, *, quoted: bool) -> NumberedRows:
    """Split `text` into cells at `separator`, and return its non-blank rows by line number.

    Args:
        name: The file's name, for error messages.
        quoted: Whether double quotes delimit cells. If not, they are ordinary characters.

    Raises:
        InputError: The table is too large, or a row has invalid quoting.
    """
    parsed_rows, error_lines = _read_rows(text, separator, quoted)
    width = max(map(len, parsed_rows.values()), default=1)
    if width * text.count("\n") > _MAX_CELLS:
        raise InputError(f"{name} has a row of {width:,} cells. Remove it, or use a sample of the rows.")
    if error_lines:
        raise InputError(
            f"Cannot read the row that starts on line {error_lines[0]} of {name}: a quote in it is not "
            "closed, or text follows the closing quote. Put quotes around the whole cell, and write a quote "
            'inside it as "".'
        )
    return {line: cells for line, cells in parsed_rows.items() if any(cell.strip() for cell in cells)}
