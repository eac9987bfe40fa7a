"""Recording how the attempts of a job process ended.

Every outcome, whether a success, a failure or a kill, is recorded through `finalize_order`.
"""

import sys
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from registry.attempts import head_markers, lifecycle, resumption, trace_rows
from registry.db import schema
from registry.db.attempts.events import Ending, find_start_event
from registry.db.attempts.leases import delete_live_output, list_leases
from registry.db.attempts.looks import Look, list_job_looks, record_looks
from registry.db.attempts.traces import NewTrace, build_trace_rows
from registry.db.engine.errors import DatabaseError
from registry.db.ledger import RowBatches
from registry.execution.worker import metric_recovery, output
from registry.execution.worker.attempt_directory import AttemptDirectory, LockedDirectory
from registry.execution.worker.failures import Failure, describe_failure
from registry.execution.worker.stage_runner import WorkerResult
from registry.formats.hashing import to_canonical_json
from registry.handle import Registry
from registry.job import packages, workdirs
from registry.job.exposure import is_exposed, list_exposed_splits
from registry.job.metric_reader import MetricReader
from registry.model.output import MAX_LOG_BYTES
from registry.model.states import JobState, LookKind, Status
from registry.project import tracing
from registry.redaction.scanner import SecretScanner
from registry.seal import rollback_recovery
from registry.seal.caveats import at_commit
from registry.store import attempt_logs
from registry.store.volume import StoreError

_BLIND_RETRY_ADVICE = (
    "It had read held-out data, so the rest is hidden, and so is what it printed since. A blind retry, with "
    "--retry, costs nothing. `sealbook logs {job_id} --reveal` shows the rest, and makes later attempts "
    "exploratory."
)
_LOOK_ADVICE = (
    "This check in your own code failed after the job had read held-out data. That is a look: passing it on "
    "a retry would select on the result, so later attempts are exploratory. "
    "`sealbook logs {job_id} --reveal` shows its message, and what the job printed."
)


def finalize_order(
    registry: Registry, directory: AttemptDirectory, result: WorkerResult, *, end_time: float | None = None
) -> dict[int, JobState]:
    """Record the outcome of each attempt that one job process ran, and return the job states by job ID.

    The outputs of successful jobs are committed to the database, and the other attempts are recorded as
    unsuccessful. The process's printed output and the record of the files that it accessed are stored too.

    The process and its descendants must have ended. The call is idempotent.

    Args:
        directory: The process's temporary directory, which lists its attempts.
        result: The jobs' outputs, or the failure that ended the process.
        end_time: The Unix time at which the process ended, or None for now.
    """
    scanner, exposed = directory.load_secrets().get_scanner(), is_exposed(directory.path)
    _store_log(registry, directory, result.failure if exposed else None, scanner)
    states: dict[int, JobState] = {}
    failure = result.failure
    if (
        failure
        and failure.full.status is Status.FAILED
        and tracing.has_subprocess_check_failure(directory.path)
    ):
        failure = replace(failure, is_check=True)
    try:
        trace = (
            _prepare_file_access_trace(registry, directory, scanner, end_time, will_commit=True)
            if result.jobs
            else None
        )
        for job_id in result.jobs:
            states[job_id] = _commit_job(registry, directory, result, job_id, scanner, trace)
    except Exception as error:
        failure = describe_failure(error)
    if failure:
        uncommitted_job_ids = [job_id for job_id in directory.metadata.attempts if job_id not in states]
        end_states = {
            job_id: _build_failure_state(failure, job_id, exposed, scanner) for job_id in uncommitted_job_ids
        }
        is_look = exposed and failure.is_check
        trace = _prepare_file_access_trace(registry, directory, scanner, end_time, will_commit=False)
        metrics = _recover_work_order_metrics(directory, result, uncommitted_job_ids)
        lifecycle.extend_leases_before_write(registry.db, sum(reader.count for reader in metrics.values()))
        states |= registry.db.write_with_retry(
            lambda connection: _record_failed_attempts(
                connection, directory, result, end_states, is_look, trace, metrics
            )
        )
        if is_look:
            rollback_recovery.try_write_opening_markers(registry)
    for job_id, state in states.items():
        if state.is_finished and workdirs.get_state_directory(directory.path, job_id).exists():
            _remove_snapshots(registry, job_id)
    head_markers.release_work_order_pins(registry, min(directory.metadata.attempts.values()))
    return states


