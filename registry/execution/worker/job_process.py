"""The main function of the process that is forked to run one job, or one group of jobs."""

import gc
import importlib
import io
import os
import pickle
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import Connection as Pipe
from typing import Any, NoReturn

from threadpoolctl import ThreadpoolController

from registry.execution.devices.discovery import THREAD_VARIABLES
from registry.execution.worker import preload, shutdown
from registry.execution.worker.heartbeat_buffer import LiveUpdate
from registry.execution.worker.messages import MessageType
from registry.execution.worker.stage_runner import Assignment, run_work_order
from registry.handle import Registry
from registry.job import signals, spool
from registry.job.metric_reader import MetricTailer
from registry.job.running import RunningJob
from registry.model.script import is_script
from registry.source.importer import get_entry_module_name

UPDATE_INTERVAL_SECONDS = 0.2


def run_job_process(
    registry: Registry, assignment: Assignment, pipe: Pipe, thread_pools: ThreadpoolController
) -> NoReturn:
    """Run the jobs in `assignment` in this newly forked process, send the result through `pipe`, and exit.

    Args:
        thread_pools: The controller with which to set the thread count of native libraries, such as BLAS.
    """
    # In a new session, one signal to the process group kills the stage's children too.
    os.setsid()
    assignment = _restrict_visible_gpus(assignment)
    process = _ForkedHost(registry, assignment, pipe)
    signals.install_signal_recorder(assignment.attempt_path)
    process.send_message("started", os.getpid())
    threading.Thread(target=process.run_update_loop, daemon=True).start()
    _reseed_generators()
    _set_thread_count(assignment.device_slot.threads, thread_pools)
    if not is_script(assignment.source.function):
        # The forkserver of `multiprocessing` imports a script once for all its workers. Do the same for a
        # stage's module.
        forkserver.set_forkserver_preload([get_entry_module_name(assignment.source)])
    preloaded_count = len(sys.modules)
    result = run_work_order(registry, assignment, process)
    process.send_message("loaded", preload.filter_preloadable_modules(list(sys.modules)[preloaded_count:]))
    process.send_message("result", _pickle_with_builtin_types(result))
    shutdown.close_files(process.open_files)
    registry.db.close()
    # Python's own exit would unload every library, which can take longer than a job.
    os._exit(0)


def _restrict_visible_gpus(assignment: Assignment) -> Assignment:
    """If the stage is a standalone script, set CUDA_VISIBLE_DEVICES so that it sees only its assigned GPU.

    A script requests the device "cuda" without an index, and would otherwise get the first GPU.

    Returns:
        `assignment`, with its device renamed to "cuda:0" if the other GPUs were hidden.
    """
    if not (assignment.device_slot.gpu_uuid and is_script(assignment.source.function)):
        return assignment
    os.environ["CUDA_VISIBLE_DEVICES"] = assignment.device_slot.gpu_uuid
    return replace(assignment, device_slot=replace(assignment.device_slot, device="cuda:0"))


