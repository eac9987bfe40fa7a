"""Read text, JSON, Parquet and spreadsheet files.

Error messages never include a cell's content, which may be private.
"""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from runners.earlyexit.data.delimited import NumberedRows
from sealbook import InputError

MAX_BYTES = 200_000_000
_MAX_KEYS = 200
_EXAMPLE_OBJECT = '{"text": "Hello", "label": 0}'


def read_magic_bytes(path: Path) -> bytes:
    """Return the first 8 bytes of `path`. Raise `InputError` if it is unreadable or exceeds `MAX_BYTES`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path.name} is over {MAX_BYTES // 10**6} MB. Use a sample of its rows.")
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give --data a file of messages.") from None


def read_text(path: Path, encoding: str | None = None, newline: str | None = None) -> str:
    """Decode `path` with `encoding`, by default UTF-8. Raise `InputError` if it is not plain text.

    `newline` is as in `open`: by default every kind of line end becomes LF, and "" keeps them.
    """
    read_magic_bytes(path)
    advice = (
        'Save it as "CSV UTF-8", or name its encoding, as in --set data.encoding=cp1252 or utf-16. '
        "If it is compressed, unpack it."
    )
    try:
        with path.open(encoding=encoding or "utf-8-sig", newline=newline) as file:
            text = file.read()
    except UnicodeError:
        raise InputError(f"{path.name} is not {encoding or 'UTF-8'} text. {advice}") from None
    except LookupError:
        raise InputError(f'data.encoding is "{encoding}". Give one such as cp1252 or utf-16.') from None
    if "\0" in text:
        raise InputError(f"{path.name} holds NUL bytes, so it is not plain text. {advice}")
    return text


def parse_json_lines(text: str) -> dict[int, Any]:
    """Return the value of each non-blank line of `text` by line number, or None where it is invalid JSON."""
    records = {}
    # Not splitlines(): U+2028 and other Unicode line separators are legal inside a JSON string.
    for line, source in enumerate(text.split("\n"), start=1):
        if source.strip():
            try:
                records[line] = json.loads(source)
            except (ValueError, RecursionError):
                records[line] = None
    return records


def parse_json_array(name: str, text: str) -> dict[int, Any]:
    """Return the items of the JSON array in `text`, numbered from 1. Raise `InputError` if it is invalid."""
    try:
        return dict(enumerate(json.loads(text), start=1))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError):
        cause = "it is nested too deeply, or a number is too long"
    raise InputError(
        f"{name} is not valid JSON: {cause}. It needs one array of objects such as {_EXAMPLE_OBJECT}."
    )


def stringify_records(name: str, unit: str, records: Mapping[int, Any]) -> dict[int, dict[str, str]]:
    """Return the JSON objects in `records` with their values converted to text and their nulls omitted.

    pandas is not used because it would turn the value 7 into 7.0 in a column that also has a null.

    Args:
        name: The file's name, for error messages.
        unit: The word by which error messages refer to a record's position: "line" or "item".
        records: The parsed JSON values, by line number or item number.

    Raises:
        InputError: A record is not a valid JSON object. Or the file is a single object that contains an array
            or object, instead of one object for each row.
    """
    text_records = {}
    for number, record in records.items():
        location = f"{unit.capitalize()} {number} of {name}"
        if not isinstance(record, dict):
            raise InputError(
                f"{location} is not a JSON object. The file needs a whole object such as {_EXAMPLE_OBJECT} "
                "on each line, or one array of them."
            )
        cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items() if v is not None}
        try:
            "".join([*cells, *cells.values()]).encode()
        except UnicodeEncodeError:
            raise InputError(
                f"{location} holds half of a \\u surrogate pair, as a cut-off emoji does. Remove it."
            ) from None
        text_records[number] = cells
    if len(records) == 1 and any(isinstance(v, dict | list) for r in records.values() for v in r.values()):
        raise InputError(
            f"{name} is one JSON object with the rows inside it. Save an array of objects such as "
            f'{_EXAMPLE_OBJECT}. In pandas, that is to_json(orient="records").'
        )
    return text_records


def list_column_keys(name: str, records: Mapping[int, Mapping[str, str]]) -> tuple[str, ...]:
    """Return the distinct keys of the JSON objects `records`, to serve as a table's column names.

    Args:
        name: The file's name, for the error message.

    Raises:
        InputError: No key occurs in two objects, or there are more than `_MAX_KEYS` keys. Such keys may be
            private message text, which later error messages would reveal when they list the columns.
    """
    keys = Counter(key for record in records.values() for key in record)
    if len(keys) > _MAX_KEYS or (len(records) > 1 and max(keys.values(), default=0) < 2):
        raise InputError(
            f"The objects of {name} share no key, or have over {_MAX_KEYS} between them. "
            "Put the message under one same key in every object, and the label under another."
        )
    return tuple(keys)


def read_parquet(path: Path) -> tuple[list[str], NumberedRows]:
    """Return the names of a Parquet file's non-nested columns, and its rows as text, numbered from 1."""
    try:
        table = pq.ParquetFile(path).read()
        scalar_indices = [i for i, field in enumerate(table.schema) if not pa.types.is_nested(field.type)]
        columns = [table.column(i).cast(pa.large_string()).fill_null("").to_pylist() for i in scalar_indices]
    except (pa.ArrowException, OSError, UnicodeError):
        raise InputError(
            f"Cannot read {path.name} as Parquet: it is cut short or damaged, or a column cannot be read as "
            "text. Save the columns of messages and labels again."
        ) from None
    names = [table.column_names[i] for i in scalar_indices]
    return names, dict(enumerate(map(list, zip(*columns, strict=True)), 1))


def read_workbook(path: Path, sheet: str | None) -> NumberedRows:
    """Return the rows of the sheet named `sheet` in the spreadsheet file `path`, as text, by row number.

    `sheet` may be None if at most one sheet has a row with two or more filled cells.
    """
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise InputError(
            f"Reading {path.name} needs the text extra. Run pip install '.[text]' in the checkout."
        ) from None
    try:
        with path.open("rb") as file:
            spreadsheet = CalamineWorkbook.from_filelike(file)
        sheets = {
            n: spreadsheet.get_sheet_by_name(n, load_merged_cells=False).to_python(skip_empty_area=False)
            for n in spreadsheet.sheet_names
        }
    except CalamineError:
        raise InputError(
            f"Cannot read {path.name} as a workbook: it is damaged, has a password, or is another kind of "
            'archive. Unpack it, or save it as "CSV UTF-8".'
        ) from None
    # A sheet of notes has no two cells side by side, so it cannot be the one that is meant.
    tables = [n for n, rows in sheets.items() if any(len(row) - row.count("") > 1 for row in rows)]
    if sheet is None and len(tables) < 2:
        sheet = next(iter(tables or sheets), None)
    if sheet not in sheets:
        sheet_names = ", ".join(f'"{name}"' for name in sheets)
        raise InputError(f"{path.name} has the sheets {sheet_names}. Name one with --set data.sheet=NAME.")
    return {number: list(map(_format_cell, row)) for number, row in enumerate(sheets[sheet], start=1)}


def _format_cell(value: object) -> str:
    """Format a cell as a spreadsheet displays it by default. A workbook stores every number as a float."""
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
