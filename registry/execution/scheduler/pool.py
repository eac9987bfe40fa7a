"""Worker pools, which execute work orders (a job, or a group of jobs that share a process).

A pool only assigns work to devices. The results are recorded in the database.
"""

import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from registry.execution.devices import discovery
from registry.execution.worker.launcher import HostContext
from registry.execution.worker.supervisor import Supervisor
from registry.handle import Registry
from registry.model.order import DeviceSlot, WorkOrder, WorkOrderResult

DEFAULT_CPU_JOBS = 8


class Pool(Protocol):
    """An executor of work orders (jobs or groups of jobs), on this host or on a cluster."""

    def submit(self, order: WorkOrder) -> "Future[WorkOrderResult] | None":
        """Start `order` and return the future of its result, or return None if the pool is full."""

    def close(self) -> None:
        """Stop the work orders that are still running, and record how they ended."""


class LocalPool:
    """A worker pool that runs jobs on this host, at most `max_jobs` at a time.

    If `max_jobs` is None, it runs one job per GPU, or on the CPU one job per core up to `DEFAULT_CPU_JOBS`.
    """

    def __init__(self, registry: Registry, device_names: list[str], max_jobs: int | None) -> None:
        self._host_context = HostContext(registry)
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._on_cpu = device_names == ["cpu"]
        default = min(discovery.count_job_cores(), DEFAULT_CPU_JOBS) if self._on_cpu else len(device_names)
        self._max_jobs = max_jobs or default
        self._slots = Counter(device_names[i % len(device_names)] for i in range(self._max_jobs))
        self._free_slots = self._slots.copy()
        self._idle_supervisors: dict[str, list[Supervisor]] = {device: [] for device in self._slots}
        self._executor = ThreadPoolExecutor(self._max_jobs)

    def submit(self, order: WorkOrder) -> "Future[WorkOrderResult] | None":
        """Start the jobs in `order` on the device with the most free slots, and return their future.

        Each device has one slot for each job that it may run concurrently. An order normally takes one slot.
        A multithreaded CPU order takes the same fraction of the slots as it takes of the cores. An order that
        measures running time takes all the device's slots.

        If the device has too few free slots, nothing is started and None is returned.
        """
        with self._lock:
            ((device, free),) = self._free_slots.most_common(1)
            share = (
                order.threads * self._max_jobs // discovery.count_job_cores()
                if self._on_cpu and order.threads > 1
                else 1
            )
            slots = self._slots[device] if order.timed else max(1, min(share, self._max_jobs))
            if slots > free:
                return None
            self._free_slots[device] -= slots
            idle = self._idle_supervisors[device]
            supervisor = idle.pop() if idle else Supervisor(self._host_context, self._stop)
        device_slot = discovery.build_device_slot(device, order.threads, timed=order.timed)
        return self._executor.submit(self._execute_order, supervisor, order, device_slot, slots)

    def close(self) -> None:
        """Interrupt the running jobs, wait until their ends are recorded, and stop the pool's processes."""
        self._stop.set()
        self._executor.shutdown()
        for supervisors in self._idle_supervisors.values():
            while supervisors:
                supervisors.pop().close()
        self._host_context.close()

    def _execute_order(
        self, supervisor: Supervisor, order: WorkOrder, device_slot: DeviceSlot, slots: int
    ) -> WorkOrderResult:
        try:
            return supervisor.execute_order(order, device_slot)
        finally:
            with self._lock:
                self._free_slots[device_slot.device] += slots
                self._idle_supervisors[device_slot.device].append(supervisor)
