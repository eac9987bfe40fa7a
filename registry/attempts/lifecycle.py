"""Starts and ends attempts.

An attempt reserves budget when it starts, holds a lease while it runs, and ends exactly once.
"""

import math
import os
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, Table

from registry import limits
from registry.attempts import budgets
from registry.attempts.liveness import Liveness, get_liveness
from registry.db.attempts.events import (
    Attempt,
    Ending,
    Reservation,
    find_job_summary,
    get_attempt_state,
    get_next_attempt_id,
    list_attempt_states,
    record_attempt_starts,
    record_failure,
    record_job_completion,
)
from registry.db.attempts.leases import (
    Lease,
    LeaseHolder,
    delete_live_output,
    extend_all_leases,
    extend_leases,
    get_leased_job_ids,
    get_live_point_batches,
    grant_lease_grace_period,
    grant_leases,
    list_leases,
    release_lease,
)
from registry.db.engine.database import Database
from registry.db.ledger import RowBatches, Rows
from registry.errors import InputError, SealbookError
from registry.model.money import Budget
from registry.model.order import DeviceSlot, WorkOrder
from registry.model.states import FINISHED_STATUSES, JobState, Status
from registry.store.holders import get_machine_id

_ROWS_PER_SECOND = 50_000  # the write rate of a slow database
_LONG_WRITE_SECONDS = 0.25  # holding the write lock for less than this cannot endanger a lease


class LeaseLostError(SealbookError):
    """An attempt cannot commit its outputs, because it was already recorded as lost.

    Another attempt may have taken over its job.
    """


@dataclass(frozen=True)
class StartedAttempts:
    """The attempts that were started for one `WorkOrder` (a batch of jobs), with their budget and device."""

    attempt_ids: dict[int, int]  # by job ID; empty if no job is pending, or a timed job needs the device
    states: dict[int, JobState]  # of all the work order's jobs, before the attempts started
    budget: Budget
    device_slot: DeviceSlot


def get_lease_seconds() -> float:
    """Return the lease duration in seconds: the environment variable `SEALBOOK_LEASE`, or 60.

    Raises:
        InputError: `SEALBOOK_LEASE` is not a number of at least 1.
    """
    raw_value = os.environ.get("SEALBOOK_LEASE") or "60"
    if not raw_value.replace(".", "", 1).isdecimal() or float(raw_value) < 1:
        raise InputError(f'SEALBOOK_LEASE must be 1 or more seconds, not "{raw_value}".')
    return float(raw_value)


def get_loss_reason(lease: Lease) -> str | None:
    """Return why the attempt that holds `lease` is lost (lease expired or process died), or else None.

    This records nothing. Until `record_lost_attempts` does, a process that was only delayed may renew the
    lease and continue.
    """
    if lease.seconds_left <= 0:
        return "its lease expired"
    return "its process died" if _get_holder_liveness(lease) is Liveness.DEAD else None


def _get_holder_liveness(lease: Lease) -> Liveness:
    if lease.machine != get_machine_id():
        return Liveness.UNKNOWN
    expired_at = time.time() + lease.seconds_left if lease.seconds_left <= 0 else math.inf
    return get_liveness(lease.pid, started_before=expired_at)


def get_job_states(
    connection: Connection, job_ids: Iterable[int], retry_until: int = 0
) -> dict[int, JobState]:
    """Return the state of each job in `job_ids`, by job ID.

    A job counts as pending if it has no attempt, or if its latest attempt was lost or interrupted.

    Args:
        retry_until: A ledger event ID. A job whose latest attempt failed at or before that event also counts
            as pending, so that it is retried.
    """
    job_states = dict.fromkeys(job_ids, JobState(Status.PENDING))
    for attempt in list_attempt_states(connection, job_states):
        retried = attempt.status is Status.FAILED and (attempt.ended or 0) <= retry_until
        if retried or attempt.status in (Status.LOST, Status.INTERRUPTED):
            job_states[attempt.job_id] = JobState(Status.PENDING)
        else:
            job_states[attempt.job_id] = JobState(attempt.status, attempt.reason, attempt.exit_code or 0)
    return job_states


