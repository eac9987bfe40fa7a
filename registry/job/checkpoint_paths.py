"""Keeps the checkpoint paths of training libraries, such as Lightning, valid when a job resumes."""

import itertools
from contextlib import suppress
from typing import Any

from registry.formats.hashing import hash_bytes
from registry.job import sharing, workdirs
from registry.job.job import Job


def allocate_version_name(job: Job, root: str) -> str | None:
    """Reserve and return the next subdirectory name `version_N` for the directory `root`.

    N counts from 0 in each attempt, and all processes of an attempt share the counter. A resumed attempt
    therefore gets the same names again, and finds its earlier checkpoints.

    Returns:
        The name, or None if `root` is outside the job's private directory `job.workdir`. Other jobs may share
        such a `root`, and would be given the same names.
    """
    job_state = job._running
    if workdirs.parse_workdir_path(root, job_state.job_id) is None:
        return None
    state_directory = workdirs.get_state_directory(job_state.attempt_path, job_state.job_id)
    marker_directory = state_directory / hash_bytes(root.encode())
    marker_directory.mkdir(parents=True, exist_ok=True)
    indexes = itertools.count()
    while True:
        with suppress(FileExistsError):
            (marker_directory / (name := f"version_{next(indexes)}")).touch(exist_ok=False)
            return name


def relocate_paths(value: Any) -> Any:
    """Rewrite paths into an earlier attempt's working directory so that they point into the current one.

    Args:
        value: A string, or a nested dict whose keys and values are rewritten. Any other value is returned as
            is.
    """
    if isinstance(value, dict):
        return {relocate_paths(key): relocate_paths(item) for key, item in value.items()}
    for job in sharing.list_current_jobs() if isinstance(value, str) else ():
        if (relative_path := workdirs.parse_workdir_path(value, job._running.job_id)) and job.resumed:
            return str(job.workdir / relative_path)
    return value
