"""Queries for the store files that database rows refer to, through the columns in `schema.STORED_COLUMNS`."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sqlalchemy import Column, Connection, select

from registry.db import schema
from registry.db.engine import bulk
from registry.db.queries import build_id_filter, has_rows
from registry.db.schema import (
    StoredColumn,
    attempt,
    job,
    kept_file,
    read_file,
    snapshot,
    source_file,
    split,
    trace,
    version,
)
from registry.db.studies.jobs import select_job_ids


@dataclass(frozen=True)
class FileUse:
    """A record that some jobs or study versions depend on the stored file with the hash `sha256`.

    Attributes:
        holds: What the file contains, such as "weights" or "source".
        jobs: The IDs of the jobs that depend on the file.
        versions: The IDs of the study versions that depend on the file directly, and not through a job.
    """

    sha256: str
    holds: str
    description: str  # for a message, such as 'the data of split "test"'
    jobs: frozenset[int] = frozenset()
    versions: frozenset[int] = frozenset()


def get_stored_file_kinds(connection: Connection) -> dict[str, set[str]]:
    """Return the content kinds (such as "weights") of every file that any row refers to, by file hash."""
    kinds_by_hash = defaultdict(set)
    for stored_column in schema.STORED_COLUMNS:
        for digest in get_file_hashes_in_column(connection, stored_column.column):
            kinds_by_hash[digest].add(stored_column.holds)
    return dict(sorted(kinds_by_hash.items()))


def get_file_hashes_in_column(connection: Connection, column: Column[str]) -> set[str]:
    """Return the distinct values of `column`, a database column that holds the hashes of stored files."""
    return {digest for (digest,) in bulk.stream_rows(connection, select(column).distinct())}


def get_referenced_hashes(
    connection: Connection, *, after: int = 0, excluded_kind: str | None = None
) -> set[str]:
    """Return the hashes of the stored files that database rows refer to.

    Args:
        after: A ledger event ID. Only rows written by later events are considered.
        excluded_kind: A kind of file content, such as "weights". Columns that refer to such files are
            ignored.
    """
    columns = (
        stored_column.column
        for stored_column in schema.STORED_COLUMNS
        if stored_column.holds != excluded_kind
    )
    queries = (select(column).distinct().where(column.table.c.event > after) for column in columns)
    return {digest for query in queries for (digest,) in bulk.stream_rows(connection, query)}


def is_stored_as_kind(connection: Connection, sha256: str, content_kind: str) -> bool:
    """Return whether any row refers to the stored file `sha256` as `content_kind`, such as "arrays"."""
    columns = (
        stored_column.column for stored_column in schema.STORED_COLUMNS if stored_column.holds == content_kind
    )
    return any(has_rows(connection, select(column).where(column == sha256)) for column in columns)


def iter_file_uses(connection: Connection, version_ids: Collection[int]) -> Iterator[FileUse]:
    """Yield records of the stored files that the study versions `version_ids` and their jobs depend on.

    Each record has a file's hash, the kind of its content, and the jobs or versions that depend on it.
    """
    iterators_by_table = {
        split: _iter_split_uses,
        source_file: _iter_source_uses,
        snapshot: _iter_snapshot_uses,
        kept_file: _iter_read_set_file_uses,
    }
    for stored_column in schema.STORED_COLUMNS:
        if stored_column.column.table is not schema.recalled_opening:
            yield from iterators_by_table.get(stored_column.column.table, _iter_output_uses)(
                connection, stored_column, version_ids
            )


def _iter_split_uses(
    connection: Connection, stored_column: StoredColumn, version_ids: Collection[int]
) -> Iterator[FileUse]:
    query = select(stored_column.column, split.c.name, split.c.version_id).where(
        build_id_filter(split.c.version_id, version_ids)
    )
    for digest, name, version_id in connection.execute(query):
        description = f'the {stored_column.holds} of split "{name}"'
        yield FileUse(digest, stored_column.holds, description, versions=frozenset([version_id]))


def _iter_source_uses(
    connection: Connection, stored_column: StoredColumn, version_ids: Collection[int]
) -> Iterator[FileUse]:
    files = select(source_file.c.sha256, source_file.c.path)
    stage_files = files.add_columns(job.c.id).join(job, job.c.source_sha256 == source_file.c.source_sha256)
    job_ids_by_file = defaultdict(set)
    for digest, path, job_id in bulk.stream_rows(
        connection, stage_files.where(job.c.id.in_(select_job_ids(version_ids)))
    ):
        job_ids_by_file[digest, path].add(job_id)
    for (digest, path), jobs in job_ids_by_file.items():
        yield FileUse(digest, stored_column.holds, f"the source {path}", jobs=frozenset(jobs))

    loader_files = files.add_columns(version.c.id).join(
        version, version.c.loader_sha256 == source_file.c.source_sha256
    )
    for digest, path, version_id in connection.execute(
        loader_files.where(build_id_filter(version.c.id, version_ids))
    ):
        yield FileUse(digest, stored_column.holds, f"the source {path}", versions=frozenset([version_id]))


def _iter_snapshot_uses(
    connection: Connection, stored_column: StoredColumn, version_ids: Collection[int]
) -> Iterator[FileUse]:
    query = select(stored_column.column, snapshot.c.version_id).where(
        build_id_filter(snapshot.c.version_id, version_ids)
    )
    for digest, version_id in connection.execute(query):
        yield FileUse(
            digest, stored_column.holds, "a snapshot of the project", versions=frozenset([version_id])
        )


def _iter_read_set_file_uses(
    connection: Connection, stored_column: StoredColumn, version_ids: Collection[int]
) -> Iterator[FileUse]:
    readers = select(trace.c.read_set, attempt.c.job_id).join(attempt, attempt.c.id == trace.c.attempt_id)
    readers = readers.where(trace.c.read_set.is_not(None), attempt.c.job_id.in_(select_job_ids(version_ids)))
    job_ids_by_read_set = defaultdict(set)
    for read_set, job_id in connection.execute(readers):
        job_ids_by_read_set[read_set].add(job_id)
    read_files = select(read_file.c.read_set, read_file.c.path, read_file.c.sha256)
    for read_set, path, digest in bulk.stream_rows(
        connection, read_files.where(read_file.c.sha256.in_(select(stored_column.column)))
    ):
        if read_set in job_ids_by_read_set:
            yield FileUse(
                digest,
                stored_column.holds,
                f"the copy of {path}",
                jobs=frozenset(job_ids_by_read_set[read_set]),
            )


def _iter_output_uses(
    connection: Connection, stored_column: StoredColumn, version_ids: Collection[int]
) -> Iterator[FileUse]:
    table = stored_column.column.table
    query = (
        select(stored_column.column, table.c.job_id)
        .distinct()
        .where(table.c.job_id.in_(select_job_ids(version_ids)))
    )
    for digest, job_id in connection.execute(query):
        description = f"the {stored_column.holds} of job {job_id} ({table.name})"
        yield FileUse(digest, stored_column.holds, description, jobs=frozenset([job_id]))
