"""Makes a running job available to its child processes, and defines how its state is pickled."""

import copyreg
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from registry.db.engine.database import Database
from registry.db.engine.location import resolve_database_location
from registry.errors import InputError
from registry.handle import Registry
from registry.job.job import Job
from registry.job.running import EndedJob, RunningJob
from registry.model.order import DeviceSlot
from registry.project.startup.sealbook_journal import JOURNAL_VARIABLE
from registry.store import holders

_DESCRIPTION_FILE = "job.pickle"  # may hold the database's password; only its owner can enter the directory

_jobs: dict[Path, dict[int, Job]] = {}  # by attempt directory, then by job ID


@contextmanager
def share_jobs_with_child_processes(
    group: Sequence[RunningJob], device_slot: DeviceSlot
) -> Iterator[list[Job]]:
    """Create a `Job` for each state in `group`, and yield them as one list.

    Until the `with` block ends, child processes of the calling process can also use these jobs.

    Args:
        group: The states of the jobs that run in one call of a stage function.
        device_slot: The device on which those jobs compute.
    """
    registry, order, attempt_path = group[0].registry, group[0].order, group[0].attempt_path
    attempt_ids = {job_state.job_id: job_state.attempt_id for job_state in group}
    description = (
        registry.db.location.address,
        registry.store_url,
        registry.id,
        order,
        device_slot,
        attempt_ids,
    )
    (attempt_path / _DESCRIPTION_FILE).write_bytes(pickle.dumps(description))
    _jobs[attempt_path] = {job_state.job_id: Job(job_state, device_slot) for job_state in group}
    try:
        with holders.use_attempt_holder(min(attempt_ids.values())):
            yield list(_jobs[attempt_path].values())
    finally:
        del _jobs[attempt_path]


def find_single_job(attempt_path: Path) -> Job | None:
    """Return the running job whose attempt uses the directory `attempt_path`.

    Return None if that job has ended, or if the directory is used to load a study's data and not to run a
    job.

    Raises:
        InputError: The stage runs several jobs at once (`together`), so there is no single job to return.
    """
    jobs = list(_load_job_group(attempt_path).values())
    if jobs and jobs[0].together:
        raise InputError("A stage with `together` has several jobs at once. Use the list that it is given.")
    return jobs[0] if jobs else None


def list_current_jobs() -> list[Job]:
    """Return the running jobs that the calling process belongs to.

    The list is empty outside a job. It can have several entries if the stage runs several jobs in one call of
    its function.
    """
    attempt_path = os.environ.get(JOURNAL_VARIABLE)
    return list(_load_job_group(Path(attempt_path)).values()) if attempt_path else []


def unpickle_running_job(attempt_path: Path, job_id: int) -> RunningJob | EndedJob:
    """Return the calling process's state object for the job `job_id`, or a placeholder if the job has ended.

    Pickles in users' checkpoints refer to this function by module and name, so neither may change.

    Args:
        attempt_path: The directory of the attempt that was running when the job was pickled.
    """
    job = _load_job_group(attempt_path).get(job_id)
    return job._running if job else EndedJob()


def _reduce_job_for_pickle(job_state: RunningJob) -> tuple[Callable[..., Any], tuple[Path, int]]:
    """Return the function and arguments from which `pickle` restores `job_state`.

    Only the job's ID and its attempt's directory are pickled. `unpickle_running_job` looks the job up by
    them.
    """
    return unpickle_running_job, (job_state.attempt_path, job_state.job_id)


copyreg.pickle(RunningJob, _reduce_job_for_pickle)


def _load_job_group(attempt_path: Path) -> dict[int, Job]:
    if attempt_path not in _jobs and (file := attempt_path / _DESCRIPTION_FILE).is_file():
        address, store_url, registry_id, order, device_slot, attempt_ids = pickle.loads(file.read_bytes())
        registry = Registry(Database(resolve_database_location(address)), store_url)
        registry.id = registry_id
        holders.add_attempt_holder(min(attempt_ids.values()))
        _jobs[attempt_path] = {
            job_id: Job(
                RunningJob.from_order(
                    registry, order, job_id, attempt_ids[job_id], attempt_path, is_main_process=False
                ),
                device_slot,
            )
            for job_id in attempt_ids
        }
    return _jobs.get(attempt_path, {})