class _ForkedHost:
    """The lifecycle hooks (the `Host` protocol) of a forked job process.

    They report the stage's progress through `pipe` to the `Supervisor` that monitors this process.
    """

    def __init__(self, registry: Registry, assignment: Assignment, pipe: Pipe) -> None:
        self._registry = registry
        self._assignment, self._pipe, self._send_lock = assignment, pipe, threading.Lock()
        self._group: Sequence[RunningJob] = ()
        self._has_exited = self._has_sent_returned = False
        self.open_files: list[io.IOBase] = []
        self._parent_pid = os.getppid()
        self._spool_tailer = spool.SpoolTailer(assignment.attempt_path)
        self._tailers = {
            job_id: MetricTailer(assignment.attempt_path, job_id) for job_id in assignment.attempts
        }

    def on_stage_imported(self, group: Sequence[RunningJob]) -> None:
        """Set torch's thread count and current device, and tell the supervisor to start the job's timeout.

        Args:
            group: The jobs that this process is about to run.
        """
        device_slot = self._assignment.device_slot
        _set_torch_thread_count(device_slot.threads)
        # Triton's kernels and CUDA graphs run on the current device, whichever one holds their tensors.
        torch = sys.modules.get("torch")
        if device_slot.gpu_uuid and device_slot.device != "cuda:0" and torch and torch.cuda.is_available():
            torch.cuda.set_device(device_slot.device)
        self._group = group
        self.send_message("imported")

    def run_exit_handlers(self, *, has_raised: bool) -> None:
        """Wait for the stage's threads, call its `atexit` handlers and flush its open files.

        Args:
            has_raised: Whether the stage ended with an exception. If so, the job's timeout is stopped first,
                and each wait gets a time limit of its own.
        """
        self._has_exited = True
        if has_raised:  # the job's timeout must not replace the exception
            self._notify_stage_returned()
        shutdown.run_exit_handlers(has_timeout=has_raised)
        self.open_files = shutdown.flush_files()
        _reset_store_client(self._registry)

    def run_finalizers(self) -> None:
        """Collect garbage, so that the stage's objects are finalized while they can still log."""
        gc.collect()  # `open_files` keeps a file from being finalized before the buffer that wraps it

    def on_stage_returned(self) -> None:
        """Stop the jobs from recording more outputs, and report that the stage's code has ended.

        On that report, the supervising process stops enforcing the jobs' timeout.
        """
        if not self._has_exited:  # the stage could not be imported
            self.run_exit_handlers(has_raised=True)
        group, self._group = self._group, ()
        for job_state in group:
            job_state.close()
        self._notify_stage_returned()

    def _notify_stage_returned(self) -> None:
        if not self._has_sent_returned:
            self._has_sent_returned = True
            self.send_message("returned")

    def send_message(self, message_type: MessageType, content: object = None) -> None:
        """Send one message to the supervisor. Any thread may call this."""
        with self._send_lock:
            self._pipe.send_bytes(_pickle_with_builtin_types((message_type, content)))

    def run_update_loop(self) -> None:
        """Send the running jobs' progress and newest metrics to the supervising process periodically.

        If the pipe to the supervisor closes, kill this process and its children.
        """
        with suppress(OSError):
            # the supervisor never writes, so readable means closed
            while not self._pipe.poll(UPDATE_INTERVAL_SECONDS):
                if group := self._group:
                    self._send_updates(group)
        # The supervisor is gone, so nothing would enforce the timeout or renew the lease.
        if os.getppid() == self._parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)  # the fork server then kills the descendants
        os.killpg(0, signal.SIGKILL)

    def _send_updates(self, group: Sequence[RunningJob]) -> None:
        by_id, updates = {job_state.job_id: job_state for job_state in group}, []
        for entry in self._spool_tailer.read_new_entries():
            if entry.is_progress:
                by_id[entry.job_id].progress = entry.arguments[1]
        for job_state in group:
            tailer = self._tailers[job_state.job_id]
            is_reset = tailer.rewind_if_files_replaced()
            job_state.metric_writer.flush()
            new_points = tailer.read_new_points(job_state.metric_writer.get_segment())
            updates.append(LiveUpdate(job_state.attempt_id, job_state.progress, new_points, is_reset))
        self.send_message("updates", updates)


class _BuiltinTypePickler(pickle.Pickler):
    """A pickler that reduces users' subclasses of str, int and float, such as enums, to the built-in type.

    The receiving process can then unpickle a message without importing user code.
    """

    def reducer_override(self, value: Any) -> Any:
        """Reduce a subclass of str, int or float that is not Sealbook's to its built-in type."""
        if isinstance(value, str | int | float) and not type(value).__module__.startswith("registry."):
            if isinstance(value, str):
                return str, (str.__str__(value),)
            return (int, (int(value),)) if isinstance(value, int) else (float, (float(value),))
        return NotImplemented


def _pickle_with_builtin_types(value: object) -> bytes:
    buffer = io.BytesIO()
    _BuiltinTypePickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _reset_store_client(registry: Registry) -> None:
    """Discard the cached client of the registry's file store if it is remote, so that it is created again.

    Call this after the `atexit` handlers have run. They stop the fsspec event loop that the old client uses,
    and the job may still need to access the store.
    """
    if "://" in registry.store_url:
        importlib.import_module("fsspec.asyn").reset_lock()
        vars(registry).pop("store", None)


def _reseed_generators() -> None:
    """Reseed NumPy and torch, or each fork would draw the same numbers. Python reseeds `random` by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _set_thread_count(threads: int, thread_pools: ThreadpoolController) -> None:
    """Let native libraries, such as BLAS, OpenMP and torch, use `threads` threads in this forked process.

    The parent process limits them to one thread, because thread pools do not survive a fork.
    """
    if threads != 1:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))  # for libraries loaded later
        thread_pools.limit(limits=threads)
        _set_torch_thread_count(threads)


def _set_torch_thread_count(threads: int) -> None:
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "set_num_threads") and torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
