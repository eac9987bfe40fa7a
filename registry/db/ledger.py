"""The hash-chained ledger. Every table that the ledger covers is written only through `append_event`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from typing import Any

from sqlalchemy import Connection, Table

from registry import progress
from registry.db import schema
from registry.db.engine import bulk
from registry.db.queries import fetch_first, select_fields
from registry.formats.events import GENESIS_HASH, RowHasher, hash_event, hash_rows, normalize_cells
from registry.formats.hashing import to_canonical_json
from registry.model.states import EventKind


@dataclass(frozen=True)
class RowBatches:
    """A source of table rows that is read in batches, for data that may not fit in memory.

    Attributes:
        read: A function that returns the batches, each as columns by name. It may be called more than once.
        count: The total number of rows.
        shared: The column values that are the same in all rows, by column name.
    """

    # Returns the batches, each as columns by name. It may be called more than once.
    read: Callable[[], Iterable[Mapping[str, Sequence[Any]]]]
    count: int
    shared: Mapping[str, Any] = field(default_factory=dict)  # column values common to all rows


# A list of rows, a mapping of columns, or batches of columns.
Rows = Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]] | RowBatches


@dataclass(frozen=True)
class LedgerHead:
    """The ID and hash of the newest ledger event."""

    id: int
    sha256: str


_HEAD_QUERY = select_fields(LedgerHead, schema.event).order_by(schema.event.c.id.desc()).limit(1)


def get_ledger_head(connection: Connection) -> LedgerHead:
    """Return the ID and hash of the newest event, or ID 0 and the genesis hash if the ledger is empty."""
    return fetch_first(LedgerHead, connection, _HEAD_QUERY) or LedgerHead(0, GENESIS_HASH)


def append_event(connection: Connection, kind: EventKind, subject: str, tables: Mapping[Table, Rows]) -> None:
    """Insert rows into several tables, and append a ledger event that has the hash of each table's new rows.

    Call this function inside a transaction from `Database.write`.

    Args:
        subject: A short description of what the event concerns, such as "wine v2".
        tables: The rows to insert, by table. They are written in this order, which the database's triggers
            rely on.
    """
    previous_event, digests = get_ledger_head(connection), {}
    for table, rows in tables.items():
        if table_digest := _insert_event_rows(connection, table, rows, previous_event.id + 1):
            digests[table.name] = table_digest
    event = {
        "id": previous_event.id + 1,
        "kind": kind.value,
        "subject": subject,
        "happened_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "digests": to_canonical_json(digests),
        "previous": previous_event.sha256,
    }
    bulk.insert_columns(connection, schema.event, [[value] for value in (*event.values(), hash_event(event))])


def compute_rows_digest(table: Table, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the list `[row count, hash]` for `rows`, the rows that one ledger event wrote to `table`.

    The ledger stores this pair for each table in the event's `digests` column.
    """
    return [len(rows), hash_rows(schema.get_column_types(table), bulk.transpose_rows(rows))]


def build_row(instance: object, **extra_columns: Any) -> dict[str, Any]:
    """Convert the dataclass `instance`, plus `extra_columns`, to a row for `append_event`.

    Booleans become 0 or 1, and enum members become their values.
    """
    return {name: _to_stored_value(value) for name, value in (vars(instance) | extra_columns).items()}


def _to_stored_value(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value.value if isinstance(value, Enum) else value


def _insert_event_rows(connection: Connection, table: Table, rows: Rows, event_id: int) -> list[Any] | None:
    """Insert `rows` into `table`, marked as written by the ledger event `event_id`.

    Returns:
        The list `[row count, hash of the rows]`, or None if there are no rows.
    """
    types = schema.get_column_types(table)
    if not isinstance(rows, RowBatches):
        columns = _build_stored_columns(table, rows, event_id)
        if not (row_count := len(columns[0])):
            return None
        rows_sha256 = hash_rows(types, columns)
        bulk.insert_columns(connection, table, columns)
        return [row_count, rows_sha256]

    hasher = RowHasher(types)
    with progress.track_task("Recording metrics", rows.count, "values") as task:
        for batch in _iter_stored_batches(table, rows, event_id):
            hasher.add_batch(batch)
            bulk.insert_columns(connection, table, batch)
            task.advance(len(batch[0]))
        if not hasher.count:
            return None
        column_index = list(types).index
        return [
            hasher.count,
            hasher.compute_hash(
                lambda name: (
                    column_batch[column_index(name)]
                    for column_batch in _iter_stored_batches(table, rows, event_id)
                )
            ),
        ]


def _iter_stored_batches(table: Table, batches: RowBatches, event_id: int) -> Iterator[bulk.Columns]:
    first_seq = 0
    for batch in batches.read():
        if row_count := max(map(len, batch.values())):
            shared_columns = {name: [value] * row_count for name, value in batches.shared.items()}
            yield _build_stored_columns(table, {**batch, **shared_columns}, event_id, first_seq)
            first_seq += row_count


def _build_stored_columns(
    table: Table,
    rows: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
    event_id: int,
    first_seq: int = 0,
) -> bulk.Columns:
    types = schema.get_column_types(table)
    names = rows.keys() if isinstance(rows, Mapping) else rows[0].keys() if rows else ()
    if unknown_names := set(names) - types.keys():
        raise KeyError(f"Table {table.name} has no column {min(unknown_names)}.")
    columns = [
        normalize_cells(
            column_type, rows[name] if isinstance(rows, Mapping) else [row.get(name) for row in rows]
        )
        for name, column_type in list(types.items())[2:]
    ]
    return [[event_id] * len(columns[0]), list(range(first_seq, first_seq + len(columns[0]))), *columns]
