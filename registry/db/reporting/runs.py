"""Queries for the table that lists a study's jobs with the latest attempt and last metric values of each."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, Table, and_, func, select, union

from registry.db import views
from registry.db.queries import build_id_filter, fetch_all, has_rows, select_fields
from registry.db.schema import (
    attempt,
    attempt_metric,
    ending,
    event,
    lease,
    live_metric,
    metric,
    score,
    trial,
)
from registry.model.metrics import ValueKind, decode_metric_value
from registry.model.states import EventKind, Status


@dataclass(frozen=True)
class RunJob:
    """A job of a study version, with its status, its duration and the ID of its latest attempt."""

    job_id: int
    stage: str
    rehearsal: bool
    params: str
    status: Status
    seconds: float | None
    # The latest attempt. None if there is none, or if this version may not show the job's attempts.
    attempt_id: int | None


@dataclass(frozen=True)
class LastMetricValue:
    """The last value that a job logged for the metric `name`."""

    job_id: int
    name: str
    value: float | None
    kind: str
    count: int  # how many values were logged under this name

    @property
    def logged(self) -> float | None:
        """The value that the job originally logged, even if it is NaN or infinite and so stored as None."""
        return decode_metric_value(self.value, ValueKind(self.kind))


@dataclass(frozen=True)
class TrialValue:
    """A row of `trial`: one named value that a job recorded for one trial of a hyperparameter search.

    Attributes:
        params: The hyperparameters of the trial.
        position: The index of this value within its trial, so that 0 marks the start of a trial.
        kind: Whether the recorded value was finite, NaN, infinite or None.
    """

    job_id: int
    params: str
    position: int  # within its trial, so that 0 begins the next trial
    name: str | None
    value: float | None
    kind: ValueKind


_job = views.jobs.c
_ATTEMPT_EVENT_KINDS = [kind.value for kind in (EventKind.RESERVE, EventKind.COMMIT, EventKind.FAILURE)]


def list_jobs_with_latest_attempt(
    connection: Connection, study: str, job_ids: Collection[int] | None = None
) -> list[RunJob]:
    """Return the jobs of `study`, each with its status and the ID of its latest attempt.

    The jobs are in the order in which the study defines them, and rehearsal jobs come last. If `job_ids` is
    not None, only those jobs are included.
    """
    latest_attempt_id = select(func.max(attempt.c.id)).where(
        attempt.c.job_id == _job.job_id, _job.attempts > 0
    )
    query = select_fields(RunJob, views.jobs, attempt_id=latest_attempt_id.scalar_subquery()).where(
        _job.study == study
    )
    if job_ids is not None:
        query = query.where(build_id_filter(_job.job_id, job_ids))
    return fetch_all(RunJob, connection, query.order_by(_job.rehearsal, _job.position))


def find_jobs_active_since(connection: Connection, event_id: int) -> set[int] | None:
    """Return the IDs of the jobs whose state may have changed since the ledger event `event_id`.

    Those are the jobs that hold a lease now, and the jobs with an attempt that started or ended after that
    event. Return None instead if the ledger has a later event that is not the start or the end of an attempt,
    because such an event may have changed any job.
    """
    if has_rows(
        connection, select(event.c.id).where(event.c.id > event_id, event.c.kind.not_in(_ATTEMPT_EVENT_KINDS))
    ):
        return None
    ended_attempts = select(ending.c.attempt_id).where(ending.c.event > event_id)
    query = union(
        select(lease.c.job_id),
        select(attempt.c.job_id).where(attempt.c.event > event_id),
        select(attempt.c.job_id).where(attempt.c.id.in_(ended_attempts)),
    )
    return set(connection.scalars(query))


def get_last_metric_values(
    connection: Connection, job_ids: Collection[int]
) -> dict[int, dict[str, float | None]]:
    """Return the last value of each metric of the finished jobs `job_ids`, by job ID and metric name."""
    values_by_job: dict[int, dict[str, float | None]] = defaultdict(dict)
    for last in list_last_committed_values(connection, job_ids):
        values_by_job[last.job_id][last.name] = last.logged
    return dict(values_by_job)


def list_last_committed_values(connection: Connection, job_ids: Collection[int]) -> list[LastMetricValue]:
    """Return the last value of each metric of the finished jobs `job_ids`."""
    return _list_last_logged_values(connection, metric, "job_id", job_ids)


def list_last_uncommitted_values(
    connection: Connection, attempt_ids: Collection[int]
) -> list[LastMetricValue]:
    """Return the last logged value of each metric for each of the attempts `attempt_ids`.

    Only attempts that are still running, or that ended without finishing their jobs, contribute values.
    """
    live = live_metric.c
    last_positions = (
        select(live.attempt_id, live.name, func.max(live.position).label("position"), func.count().label("n"))
        .where(build_id_filter(live.attempt_id, attempt_ids))
        .group_by(live.attempt_id, live.name)
        .subquery()
    )
    is_last = and_(*(live[key] == last_positions.c[key] for key in ("attempt_id", "name", "position")))
    query = select_fields(LastMetricValue, live_metric, job_id=lease.c.job_id, count=last_positions.c.n)
    query = query.join(last_positions, is_last).join(lease, lease.c.attempt_id == live.attempt_id)
    live_values = fetch_all(LastMetricValue, connection, query.order_by(live.attempt_id, live.position))
    return live_values + _list_last_logged_values(connection, attempt_metric, "attempt_id", attempt_ids)


def list_score_means(connection: Connection, job_ids: Collection[int]) -> list[LastMetricValue]:
    """Return the mean of each per-example score that the jobs `job_ids` recorded, named `SPLIT/SCORE`.

    If a job recorded the same score on the same split more than once, for example for several models, the
    name would be ambiguous and that score is omitted.
    """
    name = score.c.split + "/" + score.c.name
    query = (
        select(score.c.job_id, name, func.max(score.c.mean))
        .where(build_id_filter(score.c.job_id, job_ids), score.c.mean.is_not(None))
        .group_by(score.c.job_id, score.c.split, score.c.name)
        .having(func.count() == 1)
        .order_by(score.c.job_id, func.min(score.c.seq))
    )
    return [LastMetricValue(*row, ValueKind.FINITE, 1) for row in connection.execute(query)]


def list_trial_values(connection: Connection, job_ids: Collection[int]) -> list[TrialValue]:
    """Return the values that the jobs `job_ids` recorded for their hyperparameter search trials.

    The values are sorted by job, and then in the order written.
    """
    query = select_fields(TrialValue, trial).where(build_id_filter(trial.c.job_id, job_ids))
    return fetch_all(TrialValue, connection, query.order_by(trial.c.job_id, trial.c.seq))


def _list_last_logged_values(
    connection: Connection, table: Table, id_column: str, ids: Collection[int]
) -> list[LastMetricValue]:
    """Return the last logged value of each metric in `table`, for each of the jobs or attempts `ids`.

    All the metric rows of an attempt are written by one ledger event, and the column `seq` numbers the rows
    within that event. The last value is therefore in the row with the highest `seq`, which the index on
    `(id_column, name)` can find.

    Args:
        id_column: The column that `ids` refers to: "job_id" or "attempt_id".
    """
    columns = table.c
    last_rows = (
        select(
            func.max(columns.event).label("event"),
            func.max(columns.seq).label("seq"),
            func.count().label("n"),
        )
        .add_columns(func.min(columns.seq).label("first"))
        .where(build_id_filter(columns[id_column], ids))
        .group_by(columns[id_column], columns.name)
        .subquery()
    )
    query = select_fields(LastMetricValue, table, count=last_rows.c.n)
    query = query.join(last_rows, and_(columns.event == last_rows.c.event, columns.seq == last_rows.c.seq))
    return fetch_all(LastMetricValue, connection, query.order_by(columns.job_id, last_rows.c.first))
