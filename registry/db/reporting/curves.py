"""Queries for the points of one metric of one attempt, whether it finished, failed or is still running."""

from collections.abc import Collection, Generator
from dataclasses import dataclass
from itertools import chain

from sqlalchemy import Connection, Double, Table, bindparam, func, select

from registry.db import views
from registry.db.attempts.events import AttemptState
from registry.db.queries import (
    Query,
    build_count_aggregate,
    build_id_filter,
    fetch_all,
    fetch_one,
    select_fields,
)
from registry.db.schema import attempt_metric, live_metric, metric
from registry.model.states import FINISHED_STATUSES

_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class PointCounts:
    """Counts of the logged values of one metric, overall and relative to a range of training steps.

    Attributes:
        total: The number of all values.
        stepped: The number of values that were logged with a step.
        before: The number of values whose step is below the start of the range.
        until: The number of values whose step is at most the end of the range.
    """

    total: int
    stepped: int
    before: int
    until: int


@dataclass(frozen=True)
class _CurveQueries:
    in_logged_order: Query
    in_step_order: Query
    point_counts: Query

    @classmethod
    def for_table(cls, table: Table, id_column: str, *order_columns: str) -> "_CurveQueries":
        conditions = (table.c[id_column] == bindparam(id_column), table.c.name == bindparam("name"))
        step = table.c.step
        points = select(step, table.c.value).where(*conditions).execution_options(yield_per=_BATCH_ROWS)
        before = build_count_aggregate(step < bindparam("low", type_=Double))
        until = build_count_aggregate(step <= bindparam("high", type_=Double))
        return cls(
            points.order_by(*table.c[order_columns]),
            points.where(step.is_not(None)).order_by(step, *table.c[order_columns]),
            select(func.count(), func.count(step), before, until).where(*conditions),
        )


_COMMITTED_QUERIES = _CurveQueries.for_table(metric, "job_id", "event", "seq")
_UNFINISHED_QUERIES = _CurveQueries.for_table(attempt_metric, "attempt_id", "event", "seq")
_LIVE_QUERIES = _CurveQueries.for_table(live_metric, "attempt_id", "position")


def list_visible_attempts(
    connection: Connection, study: str, attempt_ids: Collection[int]
) -> list[AttemptState]:
    """Return the current state of each attempt in `attempt_ids` that the study version `study` may show.

    An attempt is omitted if its job does not belong to that version, or if the job uses held-out data and no
    opening has permitted that version to run it.
    """
    state, member = views.attempt_state.c, views.study_job.c
    visible_jobs = select(member.job_id).where(member.study == study, member.shown == 1)
    query = select_fields(AttemptState, views.attempt_state).order_by(state.attempt_id)
    filtered_query = query.where(
        build_id_filter(state.attempt_id, attempt_ids),
        visible_jobs.where(member.job_id == state.job_id).exists(),
    )
    return fetch_all(AttemptState, connection, filtered_query)


def iter_steps_and_values(
    connection: Connection, attempt: AttemptState, name: str, *, by_step: bool = False
) -> Generator[float | None, None, None]:
    """Yield the points of metric `name` as a flat sequence (step, value, step, ...), in the order logged.

    A non-finite value is None. With `by_step`, points are sorted by step, and those with no step are omitted.
    """
    queries = _get_curve_queries(attempt)
    parameters = {"job_id": attempt.job_id, "attempt_id": attempt.attempt_id, "name": name}
    with connection.execute(
        queries.in_step_order if by_step else queries.in_logged_order, parameters
    ) as result:
        for batch in result.partitions():
            yield from chain.from_iterable(batch)


def count_curve_points(
    connection: Connection, attempt: AttemptState, name: str, low: float, high: float
) -> PointCounts:
    """Count the values that `attempt` logged for the metric `name`.

    The result has the total, the number that have a step, the number with a step below `low`, and the number
    with a step of at most `high`.
    """
    ids = {"job_id": attempt.job_id, "attempt_id": attempt.attempt_id}
    return fetch_one(
        PointCounts,
        connection,
        _get_curve_queries(attempt).point_counts,
        name=name,
        low=low,
        high=high,
        **ids,
    )


def _get_curve_queries(attempt: AttemptState) -> _CurveQueries:
    return (
        _COMMITTED_QUERIES
        if attempt.status in FINISHED_STATUSES
        else _UNFINISHED_QUERIES
        if attempt.ended
        else _LIVE_QUERIES
    )
