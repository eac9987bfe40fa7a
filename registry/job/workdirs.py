"""Chooses the path of `job.workdir`, a job's working directory, so that it stays the same across attempts.

Libraries write absolute paths into their checkpoints, and Lightning resolves symbolic links first, so the
directory's real path must not change. It is therefore a fixed path in the user's cache directory. An attempt
reserves that path by creating a link to its own attempt directory. If the path is already reserved, for
example by a stalled host or by a copy of the registry, the attempt uses a private directory instead.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from registry.model.project import Project
from registry.project.boundary import ProjectBoundary
from registry.store.user_directories import get_cache_directory

_STATE_PREFIX, _WORKDIR = "resume-", "workdir"


def get_state_directory(attempt_path: Path, job_id: int) -> Path:
    """Return the path of the directory that holds the files with which a job saves and resumes its state.

    The directory exists only if the job has used `Job.workdir`, `Job.resumed` or `Job.snapshot`.
    """
    return attempt_path / f"{_STATE_PREFIX}{job_id}"


def get_workdir(attempt_path: Path, job_id: int) -> Path:
    """Return the path of the working directory of the job `job_id`, with symbolic links resolved."""
    return (get_state_directory(attempt_path, job_id) / _WORKDIR).resolve()


def parse_workdir_path(path: str, job_id: int) -> Path | None:
    """Return `path` relative to the working directory of the job `job_id`, or None if it is not inside it.

    The directory is recognized by its name, so it may be that of any attempt of the job, on any host.
    """
    match = re.search(rf"[/-]{_STATE_PREFIX}{job_id}/{_WORKDIR}(?:/+|$)", path)
    return Path(path[match.end() :]) if match else None


def reserve_stable_workdir(attempt_path: Path, job_id: int, registry_id: str, project: Project) -> None:
    """Reserve a path for a job's working directory that stays the same across the job's attempts.

    The path is in the user's cache directory, and a symbolic link to it is created under the attempt's
    directory `attempt_path`. Nothing is reserved if another attempt holds the path, if another user owns its
    parent directory, or if the path is inside the source tree that `project` describes.
    """
    link = get_state_directory(attempt_path, job_id) / _WORKDIR
    with suppress(OSError):
        (root := get_cache_directory().resolve() / "workdirs").mkdir(mode=0o700, exist_ok=True)
        # This holds if, for example, the cache directory is the project's root.
        is_traced = ProjectBoundary(project).includes_directory(str(root))
        if root.stat().st_uid != os.getuid() or is_traced:
            return
        directory = root / f"{registry_id}-{link.parent.name}"
        with lock_directory(root):
            if (owner := directory.with_suffix(".owner")).exists():
                return
            owner.unlink(missing_ok=True)  # it dangles if the attempt directory was deleted
            owner.symlink_to(attempt_path)
        with suppress(FileNotFoundError):
            shutil.rmtree(directory)
        directory.mkdir(mode=0o700)
        link.symlink_to(directory / _WORKDIR)


def release_stable_workdirs(attempt_path: Path) -> None:
    """Delete the working directories that the attempt in `attempt_path` reserved in the user's cache.

    Call this only after all the processes of that attempt have ended.
    """
    for state_directory in attempt_path.glob(f"{_STATE_PREFIX}*"):
        with suppress(OSError):  # a private workdir is not a link
            directory = (state_directory / _WORKDIR).readlink().parent
            if (owner := directory.with_suffix(".owner")).samefile(attempt_path):
                shutil.rmtree(directory, ignore_errors=True)
                owner.unlink()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other processes and threads. The lock is not reentrant."""
    with (directory / "lock").open("w") as lock:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # closing is not enough, since a fork may have copied the descriptor
                fcntl.flock(lock, fcntl.LOCK_UN)
