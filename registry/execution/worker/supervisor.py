"""Supervising a job's process: starting it, renewing its attempts' leases, and recording how it ended."""

import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from registry.attempts import budgets, lifecycle
from registry.attempts.lifecycle import StartedAttempts
from registry.db.engine.errors import DatabaseError, UnreachableError
from registry.errors import SealbookError
from registry.execution.worker import finalize
from registry.execution.worker.attempt_directory import AttemptDirectory
from registry.execution.worker.failures import Failure, describe_failure
from registry.execution.worker.heartbeat_buffer import HeartbeatBuffer
from registry.execution.worker.launcher import HostContext, Launcher
from registry.execution.worker.output import StderrForwarder
from registry.execution.worker.shutdown import EXIT_SECONDS
from registry.execution.worker.stage_runner import WorkerResult
from registry.job.exposure import is_exposed
from registry.log import get_logger
from registry.model.order import DeviceSlot, WorkOrder, WorkOrderResult
from registry.model.states import JobState, Status
from registry.source.importer import require_installed_source_unchanged

POLL_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0
# Importing a stage does not count towards its timeout, nor does collecting its result. On a priced budget the
# allowance bounds each instead.
UNPRICED_START_SECONDS = 600
SUSPENSION_SECONDS = 2  # a loop iteration takes this long only if the supervisor was suspended or blocked

logger = get_logger(__name__)


