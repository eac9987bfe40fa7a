"""Queries on attempts and ledger events that help to decide which stored files can be deleted."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, func, or_, select

from registry.db.queries import build_id_filter, fetch_all, select_fields
from registry.db.schema import attempt, ending, event, lease, member, version
from registry.db.studies.jobs import select_job_ids


@dataclass(frozen=True)
class ResumableAttempt:
    """An attempt whose job may still be resumed, with the hash of the event that started the attempt."""

    attempt_id: int
    start_sha256: str


def get_leased_work_order_ids(connection: Connection) -> dict[int, int]:
    """Map the ID of each attempt that holds a lease to the ID of its work order.

    A work order is a group of attempts that start together in one process. Its ID is their lowest attempt ID.
    """
    sibling = attempt.alias("sibling")
    leased_attempts = lease.join(attempt, attempt.c.id == lease.c.attempt_id)
    query = select(lease.c.attempt_id, func.min(sibling.c.id)).group_by(lease.c.attempt_id)
    query = query.select_from(leased_attempts.join(sibling, sibling.c.event == attempt.c.event))
    return {attempt_id: first_attempt_id for attempt_id, first_attempt_id in connection.execute(query)}  # noqa: C416


def list_resumable_attempts(connection: Connection) -> list[ResumableAttempt]:
    """Return every attempt at a job that may still be resumed.

    Such a job either holds a lease, or is unfinished and belongs to the current version of a study.
    """
    current_versions = select(func.max(version.c.id)).group_by(version.c.study)
    finished_jobs = select(ending.c.finished_job_id).where(ending.c.finished_job_id.is_not(None))
    unfinished_jobs = select(member.c.job_id).where(
        member.c.version_id.in_(current_versions), member.c.job_id.not_in(finished_jobs)
    )
    start_events = attempt.join(event, event.c.id == attempt.c.event)
    query = select_fields(
        ResumableAttempt, start_events, attempt_id=attempt.c.id, start_sha256=event.c.sha256
    )
    is_resumable = or_(attempt.c.job_id.in_(unfinished_jobs), attempt.c.job_id.in_(select(lease.c.job_id)))
    return fetch_all(ResumableAttempt, connection, query.where(is_resumable))


def get_leased_attempt_ids(connection: Connection, version_ids: Collection[int]) -> set[int]:
    """Return the IDs of the attempts that hold a lease on a job of the versions `version_ids`."""
    return set(
        connection.scalars(select(lease.c.attempt_id).where(lease.c.job_id.in_(select_job_ids(version_ids))))
    )


def get_event_hashes(connection: Connection, event_ids: Collection[int]) -> set[str]:
    """Return the hashes of the ledger events `event_ids`."""
    return set(connection.scalars(select(event.c.sha256).where(build_id_filter(event.c.id, event_ids))))
