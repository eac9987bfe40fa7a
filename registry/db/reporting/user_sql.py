"""Runs users' read-only SQL.

The database itself rejects writes, so safety does not depend on parsing the SQL.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from sqlalchemy import CursorResult, Engine, NullPool, create_engine, text
from sqlalchemy.exc import DataError, DBAPIError, InvalidRequestError, ProgrammingError, StatementError

from registry.db.engine import bulk, sqlite_file
from registry.db.engine.database import Database
from registry.db.engine.errors import make_concurrent_change_error, translate_driver_error
from registry.db.reporting.development_rows import exclude_held_out_rows
from registry.errors import InputError, RefusedError, SealbookError
from registry.model.row_set import RowSet

_WRITE_KEYWORDS = (
    "alter attach begin call commit copy create delete detach do drop grant insert merge pragma reindex "
    "replace revoke set truncate update vacuum"
)
_BATCH_ROWS = 2000
_NUMERIC_OID = 1700  # the OID of the Postgres type NUMERIC
_CANCELLED_SQLSTATE = "57014"
_WRITE_SQLSTATES = ("25006", "0A000")  # the SQLSTATEs of a write in a read-only transaction, and in a cursor


@contextmanager
def stream_user_query(
    database: Database, query: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None
) -> Iterator[RowSet]:
    """Run the SELECT statement `query`, and yield its column names and rows as a `RowSet`.

    This is a context manager. The rows are fetched lazily, so read them inside the `with` block.

    Args:
        params: Values for the `:name` placeholders in `query`.
        timeout: The seconds after which the database cancels a query that has not returned its first rows.

    Raises:
        InputError: The query is empty or invalid, or it timed out.
        RefusedError: The query would write.
    """
    _check_first_keyword(query)
    execute = _execute_on_sqlite if database.is_sqlite else _execute_on_postgres
    with execute(database, query, dict(params or {}), timeout) as result:
        if not result.returns_rows:
            yield RowSet([], [])
            return
        has_decimals = any(column[1] == _NUMERIC_OID for column in result.context.cursor.description or ())
        rows: Iterable[tuple[Any, ...]] = map(tuple, chain.from_iterable(result.partitions(_BATCH_ROWS)))
        # Postgres sums and averages integers as decimals, where SQLite gives integers and floats.
        if has_decimals:
            rows = (
                tuple(_convert_decimal(value) if type(value) is Decimal else value for value in row)
                for row in rows
            )
        yield RowSet(_deduplicate_names(list(result.keys())), rows)


def fetch_user_query(database: Database, query: str, /, **params: Any) -> RowSet:
    """Run one SELECT with the `:name` parameters `params`, and return all of its rows."""
    with stream_user_query(database, query, params) as row_set:
        return RowSet(row_set.columns, list(row_set.rows))


def fetch_development_rows(database: Database, query: str, /, **params: Any) -> RowSet:
    """Run the SELECT `query` with the parameters `params`, and return its rows, excluding held-out data.

    The query sees every table and view without the rows of held-out jobs.
    """
    _check_first_keyword(query)
    with database.read() as connection:
        filtered_query = exclude_held_out_rows(connection, query)
    row_set = fetch_user_query(database, filtered_query, **params)
    # SQLite names a subquery's second `name` as `name:1`.
    stems = [re.sub(r":\d+$", "", name) for name in row_set.columns]
    names = [stem if stem in row_set.columns[:i] else row_set.columns[i] for i, stem in enumerate(stems)]
    return RowSet(_deduplicate_names(names), row_set.rows)


def _check_first_keyword(query: str) -> None:
    words = query.lower().split()
    if not words:
        raise InputError('The query is empty. Try: sealbook sql "SELECT * FROM results".')
    if words[0] in _WRITE_KEYWORDS.split():
        raise _build_read_only_error()


@cache
def _get_read_only_engine(file: Path) -> Engine:
    creator = partial(sqlite_file.connect_for_user_queries, file)
    return sqlite_file.track_fallback_connections(
        create_engine("sqlite://", creator=creator, poolclass=NullPool)
    )


@contextmanager
def _execute_on_sqlite(
    database: Database, query: str, params: dict[str, Any], timeout: float | None
) -> Iterator[CursorResult[Any]]:
    create_error = partial(make_concurrent_change_error, database.location)
    engine = _get_read_only_engine(database.location.file)
    try:
        with engine.connect() as connection, sqlite_file.detect_concurrent_writes(connection, create_error):
            if timeout:
                bulk.set_sqlite_timeout(connection, timeout)
            with connection.exec_driver_sql(query, params) as result:
                yield result
    except DBAPIError as error:
        if timeout and str(error.orig) == "interrupted":
            raise _build_timeout_error(timeout) from None
        if error.orig and sqlite_file.is_filesystem_error(error.orig):
            raise translate_driver_error(error.orig, database.location) from None
        is_write = "not authorized" in str(error.orig) or "because it is a view" in str(error.orig)
        raise (_build_read_only_error() if is_write else _build_query_error(error)) from None


@contextmanager
def _execute_on_postgres(
    database: Database, query: str, params: dict[str, Any], timeout: float | None
) -> Iterator[CursorResult[Any]]:
    # A server-side cursor streams its rows, and accepts only a single SELECT.
    options = {"stream_results": True, "no_parameters": not params}
    with database.read() as connection:
        try:
            if timeout:
                connection.exec_driver_sql(f"SET LOCAL statement_timeout = {math.ceil(1000 * timeout)}")
            if params:
                result = connection.execute(text(query), params, execution_options=options)
            else:
                result = connection.exec_driver_sql(query, execution_options=options)
            with result:
                yield result
        except StatementError as error:
            sqlstate = getattr(error.orig, "sqlstate", None)
            if timeout and sqlstate == _CANCELLED_SQLSTATE:
                raise _build_timeout_error(timeout) from None
            if sqlstate in _WRITE_SQLSTATES:
                raise _build_read_only_error() from None
            if isinstance(error, ProgrammingError | DataError) or isinstance(error.orig, InvalidRequestError):
                raise _build_query_error(error) from None
            raise
        connection.rollback()  # functions such as lo_create can write even in a read-only transaction


def _convert_decimal(value: Decimal) -> int | float:
    return int(value) if value.as_tuple().exponent == 0 else float(value)


def _deduplicate_names(names: list[str]) -> list[str]:
    """Return the column `names` with a numeric suffix on each repeat: a second `avg` becomes `avg_2`."""
    unique_names: list[str] = []
    for name in names:
        candidate, suffix = name, 1
        while candidate in unique_names or (suffix > 1 and candidate in names):
            suffix += 1
            candidate = f"{name}_{suffix}"
        unique_names.append(candidate)
    return unique_names


def _build_read_only_error() -> SealbookError:
    return RefusedError("SQL here is read-only: give one SELECT. Rows are written only by jobs.")


def _build_timeout_error(seconds: float) -> SealbookError:
    return InputError(f"The query was stopped after {seconds:g} s. `sealbook sql` has no time limit.")


def _build_query_error(error: StatementError) -> SealbookError:
    cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
    return InputError(f"The query failed: {cause}.\nThe views are listed by `sealbook sql --help`.")
