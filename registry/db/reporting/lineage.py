"""Queries for the provenance of results: where their jobs ran, what they cost, and what they depend on."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import CTE, Connection, Text, case, cast, func, or_, select, union

from registry.db import schema, views
from registry.db.queries import build_id_filter, fetch_all, select_fields
from registry.db.schema import (
    attempt,
    claim_input,
    claim_result,
    ending,
    event,
    job,
    job_input,
    member,
    reservation,
    result,
    version,
)
from registry.model.states import FINISHED_STATUSES, EventKind, Status


@dataclass(frozen=True)
class LineageJob:
    """A job, with the status, host, device and duration of the attempt that finished it."""

    job_id: int
    function: str
    params: str
    source_sha256: str
    context: str
    status: Status
    host: str
    device: str
    hardware: str
    seconds: float
    engine: str | None


@dataclass(frozen=True)
class ReservationUse:
    """A reservation of money from a budget, with a count of the attempts of interest that it covers.

    One reservation covers a group of attempts that started together.

    Attributes:
        micros: The amount reserved for the whole group, in millionths of a dollar.
        attempts: The number of attempts in the group that belong to the jobs that were queried.
    """

    budget: str
    micros: int
    attempts: int


@dataclass(frozen=True)
class NamedResult:
    """The ID and name of a result or a claim result."""

    id: int
    name: str


def list_finished_jobs(connection: Connection, job_ids: Collection[int]) -> list[LineageJob]:
    """Return the finished jobs among `job_ids`, each with the attempt that finished it."""
    state = views.attempt_state.c
    job_columns = {name: job.c[name] for name in ("function", "params", "source_sha256", "context")}
    query = (
        select_fields(LineageJob, views.attempt_state, **job_columns)
        .join(job, job.c.id == state.job_id)
        .where(
            build_id_filter(job.c.id, job_ids),
            state.status.in_([status.value for status in FINISHED_STATUSES]),
        )
    )
    return fetch_all(LineageJob, connection, query)


def list_job_budget_reservations(connection: Connection, job_ids: Collection[int]) -> list[ReservationUse]:
    """Return each budget reservation that covers an attempt at one of the jobs `job_ids`."""
    query = (
        select_fields(ReservationUse, reservation, attempts=func.count())
        .join(attempt, attempt.c.event == reservation.c.event)
        .where(build_id_filter(attempt.c.job_id, job_ids))
        .group_by(reservation.c.event, reservation.c.budget, reservation.c.micros)
    )
    return fetch_all(ReservationUse, connection, query)


def list_used_packages(connection: Connection, version_ids: Collection[int]) -> list[str]:
    """Return each distinct set of package versions, as JSON, with which a job of `version_ids` finished."""
    query = select(ending.c.packages).distinct().join(member, member.c.job_id == ending.c.finished_job_id)
    return list(connection.scalars(query.where(build_id_filter(member.c.version_id, version_ids))))


def list_dependent_results(
    connection: Connection, event_ids: Collection[int], job_ids: Collection[int], version_ids: Collection[int]
) -> list[NamedResult]:
    """Return the claims and results that depend on certain ledger events, jobs or study versions.

    Indirect dependencies count too. Claims come first, then the results that are declared as a study's main
    outcomes, then the other results.

    Args:
        event_ids: The IDs of the ledger events.
        job_ids: The IDs of the jobs.
        version_ids: The IDs of the study versions.
    """
    affected_jobs = _select_affected_jobs(event_ids, job_ids, version_ids)
    affected_jobs = affected_jobs.union(
        select(job_input.c.job_id).join(affected_jobs, affected_jobs.c.job_id == job_input.c.input_id)
    )
    dependent_claim_ids = select(claim_input.c.result_id).where(
        claim_input.c.job_id.in_(select(affected_jobs.c.job_id))
    )
    claims = select_fields(NamedResult, claim_result).where(
        or_(claim_result.c.id.in_(dependent_claim_ids), build_id_filter(claim_result.c.event, event_ids))
    )
    is_primary = result.c.name.in_(select(schema.primary_name.c.name))
    results = (
        select_fields(NamedResult, result)
        .where(
            or_(
                result.c.job_id.in_(select(affected_jobs.c.job_id)),
                build_id_filter(result.c.event, event_ids),
            )
        )
        .order_by(case((is_primary, 0), else_=1), result.c.id)
    )
    return [
        *fetch_all(NamedResult, connection, claims.order_by(claim_result.c.id.desc())),
        *fetch_all(NamedResult, connection, results),
    ]


def _select_affected_jobs(
    event_ids: Collection[int], job_ids: Collection[int], version_ids: Collection[int]
) -> CTE:
    """Build a CTE that selects the IDs of the jobs that the arguments refer to.

    Those are the jobs `job_ids`, the jobs of the study versions `version_ids`, and the jobs that the ledger
    events `event_ids` concern. An event is linked to jobs both through the study version that its description
    names and through the rows that it wrote, because rows may be missing from a corrupt registry.

    The CTE is declared recursive, so that the caller can extend it with the jobs that depend on these.
    """
    # The subject of an event about a version is "wine v2", or starts with "wine v2:".
    subject_prefix = version.c.study + " v" + cast(version.c.number, Text) + ":"
    version_event_kinds = [kind.value for kind in (EventKind.REGISTER, EventKind.FREEZE, EventKind.OPEN)]
    named_by_events = (
        select(version.c.id)
        .join(event, func.substr(event.c.subject + ":", 1, func.length(subject_prefix)) == subject_prefix)
        .where(build_id_filter(event.c.id, event_ids), event.c.kind.in_(version_event_kinds))
    )
    without_attempt = ending.c.attempt_id.not_in(select(attempt.c.id))
    written_by_events = union(
        select(ending.c.finished_job_id).where(
            or_(build_id_filter(ending.c.event, event_ids), without_attempt)
        ),
        *(
            select(table.c.job_id).where(build_id_filter(table.c.event, event_ids))
            for table in (attempt, *schema.OUTPUT_TABLES)
        ),
    )
    is_affected = or_(
        build_id_filter(member.c.job_id, job_ids),
        build_id_filter(member.c.version_id, version_ids),
        build_id_filter(member.c.event, event_ids),
        member.c.version_id.in_(named_by_events),
        member.c.job_id.in_(written_by_events),
    )
    return select(member.c.job_id).where(is_affected).cte("reached", recursive=True)
