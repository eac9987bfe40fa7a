"""Running a finished job again in a separate process, with a temporary store and no recorded attempt."""

import math
import pickle
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from registry import progress
from registry.attempts import lifecycle
from registry.db.attempts.leases import list_leases
from registry.errors import SealbookError
from registry.execution.devices import discovery, selection
from registry.execution.worker.attempt_directory import (
    OUTPUT_HEADER,
    AttemptDirectory,
    AttemptMetadata,
    LockedDirectory,
)
from registry.execution.worker.failures import Failure
from registry.execution.worker.launcher import HostContext, Launcher
from registry.execution.worker.output import StderrForwarder
from registry.execution.worker.shutdown import EXIT_SECONDS
from registry.execution.worker.stage_runner import WorkerResult
from registry.execution.worker.supervisor import POLL_SECONDS
from registry.handle import Registry
from registry.job.exposure import OUTPUT, is_exposed
from registry.job.resuming import NO_ATTEMPT
from registry.maintenance.rerun.file_backup import back_up_and_restore_files
from registry.maintenance.rerun.original import OriginalRun
from registry.model.order import DeviceSlot, WorkOrder
from registry.model.source import Source
from registry.model.states import JobState, Status
from registry.project import tracing
from registry.source.capture import list_imported_modules
from registry.store import scratch_redirect
from registry.store.holders import get_machine_id
from registry.store.store import Store

_DEVICE_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class RerunOptions:
    """The options of a rerun, and the callback `note` that shows messages to the user."""

    note: Callable[[str], None]
    device: str | None = None
    threads: int | None = None
    shows_output: bool = False  # a held-out job's output is never shown


@dataclass(frozen=True)
class RerunResult:
    """The outputs of running a finished job again, which are not committed to the database.

    The files in `store` and `attempt_directory` exist only inside the `with` block of
    `RerunRunner.rerun_job`.
    """

    worker_result: WorkerResult
    failure: str | None  # redacted, so that it may be shown
    device_slot: DeviceSlot
    store: Store  # `fetch` reads only what the rerun stored
    attempt_directory: AttemptDirectory
    unexpected_reads: dict[str, str]  # files that the original run did not read with these contents
    is_held_out: bool

    def iter_metric_points(self, job_id: int) -> Iterator[tuple[Any, ...]]:
        """Yield the name, step, value and kind of each metric point that `job_id` logged."""
        for batch in self.worker_result.jobs[job_id].metrics.iter_batches():
            yield from zip(batch["name"], batch["step"], batch["value"], batch["kind"], strict=True)


@dataclass(frozen=True)
class _VersionContext:
    version_id: int
    store_path: Path
    host_context: HostContext
    launcher: Launcher


class RerunRunner:
    """A runner that executes finished jobs again, one at a time, without recording them.

    Consecutive jobs of one study version are forked from the same process, which has their libraries loaded.
    """

    def __init__(self, registry: Registry, options: RerunOptions) -> None:
        self._registry, self._options = registry, options
        # The directories use an ID other than the registry's, so that no run recovers them as orphaned
        # attempts.
        self._directory_id = f"rerun-{registry.id}"
        self._stack = ExitStack()
        self._context: _VersionContext | None = None
        self._select_devices = cache(partial(selection.select_usable_devices, note=options.note))

    @contextmanager
    def rerun_job(self, original: OriginalRun) -> Iterator[RerunResult]:
        """Run a finished job again, and yield the result for use in a `with` block.

        The files that the rerun stored are removed when the block exits.

        Args:
            original: The record of how the job first ran.

        Raises:
            RefusedError: The job uses held-out data, and a project file that it read has changed.
        """
        original.require_unchanged_files()
        order = original.build_work_order(self._registry, self._options.threads or original.thread_count)
        with ExitStack() as stack:
            with _translate_directory_errors():
                context = self._get_version_context(order.version_id)
                stack.callback(shutil.rmtree, context.store_path, ignore_errors=True)
                store = scratch_redirect.create_scratch_store(
                    context.store_path, self._registry.store_url, self._registry.id
                )
                stack.callback(
                    (locked_directory := LockedDirectory.create(self._directory_id, "order")).remove
                )
                (locked_directory.path / OUTPUT).write_bytes(OUTPUT_HEADER)
            sealed = original.first_job.sealed
            directories = [str(original.local_project.working_directory), order.source_directory]
            attempt_directory = AttemptDirectory(
                locked_directory,
                AttemptMetadata(dict.fromkeys(order.job_ids, NO_ATTEMPT), {}, directories, 0, sealed),
            )
            device_slot = self._choose_device_slot(original, order, context.host_context.load_stage(order)[0])
            _wait_for_benchmark_jobs(self._registry, device_slot, self._options)
            # Different hardware may be slower, so drop the timeout, unless it limits the cost on a priced
            # budget.
            if not (original.budget.hourly or device_slot.hardware == original.first_job.hardware):
                order = replace(order, timeout=None)
            shows_output = self._options.shows_output and not sealed
            working_directory = original.local_project.working_directory
            with (
                back_up_and_restore_files(
                    self._registry,
                    original.list_written_files(self._registry),
                    locked_directory.path,
                    self._options.note,
                ),
                chdir(working_directory),
            ):
                worker_result = _supervise_rerun(
                    context.launcher, order, device_slot, attempt_directory, original.seconds, shows_output
                )
                trace = tracing.collect_trace(attempt_directory.path, quiet=True)
            is_held_out, failure = sealed or is_exposed(attempt_directory.path), None
            if worker_result.failure:
                state = worker_result.failure.redacted if is_held_out else worker_result.failure.full
                failure = attempt_directory.load_secrets().get_scanner().redact(state.reason or "")
            elif trace is None:
                raise SealbookError("the record of the files that the job read is gone.")
            unexpected_reads = original.reads.find_unexpected_reads(trace) if trace else {}
            yield RerunResult(
                worker_result, failure, device_slot, store, attempt_directory, unexpected_reads, is_held_out
            )

    def close(self) -> None:
        """Stop the process from which jobs are forked, and remove the temporary file store."""
        self._stack.close()
        self._context = None

    def _get_version_context(self, version_id: int) -> _VersionContext:
        if self._context is None or self._context.version_id != version_id:
            self.close()
            for abandoned in LockedDirectory.lock_abandoned_directories(self._directory_id):
                abandoned.remove()
            self._stack.callback(
                (locked_directory := LockedDirectory.create(self._directory_id, "store")).remove
            )
            store = locked_directory.path / "store"
            host_context = self._stack.enter_context(
                closing(HostContext(Registry(self._registry.db, str(store))))
            )
            self._context = _VersionContext(
                version_id, store, host_context, self._stack.enter_context(closing(Launcher(host_context)))
            )
        return self._context

    def _choose_device_slot(self, original: OriginalRun, order: WorkOrder, source: Source) -> DeviceSlot:
        """Return the device and thread count with which to rerun the job `original`.

        Unless the user chose a device, a job that ran on the CPU gets the CPU. Any other job gets a GPU if
        one is usable, preferably of the model on which it first ran.

        Args:
            source: The stage's source code, whose imports show whether the GPU must work with PyTorch.
        """
        requested = self._options.device or ("cpu" if original.first_job.device == "cpu" else None)
        imported = {
            module
            for path, content in source.files.items()
            for module in list_imported_modules(path, content)
        }
        names = self._select_devices(requested, uses_torch=selection.needs_torch(imported))
        slots = [discovery.build_device_slot(name, order.threads, timed=order.timed) for name in names]
        return min(slots, key=lambda slot: slot.hardware != original.first_job.hardware)


