"""Queries for the metric values that jobs have logged."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from registry.db import views
from registry.db.queries import fetch_all, select_fields
from registry.db.schema import live_metric, metric
from registry.model.metrics import ValueKind, decode_metric_value


@dataclass(frozen=True)
class MetricPoint:
    """One value that a job logged for the metric `name`, at the training step `step`.

    Attributes:
        value: The value if it is finite, and otherwise None.
        kind: Whether the logged value was finite, NaN, positive or negative infinity, or None.
    """

    name: str
    step: int | None
    value: float | None
    kind: ValueKind

    @property
    def logged(self) -> float | None:
        """The value that the job originally logged, even if it is NaN or infinite and so stored as None."""
        return decode_metric_value(self.value, self.kind)


@dataclass(frozen=True)
class LivePoint(MetricPoint):
    """One metric value that was logged by the attempt `attempt_id`, which is still running."""

    attempt_id: int


_metric_view = views.metrics.c


def list_metric_history(connection: Connection, job_id: int, name: str) -> list[MetricPoint]:
    """Return the points of metric `name` of the finished job `job_id`, in the order logged."""
    query = select_fields(MetricPoint, metric).where(metric.c.job_id == job_id, metric.c.name == name)
    return fetch_all(MetricPoint, connection, query.order_by(metric.c.seq))


def list_job_metric_points(connection: Connection, study: str, job_id: int) -> list[MetricPoint]:
    """Return every metric value that job `job_id` logged, read from the SQL view `metrics` for `study`."""
    query = select_fields(MetricPoint, views.metrics).where(
        _metric_view.study == study, _metric_view.job_id == job_id
    )
    return fetch_all(MetricPoint, connection, query)


def list_latest_live_points(connection: Connection) -> list[LivePoint]:
    """Return the value with the highest training step for each metric of each running attempt.

    The list is sorted by step, highest first, and then by the length of the metric's name, shortest first.
    """
    columns = live_metric.c
    step_rank = func.row_number().over(
        partition_by=(columns.attempt_id, columns.name), order_by=columns.step.desc().nulls_last()
    )
    ranked = select(live_metric, step_rank.label("age")).subquery()
    order = (ranked.c.step.desc().nulls_last(), func.length(ranked.c.name), ranked.c.name)
    return fetch_all(
        LivePoint, connection, select_fields(LivePoint, ranked).where(ranked.c.age == 1).order_by(*order)
    )
