"""Running jobs on a Dask cluster. Dask only schedules them; the database records their results."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from registry.display import format_count
from registry.errors import InputError, SealbookError
from registry.execution.scheduler import dask_worker
from registry.handle import Registry
from registry.log import get_logger
from registry.model.order import WorkOrder, WorkOrderResult
from registry.model.states import JobState, Status
from registry.release import RELEASE

GPU = "GPU"  # the Dask worker resource, as in `dask worker --resources GPU=1`
DEFAULT_MAX_TASKS = 1024
MAX_ATTEMPTS = 3
CONNECT_SECONDS = 10
END_RUN_SECONDS = 30

logger = get_logger(__name__)


def parse_cluster_device(device: str | None) -> bool | None:
    """Return whether the `--device` value `device` requests GPUs.

    Return None for "auto", which lets the workers' resources decide.

    Raises:
        InputError: `device` is not auto, cpu, cuda or gpu.
    """
    choices = {"auto": None, "cpu": False, "cuda": True, "gpu": True}
    if (text := (device or "auto").strip().lower()) not in choices:
        raise InputError(
            f"With --scheduler the workers pick their cards: --device is cpu or cuda, not {device}."
        )
    return choices[text]


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Any]:
    """Yield a Dask client for the scheduler at `address`, and close it afterwards.

    Raises:
        InputError: Dask is not installed, or `address` is empty or unreachable.
    """
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--scheduler needs Dask. Install Sealbook with its "cluster" extra.') from None
    # Dask would log a traceback when it loses the scheduler. The pool reports that as a message.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    if not address.strip():
        raise InputError("--scheduler is empty. Give the address that `dask scheduler` prints.")
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {str(error).rstrip('.')}.\n"
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from None
    with closing(client):
        yield client


class ClusterPool:
    """A worker pool that runs each work order (a job or group of jobs) as one Dask task.

    Dask may safely repeat a task, because the task itself checks and starts its jobs' attempts in the
    database.

    Args:
        client: The Dask client.
        use_gpus: Whether jobs need a GPU, or None to use GPUs if any connected worker offers one.
        max_jobs: The most tasks submitted at a time, or None for `DEFAULT_MAX_TASKS`.
        note: A function that shows a message to the user.
        uses_torch: Whether workers must check that PyTorch can use their GPUs.
    """

    def __init__(
        self,
        registry: Registry,
        client: Any,
        use_gpus: bool | None,
        max_jobs: int | None,
        note: Callable[[str], None],
        uses_torch: bool,
    ) -> None:
        self._client, self._use_gpus, self._note = client, use_gpus, note
        self._max_tasks = max_jobs or DEFAULT_MAX_TASKS
        self._executor = client.get_executor(pure=False)
        self._run = dask_worker.DaskRun(
            uuid.uuid4().hex, RELEASE, registry.id, registry.db.location, registry.store_url, uses_torch
        )
        self._in_flight: set[Future[Any]] = set()
        self._attempt_counts: Counter[int] = Counter()
        self._device_chosen = self._has_reported_waiting = False

    def submit(self, order: WorkOrder) -> "Future[WorkOrderResult] | None":
        """Submit `order` as a Dask task, and return the future of its result.

        Return None if the maximum number of tasks is outstanding, or if the choice between GPUs and CPUs is
        still waiting for the first worker to connect.

        Raises:
            SealbookError: The connection to the scheduler is lost.
        """
        if len(self._in_flight) >= self._max_tasks or not self._choose_device_type():
            return None
        try:
            task = self._executor.submit(
                dask_worker.execute_task,
                dask_worker.DaskTask(self._run, order, bool(self._use_gpus)),
                key=f"{order.study}.{order.stage}-{uuid.uuid4().hex}",
                resources={GPU: 1} if self._use_gpus else None,
            )
        except Exception as error:  # a client that has lost its scheduler raises a bare Exception
            raise _make_scheduler_disconnect_error(error) from None
        result: Future[WorkOrderResult] = Future()
        self._in_flight.add(task)
        task.add_done_callback(partial(self._on_task_done, order, result))
        return result

    def close(self) -> None:
        """Cancel the queued tasks, and ask every worker to interrupt this run's jobs."""
        try:
            if self._device_chosen and self._client.status == "running":
                self._executor.shutdown(wait=False)
                self._client.run(
                    dask_worker.end_run, self._run.run_id, on_error="ignore", callback_timeout=END_RUN_SECONDS
                )
        except Exception as error:  # the scheduler is gone, so the workers' leases will expire instead
            logger.debug("Cannot tell the Dask workers to stop: %s", type(error).__name__)

    def _choose_device_type(self) -> bool:
        """Try to decide whether tasks run on GPUs or on CPUs, and return whether that is now decided.

        Unless the user chose, this depends on the workers' resources, so it returns False until a worker
        connects.
        """
        if self._device_chosen:
            return True
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        except Exception as error:
            raise _make_scheduler_disconnect_error(error) from None
        if self._client.status != "running":
            raise _make_scheduler_disconnect_error("it closed the connection")
        with_gpus = [worker for worker in workers if worker["resources"].get(GPU, 0) >= 1]
        if self._use_gpus is None and workers:
            self._use_gpus = bool(with_gpus)
        if worker_count := len(with_gpus if self._use_gpus else workers):
            self._note(
                f"Dask: {format_count(worker_count, 'worker')}, on {'GPUs' if self._use_gpus else 'the CPU'}."
            )
        elif not self._has_reported_waiting:
            self._has_reported_waiting = True
            self._note(f"Dask: waiting for a worker{f' with --resources {GPU}=N' if self._use_gpus else ''}.")
        self._device_chosen = self._use_gpus is not None
        return self._device_chosen

    def _on_task_done(self, order: WorkOrder, result: "Future[WorkOrderResult]", task: "Future[Any]") -> None:
        self._in_flight.discard(task)
        try:
            result.set_result(self._get_task_result(order, task))
        except Exception as error:
            result.set_exception(error)

    def _get_task_result(self, order: WorkOrder, task: "Future[Any]") -> WorkOrderResult:
        from distributed import KilledWorker

        try:
            result: WorkOrderResult | SealbookError = task.result()
        except KilledWorker:  # Dask blames every task that a worker held, even one that only waited there
            state = JobState(
                Status.INTERRUPTED, "the Dask workers that took it kept dying (out of memory?)", 1
            )
            result = WorkOrderResult(dict.fromkeys(order.job_ids, state))
        except CancelledError:
            raise _make_scheduler_disconnect_error("its tasks were cancelled") from None
        except Exception as error:
            raise SealbookError(
                f"Dask could not run a task: {type(error).__name__}: {error}\n"
                "The scheduler and every worker need the same Sealbook release as this host."
            ) from None
        if isinstance(result, SealbookError):
            raise result
        # Losing a node is routine, so an interrupted job is submitted again, under a new reservation.
        interrupted_ids = [job_id for job_id, state in result.states.items() if state.is_resumable]
        self._attempt_counts.update(interrupted_ids)
        resubmitted = {
            job_id: JobState(Status.PENDING)
            for job_id in interrupted_ids
            if self._attempt_counts[job_id] < MAX_ATTEMPTS
        }
        return WorkOrderResult(result.states | resubmitted, result.attempted_job_ids)


def _make_scheduler_disconnect_error(cause: object) -> SealbookError:
    return SealbookError(
        f"lost the Dask scheduler: {cause}.\nNothing finished is lost. Repeat the command once it is back."
    )