def record_lost_attempts(connection: Connection, job_ids: Collection[int] | None = None) -> list[Lease]:
    """Give the status "lost" to each attempt whose lease has expired or whose process is dead.

    An expired lease whose process is still running is extended once instead. A lost attempt keeps the output
    that it streamed to the database, since its log file may never reach the file store.

    Args:
        job_ids: The jobs to consider, or None for all jobs. An attempt of any other job is marked as lost
            only if its process is known to be dead, since the process may merely be suspended.

    Returns:
        The leases that are still valid.
    """
    live_leases, loss_reasons = [], {}
    for lease in list_leases(connection):
        if not (reason := get_loss_reason(lease)):
            live_leases.append(lease)
        elif (liveness := _get_holder_liveness(lease)) is Liveness.RUNNING and not lease.reprieved:
            # The lease expired but its process is alive (just resumed, or blocked on the write lock). Extend
            # the lease only once, in case the process has abandoned the job.
            grant_lease_grace_period(connection, lease.attempt_id, get_lease_seconds())
            live_leases.append(lease)
        elif job_ids is None or lease.job_id in job_ids or liveness is Liveness.DEAD:
            loss_reasons[lease.attempt_id] = reason
    for attempt_id, reason in loss_reasons.items():
        abandon_attempt(connection, attempt_id, JobState(Status.LOST, reason, 1))
    return live_leases


def record_lost_attempts_in_version(connection: Connection, version_id: int | None) -> None:
    """Record as lost the attempts of `version_id` whose lease has expired or whose process is dead.

    They would otherwise block a new run of that study version. Attempts of other versions are recorded only
    if their process is dead. `version_id` is None for a study that is not registered yet.
    """
    record_lost_attempts(connection, () if version_id is None else get_leased_job_ids(connection, version_id))


def start_attempts(connection: Connection, order: WorkOrder, *device_slots: DeviceSlot) -> StartedAttempts:
    """Reserve budget for the pending jobs in the batch `order`, and start an attempt for each.

    No attempt starts if the chosen device is in use and either `order` or a job on that device measures
    running time, which requires exclusive use of the device.

    Args:
        device_slots: The candidate devices. The one with the fewest leases on this host is chosen, and a tie
            goes to the first.

    Returns:
        The IDs of the new attempts, the jobs' states before the call, the budget and the chosen device.

    Raises:
        InputError: The budget has an hourly price and the stage has no timeout, so the cost is unbounded.
        RefusedError: The reservation would exceed the budget's spending threshold.
    """
    relevant_job_ids = {*order.job_ids, *_list_conflicting_jobs(connection, order, device_slots)}
    local_leases = [
        lease
        for lease in record_lost_attempts(connection, relevant_job_ids)
        if lease.machine == get_machine_id()
    ]
    device_slot = min(
        device_slots, key=lambda candidate: sum(lease.device == candidate.device_id for lease in local_leases)
    )
    order_budget = budgets.get_budget(connection, order.budget)
    job_states = get_job_states(connection, order.job_ids, order.retry_until)
    pending_ids = [job_id for job_id, state in job_states.items() if state.status is Status.PENDING]
    if not pending_ids or any(
        order.timed or lease.timed for lease in local_leases if lease.device == device_slot.device_id
    ):
        return StartedAttempts({}, job_states, order_budget, device_slot)

    label = order.get_job_label(pending_ids[0]) + (
        f" and {len(pending_ids) - 1} more" if pending_ids[1:] else ""
    )
    if order_budget.hourly and order.timeout is None:
        raise InputError(
            f'Stage "{order.stage}" runs on the priced budget "{order_budget.name}", so it needs a timeout.'
        )
    price = order_budget.compute_reservation(order.timeout)
    budgets.require_available_budget(order_budget, price, label)
    attempt_ids = {
        job_id: attempt_id for attempt_id, job_id in enumerate(pending_ids, get_next_attempt_id(connection))
    }
    location = (socket.gethostname(), device_slot.device, device_slot.hardware)
    record_attempt_starts(
        connection,
        f"{order.study}: {label}",
        Reservation(order_budget.name, price, order_budget.reserved + price, order.timeout),
        [
            Attempt(attempt_id, job_id, order.version_id, order.stage, *location)
            for job_id, attempt_id in attempt_ids.items()
        ],
    )
    grant_leases(
        connection,
        attempt_ids,
        LeaseHolder(get_machine_id(), os.getpid(), device_slot.device_id, order.timed),
        get_lease_seconds(),
    )
    return StartedAttempts(attempt_ids, job_states, order_budget, device_slot)


