"""Verifies the hashes of local files, and caches the result for large ones."""

import os
from typing import IO

from registry import progress
from registry.store.chunks import hash_chunks, iter_file_chunks
from registry.store.memory_map import MIN_MAPPED_BYTES, get_file_size


class VerifiedFiles:
    """Remembers which files have matched their expected hashes, so that they need not be hashed again.

    An entry is valid while the file's inode, size and timestamps are unchanged. Small files are not
    remembered: they are quick to hash, and could be modified too quickly for their timestamps to change.
    """

    def __init__(self) -> None:
        self._signatures: dict[str, tuple[int, ...]] = {}

    def is_verified(self, file: IO[bytes], digest: str) -> bool:
        """Return whether `file` matched the SHA-256 `digest` earlier and appears unchanged since then.

        The file is not read. Only its inode, size and timestamps are compared.
        """
        return self._signatures.get(digest) == _get_stat_signature(file)

    def verify_file(self, file: IO[bytes], digest: str, task: progress.Task | None = None) -> bool:
        """Hash the open `file`, and return whether its SHA-256 equals `digest`.

        The file is always read, even if it was verified earlier, and is then rewound to its start. A
        successful result is cached if the file is large.

        Args:
            task: A progress counter to which the number of bytes read is added.
        """
        self._signatures.pop(digest, None)
        signature = _get_stat_signature(file)
        chunks = iter_file_chunks(file)
        is_valid = hash_chunks(task.track_chunks(chunks) if task else chunks) == digest
        if is_valid and get_file_size(file) >= MIN_MAPPED_BYTES:
            self._signatures[digest] = signature
        file.seek(0)
        return is_valid


def _get_stat_signature(file: IO[bytes]) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
