"""Queries for the details of a single job.

The functions that have no `study` parameter also return held-out rows. Before calling one, check that an
opening permits the job's outputs to be shown.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Table, func, or_, select

from registry.db import schema, views
from registry.db.outputs.results import ResultRow
from registry.db.queries import Query, build_id_filter, fetch_all, fetch_first, select_fields
from registry.db.schema import attempt, ending, job, job_input, kept_file, read_file, saved_file, trace
from registry.db.views import study_job
from registry.model.project import ReadKind
from registry.model.states import Status
from registry.model.version import VersionName

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@dataclass(frozen=True)
class LimitedRows[T: "DataclassInstance"]:
    """The result of a query that has a row limit.

    Attributes:
        items: The rows that were returned.
        total: The number of rows that match the query, including those that the limit omitted.
    """

    items: list[T]
    total: int

    @property
    def more(self) -> int:
        """The number of matching rows that the limit omitted."""
        return self.total - len(self.items)


@dataclass(frozen=True)
class VersionJob:
    """A job with its stage and status in one study version.

    Attributes:
        is_shown: False for a held-out job that no opening has permitted this version to run and show.
    """

    job_id: int
    stage: str
    function: str
    params: str
    context: str
    source_sha256: str
    status: Status
    reason: str | None
    held_out: bool
    rehearsal: bool
    is_shown: bool


@dataclass(frozen=True)
class AdjacentJob:
    """A job that is a direct input of another job, or that directly depends on it."""

    job_id: int
    stage: str
    params: str
    status: Status
    rehearsal: bool


@dataclass(frozen=True)
class JobAttempt:
    """One attempt at a job, with its status, timing, hardware, Git commit and package versions."""

    attempt_id: int
    status: Status
    reason: str | None
    host: str
    device: str
    hardware: str
    engine: str | None
    started_at: str
    seconds: float | None
    progress: float | None
    git_commit: str | None
    git_dirty: int | None
    packages: str | None  # as JSON


@dataclass(frozen=True)
class StoredFile:
    """A row of `saved_file`: a file that a job stored with `job.file`, alone or as part of a directory."""

    name: str
    path: str
    size: int
    sha256: str
    in_folder: bool


@dataclass(frozen=True)
class Checkpoint:
    """A row of `checkpoint`: model weights that a job stored, in the file with the hash `sha256`.

    Attributes:
        endpoint: The checkpoint's name, such as "final".
        arm: The experimental condition under which the model was trained.
    """

    endpoint: str
    arm: str | None
    seed: int | None
    epoch: int | None
    sha256: str


@dataclass(frozen=True)
class Artifact:
    """A row of `saved`: the name and hash of arrays that a job stored with `job.save`."""

    name: str
    sha256: str


@dataclass(frozen=True)
class Score:
    """A row of `score`: a summary of one per-example score, such as correctness, on one data split.

    Attributes:
        arm: The experimental condition that was scored.
        endpoint: The name of the model checkpoint that was scored.
        n: The number of examples.
        mean: The mean of the score over the examples.
    """

    job_id: int
    name: str
    split: str
    arm: str | None
    seed: int | None
    endpoint: str | None
    n: int
    mean: float | None


@dataclass(frozen=True)
class Policy:
    """A row of `policy`: a named choice that a job recorded, such as a decision threshold.

    Attributes:
        arm: The experimental condition to which the choice applies.
        endpoint: The name of the model checkpoint to which the choice applies.
        spec: The choice itself, as JSON.
    """

    name: str
    arm: str | None
    seed: int | None
    endpoint: str | None
    spec: str


@dataclass(frozen=True)
class ProjectFile:
    """A file in the user's project that an attempt read.

    Attributes:
        sha256: The hash of the file's content.
        how: How the job came to depend on the file, for example by reading it or by declaring it in its
            stage.
        is_kept: Whether the registry's file store has a copy of the file.
    """

    path: str
    sha256: str
    how: ReadKind
    is_kept: bool  # whether the store has a copy of the file


_job_view = views.jobs.c


def list_version_jobs(
    connection: Connection, study: VersionName, job_id: int | None = None
) -> list[VersionJob]:
    """Return the jobs of the study version `study`, ordered by job ID.

    Args:
        job_id: If not None, only the job with this ID is returned, provided that the version has it.
    """
    job_columns = {name: job.c[name] for name in ("function", "context", "source_sha256")}
    is_shown = select(func.max(study_job.c.shown)).where(
        study_job.c.version_id == study.version_id, study_job.c.job_id == job.c.id
    )
    query = (
        select_fields(
            VersionJob, views.jobs, held_out=job.c.sealed, is_shown=is_shown.scalar_subquery(), **job_columns
        )
        .join(job, job.c.id == _job_view.job_id)
        .where(_job_view.study == study.study)
        .order_by(_job_view.job_id)
    )
    return fetch_all(
        VersionJob, connection, query if job_id is None else query.where(_job_view.job_id == job_id)
    )


def get_job_visibility(connection: Connection, job_id: int) -> dict[int, bool]:
    """Map the ID of each study version that has job `job_id` to whether it may show the job's outputs.

    A version may show a held-out job only after an opening has permitted it.
    """
    query = select(study_job.c.version_id, study_job.c.shown).where(study_job.c.job_id == job_id)
    return {version_id: bool(is_visible) for version_id, is_visible in connection.execute(query)}


def list_input_jobs(
    connection: Connection, study: str, job_id: int, limit: int | None
) -> LimitedRows[AdjacentJob]:
    """Return up to `limit` of the jobs of `study` that are direct inputs of job `job_id`."""
    input_ids = select(job_input.c.input_id).where(job_input.c.job_id == job_id)
    return _list_adjacent_jobs(connection, study, input_ids, limit)


def list_dependent_jobs(
    connection: Connection, study: str, job_id: int, limit: int | None
) -> LimitedRows[AdjacentJob]:
    """Return up to `limit` of the jobs of `study` that have job `job_id` as a direct input."""
    dependent_ids = select(job_input.c.job_id).where(job_input.c.input_id == job_id)
    return _list_adjacent_jobs(connection, study, dependent_ids, limit)


def list_job_attempts(connection: Connection, job_id: int) -> list[JobAttempt]:
    """Return every attempt at job `job_id`, whichever study started it, oldest first."""
    attempts_view = views.attempts
    joined_columns = {
        "git_commit": trace.c.git_commit,
        "git_dirty": trace.c.git_dirty,
        "packages": ending.c.packages,
    }
    query = (
        select_fields(
            JobAttempt, attempts_view, engine=ending.c.engine, hardware=attempt.c.hardware, **joined_columns
        )
        .join(attempt, attempt.c.id == attempts_view.c.attempt_id)
        .outerjoin(ending, ending.c.attempt_id == attempt.c.id)
        .outerjoin(trace, trace.c.attempt_id == attempt.c.id)
        .where(attempts_view.c.job_id == job_id)
    )
    return fetch_all(JobAttempt, connection, query.order_by(attempt.c.id))


def list_job_outputs[T: "DataclassInstance"](
    connection: Connection, row_type: type[T], output_table: Table, job_id: int, limit: int | None
) -> LimitedRows[T]:
    """Return the rows that job `job_id` wrote to `output_table`, in the order written, and their count.

    Args:
        row_type: The dataclass to which each row is converted. Its fields select the columns.
        limit: The maximum number of rows to return, or None for all. The count is not limited.
    """
    query = select_fields(row_type, output_table).where(output_table.c.job_id == job_id)
    return _fetch_limited_rows(row_type, connection, query.order_by(output_table.c.seq), limit)


def list_job_files(connection: Connection, job_id: int, limit: int | None) -> LimitedRows[StoredFile]:
    """Return up to `limit` of the files that job `job_id` stored, sorted by name and path.

    A job can store several named outputs, each a file or a directory. The files are selected round-robin from
    those outputs, so that one large directory does not use up `limit`.
    """
    query = select_fields(StoredFile, saved_file).where(saved_file.c.job_id == job_id)
    files = _fetch_limited_rows(
        StoredFile, connection, query.order_by(saved_file.c.position, saved_file.c.seq), limit
    )
    return LimitedRows(sorted(files.items, key=lambda file: (file.name, file.path)), files.total)


def find_job_file(connection: Connection, job_id: int, name: str, path: str) -> StoredFile | None:
    """Return the file at `path` in the output `name` of job `job_id`, or None if there is none."""
    columns = saved_file.c
    query = select_fields(StoredFile, saved_file).where(
        columns.job_id == job_id, columns.name == name, columns.path == path
    )
    return fetch_first(StoredFile, connection, query.limit(1))


def list_job_results(
    connection: Connection, study: str, job_id: int, limit: int | None
) -> LimitedRows[ResultRow]:
    """Return up to `limit` of the results that job `job_id` recorded, with their standing in `study`.

    The SQL view `results` also has rows for claims, which are excluded here.
    """
    columns = views.results.c
    result_ids = select(schema.result.c.id).where(schema.result.c.job_id == job_id)
    query = select_fields(ResultRow, views.results).where(
        columns.study == study, columns.job_id == job_id, columns.result_id.in_(result_ids)
    )
    return _fetch_limited_rows(ResultRow, connection, query.order_by(columns.result_id), limit)


def get_last_read_sets(connection: Connection, job_ids: Collection[int]) -> dict[int, str | None]:
    """Map each of `job_ids` to the hash of the set of project files that its last attempt read.

    The hash is None if the attempt read no project file. A job has no entry if none of its attempts recorded
    file reads. An attempt that read held-out data is ignored unless it finished its job, because the names of
    the files that it opened could reveal that data.
    """
    query = (
        select(attempt.c.job_id, trace.c.read_set)
        .join_from(attempt, trace, trace.c.attempt_id == attempt.c.id)
        .join(ending, ending.c.attempt_id == attempt.c.id)
        .where(build_id_filter(attempt.c.job_id, job_ids))
        .where(or_(trace.c.exposed == 0, ending.c.finished_job_id.is_not(None)))
        .order_by(ending.c.finished_job_id.nulls_first(), attempt.c.id)
    )
    return {row.job_id: row.read_set for row in connection.execute(query)}


def list_read_set_files(connection: Connection, read_set: str, limit: int | None) -> LimitedRows[ProjectFile]:
    """Return up to `limit` of the project files that an attempt read.

    Args:
        read_set: The hash that identifies the attempt's set of read files.
    """
    is_kept = select(func.count()).where(kept_file.c.sha256 == read_file.c.sha256).scalar_subquery()
    query = select_fields(ProjectFile, read_file, is_kept=is_kept).where(read_file.c.read_set == read_set)
    return _fetch_limited_rows(ProjectFile, connection, query.order_by(read_file.c.seq), limit)


def _list_adjacent_jobs(
    connection: Connection, study: str, job_ids: Query, limit: int | None
) -> LimitedRows[AdjacentJob]:
    # The IDs are fetched first: without table statistics, Postgres would run a subquery once for each job of
    # the study.
    is_requested = build_id_filter(_job_view.job_id, connection.scalars(job_ids).all())
    query = select_fields(AdjacentJob, views.jobs).where(_job_view.study == study, is_requested)
    return _fetch_limited_rows(AdjacentJob, connection, query.order_by(_job_view.job_id), limit)


def _fetch_limited_rows[T: "DataclassInstance"](
    row_type: type[T], connection: Connection, query: Query, limit: int | None
) -> LimitedRows[T]:
    items = fetch_all(row_type, connection, query.limit(limit))
    if limit is None or len(items) < limit:
        return LimitedRows(items, len(items))
    count_query = select(func.count()).select_from(query.order_by(None).subquery())
    return LimitedRows(items, connection.scalars(count_query).one())
