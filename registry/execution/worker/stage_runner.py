"""Calling a stage's function in the current process, for one job or one group of jobs.

The result is returned to the caller, which records it in the database.
"""

import os
import signal
import time
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from registry.db.ledger import Rows
from registry.errors import InputError
from registry.execution.worker.failures import Failure, describe_failure
from registry.handle import Registry
from registry.job import packages, sharing, signals, splits, spool
from registry.job.job import Diverged, Job
from registry.job.metric_reader import MetricReader
from registry.job.running import RunningJob
from registry.model import script
from registry.model.hydra_overrides import imports_hydra
from registry.model.metrics import LogCall
from registry.model.order import DeviceSlot, WorkOrder
from registry.model.source import Source, is_built_in_function, path_to_module_name
from registry.model.states import JobState, Status
from registry.project import tracing
from registry.redaction.job_secrets import record_assigned_environment_secrets
from registry.source import importer


@dataclass(frozen=True)
class Assignment:
    """Everything that one process needs to run a job, or a group of jobs of one stage.

    Attributes:
        order: The description of the jobs.
        device_slot: The device and thread count to use.
        source: The stage's source code.
    """

    order: WorkOrder
    device_slot: DeviceSlot
    attempts: dict[int, int]  # the attempt ID of each job, by job ID
    attempt_path: Path  # the temporary directory of the attempts
    source: Source
    imports: frozenset[str]  # the top-level modules that the source imports, if it is preloaded


@dataclass(frozen=True)
class FinishedJob:
    """The outputs and metrics of one finished job, ready to be committed to the database.

    Attributes:
        divergence: The reason that the job gave for diverging, or None if it did not diverge.
    """

    outputs: dict[str, Rows]  # by table name, without `metric`
    divergence: str | None
    engine: str | None
    metrics: MetricReader
    truncation_reason: str | None  # why later metrics were dropped, if they were


@dataclass(frozen=True)
class WorkerResult:
    """The picklable outcome of a job process: either the outputs of all its jobs, by job ID, or a failure."""

    jobs: dict[int, FinishedJob] = field(default_factory=dict)
    failure: Failure | None = None
    seconds: float | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)  # see `find_loaded_libraries`
    buffered_calls: dict[int, list[LogCall]] = field(default_factory=dict)  # by job, for `recover_metrics`


class Host(Protocol):
    """The interface of the callbacks that `run_work_order` invokes before and after a stage's code runs.

    The process that runs the stage implements them. The job's timeout covers the time from
    `on_stage_imported` to `on_stage_returned`.
    """

    def on_stage_imported(self, group: Sequence[RunningJob]) -> None:
        """Prepare to run the jobs in `group`, once the stage's module has been imported."""

    def run_exit_handlers(self, *, has_raised: bool) -> None:
        """Wait for the stage's threads and call its `atexit` handlers, which may still record outputs.

        Args:
            has_raised: Whether the stage ended with an exception.
        """

    def run_finalizers(self) -> None:
        """Garbage-collect the stage's modules, so that `__del__` methods run while they can still log."""

    def on_stage_returned(self) -> None:
        """Handle the end of the stage's code. Outputs that the stage records after this call are not kept."""


def run_work_order(registry: Registry, assignment: Assignment, host: Host) -> WorkerResult:
    """Import and call the stage function for the jobs in `assignment`, and return their outputs.

    An exception from the stage is not propagated. It is described in the result's `failure` instead.

    Args:
        host: The callbacks to invoke after the stage is imported and after its code ends.
    """
    order, source, pid = assignment.order, assignment.source, os.getpid()
    group = [
        RunningJob.from_order(registry, order, job_id, attempt_id, assignment.attempt_path)
        for job_id, attempt_id in assignment.attempts.items()
    ]
    stage_error: BaseException | None = None
    start_time = time.perf_counter()

    def call_stage(jobs: list[Job]) -> None:
        nonlocal start_time
        with importer.import_function(
            source, order.tracking.project.folder, assignment.attempt_path
        ) as stage:
            host.on_stage_imported(group)
            start_time = time.perf_counter()
            with _run_exit_handlers_after_block(host, pid):
                if script.is_script(source.function):
                    uses_hydra = imports_hydra(source.files.values())
                    stage(script.build_script_arguments(order.args, group[0].params, uses_hydra=uses_hydra))
                else:
                    _check_return_value(order, stage(jobs if order.together else jobs[0]))

    try:
        with (
            record_assigned_environment_secrets(assignment.attempt_path),
            packages.record_imports(map(path_to_module_name, source.files)) as imported,
            sharing.share_jobs_with_child_processes(group, assignment.device_slot) as jobs,
            tracing.trace_files(assignment.attempt_path, order.tracking),
        ):
            with _merge_child_process_outputs(group, pid):
                with suppress(Diverged):
                    call_stage(jobs)
                host.run_finalizers()
            splits.record_split_reads(group)
    except BaseException as error:
        _exit_if_forked_child(pid)
        stage_error = error
    seconds = time.perf_counter() - start_time
    host.on_stage_returned()
    failure = None if stage_error is None else _describe_stage_error(stage_error, source)
    if received_signal := signals.get_received_signal():
        failure = _describe_signal_failure(received_signal, stage_error, failure, assignment.attempt_path)
    finished_jobs = {} if failure else {job_state.job_id: _collect_outputs(job_state) for job_state in group}
    buffered_calls = {job_state.job_id: job_state.metric_writer.pop_visible_calls() for job_state in group}
    libraries = {} if failure else packages.find_loaded_libraries(imported | assignment.imports)
    return WorkerResult(finished_jobs, failure, seconds, libraries, buffered_calls)


