"""Queries for the environments, scores and files of many finished jobs, for comparing study versions."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from sqlalchemy import Connection, select

from registry.db.engine import bulk
from registry.db.queries import build_id_filter, fetch_all, select_fields
from registry.db.reporting.job_details import Score, StoredFile
from registry.db.schema import attempt, ending, saved_file, score


@dataclass(frozen=True)
class JobEnvironment:
    """The host, device, hardware and software versions with which a job finished."""

    host: str
    device: str
    hardware: str
    engine: str | None
    packages: str | None  # as JSON


def list_job_environments(connection: Connection, job_ids: Collection[int]) -> list[JobEnvironment]:
    """Return the distinct environments in which the jobs `job_ids` finished."""
    query = (
        select_fields(JobEnvironment, attempt, engine=ending.c.engine, packages=ending.c.packages)
        .distinct()
        .join(ending, ending.c.attempt_id == attempt.c.id)
        .where(build_id_filter(ending.c.finished_job_id, job_ids))
    )
    return fetch_all(JobEnvironment, connection, query)


def list_job_scores(connection: Connection, job_ids: Collection[int]) -> list[Score]:
    """Return the scores of the jobs `job_ids`, ordered by job and then in the order written."""
    query = select_fields(Score, score).where(build_id_filter(score.c.job_id, job_ids))
    return fetch_all(Score, connection, query.order_by(score.c.job_id, score.c.seq))


def iter_job_file_listings(
    connection: Connection, job_ids: Collection[int]
) -> Iterator[tuple[int, list[StoredFile]]]:
    """Yield `(job ID, files)` for each file or directory that one of the jobs `job_ids` stored."""
    columns = saved_file.c
    query = select(
        columns.job_id, columns.name, columns.path, columns.size, columns.sha256, columns.in_folder
    )
    rows = bulk.stream_rows(
        connection,
        query.where(build_id_filter(columns.job_id, job_ids)).order_by(columns.job_id, columns.seq),
    )
    for (job_id, _), files in groupby(rows, itemgetter(0, 1)):
        yield job_id, [StoredFile(*row[1:]) for row in files]