class Supervisor:
    """A runner of one work order (a job or group of jobs) at a time, each in a separate process.

    It renews the jobs' leases, and ends the process at its timeout, at its budget's limit, or once
    `stop_event` is set.
    """

    def __init__(self, host_context: HostContext, stop_event: threading.Event) -> None:
        self._host_context, self._registry, self._stop_event = host_context, host_context.registry, stop_event
        self._launcher = Launcher(host_context)
        self._had_outage = False

    def execute_order(self, order: WorkOrder, *device_slots: DeviceSlot) -> WorkOrderResult:
        """Run the jobs in `order` in a separate process, record their outcome, and return their states.

        Args:
            device_slots: The candidate devices, each with a thread count. The jobs run on one of them.

        Raises:
            RefusedError: The file store belongs to another registry, the stage's code is in an installed
                package that has changed since it was registered, or the budget cannot cover the jobs. Nothing
                is reserved from the budget in these cases.
        """
        _ = self._registry.store  # opening the store checks that it belongs to this registry
        if not order.from_other_release:
            require_installed_source_unchanged(order.function, order.source_files)
        started = self._start_attempts(order, device_slots)
        if not started.attempt_ids:
            return WorkOrderResult(started.states)

        self._had_outage, directory = False, self._create_attempt_directory(order, started)
        forwarder, start_time = StderrForwarder(directory), time.monotonic()
        outcome: bytes | Failure = _build_interruption_failure("its supervisor failed")
        try:
            outcome = self._monitor_process(order, started, directory, forwarder)
        except SealbookError as error:
            outcome = describe_failure(error)
        finally:
            states = self._record_outcome(directory, forwarder, outcome, time.monotonic() - start_time)
        if self._had_outage:  # the server is back, so the jobs that its outage interrupted can run again
            states |= {
                job_id: JobState(Status.PENDING) for job_id, state in states.items() if state.is_resumable
            }
        return WorkOrderResult(started.states | states, tuple(started.attempt_ids))

    def close(self) -> None:
        """Stop the fork server, the process from which this supervisor's job processes are forked."""
        self._launcher.close()

    def _start_attempts(self, order: WorkOrder, device_slots: tuple[DeviceSlot, ...]) -> StartedAttempts:
        started: StartedAttempts | None = None

        def start_or_reuse_attempts(connection: Connection) -> StartedAttempts:
            nonlocal started
            # The connection may have dropped between a commit and its acknowledgement. Those attempts have
            # reserved money, so they are reused.
            if started is None or not lifecycle.confirm_leases(connection, started):
                started = lifecycle.start_attempts(connection, order, *device_slots)
            return started

        return self._registry.db.write_with_retry(start_or_reuse_attempts)

    def _create_attempt_directory(self, order: WorkOrder, started: StartedAttempts) -> AttemptDirectory:
        try:
            return AttemptDirectory.create(self._registry.id, order, started.attempt_ids)
        except OSError as error:
            reason = (
                f"cannot create a job's directory: {error}.\n"
                "Set SEALBOOK_CACHE to a directory on a disk with free space."
            )
            with self._registry.db.write(wait=False) as connection:
                for attempt_id in started.attempt_ids.values():
                    lifecycle.abandon_attempt(connection, attempt_id, JobState(Status.INTERRUPTED, reason, 1))
            raise SealbookError(reason) from None

    def _monitor_process(
        self,
        order: WorkOrder,
        started: StartedAttempts,
        directory: AttemptDirectory,
        forwarder: StderrForwarder,
    ) -> bytes | Failure:
        """Launch and monitor the process that runs `order`, and return its pickled result or a `Failure`.

        That process and all its descendants have ended when this returns.

        Args:
            started: The attempts that were started for the jobs in `order`, with their device and budget.
            directory: The temporary directory for the process's output and other files.
            forwarder: The object that copies the process's printed output to this process's stderr.
        """
        timeout = order.timeout or float("inf")
        startup_timeout = started.budget.allowance if started.budget.hourly else UNPRICED_START_SECONDS
        last_heartbeat = now = time.monotonic()
        deadline = last_heartbeat + startup_timeout + timeout
        buffer = HeartbeatBuffer(directory)
        result: bytes | None = None
        process = self._launcher.launch_process(order, started.device_slot, directory)
        try:
            while True:
                until_heartbeat = last_heartbeat + _get_heartbeat_interval() - time.monotonic()
                message_type, content = process.receive_message(
                    until_heartbeat if 0 < until_heartbeat < POLL_SECONDS else POLL_SECONDS
                )
                previous_time, now = now, time.monotonic()
                if now - previous_time > SUSPENSION_SECONDS and not started.budget.hourly:
                    deadline += now - previous_time
                if message_type == "exited":
                    return result or process.describe_exit()
                if message_type == "fork_unsafe":
                    process.terminate()
                    self._launcher.discard_unsafe_server()
                    process = self._launcher.launch_process(order, started.device_slot, directory)
                elif message_type == "imported":
                    deadline = min(deadline, now + timeout)
                elif message_type == "returned":
                    deadline = now + max(startup_timeout, EXIT_SECONDS)
                elif message_type == "loaded":
                    self._host_context.record_loaded_modules(order, content)
                elif message_type == "result":
                    result, deadline = content, now + EXIT_SECONDS
                # After an exposure, even progress may reveal held-out data.
                elif message_type == "updates" and not is_exposed(directory.path):
                    buffer.add_updates(content)
                if message_type in (None, "updates"):
                    forwarder.poll_output()

                # Enforce `deadline` only when the pipe is empty: a `returned` message may still be queued.
                failure = self._check_stop_conditions(now > deadline and not message_type, timeout)
                if (
                    failure is None
                    and now - last_heartbeat >= _get_heartbeat_interval()
                    and not process.is_paused()
                ):
                    try:
                        failure = self._send_heartbeat(started, buffer)
                    except UnreachableError:  # the server may be back before the lease expires
                        self._had_outage = True
                    last_heartbeat = time.monotonic()
                if failure:
                    return result or failure
        finally:
            process.terminate()

    def _check_stop_conditions(self, is_past_deadline: bool, timeout: float) -> Failure | None:
        if self._stop_event.is_set():
            return _build_interruption_failure("the run was stopped")
        if is_past_deadline and self._had_outage:
            return _build_interruption_failure("its time ran out while the database was away")
        if is_past_deadline:
            reason = f"it ran past its timeout of {timeout:g} s, and was ended."
            return Failure.from_state(JobState(Status.FAILED, reason, 1))
        return None

    def _send_heartbeat(self, started: StartedAttempts, buffer: HeartbeatBuffer) -> Failure | None:
        """Renew the leases of the `started` attempts, and write the job data in `buffer` to the database.

        Returns:
            A failure if the attempts must stop, because the spend reported by the provider has reached the
            budget's limit or because their leases have expired. Otherwise None.
        """
        buffer.read_output()
        with self._registry.db.write(wait=False) as connection:
            if stop_reason := budgets.get_meter_stop_reason(
                budgets.get_budget(connection, started.budget.name)
            ):
                return Failure.from_state(JobState(Status.INTERRUPTED, f"{stop_reason}.", 3))
            if not (leased_attempt_ids := lifecycle.renew_leases(connection, started.attempt_ids.values())):
                return _build_interruption_failure("its lease expired")
            buffer.write_buffered_data(connection, leased_attempt_ids)
        buffer.clear_committed_data()
        return None

    def _record_outcome(
        self,
        directory: AttemptDirectory,
        forwarder: StderrForwarder,
        outcome: bytes | Failure,
        seconds: float,
    ) -> dict[int, JobState]:
        try:
            with self._renew_leases_in_background(directory):
                result = (
                    pickle.loads(outcome)
                    if isinstance(outcome, bytes)
                    else WorkerResult(failure=outcome, seconds=seconds)
                )
                states = finalize.finalize_order(self._registry, directory, result)
        except BaseException:
            forwarder.finish_forwarding(committed=False)
            directory.locked_directory.release_lock()
            raise
        forwarder.finish_forwarding(
            committed=result.failure is None and all(state.is_finished for state in states.values())
        )
        directory.locked_directory.remove()
        return states

    @contextmanager
    def _renew_leases_in_background(self, directory: AttemptDirectory) -> Iterator[None]:
        """Renew the leases of the attempts in `directory` in a background thread while the block runs.

        The leases could otherwise expire during slow steps, such as storing logs and committing many jobs.
        """

        def run_renewal_loop() -> None:
            while not stop_event.wait(_get_heartbeat_interval()):
                try:
                    with self._registry.db.write(wait=False) as connection:
                        lifecycle.renew_leases(connection, directory.metadata.attempts.values())
                except DatabaseError as error:  # the next iteration tries again
                    logger.debug("Cannot renew the leases of an ended job: %s", type(error).__name__)

        stop_event, thread = threading.Event(), threading.Thread(target=run_renewal_loop, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


def _get_heartbeat_interval() -> float:
    return min(HEARTBEAT_SECONDS, lifecycle.get_lease_seconds() / 4)


def _build_interruption_failure(reason: str) -> Failure:
    return Failure.from_state(JobState(Status.INTERRUPTED, reason, 1))