def _collect_outputs(job_state: RunningJob) -> FinishedJob:
    metrics = job_state.collect_metrics()  # this may set `why_cut`
    return FinishedJob(
        job_state.get_output_rows(), job_state.divergence, job_state.engine, metrics, job_state.why_cut
    )


@contextmanager
def _run_exit_handlers_after_block(host: Host, pid: int) -> Iterator[None]:
    has_raised = True
    try:
        yield
        has_raised = False
    finally:
        _exit_if_forked_child(pid)
        host.run_exit_handlers(has_raised=has_raised)


@contextmanager
def _merge_child_process_outputs(group: Sequence[RunningJob], pid: int) -> Iterator[None]:
    """When the block exits, merge the outputs that the stage's child processes recorded into their jobs.

    The children write those outputs to files in the attempt's directory. A child exits when it reports that
    the job has diverged, which may make its parent raise. So an exception from the block is suppressed if a
    child reported divergence, unless the stage runs several jobs in one call (its `together` setting).

    Args:
        group: The jobs that this process runs.
        pid: The ID of the jobs' main process. Any other process that reaches the end of the block is a forked
            child, and exits immediately.
    """
    attempt_path = group[0].attempt_path
    try:
        yield
    except Exception:
        if os.getpid() != pid or group[0].order.together:
            raise
        # A child exits when it calls `Job.diverged`, which its parent may report as an error.
        spool.close_spool(attempt_path)
        if not any(entry.arguments[0] == "divergence" for entry in spool.read_all_entries(attempt_path)):
            raise
    finally:
        _exit_if_forked_child(pid)
    spool.close_spool(attempt_path)
    by_id = {job_state.job_id: job_state for job_state in group}
    for entry in spool.read_all_entries(attempt_path):
        by_id[entry.job_id].replay_spool_entry(entry)


def _exit_if_forked_child(pid: int) -> None:
    """Exit immediately if the current process is a forked child of the job's main process, whose ID is `pid`.

    A child that the stage forked must not run the main process's cleanup or send a result.
    """
    if os.getpid() != pid:
        os._exit(0)


def _check_return_value(order: WorkOrder, return_value: object) -> None:
    if isinstance(return_value, Generator | Coroutine | AsyncGenerator):
        if isinstance(return_value, Coroutine):
            return_value.close()  # or Python would warn that it was never awaited
        raise InputError(
            f'Stage "{order.stage}" returned a {type(return_value).__name__} object, '
            "so its body did not run.\n"
            "Write it as a plain function, with no yield. It can call asyncio.run."
        )
    if return_value is not None:
        print(
            f'Stage "{order.stage}" returned a value, which is not kept. Use job.result, job.log or job.save.'
        )


def describe_interruption(received_signal: signal.Signals) -> Failure:
    """Return a `Failure` that marks a job as interrupted because its process received `received_signal`."""
    return Failure.from_state(JobState(Status.INTERRUPTED, f"its process received {received_signal.name}", 1))


def _describe_signal_failure(
    received_signal: signal.Signals,
    stage_error: BaseException | None,
    failure: Failure | None,
    attempt_path: Path,
) -> Failure:
    """Return a `Failure` that marks a job as interrupted by `received_signal`, however its stage ended.

    Args:
        stage_error: The exception that the stage raised, or None.
        failure: The description of `stage_error`. It is appended to the result's reason, unless `stage_error`
            is, or was caused by, `SystemExit` or `KeyboardInterrupt`.
        attempt_path: The attempt's directory, which records whether a child process failed an assertion.
    """
    interruption = describe_interruption(received_signal)
    exit_errors = (SystemExit, KeyboardInterrupt)
    if stage_error is None or failure is None:
        return interruption
    is_check = failure.is_check or tracing.has_subprocess_check_failure(attempt_path)
    if isinstance(stage_error, exit_errors) or isinstance(stage_error.__cause__, exit_errors):
        return replace(interruption, is_check=is_check)
    full, redacted = (
        replace(interruption.full, reason=f"{interruption.full.reason}, and then:\n{state.reason}")
        for state in (failure.full, failure.redacted)
    )
    return Failure(full, redacted, is_check)


def _describe_stage_error(error: BaseException, source: Source) -> Failure:
    if source.from_other_release:  # its messages may quote held-out values, but its checks are not the user's
        return describe_failure(error, excluded_suffixes=tuple(f"{os.sep}{path}" for path in source.files))
    if is_built_in_function(source.function):
        return describe_failure(error)
    return describe_failure(
        error, project_suffixes=tuple(str(Path(source.import_root, path)) for path in source.files)
    )
