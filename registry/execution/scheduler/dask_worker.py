"""The code that runs in a Dask worker: the task function, and the state shared by one run's tasks."""

import asyncio
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from registry.db.engine.location import DatabaseLocation, resolve_database_location
from registry.db.engine.retry import RECONNECT_SECONDS
from registry.errors import InputError, RefusedError, SealbookError
from registry.execution.devices import discovery, selection
from registry.execution.worker import finalize
from registry.execution.worker.launcher import HostContext
from registry.execution.worker.supervisor import Supervisor
from registry.handle import Registry, get_store_url_from_environment
from registry.model.order import WorkOrder, WorkOrderResult
from registry.model.states import JobState, Status
from registry.release import RELEASE

# A killed run never calls `end_run`, so its fork servers are closed after this long without a task.
IDLE_SECONDS = 60


@dataclass(frozen=True, repr=False)
class DaskRun:
    """The ID of a run and the locations of its database and file store, sent with each Dask task.

    The generated `__repr__` is disabled, because Dask logs task arguments and `location` can contain a
    password.
    """

    run_id: str
    release: str
    registry_id: str
    location: DatabaseLocation
    store_url: str
    uses_torch: bool  # whether the GPUs must work with PyTorch


@dataclass(frozen=True, repr=False)
class DaskTask:
    """The argument of one Dask task: the jobs to execute (`order`), their run, and the device type."""

    run: DaskRun
    order: WorkOrder
    on_gpu: bool


class _StopEvent(threading.Event):
    """An event that also counts as set while the Dask `worker` shuts down, as at a Slurm job's time limit.

    Running jobs poll this event, so a shutdown records them as interrupted without waiting for their leases
    to expire.
    """

    def __init__(self, worker: Any) -> None:
        super().__init__()
        self._worker = worker

    def is_set(self) -> bool:
        return super().is_set() or self._worker.status.name in ("closing", "closed")


@dataclass
class _RunResources:
    """The state that this Dask worker shares between the tasks of one run."""

    run: DaskRun
    stop: _StopEvent
    # Supervisors keep their fork servers, so that the next task need not import torch again.
    idle_supervisors: list[Supervisor] = field(default_factory=list)
    active_task_count: int = 0
    timer: threading.Timer | None = None
    _setup_lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def registry(self) -> Registry:
        """The run's registry, opened on this Dask worker.

        If the environment variable SEALBOOK_DB or SEALBOOK_STORE is set on this host, it replaces the
        location of the database or file store that was sent with the task.
        """
        run = self.run
        if run.release != RELEASE:
            raise RefusedError(f"it has Sealbook {RELEASE}, not {run.release}.\nInstall the same release.")
        location = resolve_database_location() if os.environ.get("SEALBOOK_DB") else run.location
        location.require_local_disk()
        registry = Registry.find(
            location, get_store_url_from_environment() or run.store_url, connect_timeout=RECONNECT_SECONDS
        )
        if registry is None or registry.id != run.registry_id:
            raise RefusedError(
                f"{location} does not hold the registry of this run (ID {run.registry_id}).\n"
                "Hosts share a registry through Postgres; a worker's own SEALBOOK_DB must name the same one."
            )
        return registry

    @cached_property
    def host_context(self) -> HostContext:
        finalize.recover_orphaned_attempts(self.registry)
        return HostContext(self.registry)

    @cached_property
    def gpu_devices(self) -> list[str]:
        if not discovery.list_gpus():
            raise RefusedError(f"it offers the resource GPU, but {discovery.explain_missing_gpus()}.")
        try:
            return selection.select_usable_devices("cuda", uses_torch=self.run.uses_torch, note=print)
        except InputError as error:
            raise RefusedError(str(error)) from None

    def execute(self, task: DaskTask) -> WorkOrderResult:
        order = task.order
        _ = self.registry  # connect before taking the lock, since this can wait for a restarting server
        if self.stop.is_set():
            return WorkOrderResult(dict.fromkeys(order.job_ids, JobState(Status.PENDING)))
        with self._setup_lock:
            host_context = self.host_context
            device_names = list(self.gpu_devices) if task.on_gpu else ["cpu"]
        # Dask's nanny sets OMP_NUM_THREADS to 1, which says nothing about this host.
        threads = min(order.threads, discovery.count_available_cores())
        with _resources_changed:
            supervisor = (
                self.idle_supervisors.pop() if self.idle_supervisors else Supervisor(host_context, self.stop)
            )
        try:
            return supervisor.execute_order(
                order,
                *(discovery.build_device_slot(name, threads, timed=order.timed) for name in device_names),
            )
        finally:
            with _resources_changed:
                self.idle_supervisors.append(supervisor)

    def close(self) -> None:
        while self.idle_supervisors:
            self.idle_supervisors.pop().close()
        if "host_context" in vars(self):
            self.host_context.close()
        if "registry" in vars(self):
            self.registry.db.close()


_resources_by_run: dict[str, _RunResources] = {}
_ended_runs: set[str] = set()
_resources_changed = threading.Condition()


def execute_task(task: DaskTask) -> WorkOrderResult | SealbookError:
    """Run `task` on this Dask worker and return its result.

    A `SealbookError` is returned instead of raised, so that the worker's log shows no traceback.
    """
    from distributed import get_worker

    worker = get_worker()
    try:
        with _acquire_run_resources(task.run, worker) as resources:
            return resources.execute(task)
    except SealbookError as error:
        return type(error)(f"the worker {worker.name} on {socket.gethostname()}: {error}")


async def end_run(run_id: str) -> None:
    """Interrupt the tasks of the run `run_id` on this Dask worker, and wait until they have ended.

    The processes that this worker started for the run are then stopped.
    """

    def stop_tasks() -> None:
        with _resources_changed:
            _ended_runs.add(run_id)
            if resources := _resources_by_run.get(run_id):
                resources.stop.set()
                _resources_changed.wait_for(lambda: not resources.active_task_count)
        _close_resources_if_idle(run_id)

    await asyncio.to_thread(stop_tasks)


@contextmanager
def _acquire_run_resources(run: DaskRun, worker: Any) -> Iterator[_RunResources]:
    with _resources_changed:
        resources = _resources_by_run.setdefault(run.run_id, _RunResources(run, _StopEvent(worker)))
        if run.run_id in _ended_runs:
            resources.stop.set()
        resources.active_task_count += 1
    try:
        yield resources
    finally:
        with _resources_changed:
            resources.active_task_count -= 1
            if resources.timer:
                resources.timer.cancel()
            resources.timer = threading.Timer(IDLE_SECONDS, _close_resources_if_idle, [run.run_id])
            resources.timer.daemon = True
            resources.timer.start()
            _resources_changed.notify_all()


def _close_resources_if_idle(run_id: str) -> None:
    with _resources_changed:
        if (resources := _resources_by_run.get(run_id)) is None or resources.active_task_count:
            return
        del _resources_by_run[run_id]
    resources.close()
