"""Queries for checking that the ledger is intact and that no held-out data was used before its opening.

The rows are returned without conversion, because a corrupt row may hold a value of any type.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, exists, func, literal_column, or_, select

from registry.db.engine import bulk
from registry.db.queries import Query, build_id_filter
from registry.db.schema import attempt, clearance, ending, job, lease, manifest, member, policy
from registry.db.studies.jobs import select_job_ids

RawRows = Iterator[tuple[Any, ...]]


def stream_table_rows(connection: Connection, table: Table) -> RawRows:
    """Stream every row of the ledger table `table`, in ledger order, with values exactly as stored."""
    return _stream_raw_rows(connection, table)


def stream_event_rows(connection: Connection, table: Table, event_ids: Collection[int]) -> RawRows:
    """Stream the rows of `table` that the events `event_ids` wrote, in ledger order and exactly as stored."""
    return _stream_raw_rows(connection, table, build_id_filter(table.c.event, event_ids))


def stream_event_column(
    connection: Connection, table: Table, event_id: int, column_name: str
) -> Iterator[Sequence[Any]]:
    """Stream the column `column_name` of the rows that ledger event `event_id` wrote to `table`.

    Each item is a batch of values. The values are in the order written.
    """
    query = select(table.c[column_name]).where(table.c.event == event_id).order_by(table.c.seq)
    return (values for (values,) in bulk.iter_column_batches(bulk.stream_rows(connection, query)))


def stream_job_rows_excluding_events(
    connection: Connection, table: Table, version_ids: Collection[int], event_ids: Collection[int]
) -> RawRows:
    """Stream the rows of `table` that belong to jobs of `version_ids`, except those written by `event_ids`.

    Args:
        version_ids: The IDs of study versions.
        event_ids: The IDs of the ledger events whose rows are skipped.
    """
    return _stream_raw_rows(
        connection,
        table,
        table.c.job_id.in_(select_job_ids(version_ids)),
        ~build_id_filter(table.c.event, event_ids),
    )


def count_version_rows(connection: Connection, table: Table, version_ids: Collection[int]) -> int:
    """Return the number of rows of `table` that belong to jobs of the versions `version_ids`."""
    return connection.scalars(
        select(func.count()).where(table.c.job_id.in_(select_job_ids(version_ids)))
    ).one()


def get_commit_event_ids(connection: Connection, version_ids: Collection[int]) -> set[int]:
    """Return the IDs of the ledger events in which jobs of the study versions `version_ids` finished."""
    query = select(ending.c.event).where(ending.c.finished_job_id.in_(select_job_ids(version_ids)))
    return {event for event in connection.scalars(query) if isinstance(event, int)}


def find_jobs_with_orphaned_leases(connection: Connection) -> list[int]:
    """Return the IDs of jobs with a lease whose attempt is missing, belongs to another job or has ended."""
    query = (
        select(lease.c.job_id)
        .outerjoin(attempt, and_(attempt.c.id == lease.c.attempt_id, attempt.c.job_id == lease.c.job_id))
        .outerjoin(ending, ending.c.attempt_id == attempt.c.id)
        .where(or_(attempt.c.id.is_(None), ending.c.attempt_id.is_not(None)))
    )
    return list(connection.scalars(query))


def find_jobs_started_before_opening(connection: Connection, version_ids: Collection[int]) -> list[int]:
    """Return the IDs of the held-out jobs of `version_ids` that started before an opening permitted it."""
    is_cleared = exists().where(clearance.c.job_id == job.c.id, clearance.c.event < attempt.c.event)
    query = select(attempt.c.job_id).distinct().join(job, job.c.id == attempt.c.job_id)
    return list(
        connection.scalars(
            query.where(job.c.sealed == 1, job.c.id.in_(select_job_ids(version_ids)), ~is_cleared)
        )
    )


def find_jobs_with_post_freeze_policies(connection: Connection, version_ids: Collection[int]) -> list[int]:
    """Return the IDs of the jobs of `version_ids` that recorded a policy after their version's freeze.

    A policy is a choice, such as a decision threshold, that must be fixed before the freeze.
    """
    query = (
        select(policy.c.job_id)
        .distinct()
        .join(member, member.c.job_id == policy.c.job_id)
        .join(manifest, manifest.c.version_id == member.c.version_id)
        .where(build_id_filter(member.c.version_id, version_ids), policy.c.event > manifest.c.event)
    )
    return list(connection.scalars(query))


def _stream_raw_rows(connection: Connection, table: Table, *conditions: ColumnElement[bool]) -> RawRows:
    # Each audit compiles this query for every table, which is several times slower with Column objects.
    query: Query = select(literal_column(", ".join(table.columns.keys()))).select_from(table)
    return bulk.stream_rows(connection, query.where(*conditions).order_by(*table.primary_key.columns))
