"""A pool that runs jobs in the test's own process, for tests of rules that do not involve workers."""

from concurrent.futures import Future
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from unittest import mock

from registry.attempts import lifecycle
from registry.errors import RefusedError, SealbookError
from registry.execution.worker import finalize
from registry.execution.worker.attempt_directory import AttemptDirectory
from registry.execution.worker.failures import describe_failure
from registry.execution.worker.output import StderrForwarder
from registry.execution.worker.stage_runner import Assignment, WorkerResult, run_work_order
from registry.job.exposure import OUTPUT
from registry.model.order import DeviceSlot, WorkOrderResult
from registry.model.source import Source

DEVICE_SLOT = DeviceSlot("cpu", "a test", 1)


class SimulatedCrash(BaseException):
    """Ends a run as a power failure would: an attempt has started, and its end is not recorded."""


class _InlineHost:
    def on_stage_imported(self, group):
        pass

    def run_exit_handlers(self, *, has_raised):
        pass

    def run_finalizers(self):
        pass

    def on_stage_returned(self):
        pass


class InlinePool:
    def __init__(self, registry, crash_at=None, crash_in=None):
        self._registry, self._crash_at, self._crash_in, self._start_count = registry, crash_at, crash_in, 0

    def submit(self, order):
        future = Future()
        try:
            future.set_result(self._execute_order(order))
        except RefusedError as refusal:
            future.set_exception(refusal)
        return future

    def close(self):
        pass

    def _execute_order(self, order):
        with self._registry.db.write() as connection:
            start_result = lifecycle.start_attempts(connection, order, DEVICE_SLOT)
        self._start_count += 1
        if self._start_count == self._crash_at or (
            order.stage == self._crash_in and start_result.attempt_ids
        ):
            with self._registry.db.write() as connection:
                connection.exec_driver_sql("UPDATE lease SET expires_at = 0")
            raise SimulatedCrash
        if not start_result.attempt_ids:
            return WorkOrderResult(start_result.states)
        directory = AttemptDirectory.create(self._registry.id, order, start_result.attempt_ids)
        try:
            states = finalize.finalize_order(
                self._registry, directory, self._run_inline_worker(order, directory)
            )
            StderrForwarder(directory).finish_forwarding(
                committed=all(state.is_finished for state in states.values())
            )
        finally:
            directory.locked_directory.remove()
        return WorkOrderResult(start_result.states | states, tuple(states))

    def _run_inline_worker(self, order, directory):
        try:
            files = {path: self._registry.store.get(digest) for path, digest in order.source_files.items()}
        except SealbookError as error:
            return WorkerResult(failure=describe_failure(error))
        source = Source(order.function, files, order.source_directory, order.from_other_release)
        assignment = Assignment(
            order, DEVICE_SLOT, directory.metadata.attempts, directory.path, source, frozenset()
        )
        with (directory.path / OUTPUT).open("a") as output, redirect_stdout(output), redirect_stderr(output):
            return run_work_order(self._registry, assignment, _InlineHost())


def run_jobs_inline(crash_at=None, crash_in=None):
    """Return a patch under which `Lab.call` runs jobs in this process.

    The run raises `SimulatedCrash` at start number `crash_at` (from 1), or when the stage `crash_in` starts.
    """
    pool = partial(InlinePool, crash_at=crash_at, crash_in=crash_in)
    return mock.patch("registry.execution.scheduler.pool.LocalPool", lambda registry, *_: pool(registry))
