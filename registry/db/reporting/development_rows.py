"""Rewrites a user's SQL query to exclude held-out rows, for reports on a study that is not yet opened.

The query is wrapped in common table expressions that have the same names as the tables and views that it
reads, but omit the rows of held-out jobs. The filter for each table is chosen from its columns, so a new
table or view is covered automatically.

This prevents accidents, such as a forgotten `WHERE study = :study`. It is not access control: `sealbook sql`
shows every row.
"""

import re
from collections.abc import Collection

from sqlalchemy import Connection, inspect, select

from registry.db import schema
from registry.db.queries import has_rows
from registry.db.schema import job, split

# For each column that links a row to a job, a query for the values that it has for held-out jobs.
_HELD_OUT_ID_QUERIES = {
    "job_id": "SELECT id FROM {real}job WHERE sealed = 1",
    "attempt_id": "SELECT a.id FROM {real}attempt a JOIN {real}job j ON j.id = a.job_id WHERE j.sealed = 1",
    "result_id": "SELECT r.id FROM {real}result r JOIN {real}job j ON j.id = r.job_id WHERE j.sealed = 1 "
    "UNION ALL SELECT id FROM {real}claim_result WHERE rehearsed = 0",
}
# Any other view with no column in `_HELD_OUT_ID_QUERIES` might be computed from held-out rows, so it is
# filtered to no rows.
_VIEWS_WITHOUT_OUTPUTS = {
    "clock",
    "events",
    "named_version",
    "openings",
    "sources",
    "spend",
    "splits",
    "studies",
}

_TOKEN = re.compile(
    r"""
    (?P<blank> \s+ | --[^\n]* | /\*.*?\*/ )
    | [eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | (?P<tag>\$\w*\$).*?(?P=tag)
    | "[^"]*" | \w+ | .
    """,
    re.VERBOSE | re.DOTALL,
)


def exclude_held_out_rows(connection: Connection, query: str) -> str:
    """Rewrite the SQL `query` so that it cannot see the rows of held-out jobs, and return the new SQL.

    Those rows are filtered out of each table and view that the query reads. The result's columns are
    unchanged.
    """
    inspector = inspect(connection)
    views = set(inspector.get_view_names())
    quote_identifier = connection.dialect.identifier_preparer.quote_identifier
    # On SQLite a common table expression shadows its name even inside its own definition. On Postgres it does
    # so only in later definitions, so the held-out ID queries are defined first.
    schema_prefix = "main." if connection.dialect.name == "sqlite" else ""
    shadows = {
        f"held_out_{key}s (id)": ids.format(real=schema_prefix) for key, ids in _HELD_OUT_ID_QUERIES.items()
    }
    referenced_names = [
        name
        for name in sorted({*views, *inspector.get_table_names()})
        if re.search(rf"\b{re.escape(name)}\b", query, re.IGNORECASE)
    ]
    for name in referenced_names:
        columns = {column["name"] for column in inspector.get_columns(name)}
        if condition := _build_row_filter(name, columns, is_view=name in views):
            shadows[quote_identifier(name)] = (
                f"SELECT * FROM {schema_prefix}{quote_identifier(name)} AS shadowed WHERE {condition}"
            )
    # Without NOT MATERIALIZED, a view that is named twice would be computed for every study.
    definitions = ", ".join(f"{name} AS NOT MATERIALIZED ({rows})" for name, rows in shadows.items())
    subquery = _rewrite_as_subquery(
        query, inspector.default_schema_name or "", {name.lower() for name in referenced_names}
    )
    return f"WITH {definitions} SELECT * FROM ({subquery}) AS development_rows"


def is_development_file(connection: Connection, sha256: str) -> bool:
    """Return whether the stored file with the hash `sha256` is known to contain no held-out data.

    That is true of a split that no study holds out, and of an output of a job that uses no held-out data.
    """
    split_query = select(split.c.name).where(split.c.sha256 == sha256)
    if has_rows(connection, split_query):
        return not has_rows(connection, split_query.where(split.c.held_out == 1))
    columns = (
        stored.column for stored in schema.STORED_COLUMNS if stored.column.table in schema.OUTPUT_TABLES
    )
    return any(
        has_rows(
            connection,
            select(column)
            .join(job, job.c.id == column.table.c.job_id)
            .where(column == sha256, job.c.sealed == 0),
        )
        for column in columns
    )


def _build_row_filter(name: str, columns: Collection[str], *, is_view: bool) -> str | None:
    """Return a SQL condition that excludes the held-out rows of the table or view `name`.

    Return None if that table or view cannot have held-out rows.

    Args:
        columns: The column names of the table or view, from which the condition is chosen.
    """
    if name == job.name:
        return "sealed = 0"
    if key := next((key for key in _HELD_OUT_ID_QUERIES if key in columns), None):
        return f"(shadowed.{key} IS NULL OR shadowed.{key} NOT IN (SELECT id FROM held_out_{key}s))"
    return "1 = 0" if is_view and name not in _VIEWS_WITHOUT_OUTPUTS else None


def _rewrite_as_subquery(query: str, schema_name: str, names: Collection[str]) -> str:
    """Return the SQL `query` without trailing semicolons, and with the table names `names` unqualified.

    For example, if `schema_name` is "main", `main.results` becomes `results`. The caller hides held-out rows
    by shadowing those tables with common table expressions, which a qualified name would bypass.
    """
    tokens = list(_TOKEN.finditer(query))
    fragments = [token[0] for token in tokens]
    token_indexes = [i for i, token in enumerate(tokens) if not token["blank"]]
    words = [fragments[i].strip('"').lower() for i in token_indexes]
    for i in range(len(words) - 2):
        if words[i : i + 2] == [schema_name.lower(), "."] and words[i + 2] in names:
            fragments[token_indexes[i]] = fragments[token_indexes[i + 1]] = " "
    end = max((i + 1 for i in token_indexes if fragments[i] != ";"), default=0)
    return "".join(fragments[:end])
