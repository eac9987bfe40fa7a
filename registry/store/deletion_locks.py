"""Deletion locks, which the garbage collector (`gc`) takes on stored files before it deletes them.

A writer that is about to store or reuse a file cancels any lock on it. The module `pins` describes the whole
procedure.

In a local store, a lock is an empty directory under `tags/`, and `gc` deletes a file by first moving it into
that directory. A writer cancels the lock by removing the directory. Either the move or the removal fails,
however long either process is paused.

A remote store has no such atomic operation, so there a lock is a file that lists the hashes of the locked
files. `gc` deletes files only within `LOCK_VALID_SECONDS` of taking the lock. A writer waits until the lock
is removed, for at most the far longer `WRITER_TIMEOUT_SECONDS`. Each process measures time on its own clock.
"""

import errno
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from registry.permissions import create_directory
from registry.store import holders
from registry.store.volume import Volume

LOCK_VALID_SECONDS = 30.0
WRITER_TIMEOUT_SECONDS = 120.0
_POLL_SECONDS = 0.2
_LOCK_NAME_PATTERN = re.compile(rf"tags/[0-9a-f]{{32}}-(?P<holder>{holders.HOLDER_PATTERN.pattern})")


@dataclass(frozen=True)
class DeletionLock:
    """A lock that permits the garbage collector to delete the stored files whose hashes are `digests`.

    Attributes:
        name: The path of the lock in `volume`.
    """

    volume: Volume
    name: str
    digests: Sequence[str]
    # Monotonic and wall-clock time: the first stops during system suspend, and the second can be set back.
    start_times: tuple[float, float]

    @property
    def is_expired(self) -> bool:
        """Whether the lock is too old to permit a deletion. A lock in a local store never expires."""
        elapsed_seconds = max(time.monotonic() - self.start_times[0], time.time() - self.start_times[1])
        return self.volume.directory is None and elapsed_seconds > LOCK_VALID_SECONDS

    def delete_file(self, digest: str, name: str) -> bool:
        """Delete one of the stored files that this lock covers.

        Args:
            digest: The file's SHA-256.
            name: The file's path, relative to the root of the store.

        Returns:
            True on success. False if the lock has expired, if a process that needs the file has cancelled the
            lock, or if the file was already missing from a local store.
        """
        if self.is_expired:
            return False
        if (root := self.volume.directory) is None:
            self.volume.remove(name)
            return True
        with self.volume.translate_errors("write to"):
            try:
                moved_path = (root / name).rename(root / self.name / digest / "file")
            except FileNotFoundError:
                return False
            moved_path.unlink(missing_ok=True)
        return True


@contextmanager
def acquire_deletion_lock(volume: Volume, digests: Sequence[str]) -> Iterator[DeletionLock]:
    """Yield a lock that permits the garbage collector to delete some of the stored files in `volume`.

    Args:
        digests: The hashes of the files to lock. If the local disk fills up while the lock is being created,
            only the leading hashes are locked. The lock's `digests` attribute lists the hashes that were
            locked.
    """
    name = f"tags/{uuid.uuid4().hex}-{holders.get_process_holder()}"
    start_times = time.monotonic(), time.time()
    if volume.directory is None:
        volume.write(name, [" ".join(digests).encode()])
        yield DeletionLock(volume, name, digests, start_times)
        # This is skipped after an error, when a delete request may still be in flight.
        remove_deletion_lock(volume, name)
        return
    try:
        with volume.translate_errors("write to"):
            locked_digests = _create_lock_directories(volume.directory / name, digests, volume.directory_mode)
        yield DeletionLock(volume, name, locked_digests, start_times)
    finally:
        remove_deletion_lock(volume, name)


def cancel_deletion(volume: Volume, digest: str | None) -> None:
    """Stop any garbage collection in progress from deleting the stored file whose hash is `digest`.

    On a local store, this cancels the collector's lock on the file. On a remote store, it waits until the
    lock is released or times out, and a `digest` of None means every file.
    """
    for name in list_deletion_locks(volume):
        if volume.directory:
            _remove_empty_directory(volume, volume.directory / name / str(digest))
        elif (locked_digests := volume.read(name)) and (digest is None or digest.encode() in locked_digests):
            deadline = time.monotonic() + WRITER_TIMEOUT_SECONDS
            while volume.get_size(name) is not None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            remove_deletion_lock(volume, name)


def list_deletion_locks(volume: Volume) -> dict[str, str]:
    """Return the locks that garbage collectors have taken in `volume` in order to delete files.

    The result maps each lock's path to the ID of the process that owns it.
    """
    matches = (_LOCK_NAME_PATTERN.fullmatch(f"tags/{name}") for name in volume.list_names("tags"))
    return {match[0]: match["holder"] for match in matches if match}


def remove_deletion_lock(volume: Volume, name: str) -> None:
    """Remove the deletion lock whose path in `volume` is `name`."""
    if volume.directory:
        shutil.rmtree(volume.directory / name, ignore_errors=True)
    else:
        volume.remove(name)


def _create_lock_directories(parent: Path, digests: Sequence[str], mode: int) -> Sequence[str]:
    """Create a subdirectory of `parent`, with permissions `mode`, for each of the file hashes `digests`.

    Returns:
        The hashes whose subdirectories were created. If the disk fills up partway, this is a prefix of
        `digests`.
    """
    for created_count, digest in enumerate(digests):
        try:
            create_directory(parent / digest, mode)
        except OSError as error:
            if not (created_count and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise
            return digests[:created_count]
    return digests


def _remove_empty_directory(volume: Volume, directory: Path) -> None:
    with volume.translate_errors("write to"), suppress(FileNotFoundError):
        try:
            directory.rmdir()
        except OSError as error:
            # `gc` has already moved the file there
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