@contextmanager
def _translate_directory_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SealbookError(
            f"cannot make a job's directory: {error}.\nPoint SEALBOOK_CACHE at a disk with room."
        ) from None


def _wait_for_benchmark_jobs(registry: Registry, device_slot: DeviceSlot, options: RerunOptions) -> None:
    """Block while a job that measures running time is using the device of `device_slot`.

    Such a job needs the device to itself. Leases normally ensure that, but a rerun takes no lease.
    """

    def is_device_busy() -> bool:
        return any(
            lease.timed and (lease.machine, lease.device) == (get_machine_id(), device_slot.device_id)
            for lease in registry.db.read_with_retry(list_leases)
            if not lifecycle.get_loss_reason(lease)
        )

    if is_device_busy():
        options.note(f"Waiting for a timed job, which has {device_slot.device} to itself.")
        while is_device_busy():
            time.sleep(_DEVICE_POLL_SECONDS)


def _supervise_rerun(
    launcher: Launcher,
    order: WorkOrder,
    device_slot: DeviceSlot,
    attempt_directory: AttemptDirectory,
    expected_seconds: float,
    shows_output: bool,
) -> WorkerResult:
    """Run the jobs in `order` in a new process until it exits or times out, and return its result.

    Args:
        launcher: The object that starts the process.
        device_slot: The device and thread count to use.
        attempt_directory: The temporary directory for the process's output and other files.
        expected_seconds: The duration that the progress bar assumes if the jobs report no progress.
        shows_output: Whether to copy the process's printed output to this process's stderr.
    """
    started_at, reported_progress = time.monotonic(), 0.0
    forwarder, deadline, result = StderrForwarder(attempt_directory), math.inf, None
    process = launcher.launch_process(order, device_slot, attempt_directory)
    try:
        with progress.track_task(f"Running {order.labels[0]} again", 100, "%") as task:
            while time.monotonic() < deadline:
                message_type, content = process.receive_message(POLL_SECONDS)
                if message_type == "exited":
                    return result or WorkerResult(failure=process.describe_exit())
                if message_type == "fork_unsafe":
                    process.terminate()
                    launcher.discard_unsafe_server()
                    process = launcher.launch_process(order, device_slot, attempt_directory)
                elif message_type == "imported":
                    deadline = time.monotonic() + (order.timeout or math.inf)
                elif message_type == "returned":
                    deadline = math.inf
                elif message_type == "result":
                    result, deadline = pickle.loads(content), time.monotonic() + EXIT_SECONDS
                elif message_type == "updates" and not is_exposed(attempt_directory.path):
                    reported_progress = max(update.progress or 0 for update in content)
                fraction = reported_progress or min(
                    0.99, (time.monotonic() - started_at) / max(expected_seconds, 1)
                )
                task.advance(max(0, int(100 * fraction) - task.completed))
                if shows_output:
                    forwarder.poll_output()
    finally:
        process.terminate()
        if shows_output:
            forwarder.finish_forwarding(committed=False)
    reason = f"it ran past its timeout of {order.timeout or 0:g} s, and was ended."
    return result or WorkerResult(failure=Failure.from_state(JobState(Status.FAILED, reason, 1)))