def recover_orphaned_attempts(registry: Registry) -> None:
    """Record as lost the attempts whose run was killed on this host, and remove their directories."""
    lost_result = WorkerResult(failure=Failure.from_state(JobState(Status.LOST, "its process died", 1)))
    for locked_directory in LockedDirectory.lock_abandoned_directories(registry.id):
        if directory := AttemptDirectory.from_locked_directory(locked_directory):
            if not registry.db.read_with_retry(partial(_belongs_to_registry, directory=directory)):
                locked_directory.release_lock()
                continue
            finalize_order(
                registry, directory, lost_result, end_time=locked_directory.get_last_modified_time()
            )
        locked_directory.remove()


def _belongs_to_registry(connection: Connection, directory: AttemptDirectory) -> bool:
    """Return whether the attempts in `directory` were started in the database behind `connection`.

    They may instead belong to a copy of that database, whose directories have the same registry ID.
    """
    first_attempt_id = min(directory.metadata.attempts.values())
    start = find_start_event(connection, first_attempt_id)
    lease_pids = {lease.pid for lease in list_leases(connection) if lease.attempt_id == first_attempt_id}
    return (
        start is not None
        and start.attempts == directory.metadata.attempts
        and lease_pids <= {directory.metadata.pid}
    )


def _store_log(
    registry: Registry, directory: AttemptDirectory, hidden_failure: Failure | None, scanner: SecretScanner
) -> None:
    log = output.build_log(directory.path, scanner)
    if hidden_failure and hidden_failure.full != hidden_failure.redacted:
        log = replace(log, hidden_reason=scanner.redact(hidden_failure.full.reason or "")[-MAX_LOG_BYTES:])
    if not (log.shown or log.hidden or log.hidden_reason):
        return
    first_attempt_id = min(directory.metadata.attempts.values())
    if start := registry.db.read_with_retry(
        lambda connection: find_start_event(connection, first_attempt_id)
    ):
        try:
            attempt_logs.write_log(
                registry.store, attempt_logs.build_log_name(registry.id, first_attempt_id, start.sha256), log
            )
        except StoreError as error:  # a lost log must not prevent the commit
            print(f"The output of attempt {first_attempt_id} is not kept: {error}", file=sys.stderr)


def _recover_work_order_metrics(
    directory: AttemptDirectory, result: WorkerResult, job_ids: list[int]
) -> dict[int, MetricReader]:
    """Return a reader of the metrics that each failed job in `job_ids` logged, by job ID.

    The metrics are read from the files in the attempt directory `directory`. The result is empty if the jobs
    use held-out data or the files cannot be read, and it omits jobs for which the files have no metrics. An
    omitted job that uses no held-out data keeps the metrics that were written to the database while it ran.

    Args:
        result: The result of the jobs' process, which holds the metric logging calls that were not yet
            written to a file.
    """
    if directory.metadata.sealed:
        return {}
    try:
        readers = {
            job_id: metric_recovery.recover_metrics(
                directory.path, job_id, result.buffered_calls.get(job_id, [])
            )
            for job_id in job_ids
        }
        return {job_id: reader for job_id, reader in readers.items() if reader.count}
    except Exception as error:  # the attempt must be ended even without its metrics
        first_attempt_id = min(directory.metadata.attempts.values())
        print(
            f"The metrics of attempt {first_attempt_id} may be incomplete: "
            f"reading them raised {type(error).__name__}.",
            file=sys.stderr,
        )
        return {}


def _remove_snapshots(registry: Registry, job_id: int) -> None:
    try:
        resumption.remove_snapshots_if_finished(registry, job_id)
    except (DatabaseError, StoreError) as error:  # the job has finished regardless
        print(f"The snapshots of job {job_id} are not removed: {error}", file=sys.stderr)


def _prepare_file_access_trace(
    registry: Registry,
    directory: AttemptDirectory,
    scanner: SecretScanner,
    end_time: float | None,
    *,
    will_commit: bool,
) -> NewTrace | None:
    """Return the trace of the files that the job process in `directory` accessed, as rows for the database.

    Return None if there is no trace, because the stage was never imported.

    Args:
        scanner: The scanner that detects secrets.
        end_time: The Unix time at which the process ended, or None for now.
        will_commit: Whether the jobs succeeded. If not, large files are skipped.
    """
    if raw_trace := tracing.collect_trace(
        directory.path, skip_large_files=not will_commit, end_time=end_time
    ):
        exposed, splits = is_exposed(directory.path), list_exposed_splits(directory.path)
        job_ids = list(directory.metadata.attempts)
        return trace_rows.prepare_trace_rows(
            registry, raw_trace, job_ids, scanner, exposed=exposed, splits=splits, commits=will_commit
        )
    return None


