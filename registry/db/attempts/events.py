"""Queries and ledger events for the start and the end of attempts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, select

from registry import limits
from registry.db import ledger, views
from registry.db.ledger import RowBatches, Rows, build_row
from registry.db.outputs.results import get_next_result_id
from registry.db.queries import build_id_filter, fetch_all, fetch_first, fetch_one, get_next_id, select_fields
from registry.db.schema import (
    attempt,
    attempt_metric,
    ending,
    event,
    get_column_types,
    job,
    member,
    reservation,
    result,
)
from registry.log import get_logger
from registry.model.metrics import ValueKind
from registry.model.states import EventKind, Status

logger = get_logger(__name__)


@dataclass(frozen=True)
class Reservation:
    """A row of `reservation`: money that is set aside from a budget for attempts that start together.

    Attributes:
        micros: The amount, in millionths of a dollar.
        timeout: The time limit of the attempts in seconds, if they have one.
    """

    budget: str
    micros: int
    # The budget's cumulative reserved amount, so that a new reservation need not sum the earlier ones.
    total: int
    timeout: float | None


@dataclass(frozen=True)
class Attempt:
    """A row of `attempt`: one execution of a job on a host and device."""

    id: int
    job_id: int
    version_id: int
    stage: str
    host: str
    device: str
    hardware: str


@dataclass(frozen=True)
class Ending:
    """The outcome of an attempt, as stored in the table `ending`."""

    status: Status
    reason: str | None
    seconds: float | None
    exit_code: int = 0
    engine: str | None = None
    packages: str | None = None


@dataclass(frozen=True)
class AttemptState:
    """The current status of an attempt, from the view `attempt_state`."""

    attempt_id: int
    job_id: int
    stage: str
    status: Status  # LOST as soon as the lease expires, even before that is recorded
    reason: str | None
    exit_code: int | None
    ended: int | None  # ID of the event that recorded the ending


@dataclass(frozen=True)
class StartEvent:
    """The hash of a ledger event that started a group of attempts, and the IDs of those attempts."""

    sha256: str
    attempts: dict[int, int]  # attempt ID by job ID


@dataclass(frozen=True)
class JobSummary:
    """A job's ID, its stage, and whether it is a held-out job."""

    job_id: int
    stage: str  # in the first study version that lists the job
    is_held_out: bool


_state = views.attempt_state.c
_STATES = select_fields(AttemptState, views.attempt_state).order_by(_state.attempt_id)


def get_next_attempt_id(connection: Connection) -> int:
    """Return the first unused attempt ID. Call it inside a write transaction."""
    return get_next_id(connection, attempt)


def find_job_summary(connection: Connection, job_id: int) -> JobSummary | None:
    """Return the stage of job `job_id` and whether it uses held-out data, or None if no study has the job."""
    if limits.to_int64_or_none(job_id) is None:
        return None
    member_jobs = member.join(job, job.c.id == member.c.job_id)
    query = select_fields(
        JobSummary, member_jobs, job_id=job.c.id, stage=member.c.stage, is_held_out=job.c.sealed
    ).where(job.c.id == job_id)
    return fetch_first(JobSummary, connection, query.order_by(member.c.event, member.c.seq).limit(1))


def list_attempt_states(connection: Connection, job_ids: Collection[int]) -> list[AttemptState]:
    """Return the state of every attempt at the jobs `job_ids`, oldest first."""
    return fetch_all(AttemptState, connection, _STATES.where(build_id_filter(_state.job_id, job_ids)))


def get_attempt_state(connection: Connection, attempt_id: int) -> AttemptState:
    """Return the current state of attempt `attempt_id`, which must exist."""
    return fetch_one(AttemptState, connection, _STATES.where(_state.attempt_id == attempt_id))


