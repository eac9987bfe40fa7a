"""A persistent cache of file hashes, validated by each file's size and timestamps."""

import json
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import Any, Self

from registry.formats.hashing import hash_bytes
from registry.formats.project_files import hash_project_file
from registry.permissions import create_directory, create_file
from registry.store.user_directories import get_cache_directory

# Timestamps may be this coarse, so a younger file could change again undetected and is not cached.
_MIN_AGE_SECONDS = 2
# A directory's hashes are saved only if both the total cost of hashing and the directory's cost reach these
# minimums. The cost is the bytes read, plus a fixed amount for opening each file.
_MIN_TOTAL_COST_BYTES, _MIN_DIRECTORY_COST_BYTES, _FILE_OPEN_COST_BYTES = 1_000_000, 50_000, 10_000


class FileHashCache:
    """A persistent cache of file hashes. Use it as a context manager, which saves new entries on exit.

    A file is hashed again whenever its size or timestamps differ from those in its cache entry.
    """

    def __init__(self) -> None:
        self._entries: dict[str, dict[str, list[Any]]] = {}  # by directory, then by file name
        self._costs: Counter[str] = Counter()

    def get_hash(self, path: str, status: os.stat_result | None = None) -> str | None:
        """Return the SHA-256 of the file at the absolute `path`, from the cache if the file is unchanged.

        Return None if `path` is not a readable regular file.

        Args:
            status: The result of `os.stat(path)`, if the caller already has it.
        """
        directory, _, file_name = path.rpartition("/")
        try:
            status = status or os.stat(path)
            if not S_ISREG(status.st_mode):
                return None
            # Unlike mtime, ctime cannot be set back.
            signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            entries = self._load_entries(directory)
            if (entry := entries.get(file_name)) and entry[1:] == signature:
                return str(entry[0])
            digest = hash_project_file(path)
        except OSError:
            return None
        if time.time() - status.st_ctime > _MIN_AGE_SECONDS:
            entries[file_name] = [digest, *signature]
            self._costs[directory] += status.st_size + _FILE_OPEN_COST_BYTES
        return digest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        should_save = self._costs.total() >= _MIN_TOTAL_COST_BYTES
        for directory, cost in self._costs.items():
            if should_save and cost >= _MIN_DIRECTORY_COST_BYTES:
                with suppress(OSError):  # without a cache, the files are only hashed again
                    create_directory((path := _get_cache_path(directory)).parent)
                    path.unlink(missing_ok=True)
                    with create_file(path) as file:
                        file.write(json.dumps(self._entries[directory]).encode())
        self._costs.clear()

    def _load_entries(self, directory: str) -> dict[str, list[Any]]:
        if directory not in self._entries:
            try:
                self._entries[directory] = json.loads(_get_cache_path(directory).read_bytes())
            except (OSError, ValueError):  # the cache file is missing, or another process is writing it
                self._entries[directory] = {}
        return self._entries[directory]


def _get_cache_path(directory: str) -> Path:
    return get_cache_directory() / "hashes" / hash_bytes(os.fsencode(directory))
