"""Temporary files and directories that are cleaned up even if their process is killed.

Each temporary path has a lock file beside it, which its process keeps locked. Creating a new temporary path
removes those in the same directory that are no longer locked. The kernel releases a lock when its process
ends for any reason, and network file systems share locks between hosts, so a path that is still in use is
never removed.
"""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_GLOB = f".partial-{'[0-9a-f]' * 32}.lock"


@contextmanager
def reserve_staging_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`. A file or directory at that path is removed on exit."""
    _remove_abandoned_staging_paths(directory)
    lock_path, descriptor = _create_lock(directory)
    try:
        yield _get_data_path(lock_path)
    finally:
        os.close(descriptor)  # on NFS, an open file cannot be removed
        _remove_staging_path(lock_path)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory under TMPDIR."""
    with reserve_staging_path(Path(tempfile.gettempdir())) as path:
        path.mkdir(0o700)
        yield path


def _create_lock(directory: Path) -> tuple[Path, int]:
    while True:
        lock_path = directory / f".partial-{uuid.uuid4().hex}.lock"
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with suppress(OSError):  # a file system without locks, on which nothing counts as abandoned
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if lock_path.exists():  # another process may have removed it before it was locked
            return lock_path, descriptor
        os.close(descriptor)


def _remove_abandoned_staging_paths(directory: Path) -> None:
    for lock_path in directory.glob(_LOCK_GLOB):
        with suppress(OSError):
            if lock_path.lstat().st_uid == os.geteuid():
                with lock_path.open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_staging_path(lock_path)


def _remove_staging_path(lock_path: Path) -> None:
    """Remove the temporary file or directory that the lock file `lock_path` guards, and then the lock file.

    If the removal is interrupted, the lock file remains, so a later cleanup finds the path and tries again.
    """
    data_path = _get_data_path(lock_path)
    with suppress(OSError):
        if data_path.is_dir():
            shutil.rmtree(data_path)
        else:
            data_path.unlink(missing_ok=True)
        lock_path.unlink()


def _get_data_path(lock_path: Path) -> Path:
    return lock_path.with_suffix(".data")
