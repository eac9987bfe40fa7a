"""Bulk inserts and streamed reads. No other module takes a DBAPI connection out of SQLAlchemy."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

from sqlalchemy import Connection, Insert, Table

from registry.db.queries import Query
from registry.db.schema import get_column_types

Columns = Sequence[Sequence[Any]]  # every column of a table, in schema order

_MIN_BULK_ROWS = 20
_STATEMENT_ROWS = 1000  # SQLite allows at most 32,766 parameters in a statement
_BATCH_ROWS = 5000
_POSTGRES_TYPES = {int: "int8", float: "float8", str: "text"}
_cursor_numbers = itertools.count()


def transpose_rows(rows: Sequence[Sequence[Any]]) -> Columns:
    """Convert `rows` to a list of columns.

    This uses slices because `zip` would allocate an iterator for each row and trigger garbage collection.
    """
    values, width = list(itertools.chain.from_iterable(rows)), len(rows[0]) if rows else 0
    return [values[i::width] for i in range(width)]


def iter_column_batches(rows: Iterable[Sequence[Any]]) -> Iterator[Columns]:
    """Yield `rows` in batches of up to `_BATCH_ROWS`, each transposed to columns."""
    row_iterator = iter(rows)
    while batch := list(itertools.islice(row_iterator, _BATCH_ROWS)):
        yield transpose_rows(batch)


def insert_columns(connection: Connection, table: Table, columns: Columns) -> None:
    """Insert one or more rows into `table`. The table's triggers fire as they do for any other insert.

    Call this function inside a transaction from `Database.write`.

    Args:
        columns: One sequence of values for every column of `table`, in schema order.
    """
    if len(columns[0]) < _MIN_BULK_ROWS:
        names = get_column_types(table)
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        connection.execute(_get_insert_statement(table), rows)
        return
    with _use_driver_connection(connection) as driver:
        (_insert_values if connection.dialect.name == "sqlite" else _copy_to_postgres)(driver, table, columns)


def stream_rows(connection: Connection, query: Query) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `query` in bounded memory, with values exactly as stored.

    Call it inside a transaction.

    The query's parameters must be integers, since they are rendered into the statement as literals.
    """
    statement = str(query.compile(connection, compile_kwargs={"literal_binds": True}))
    server_cursor_options = {"name": f"rows_{next(_cursor_numbers)}", "binary": True}
    options = {} if connection.dialect.name == "sqlite" else server_cursor_options
    with _use_driver_connection(connection) as driver, closing(driver.cursor(**options)) as cursor:
        cursor.execute(statement)
        while len(batch := cursor.fetchmany(_BATCH_ROWS)) == _BATCH_ROWS:
            yield from batch
        yield from batch


def set_sqlite_timeout(connection: Connection, seconds: float) -> None:
    """Make SQLite interrupt any statement on `connection` that is running more than `seconds` from now."""
    deadline = time.monotonic() + seconds
    with _use_driver_connection(connection) as driver:
        driver.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)


@cache
def _get_insert_statement(table: Table) -> Insert:
    return table.insert()


def _insert_values(driver: Any, table: Table, columns: Columns) -> None:
    """Insert rows into the SQLite `table` with multi-row VALUES statements.

    If a column has the same value in every row, as most do, that value is bound only once for each statement.

    Args:
        driver: The `sqlite3` connection.
        columns: One sequence of values for every column of `table`, in schema order.
    """
    row_count = len(columns[0])
    varying_indexes = [
        index for index, values in enumerate(columns) if values.count(values[0]) < row_count
    ] or [0]
    constant_values = [values[0] for index, values in enumerate(columns) if index not in varying_indexes]
    select_terms = (
        f"column{varying_indexes.index(index) + 1}" if index in varying_indexes else "?"
        for index in range(len(columns))
    )
    statement_prefix = (
        f"INSERT INTO {table.name} ({', '.join(get_column_types(table))}) SELECT {', '.join(select_terms)}"
    )
    placeholders = f"({', '.join('?' * len(varying_indexes))})"
    for offset in range(0, row_count, _STATEMENT_ROWS):
        batch = [columns[index][offset : offset + _STATEMENT_ROWS] for index in varying_indexes]
        values = [*constant_values, *itertools.chain.from_iterable(zip(*batch, strict=True))]
        driver.execute(
            f"{statement_prefix} FROM (VALUES {', '.join([placeholders] * len(batch[0]))})", values
        )


def _copy_to_postgres(driver: Any, table: Table, columns: Columns) -> None:
    types = get_column_types(table)
    statement = f"COPY {table.name} ({', '.join(types)}) FROM STDIN (FORMAT BINARY)"
    with driver.cursor() as cursor, cursor.copy(statement) as copy:
        copy.set_types([_POSTGRES_TYPES[column_type] for column_type in types.values()])
        for row in zip(*columns, strict=True):
            copy.write_row(row)


@contextmanager
def _use_driver_connection(connection: Connection) -> Iterator[Any]:
    driver = connection.connection.driver_connection
    try:
        yield driver
    except Exception:
        # SQLAlchemy did not see the error, and would reuse the closed connection.
        if getattr(driver, "closed", False):
            connection.invalidate()
        raise
