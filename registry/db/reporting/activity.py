"""Queries for running attempts, and for the job counts of each stage and device.

A `study` argument of None selects the current version of every study.
"""

from dataclasses import dataclass

from sqlalchemy import Connection, and_, func, select

from registry.db import views
from registry.db.queries import build_count_aggregate, fetch_all, select_fields
from registry.db.schema import lease
from registry.db.study_filters import build_version_filter
from registry.model.states import FINISHED_STATUSES, JOB_STATUSES, Status


@dataclass(frozen=True)
class StageCounts:
    """The number of jobs with each status in one stage of a study version.

    Attributes:
        rehearsal: Whether the counted jobs belong to a rehearsal.
        seconds: The total running time of those jobs.
    """

    study: str
    version: int
    stage: str
    rehearsal: bool
    pending: int
    running: int
    done: int
    diverged: int
    failed: int
    seconds: float | None


@dataclass(frozen=True)
class DeviceCounts:
    """The attempt counts of one compute device of a host.

    Attributes:
        finished: The number of attempts that finished their jobs.
        lost: The number of attempts that were recorded as lost because their leases expired.
    """

    host: str
    device: str
    hardware: str
    finished: int
    lost: int


@dataclass(frozen=True)
class StudyAttempt:
    """A row of the SQL view `attempts`: one attempt, with its job, status, host and progress."""

    study: str
    stage: str
    job_id: int
    attempt_id: int
    status: Status
    reason: str | None
    host: str
    device: str
    budget: str
    started_at: str
    progress: float | None


@dataclass(frozen=True)
class FailedJob:
    """A failed job of a study, with the reason for its failure."""

    study: str
    stage: str
    job_id: int
    reason: str


_job, _attempt = views.jobs.c, views.attempts.c
_LEASED_ATTEMPT_IDS = select(lease.c.attempt_id)


def count_jobs_by_stage(connection: Connection, study: str | None) -> list[StageCounts]:
    """Count the jobs with each status in each stage of `study`, in the order in which the stages are defined.

    Rehearsal jobs are counted in separate rows. If `study` is None, all studies' current versions are
    counted.
    """
    counts = {status.value: build_count_aggregate(_job.status == status.value) for status in JOB_STATUSES}
    query = (
        select_fields(StageCounts, views.jobs, seconds=func.sum(_job.seconds), **counts)
        .where(build_version_filter(views.jobs, study))
        .group_by(_job.study, _job.version, _job.stage, _job.rehearsal)
        .order_by(_job.study, func.min(_job.position))
    )
    return fetch_all(StageCounts, connection, query)


def count_attempts_by_device(connection: Connection, study: str | None) -> list[DeviceCounts]:
    """Count the finished attempts and the lost ones (lease expired) of `study` on each device."""
    # Filtering `attempt_state` by version ID avoids the joins of the public view `attempts`.
    state, named_version = views.attempt_state.c, views.named_version
    query = (
        select_fields(
            DeviceCounts,
            views.attempt_state,
            hardware=func.max(state.hardware),
            finished=build_count_aggregate(state.status.in_([status.value for status in FINISHED_STATUSES])),
            lost=build_count_aggregate(
                and_(state.status == Status.LOST.value, state.attempt_id.not_in(_LEASED_ATTEMPT_IDS))
            ),
        )
        .where(
            state.version_id.in_(
                select(named_version.c.version_id).where(build_version_filter(named_version, study))
            )
        )
        .group_by(state.host, state.device)
        .order_by(state.host, state.device)
    )
    return fetch_all(DeviceCounts, connection, query)


def list_leased_attempts(connection: Connection) -> list[StudyAttempt]:
    """Return the attempts of all studies that have no recorded ending. Their leases may have expired."""
    query = select_fields(StudyAttempt, views.attempts).where(_attempt.attempt_id.in_(_LEASED_ATTEMPT_IDS))
    return fetch_all(StudyAttempt, connection, query.order_by(_attempt.attempt_id))


def list_lost_attempts(connection: Connection, study: str | None, limit: int) -> list[StudyAttempt]:
    """Return up to `limit` attempts of `study` that were recorded as lost (lease expired), newest first."""
    query = select_fields(StudyAttempt, views.attempts).where(
        build_version_filter(views.attempts, study),
        _attempt.status == Status.LOST.value,
        _attempt.attempt_id.not_in(_LEASED_ATTEMPT_IDS),
    )
    return fetch_all(StudyAttempt, connection, query.order_by(_attempt.attempt_id.desc()).limit(limit))


def list_failed_jobs(connection: Connection, study: str | None, limit: int) -> list[FailedJob]:
    """Return up to `limit` failed jobs of `study`, ordered by job ID."""
    query = select_fields(FailedJob, views.jobs).where(
        build_version_filter(views.jobs, study), _job.status == Status.FAILED.value
    )
    return fetch_all(FailedJob, connection, query.order_by(_job.job_id).limit(limit))