def _commit_job(
    registry: Registry,
    directory: AttemptDirectory,
    result: WorkerResult,
    job_id: int,
    scanner: SecretScanner,
    trace: NewTrace | None,
) -> JobState:
    job, metadata = result.jobs[job_id], directory.metadata
    state = (
        JobState(Status.DONE)
        if job.divergence is None
        else JobState(Status.DIVERGED, scanner.redact(job.divergence))
    )
    versions = to_canonical_json(packages.resolve_package_versions(result.libraries))
    truncation_note = job.truncation_reason and f"its curves end early: {job.truncation_reason}"
    reason = (
        f"{state.reason}; {truncation_note}"
        if state.reason and truncation_note
        else truncation_note or state.reason
    )
    ending = Ending(state.status, reason, result.seconds, engine=job.engine, packages=versions)
    metrics = RowBatches(job.metrics.iter_batches, job.metrics.count, {"job_id": job_id})
    outputs = {schema.metric: metrics} | {schema.metadata.tables[n]: rows for n, rows in job.outputs.items()}

    attempt_id, subject = metadata.attempts[job_id], metadata.subjects[job_id]

    def commit_attempt_outputs(connection: Connection) -> bool:
        rows = outputs | build_trace_rows(connection, attempt_id, trace)
        return lifecycle.commit_attempt(connection, attempt_id, subject, rows, ending)

    lifecycle.extend_leases_before_write(registry.db, job.metrics.count)
    if metadata.sealed:
        at_commit.commit_held_out_job(registry, subject, job_id, commit_attempt_outputs)
    else:
        registry.db.write_with_retry(commit_attempt_outputs)
    return state


def _build_failure_state(failure: Failure, job_id: int, exposed: bool, scanner: SecretScanner) -> JobState:
    state = failure.redacted if exposed else failure.full
    reason = scanner.redact(state.reason or "")
    if exposed and failure.redacted != failure.full:
        reason += "\n" + (_LOOK_ADVICE if failure.is_check else _BLIND_RETRY_ADVICE).format(job_id=job_id)
    return replace(state, reason=reason)


def _record_failed_attempts(
    connection: Connection,
    directory: AttemptDirectory,
    result: WorkerResult,
    end_states: dict[int, JobState],
    is_look: bool,
    trace: NewTrace | None,
    metrics: dict[int, MetricReader],
) -> dict[int, JobState]:
    """Record the end of unsuccessful attempts in the database, and return the job states by job ID.

    If another attempt has finished a job in the meantime, the job's finished state is returned instead of its
    entry in `end_states`.

    Args:
        directory: The temporary directory of the jobs' process, which lists their attempt IDs.
        result: The result of that process, which gives the duration to record.
        end_states: The state in which each job's attempt ended, by job ID.
        is_look: Whether to also record a look, because an assertion failed after access to held-out data.
        trace: The record of the files that the attempts accessed, or None.
        metrics: The metrics to keep for each job, by job ID.
    """
    attempt_ids = {job_id: directory.metadata.attempts[job_id] for job_id in end_states}
    for job_id, state in end_states.items():
        rows = build_trace_rows(connection, attempt_ids[job_id], trace)
        batches = RowBatches(reader.iter_batches, reader.count) if (reader := metrics.get(job_id)) else None
        lifecycle.abandon_attempt(connection, attempt_ids[job_id], state, result.seconds, rows, batches)
        delete_live_output(connection, attempt_ids[job_id])
    if is_look and not any(
        look.attempt_id in attempt_ids.values() for look in list_job_looks(connection, attempt_ids)
    ):
        looks = [Look(attempt_id, job_id, LookKind.CHECK) for job_id, attempt_id in attempt_ids.items()]
        record_looks(connection, f"{directory.metadata.subjects[min(attempt_ids)]}: a check failed", looks)
    current_states = lifecycle.get_job_states(connection, end_states)
    return end_states | {job_id: state for job_id, state in current_states.items() if state.is_finished}
