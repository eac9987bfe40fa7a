"""Queries for facts that affect a result's standing: how attempts ended, and which files they read."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, select

from registry.db.queries import build_before_event_filter, build_id_filter, fetch_all, select_fields
from registry.db.schema import attempt, clearance, ending, job, member, read_file, trace, version
from registry.db.studies.jobs import select_job_ids
from registry.model.project import ReadKind
from registry.model.states import Status


@dataclass(frozen=True)
class EndedAttempt:
    """An attempt whose end has been recorded, with details of its job.

    Attributes:
        context: The JSON that describes the job's data splits and settings. It is part of the job's key.
        sealed: Whether the job depends on held-out data.
        ended: The ID of the ledger event that recorded the end of the attempt.
    """

    id: int
    job_id: int
    stage: str
    context: str
    sealed: bool
    status: Status
    ended: int


@dataclass(frozen=True)
class StageRead:
    """A record that a job read a file in the user's project. The job uses no held-out data.

    Attributes:
        stage: The name of the job's stage.
        path: The path of the file.
    """

    stage: str
    path: str


_ENDED_ATTEMPTS = (
    select_fields(
        EndedAttempt,
        attempt,
        context=job.c.context,
        sealed=job.c.sealed,
        status=ending.c.status,
        ended=ending.c.event,
    )
    .join(job, job.c.id == attempt.c.job_id)
    .join(ending, ending.c.attempt_id == attempt.c.id)
    .order_by(attempt.c.id)
)
_STAGE_READS = (
    select_fields(StageRead, read_file, stage=attempt.c.stage)
    .distinct()
    .join(trace, trace.c.read_set == read_file.c.read_set)
    .join(attempt, attempt.c.id == trace.c.attempt_id)
    .join(job, job.c.id == attempt.c.job_id)
    .where(job.c.sealed == 0)
)


def list_ended_attempts(connection: Connection, job_ids: Collection[int]) -> list[EndedAttempt]:
    """Return the ended attempts at the jobs `job_ids`, oldest first."""
    return fetch_all(
        EndedAttempt, connection, _ENDED_ATTEMPTS.where(build_id_filter(attempt.c.job_id, job_ids))
    )


def get_ended_attempt(connection: Connection, attempt_id: int) -> EndedAttempt:
    """Return attempt `attempt_id`, which must have a recorded ending."""
    (row,) = fetch_all(EndedAttempt, connection, _ENDED_ATTEMPTS.where(attempt.c.id == attempt_id))
    return row


def list_data_file_reads(connection: Connection, study: str, before: int | None) -> list[StageRead]:
    """Return the files that both the data loader of `study` and one of the study's jobs read directly.

    Each item has the file's path and the job's stage. The query covers all versions of `study`, but only the
    jobs that use no held-out data.

    Args:
        before: A ledger event ID. Only rows from earlier events are considered. None means all rows.
    """
    member_jobs = select(member.c.job_id).join(version, version.c.id == member.c.version_id)
    is_study_job = job.c.id.in_(
        member_jobs.where(version.c.study == study, build_before_event_filter(member, before))
    )
    query = _STAGE_READS.where(
        read_file.c.how == ReadKind.DATA.value, is_study_job, build_before_event_filter(trace, before)
    )
    return fetch_all(StageRead, connection, query)


def list_development_file_reads(
    connection: Connection, job_ids: Collection[int], read_kind: ReadKind
) -> list[StageRead]:
    """Return the distinct (stage, path) pairs for the project files that the jobs `job_ids` read.

    Jobs that use held-out data are ignored.

    Args:
        read_kind: Selects the files by how the job came to depend on them, for example by reading them or by
            declaring them in its stage.
    """
    query = _STAGE_READS.where(read_file.c.how == read_kind.value, build_id_filter(job.c.id, job_ids))
    return fetch_all(StageRead, connection, query)


def get_read_paths(connection: Connection, version_id: int) -> set[str]:
    """Return the path of every project file that any attempt at a job of version `version_id` read."""
    read_sets = select(trace.c.read_set).join(attempt, attempt.c.id == trace.c.attempt_id)
    version_read_sets = read_sets.where(attempt.c.job_id.in_(select_job_ids([version_id])))
    return set(
        connection.scalars(select(read_file.c.path).where(read_file.c.read_set.in_(version_read_sets)))
    )


def list_authorizing_version_ids(connection: Connection, job_id: int) -> list[int]:
    """Return the sorted IDs of the study versions whose openings permitted held-out job `job_id` to run."""
    query = select(clearance.c.opened_version_id).distinct().where(clearance.c.job_id == job_id)
    return sorted(connection.scalars(query))
