"""Computes the ledger's hashes: the hash of an event, and the hash of the rows that it wrote to a table."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from registry.formats.hashing import hash_bytes, hash_json, to_canonical_json

GENESIS_HASH = "0" * 64  # the previous hash of the first event
_MIN_PACKED_ROWS = 20


def hash_event(event: Mapping[str, Any]) -> str:
    """Return the hash of the ledger row `event`, which covers every column but `sha256`."""
    return hash_json({name: value for name, value in event.items() if name != "sha256"})


def normalize_cells(column_type: type, cells: Sequence[Any]) -> Sequence[Any]:
    """Return `cells`, the values of one database column, as they would be after being written and read.

    If `column_type` is float, 1 becomes 1.0 and -0.0 becomes 0.0, which is what SQLite and Postgres will
    return. The values of any other column are returned unchanged.
    """
    return [None if cell is None else float(cell) + 0.0 for cell in cells] if column_type is float else cells


def hash_rows(types: Mapping[str, type], columns: Sequence[Sequence[Any]]) -> str:
    """Return the SHA-256 of some rows of one database table.

    Columns that are all NULL are excluded, so a migration can add a column without changing earlier hashes.

    Args:
        types: The Python type of each column, by column name.
        columns: The values of each column, in the order of `types`.
    """
    non_null_columns = {
        name: cells if len(cells) < _MIN_PACKED_ROWS else _hash_column(column_type, cells)
        for (name, column_type), cells in zip(types.items(), columns, strict=False)
        if cells[0] is not None or cells.count(None) < len(cells)
    }
    return hash_json(non_null_columns)


class RowHasher:
    """Computes one SHA-256 over rows of a database table that arrive in batches.

    The result equals that of `hash_rows` for all the rows at once, but at most one batch is kept in memory.

    Args:
        types: The Python type of each column, by column name.
    """

    def __init__(self, types: Mapping[str, type]) -> None:
        self._types, self.count = types, 0
        self._first_batch: Sequence[Sequence[Any]] | None = None  # kept until a second batch arrives
        self._column_hashers: dict[str, Any] = {}  # for each column that can still be packed
        self._non_null_columns: set[str] = set()

    def add_batch(self, columns: Sequence[Sequence[Any]]) -> None:
        """Add a non-empty batch of rows to the hash.

        Args:
            columns: The values of each column, in the order of the `types` that the constructor received.
        """
        if not self.count:
            self._first_batch = columns
        else:
            if self._first_batch is not None:
                self._column_hashers = {name: hashlib.sha256() for name in self._types}
                self._hash_batch(self._first_batch, text_separator=b"")
                self._first_batch = None
            self._hash_batch(columns, text_separator=b"\0")
        self.count += len(columns[0])

    def compute_hash(self, reread_column: Callable[[str], Iterable[Sequence[Any]]]) -> str:
        """Return the SHA-256 of all the database rows that were added to this hasher.

        Columns are normally hashed in a binary encoding as their batches arrive. A later batch may contain a
        value that this encoding cannot represent, such as NULL. The whole column must then be read again and
        hashed as JSON.

        Args:
            reread_column: A function that takes a column's name and yields all the column's values again, in
                batches.
        """
        if self._first_batch is not None:
            return hash_rows(self._types, self._first_batch)
        hasher = hashlib.sha256(b"{")
        for index, name in enumerate(sorted(self._non_null_columns)):
            hasher.update(f"{',' * (index > 0)}{to_canonical_json(name)}:".encode())
            if name in self._column_hashers and self.count >= _MIN_PACKED_ROWS:
                hasher.update(to_canonical_json(self._column_hashers[name].hexdigest()).encode())
                continue
            for batch_index, cells in enumerate(reread_column(name)):
                hasher.update(f"{',' if batch_index else '['}{to_canonical_json(cells)[1:-1]}".encode())
            hasher.update(b"]")
        hasher.update(b"}")
        return hasher.hexdigest()

    def _hash_batch(self, columns: Sequence[Sequence[Any]], text_separator: bytes) -> None:
        for (name, column_type), cells in zip(self._types.items(), columns, strict=False):
            if cells[0] is not None or cells.count(None) < len(cells):
                self._non_null_columns.add(name)
            if name in self._column_hashers:
                if (content := _pack_cells(column_type, cells)) is None:
                    del self._column_hashers[name]
                else:
                    self._column_hashers[name].update(
                        text_separator + content if column_type is str else content
                    )


def _hash_column(column_type: type, cells: Sequence[Any]) -> Sequence[Any]:
    """Return the SHA-256 of the binary encoding of `cells`, the values of one table column.

    If the values have no unambiguous binary encoding, return `cells` unchanged, for the caller to hash as
    JSON. The binary encoding is preferred because it is several times faster.
    """
    return cells if (content := _pack_cells(column_type, cells)) is None else hash_bytes(content)


def _pack_cells(column_type: type, cells: Sequence[Any]) -> bytes | None:
    """Encode `cells`, the values of one table column, as bytes.

    Numbers become 64-bit little-endian values, and strings are joined by NULs. Return None if this cannot
    represent the values unambiguously, for example if one is NULL or a string contains a NUL.
    """
    # These errors mean a NULL, a cell of the wrong type, or text that is not valid Unicode.
    with suppress(struct.error, TypeError, UnicodeError):
        if column_type is int:
            return struct.pack(f"<{len(cells)}q", *cells)
        if column_type is float and all(map(math.isfinite, cells)):
            return struct.pack(f"<{len(cells)}d", *cells)
        if column_type is str and (joined := "\0".join(cells)).count("\0") < len(cells):
            return joined.encode()
    return None
