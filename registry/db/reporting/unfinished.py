"""The query for the jobs of a study version that have failed or have not finished yet."""

from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db import views
from registry.db.queries import fetch_all, select_fields
from registry.db.schema import job
from registry.model.states import FINISHED_STATUSES, Status


@dataclass(frozen=True)
class UnfinishedJob:
    """A job that has not finished, with its status and the reason for any failure."""

    stage: str
    job_id: int
    job_key: str
    params: str
    status: Status
    reason: str | None
    rehearsal: bool
    held_out: bool


def list_unfinished_jobs(connection: Connection, study: str) -> list[UnfinishedJob]:
    """Return the unfinished jobs of the study version `study`, in the order in which they are defined.

    A held-out job counts as pending until an opening permits this version to run it, even if another study
    has already finished the same job.
    """
    columns = views.jobs.c
    query = (
        select_fields(UnfinishedJob, views.jobs, held_out=job.c.sealed)
        .join(job, job.c.id == columns.job_id)
        .where(columns.study == study, columns.status.not_in([status.value for status in FINISHED_STATUSES]))
        .order_by(columns.position)
    )
    return fetch_all(UnfinishedJob, connection, query)
