"""Queries on the rows that exist only while an attempt runs: its lease, progress, live metrics and output.

Lease expiry uses the database's clock, which all hosts share.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Double, bindparam, case, func, or_, select

from registry.db import views
from registry.db.engine import bulk
from registry.db.ledger import RowBatches
from registry.db.queries import build_id_filter, fetch_all, fetch_scalar, select_fields
from registry.db.schema import attempt, lease, live_metric, live_output
from registry.model.metrics import MetricColumns
from registry.model.output import MAX_LOG_BYTES, LogChunk


@dataclass(frozen=True)
class LeaseHolder:
    """The process that holds a lease, and the compute device that the process uses.

    Attributes:
        timed: Whether the leased job belongs to a stage that measures execution time.
    """

    machine: str
    pid: int
    device: str
    timed: bool


@dataclass(frozen=True)
class Lease(LeaseHolder):
    """The lease of a running attempt, with its holder. `seconds_left` is negative once it has expired."""

    attempt_id: int
    job_id: int
    progress: float | None
    seconds_left: float
    reprieved: int | None  # 1 if another process extended the lease after its holder's last renewal


_NOW = select(views.clock.c.now).scalar_subquery()
_EXPIRY = _NOW + bindparam("seconds", type_=Double)
_LEASE_QUERY = select_fields(Lease, lease, seconds_left=lease.c.expires_at - _NOW).order_by(
    lease.c.attempt_id
)
_INSERT_LEASE = lease.insert().values(expires_at=_EXPIRY)
_RELEASE_STATEMENTS = [
    table.delete().where(table.c.attempt_id == bindparam("id")) for table in (lease, live_metric)
]
_DELETE_OUTPUT = live_output.delete().where(live_output.c.attempt_id == bindparam("id"))
_POINT_COLUMNS = ("name", "step", "value", "kind")


def list_leases(connection: Connection) -> list[Lease]:
    """Return every lease, expired or not, ordered by attempt ID."""
    return fetch_all(Lease, connection, _LEASE_QUERY)


def find_running_host(connection: Connection, version_id: int) -> str | None:
    """Return the name of a host that is running an attempt for study version `version_id`, or None.

    An attempt counts as running as long as it has a lease, even an expired one.
    """
    query = select(attempt.c.host).join(lease, lease.c.attempt_id == attempt.c.id)
    return fetch_scalar(str, connection, query.where(attempt.c.version_id == version_id).limit(1))


def get_leased_job_ids(connection: Connection, version_id: int) -> set[int]:
    """Return the IDs of the jobs that hold a lease for an attempt of study version `version_id`."""
    query = select(lease.c.job_id).join(attempt, lease.c.attempt_id == attempt.c.id)
    return set(connection.scalars(query.where(attempt.c.version_id == version_id)))


def grant_leases(
    connection: Connection, attempt_ids_by_job: Mapping[int, int], holder: LeaseHolder, seconds: float
) -> None:
    """Insert one lease for each of several attempts. The leases expire `seconds` from now.

    Args:
        attempt_ids_by_job: The ID of each attempt, by the ID of its job.
        holder: The process that will hold the leases, and its compute device.
    """
    shared_values = vars(holder) | {"timed": int(holder.timed), "seconds": seconds}
    connection.execute(
        _INSERT_LEASE,
        [
            shared_values | {"job_id": job_id, "attempt_id": attempt_id}
            for job_id, attempt_id in attempt_ids_by_job.items()
        ],
    )


def extend_leases(connection: Connection, attempt_ids: Collection[int], seconds: float) -> set[int]:
    """Extend the leases of `attempt_ids`, expired or not, to at least `seconds` from now.

    Returns:
        The IDs of the attempts whose leases were found. An attempt whose end has been recorded has no lease,
        so its ID is absent.
    """
    new_expiry = case((lease.c.expires_at > _EXPIRY, lease.c.expires_at), else_=_EXPIRY)
    statement = lease.update().where(build_id_filter(lease.c.attempt_id, attempt_ids))
    statement = statement.values(expires_at=new_expiry, reprieved=None).returning(lease.c.attempt_id)
    return set(connection.scalars(statement, {"seconds": seconds}))


def grant_lease_grace_period(connection: Connection, attempt_id: int, seconds: float) -> None:
    """Extend the lease of attempt `attempt_id` for a holder that is alive but has not renewed it.

    The lease will expire `seconds` from now. Its `reprieved` flag is set, to record that a process other than
    the holder extended it.
    """
    statement = lease.update().where(lease.c.attempt_id == attempt_id).values(expires_at=_EXPIRY, reprieved=1)
    connection.execute(statement, {"seconds": seconds})


def extend_all_leases(connection: Connection, seconds: float) -> None:
    """Add `seconds` to the expiry time of every lease."""
    connection.execute(lease.update().values(expires_at=lease.c.expires_at + seconds))


def update_live_progress(
    connection: Connection, attempt_id: int, progress: float | None, points: MetricColumns, position: int
) -> None:
    """Store the progress of the running attempt `attempt_id`, and the metric values that it newly logged.

    Args:
        progress: The completed fraction of the job, from 0 to 1, or None.
        points: The new metric values, as the columns name, step, value and kind.
        position: The index of the first new value among all the metric values that the attempt has logged.
    """
    connection.execute(lease.update().where(lease.c.attempt_id == attempt_id).values(progress=progress))
    if point_count := len(points["name"]):
        columns = [points[name] for name in _POINT_COLUMNS]
        bulk.insert_columns(
            connection,
            live_metric,
            [[attempt_id] * point_count, *columns, range(position, position + point_count)],
        )


def delete_live_points(connection: Connection, attempt_id: int, position: int) -> None:
    """Delete the metric values that the running attempt `attempt_id` logged, from index `position` on."""
    columns = live_metric.c
    connection.execute(
        live_metric.delete().where(columns.attempt_id == attempt_id, columns.position >= position)
    )


def get_live_point_batches(connection: Connection, attempt_id: int) -> RowBatches:
    """Return the metric values that running attempt `attempt_id` has logged, in batches, in logging order.

    Values that Sealbook 0.1.0 stored have no sequence number, so they are sorted by training step.
    """
    live = live_metric.c
    query = select(*(live[name] for name in _POINT_COLUMNS)).where(live.attempt_id == attempt_id)

    def read_batches() -> Iterator[dict[str, Sequence[Any]]]:
        for columns in bulk.iter_column_batches(
            bulk.stream_rows(connection, query.order_by(live.position, live.step))
        ):
            yield dict(zip(_POINT_COLUMNS, columns, strict=True))

    return RowBatches(
        read_batches, connection.scalars(select(func.count()).where(live.attempt_id == attempt_id)).one()
    )


def append_live_output(connection: Connection, attempt_id: int, chunks: Sequence[LogChunk]) -> None:
    """Store `chunks`, the newest printed output of the process that runs attempt `attempt_id`.

    To bound the size, older chunks are deleted if they start more than `MAX_LOG_BYTES` before the end of the
    output. Chunks that are already stored are replaced, so the call is idempotent.
    """
    columns, first_position = live_output.c, chunks[0].position
    is_obsolete = or_(
        columns.position >= first_position,
        columns.position < min(first_position, chunks[-1].end - MAX_LOG_BYTES),
    )
    connection.execute(live_output.delete().where(columns.attempt_id == attempt_id, is_obsolete))
    connection.execute(live_output.insert(), [vars(chunk) | {"attempt_id": attempt_id} for chunk in chunks])


def list_live_output(connection: Connection, attempt_id: int, position: int) -> list[LogChunk]:
    """Return the stored chunks of a running attempt's printed output, from character offset `position` on."""
    columns = live_output.c
    query = select_fields(LogChunk, live_output).where(
        columns.attempt_id == attempt_id, columns.position >= position
    )
    return fetch_all(LogChunk, connection, query.order_by(columns.position))


def delete_live_output(connection: Connection, attempt_id: int) -> None:
    """Delete the printed output that was stored in the database while attempt `attempt_id` was running."""
    connection.execute(_DELETE_OUTPUT, {"id": attempt_id})


def release_lease(connection: Connection, attempt_id: int) -> None:
    """Delete the lease of attempt `attempt_id`, and the temporary metric rows written while it ran."""
    for statement in _RELEASE_STATEMENTS:
        connection.execute(statement, {"id": attempt_id})
