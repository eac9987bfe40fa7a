"""Queries for rerunning a finished job, and for comparing the rerun with the recorded outputs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from registry.db.engine import bulk
from registry.db.queries import build_id_filter, fetch_all, has_rows, select_fields
from registry.db.schema import attempt, ending, job, metric, read_file, registration, reservation
from registry.model.settings import StudySettings
from registry.model.states import Status


@dataclass(frozen=True)
class FinishedAttempt:
    """The attempt that finished a job, with the job's definition and the environment that it ran in."""

    job_id: int
    attempt_id: int
    start: int  # ID of the event that started this attempt, and any others in the same process
    version_id: int
    stage: str
    function: str
    params: str
    context: str
    source_sha256: str
    sealed: bool
    status: Status
    host: str
    device: str
    hardware: str
    engine: str | None
    packages: str | None  # as JSON
    budget: str


_FINISHED_ATTEMPTS = (
    select_fields(
        FinishedAttempt,
        attempt,
        attempt_id=attempt.c.id,
        start=attempt.c.event,
        budget=reservation.c.budget,
        **{name: job.c[name] for name in ("function", "params", "context", "source_sha256", "sealed")},
        **{name: ending.c[name] for name in ("status", "engine", "packages")},
    )
    .join(ending, ending.c.attempt_id == attempt.c.id)
    .join(job, job.c.id == ending.c.finished_job_id)
    .join(reservation, reservation.c.event == attempt.c.event)
    .order_by(attempt.c.id)
)


def list_finished_attempts(connection: Connection, job_ids: Collection[int]) -> list[FinishedAttempt]:
    """Return the attempt that finished each of the jobs `job_ids`, in the order in which they started.

    A job therefore comes after all the jobs whose outputs it reads.
    """
    return fetch_all(
        FinishedAttempt, connection, _FINISHED_ATTEMPTS.where(build_id_filter(job.c.id, job_ids))
    )


def list_finished_attempts_by_start_event(
    connection: Connection, start_event_id: int
) -> list[FinishedAttempt]:
    """Return the attempts that started together and went on to finish their jobs.

    Args:
        start_event_id: The ID of the ledger event that recorded the start of the attempts.
    """
    return fetch_all(FinishedAttempt, connection, _FINISHED_ATTEMPTS.where(attempt.c.event == start_event_id))


def list_attempt_durations(connection: Connection, job_id: int) -> list[float | None]:
    """Return the duration in seconds of each ended attempt at job `job_id`, with None where it is unknown."""
    query = select(ending.c.seconds).join(attempt, attempt.c.id == ending.c.attempt_id)
    return list(connection.scalars(query.where(attempt.c.job_id == job_id)))


def get_consumed_output_paths(connection: Connection, attempt_ids: Collection[int]) -> set[str]:
    """Return the paths of the files that the attempts `attempt_ids` wrote and that later jobs read.

    Files that were written by compiled (non-Python) code are included.
    """
    return set(
        connection.scalars(
            select(read_file.c.path).where(build_id_filter(read_file.c.writer_id, attempt_ids))
        )
    )


def has_run_on_host(connection: Connection, version_id: int, host: str) -> bool:
    """Return whether version `version_id` has started any attempt on `host`."""
    query = select(attempt.c.id).where(attempt.c.version_id == version_id, attempt.c.host == host)
    return has_rows(connection, query)


def list_settings_history(connection: Connection, study: str) -> list[StudySettings]:
    """Return all the settings that the command `sealbook run` has ever stored for `study`, newest first."""
    query = select(registration.c.recalled).where(registration.c.study == study)
    return list(map(StudySettings.from_json, connection.scalars(query.order_by(registration.c.event.desc()))))


def stream_metric_points(connection: Connection, job_id: int) -> Iterator[tuple[Any, ...]]:
    """Stream the metric values that job `job_id` logged, in logging order.

    Each item is a tuple `(name, step, value, kind)`. `kind` says whether the logged value was finite, NaN,
    infinite or None, and `value` is None unless it was finite.
    """
    columns = metric.c
    query = select(columns.name, columns.step, columns.value, columns.kind).where(columns.job_id == job_id)
    return bulk.stream_rows(connection, query.order_by(columns.event, columns.seq))
