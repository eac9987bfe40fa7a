"""Queries that read the text stored in the ledger, so that it can be scanned for leaked credentials."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from registry.db import schema
from registry.db.engine import bulk


class TextCell(NamedTuple):
    """A distinct text value in one column of a ledger table."""

    table: str
    column: str
    event: int  # ID of the first event that wrote this text to this column
    text: str


def iter_distinct_ledger_strings(connection: Connection) -> Iterator[TextCell]:
    """Yield each distinct value of every text column of the ledger tables, except for hash columns."""
    for table in schema.LEDGER_TABLES:
        event = table.c.id if table is schema.event else table.c.event
        for name, column_type in schema.get_column_types(table).items():
            if column_type is str and not name.endswith("sha256"):
                column = table.c[name]
                query = select(func.min(event), column).where(column.is_not(None)).group_by(column)
                for first_event, text in bulk.stream_rows(connection, query):
                    yield TextCell(table.name, name, first_event, text)


def get_event_subject(connection: Connection, event_id: int) -> str:
    """Return the short description of what ledger event `event_id` concerns, such as "wine v2"."""
    query = select(schema.event.c.subject).where(schema.event.c.id == event_id)
    return str(connection.scalar(query))


def get_file_names(connection: Connection) -> dict[str, str]:
    """Map the content hash of each stored file that has a recorded path to that path.

    This covers source code, copies of project files that jobs read, and files saved with `job.file`.
    """
    is_kept = schema.read_file.c.sha256.in_(select(schema.kept_file.c.sha256))
    queries = [
        select(schema.saved_file.c.sha256, schema.saved_file.c.path),
        select(schema.read_file.c.sha256, schema.read_file.c.path).where(is_kept),
        select(schema.source_file.c.sha256, schema.source_file.c.path),
    ]
    return {
        digest: path for query in queries for digest, path in bulk.stream_rows(connection, query.distinct())
    }