def find_start_event(connection: Connection, attempt_id: int) -> StartEvent | None:
    """Return the ledger event that started attempt `attempt_id`, or None if there is no such attempt."""
    start_event_id = (
        select(attempt.c.event).where(attempt.c.id == attempt_id).correlate(None).scalar_subquery()
    )
    query = select(event.c.sha256, attempt.c.job_id, attempt.c.id).where(attempt.c.event == start_event_id)
    rows = connection.execute(query.join_from(attempt, event, event.c.id == attempt.c.event)).all()
    return StartEvent(rows[0].sha256, {row.job_id: row.id for row in rows}) if rows else None


def record_attempt_starts(
    connection: Connection, subject: str, new_reservation: Reservation, new_attempts: Sequence[Attempt]
) -> None:
    """Append a RESERVE event to the ledger, which records that the attempts `new_attempts` have started.

    Args:
        subject: A short description of the event.
        new_reservation: The money that is set aside from a budget for all of those attempts together.
    """
    tables = {reservation: [build_row(new_reservation)], attempt: list(map(build_row, new_attempts))}
    ledger.append_event(connection, EventKind.RESERVE, subject, tables)


def record_job_completion(
    connection: Connection,
    subject: str,
    attempt_state: AttemptState,
    attempt_ending: Ending,
    outputs: Mapping[Table, Rows],
) -> None:
    """Append a COMMIT event to the ledger with a finished job's outputs and the outcome of its attempt.

    Args:
        subject: A short description of the event.
        attempt_state: Identifies the attempt and its job.
        attempt_ending: The outcome of the attempt.
        outputs: The rows that the job produced, by table. Each row for the table `result` is given a new ID.
    """
    tables = dict(outputs)
    if isinstance(results := outputs.get(result), Sequence):
        tables[result] = [
            {**row, "id": result_id} for result_id, row in enumerate(results, get_next_result_id(connection))
        ]
    tables[ending] = [
        build_row(attempt_ending, attempt_id=attempt_state.attempt_id, finished_job_id=attempt_state.job_id)
    ]
    ledger.append_event(connection, EventKind.COMMIT, subject, tables)


def record_failure(
    connection: Connection,
    subject: str,
    attempt_state: AttemptState,
    attempt_ending: Ending,
    trace_rows: Mapping[Table, Rows],
    metric_batches: RowBatches | None,
) -> None:
    """Append a FAILURE event to the ledger for an attempt that ended without finishing its job.

    Args:
        subject: A short description of the event.
        trace_rows: The rows that record which files the attempt read and wrote, by table.
        metric_batches: The metrics that the attempt logged. If they cannot be stored, the event is written
            without them.
    """
    tables = {**trace_rows, ending: [build_row(attempt_ending, attempt_id=attempt_state.attempt_id)]}
    if metric_batches and metric_batches.count:
        shared_values = {"attempt_id": attempt_state.attempt_id, "job_id": attempt_state.job_id}
        rows = RowBatches(
            lambda: map(_validate_metric_columns, metric_batches.read()), metric_batches.count, shared_values
        )
        try:
            with connection.begin_nested():
                ledger.append_event(connection, EventKind.FAILURE, subject, {attempt_metric: rows, **tables})
        except Exception as error:
            if connection.invalidated:
                raise
            # A driver's message can quote metric values, so only the exception's type is logged.
            logger.debug(
                "Recording attempt %d without its metrics: %s", attempt_state.attempt_id, type(error).__name__
            )
        else:
            return
    ledger.append_event(connection, EventKind.FAILURE, subject, tables)


def _validate_metric_columns(columns: Mapping[str, Sequence[Any]]) -> Mapping[str, Sequence[Any]]:
    """Return `columns` unchanged if their lengths and value types match the table `attempt_metric`.

    The check is needed because SQLite accepts a value of any type in any column, and a row with a wrong type
    could not be exported later.

    Raises:
        ValueError: A column has the wrong length or an invalid value.
    """
    types = get_column_types(attempt_metric)
    for name, values in columns.items():
        if len(values) != len(columns["name"]) or not set(map(type, values)) <= {types[name], type(None)}:
            raise ValueError(f"Metric column {name} has the wrong length or a value of the wrong type.")
    if not set(columns["kind"]) <= set(ValueKind):
        raise ValueError("Metric column kind has a value that is not a ValueKind.")
    return columns
