"""Private temporary directories on this host: one for each job process, and one for each whole run.

The process that creates a directory holds a file lock on it. The operating system releases the lock when that
process dies, so an unlocked directory is known to be abandoned.
"""

import fcntl
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from registry.job.exposure import OUTPUT
from registry.job.workdirs import release_stable_workdirs
from registry.model.order import WorkOrder
from registry.permissions import create_directory
from registry.redaction.job_secrets import JobSecrets, write_fingerprints
from registry.redaction.known_values import read_environment_secrets
from registry.store.user_directories import get_cache_directory

# A shell's `> /dev/stderr` truncates the output file, which invalidates all offsets in it. The file begins
# with these bytes so that this can be detected.
OUTPUT_HEADER = b"\0sealbook\n"
_METADATA_FILE = "ticket.json"


class LockedDirectory:
    """A private temporary directory on which this process holds an `flock`."""

    def __init__(self, path: Path, lock_descriptor: int) -> None:
        self.path, self._lock_descriptor = path, lock_descriptor

    @classmethod
    def create(cls, registry_id: str, name: str) -> "LockedDirectory":
        """Create and lock a directory in Sealbook's cache, or else in the system's temporary directory.

        The directory's name contains `registry_id`, the host name and `name`. It also has a random suffix,
        because a copy of a registry has the same ID and could use the same `name`.
        """
        try:
            path = tempfile.mkdtemp(
                prefix=f"{_get_temp_directory_prefix(registry_id)}{name}-",
                dir=_ensure_directory(_list_parent_directories()[0]),
            )
        except OSError:
            path = tempfile.mkdtemp(
                prefix=f"{_get_temp_directory_prefix(registry_id)}{name}-", dir=_list_parent_directories()[1]
            )
        # The lock file gets its name once it is held, so that a new directory never looks abandoned.
        lock = os.open(f"{path}/new-lock", os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(OSError):  # a file system without locks, on which nothing is recovered
            fcntl.flock(lock, fcntl.LOCK_EX)
        Path(path, "new-lock").rename(f"{path}/lock")
        return cls(Path(path).absolute(), lock)

    @classmethod
    def lock_abandoned_directories(cls, registry_id: str) -> Iterator["LockedDirectory"]:
        """Lock and yield this user's temporary directories for `registry_id` whose creators have died."""
        for path in sorted(
            path
            for parent_directory in _list_parent_directories()
            for path in parent_directory.glob(f"{_get_temp_directory_prefix(registry_id)}*")
        ):
            try:
                lock = os.open(path / "lock", os.O_RDWR)
            except OSError:
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_claimed = path.stat().st_uid == os.getuid()
            except OSError:
                is_claimed = False
            if is_claimed:
                yield cls(path, lock)
            else:
                os.close(lock)

    def get_last_modified_time(self) -> float:
        """Return the latest modification time among the directory's entries."""
        return max(path.stat().st_mtime for path in self.path.iterdir())

    def release_lock(self) -> None:
        """Release the lock but keep the directory, so that a later run recovers it as abandoned."""
        os.close(self._lock_descriptor)

    def remove(self) -> None:
        """Release the lock and delete this directory.

        This also deletes the working directories (`job.workdir`) that the jobs using this directory reserved
        in the user's cache.
        """
        release_stable_workdirs(self.path)
        self.release_lock()  # on NFS, an open file would prevent the directory's removal
        shutil.rmtree(self.path, ignore_errors=True)


@dataclass(frozen=True)
class AttemptMetadata:
    """The metadata of the attempts that one job process runs, saved as JSON with these field names as keys.

    It lets another process record how the attempts ended if the process that started them has died.
    """

    attempts: dict[int, int]  # each job's attempt ID, by job ID
    subjects: dict[int, str]  # each job's description in ledger events, by job ID
    env_folders: list[str]  # where the job may have found a .env file
    pid: int  # of the process that holds the leases
    sealed: bool  # whether the jobs use held-out data


@dataclass(frozen=True)
class AttemptDirectory:
    """The locked temporary directory of one job process, with the metadata of the attempts that it runs."""

    locked_directory: LockedDirectory
    metadata: AttemptMetadata

    @property
    def path(self) -> Path:
        """The directory's absolute path."""
        return self.locked_directory.path

    def load_secrets(self) -> JobSecrets:
        """Return the secrets, such as API keys, that must be redacted from the job's output."""
        return JobSecrets(self.path, self.metadata.env_folders)

    @classmethod
    def create(cls, registry_id: str, order: WorkOrder, attempts: dict[int, int]) -> "AttemptDirectory":
        """Create and return the temporary directory for the process that will run the jobs in `order`.

        The new directory contains a file for the process's stdout and stderr, a metadata file, and hashes of
        the secrets in the environment. The hashes are used to find and redact those secrets in the output.

        Args:
            attempts: The attempt ID of each job, by job ID.
        """
        subjects = {job_id: f"{order.study}: {order.get_job_label(job_id)}" for job_id in attempts}
        metadata = AttemptMetadata(
            attempts, subjects, [str(Path.cwd()), order.source_directory], os.getpid(), order.tracking.sealed
        )
        locked_directory = LockedDirectory.create(registry_id, str(min(attempts.values())))
        try:
            (locked_directory.path / OUTPUT).write_bytes(OUTPUT_HEADER)
            (locked_directory.path / _METADATA_FILE).write_text(json.dumps(vars(metadata)))
            write_fingerprints(locked_directory.path, read_environment_secrets())
        except OSError:
            locked_directory.remove()
            raise
        return cls(locked_directory, metadata)

    @classmethod
    def from_locked_directory(cls, locked_directory: LockedDirectory) -> "AttemptDirectory | None":
        """Load an `AttemptDirectory` from the metadata file in `locked_directory`.

        Return None if there is no readable metadata file. That is so for the directory that a whole run
        shares, and for one whose creation was interrupted.
        """
        try:
            fields = json.loads((locked_directory.path / _METADATA_FILE).read_text())
        except (OSError, ValueError):
            return None
        for name in ("attempts", "subjects"):
            fields[name] = {int(job_id): value for job_id, value in fields[name].items()}
        return cls(locked_directory, AttemptMetadata(**fields))


def _get_temp_directory_prefix(registry_id: str) -> str:
    """Return the name prefix of this host's temporary directories for `registry_id`.

    It includes the host name, since hosts may share a home directory.
    """
    return f"sealbook-{registry_id}-{socket.gethostname()}+"


def _list_parent_directories() -> tuple[Path, Path]:
    return get_cache_directory() / "orders", Path(tempfile.gettempdir())


def _ensure_directory(directory: Path) -> Path:
    create_directory(directory)
    return directory
