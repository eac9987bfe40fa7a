"""Queries for jobs: their keys, their inputs, and the study versions that list them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, literal, select

from registry.db import views
from registry.db.queries import Query, build_id_filter, fetch_all, get_next_id, select_fields
from registry.db.schema import ending, job, job_input, member
from registry.model.job_graph import CodeReference
from registry.model.states import Status


@dataclass(frozen=True)
class JobRow:
    """A row of `job`. `sealed` is true for a held-out job."""

    id: int
    job_key: str
    function: str
    params: str
    source_sha256: str
    context: str
    arm: str | None
    seed: int | None
    sealed: bool


@dataclass(frozen=True)
class JobDependency:
    """A row of `job_input`, which records that one job takes another job as an input.

    Attributes:
        job_id: The ID of the dependent job.
        stage: The name of the input job's stage.
        input_id: The ID of the input job.
    """

    job_id: int
    stage: str
    input_id: int


@dataclass(frozen=True)
class JobMembership:
    """A row of `member`, which records that job `job_id` belongs to `stage` in study version `version_id`.

    Attributes:
        rehearsed: Whether the job is part of a rehearsal.
    """

    version_id: int
    stage: str
    job_id: int
    rehearsed: bool


@dataclass(frozen=True)
class FinishedInput:
    """A finished job that is an input of another job, with its stage name and final status."""

    id: int
    stage: str
    params: str
    context: str
    arm: str | None
    seed: int | None
    status: Status


@dataclass(frozen=True)
class StudyJob:
    """A row of the SQL view `jobs`: one job of a study version, with its stage, parameters and status."""

    study: str
    stage: str
    job_id: int
    job_key: str
    params: str
    arm: str | None
    status: Status
    hardware: str | None
    engine: str | None
    rehearsal: bool


_MEMBER_JOBS = member.join(job, job.c.id == member.c.job_id)


def get_next_job_id(connection: Connection) -> int:
    """Return the first unused job ID. Call it inside a write transaction."""
    return get_next_id(connection, job)


def get_job_ids_by_key(connection: Connection) -> dict[str, int]:
    """Return the ID of every job in the registry, by job key (the hash of the job's definition)."""
    return {row.job_key: row.id for row in connection.execute(select(job.c.job_key, job.c.id))}


def get_version_job_ids(connection: Connection, version_id: int) -> dict[str, int]:
    """Return the ID of each job of version `version_id`, by job key. Rehearsal jobs are included."""
    query = select(job.c.job_key, job.c.id).select_from(_MEMBER_JOBS).where(member.c.version_id == version_id)
    return {row.job_key: row.id for row in connection.execute(query)}


def select_job_ids(version_ids: Collection[int]) -> Query:
    """Build a subquery that selects the IDs of the jobs that belong to the study versions `version_ids`."""
    return select(member.c.job_id).where(build_id_filter(member.c.version_id, version_ids)).correlate(None)


def get_code_by_stage(connection: Connection, version_id: int) -> dict[str, CodeReference]:
    """Return the function path and source hash of each stage of version `version_id`, by stage name."""
    query = select(member.c.stage, job.c.function, job.c.source_sha256).distinct().select_from(_MEMBER_JOBS)
    rows = connection.execute(query.where(member.c.version_id == version_id))
    return {stage: CodeReference(function, source_sha256) for stage, function, source_sha256 in rows}


def list_replacement_job_contexts(connection: Connection, version_id: int) -> list[str]:
    """Return the distinct contexts of the jobs that replaced stale jobs in study version `version_id`.

    A job is stale if a file that it read has changed. A job's context is JSON text that describes its data
    splits and settings. For a replacement job, it also lists the file changes.
    """
    query = select(job.c.context).distinct().select_from(_MEMBER_JOBS)
    version_query = query.where(member.c.version_id == version_id, member.c.rehearsed == 0)
    return list(connection.scalars(version_query.where(job.c.context.contains('"changes":'))))


def list_study_jobs(connection: Connection, study: str) -> list[StudyJob]:
    """Return the jobs of `study` with their statuses, in the order in which they are defined."""
    query = select_fields(StudyJob, views.jobs).where(views.jobs.c.study == study)
    return fetch_all(StudyJob, connection, query.order_by(views.jobs.c.position))


def list_finished_input_jobs(connection: Connection, job_id: int) -> list[FinishedInput]:
    """Return the finished input jobs of job `job_id`, in the order registered."""
    query = (
        select_fields(FinishedInput, job, stage=job_input.c.stage, status=ending.c.status)
        .join(job_input, job_input.c.input_id == job.c.id)
        .join(ending, ending.c.finished_job_id == job.c.id)
        .where(job_input.c.job_id == job_id)
        .order_by(job_input.c.seq)
    )
    return fetch_all(FinishedInput, connection, query)


def list_finished_jobs_as_inputs(
    connection: Connection, job_ids_by_stage: Mapping[str, Collection[int]]
) -> list[FinishedInput]:
    """Return the stage and final status of each finished job among those in `job_ids_by_stage`.

    Use this to look up the inputs of a job that is not in the database, and so has no recorded dependencies.

    Args:
        job_ids_by_stage: The IDs of the input jobs, by stage name.
    """
    inputs = []
    for stage, job_ids in job_ids_by_stage.items():
        query = select_fields(FinishedInput, job, stage=literal(stage), status=ending.c.status)
        query = query.join(ending, ending.c.finished_job_id == job.c.id).where(
            build_id_filter(job.c.id, job_ids)
        )
        inputs += fetch_all(FinishedInput, connection, query.order_by(job.c.id))
    return inputs


def list_upstream_dependencies(connection: Connection, job_ids: Collection[int]) -> list[JobDependency]:
    """Return the dependency edges of the jobs `job_ids` and of all their direct and indirect inputs."""
    ancestor = select(job.c.id).where(build_id_filter(job.c.id, job_ids)).cte("ancestor", recursive=True)
    ancestor = ancestor.union(
        select(job_input.c.input_id).join(ancestor, ancestor.c.id == job_input.c.job_id)
    )
    query = select_fields(JobDependency, job_input).join(ancestor, ancestor.c.id == job_input.c.job_id)
    return fetch_all(JobDependency, connection, query.order_by(job_input.c.job_id, job_input.c.seq))