def _list_conflicting_jobs(
    connection: Connection, order: WorkOrder, device_slots: Collection[DeviceSlot]
) -> list[int]:
    """Return the IDs of the jobs that would prevent the batch `order` from using one of `device_slots`.

    A job conflicts if it holds a lease on one of those devices and either it or `order` measures running
    time, which requires exclusive use of the device.
    """
    device_keys = {(get_machine_id(), device_slot.device_id) for device_slot in device_slots}
    leases = (lease for lease in list_leases(connection) if (lease.machine, lease.device) in device_keys)
    return [lease.job_id for lease in leases if order.timed or lease.timed]


def confirm_leases(connection: Connection, started: StartedAttempts) -> bool:
    """Return whether this process holds the leases of the `started` attempts, and renew them if so."""
    process_leases = (
        lease
        for lease in list_leases(connection)
        if (lease.machine, lease.pid) == (get_machine_id(), os.getpid())
    )
    attempt_by_job = {lease.job_id: lease.attempt_id for lease in process_leases}
    return started.attempt_ids.items() <= attempt_by_job.items() and bool(
        renew_leases(connection, started.attempt_ids.values())
    )


def renew_leases(connection: Connection, attempt_ids: Collection[int]) -> set[int]:
    """Extend the leases of `attempt_ids`, and return the IDs of those that are not recorded as lost."""
    return extend_leases(connection, attempt_ids, get_lease_seconds())


def extend_leases_before_write(db: Database, row_count: int) -> None:
    """Extend every lease by the estimated time that it will take to write `row_count` rows.

    Nothing is done if the estimate is at most a tenth of the lease duration. The extension is needed because
    no process can renew its lease while the write holds the database lock. It is committed first, so that no
    lease appears expired during the write, or after the writing process dies halfway.
    """
    if (seconds := row_count / _ROWS_PER_SECOND) > get_lease_seconds() / 10:
        db.write_with_retry(lambda connection: extend_all_leases(connection, seconds))


@contextmanager
def _pause_lease_expiry(connection: Connection) -> Iterator[None]:
    """Time the `with` block, and then extend every lease by its duration unless that was negligible.

    The block holds the database's write lock, during which no process can renew its lease.
    """
    start_time = time.monotonic()
    yield
    if (seconds := time.monotonic() - start_time) > _LONG_WRITE_SECONDS:
        extend_all_leases(connection, seconds)


def commit_attempt(
    connection: Connection, attempt_id: int, subject: str, outputs: Mapping[Table, Rows], ending: Ending
) -> bool:
    """Write a finished attempt's outputs and final status to the database, and release its lease.

    Args:
        subject: Describes the job in the ledger event and in error messages.
        outputs: The rows to insert, by table.
        ending: The attempt's final status and duration.

    Returns:
        False, with nothing changed, if the attempt had already committed, and otherwise True.

    Raises:
        LeaseLostError: The attempt has already ended without committing.
    """
    attempt = get_attempt_state(connection, attempt_id)
    if attempt.status in FINISHED_STATUSES:
        return False
    if attempt.ended is not None:
        raise LeaseLostError(
            f"the lease of {subject} ended before it could commit, so its work was discarded."
        )
    with _pause_lease_expiry(connection):
        record_job_completion(connection, subject, attempt, ending, outputs)
        release_lease(connection, attempt_id)
    delete_live_output(connection, attempt_id)
    return True


def abandon_attempt(
    connection: Connection,
    attempt_id: int,
    state: JobState,
    seconds: float | None = None,
    trace: Mapping[Table, Rows] | None = None,
    metrics: RowBatches | None = None,
) -> None:
    """End an unfinished attempt without its outputs, and release its lease.

    Nothing happens if the attempt has already ended.

    Args:
        state: The final status, such as failed or lost, with its reason and exit code.
        seconds: How long the attempt ran, if known.
        trace: The rows, by table, that record the files that the attempt read and wrote.
        metrics: The metrics to store. If None, those that the attempt streamed while it ran are stored. No
            metrics are stored for a held-out job.
    """
    attempt = get_attempt_state(connection, attempt_id)
    if attempt.ended is not None:
        return
    reason = (
        (state.reason or "")[-limits.MAX_TEXT_LENGTH :].replace("\0", "").encode(errors="replace").decode()
    )
    subject = f"{attempt.stage} (job {attempt.job_id}): {state.status}"
    ending = Ending(state.status, reason, seconds, state.exit_code)
    if (job := find_job_summary(connection, attempt.job_id)) is None or job.is_held_out:
        metrics = None
    elif metrics is None:
        metrics = get_live_point_batches(connection, attempt_id)
    with _pause_lease_expiry(connection):
        record_failure(connection, subject, attempt, ending, trace or {}, metrics)
        release_lease(connection, attempt_id)
