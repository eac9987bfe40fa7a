"""Local copies of a remote store's files, shared by the processes of one host."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from registry.errors import InputError
from registry.formats.hashing import hash_bytes
from registry.permissions import create_directory, create_file, create_file_if_missing
from registry.store.user_directories import get_cache_directory
from registry.store.verified_files import VerifiedFiles

DEFAULT_CACHE_GB = 10


class DownloadCache:
    """A size-limited LRU cache of a remote store's files on the local disk.

    Each copy is verified before it is read. If the cache directory is unusable, files are fetched every time.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._bytes_since_eviction = max_bytes  # so the first copy triggers an eviction
        self._verified_files = VerifiedFiles()

    @classmethod
    def from_environment(cls) -> "DownloadCache":
        """Create the cache that SEALBOOK_CACHE and SEALBOOK_CACHE_GB configure.

        Raises:
            InputError: SEALBOOK_CACHE_GB is not a non-negative number.
        """
        size_gb = os.environ.get("SEALBOOK_CACHE_GB") or str(DEFAULT_CACHE_GB)
        if not size_gb.replace(".", "", 1).isdecimal():
            raise InputError(f'SEALBOOK_CACHE_GB must be 0 or more gigabytes, not "{size_gb}".')
        return cls(get_cache_directory() / "store", int(float(size_gb) * 1e9))

    def get(self, digest: str, fetch: Callable[[str], bytes]) -> bytes:
        """Return the content of the file whose SHA-256 is `digest`.

        If the cache has no valid copy, the content is downloaded with `fetch(digest)`, and cached if it fits.
        """
        path = self._directory / digest
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._create_lock(digest))
                if hash_bytes(content := path.read_bytes()) == digest:
                    path.touch()
                    return content
            content = fetch(digest)
            if len(content) <= self._max_bytes:
                with suppress(OSError):
                    self._evict_cached_files(len(content))
                    _write_chunks_to_new_file(path, [content])
            return content

    def open(
        self, digest: str, get_size: Callable[[str], int], fetch: Callable[[str], Iterable[bytes]]
    ) -> BinaryIO | None:
        """Open the cached copy of the file whose SHA-256 is `digest`, downloading it first if necessary.

        Args:
            get_size: Takes `digest` and returns the file's size in bytes.
            fetch: Takes `digest` and yields the file's content from the remote store.

        Returns:
            The open file, or None if the file exceeds the cache's size limit or the cache directory is
            unusable.
        """
        if not self._max_bytes:
            return None
        path = self._directory / digest
        with suppress(OSError), self._create_lock(digest):
            with suppress(FileNotFoundError), path.open("rb") as cached_file:
                if not self._verified_files.is_verified(cached_file, digest):
                    path.touch()
                if self._verified_files.is_verified(cached_file, digest) or self._verified_files.verify_file(
                    cached_file, digest
                ):
                    return path.open("rb")
            if (size := get_size(digest)) <= self._max_bytes:
                self._evict_cached_files(size)
                _write_chunks_to_new_file(path, fetch(digest))
                return path.open("rb")
        return None

    def _create_lock(self, digest: str) -> FileLock:
        """Return the file lock for `digest`, so that one job downloads the file while the others wait."""
        create_directory(self._directory)
        lock_path = self._directory / f".lock-{digest[:2]}"
        create_file_if_missing(lock_path)
        return FileLock(lock_path)

    def _evict_cached_files(self, size: int) -> None:
        """Delete the least recently used files until `size` more bytes fit in the cache.

        To limit directory scans, this does nothing until a tenth of the cache's capacity has been added since
        the last scan.
        """
        self._bytes_since_eviction += size
        if self._bytes_since_eviction < self._max_bytes / 10:
            return
        self._bytes_since_eviction = 0
        copies = [(path.stat(), path) for path in self._directory.glob("[0-9a-f]" * 64)]
        for stat, path in sorted(copies, key=lambda entry: -entry[0].st_mtime_ns):
            size += stat.st_size
            if size > self._max_bytes:
                path.unlink(missing_ok=True)


def _write_chunks_to_new_file(path: Path, chunks: Iterable[bytes]) -> None:
    path.unlink(missing_ok=True)  # truncating a memory-mapped copy would kill its reader with SIGBUS
    try:
        with create_file(path) as file:
            file.writelines(chunks)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
