"""Lists the files in a job's stored output (a file or a directory), and copies them to the local disk.

The list may come from an imported archive, which is untrusted, so its paths are validated before each use.
"""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from registry import progress
from registry.errors import CheckError, RefusedError
from registry.store.store import Store
from registry.store.tombstones import REPAIR_HINT

_MAX_COMPONENT_BYTES = 255  # the limit of file systems on one path component


@dataclass(frozen=True)
class ListingEntry:
    """The path, size in bytes and SHA-256 of one file that a job stored as an output, or as part of one."""

    path: str  # relative to the directory, or the file name if a single file was stored
    size: int
    sha256: str


@dataclass(frozen=True)
class FileListing:
    """The stored files that make up one named output of a job: a single file or a directory tree."""

    entries: Sequence[ListingEntry]
    is_directory: bool

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "FileListing":
        """Build a listing from the database `rows` of one job output. Each row describes one file."""
        entries = [ListingEntry(row["path"], row["size"], row["sha256"]) for row in rows]
        return cls(entries, any(row["in_folder"] for row in rows))

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(entry.size for entry in self.entries)

    def validate_paths(self, subject: str) -> None:
        """Check that the entries' paths are safe to extract. `subject` names the listing in error messages.

        Raises:
            RefusedError: A path leads outside the directory that it would be extracted to.
            CheckError: Paths are duplicated, or one is used as both a file and a directory.
        """
        paths = [entry.path for entry in self.entries]
        if unsafe_paths := [path for path in paths if not is_safe_relative_path(path)]:
            raise RefusedError.quoting(
                f"{subject} lists a path",
                f", {unsafe_paths[0]!r:.200},",
                " that leads outside its directory.",
            )
        directories = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
        is_single_file = len(paths) == 1 and "/" not in paths[0]
        if len(set(paths) - directories) < len(paths) or not (self.is_directory or is_single_file):
            raise CheckError(f"{subject} lists paths that clash with each other.")

    def extract_to(self, store: Store, target: Path, *, use_cache: bool = True) -> None:
        """Copy this job output, a file or a directory tree, from `store` to the local path `target`.

        `target` must not exist. After an error, the caller must remove the partial copy.

        Args:
            use_cache: Whether a remote store's files may be read through the local download cache.

        Raises:
            OSError: The disk has too little free space.
            CheckError: A stored file is missing or damaged.
        """
        self.validate_paths("the stored file or directory")
        if self.size > (free_bytes := shutil.disk_usage(target.parent).free):
            raise OSError(f"it needs {self.size:,} bytes, and {free_bytes:,} are free")
        if self.is_directory:
            target.mkdir()
        with progress.track_task("Copying stored files", self.size) as task:
            for entry in self.entries:
                digest = entry.sha256
                chunks = store.get_chunks(digest, entry.size) if use_cache else store.fetch_chunks(digest)
                _extract_entry(
                    entry, task.track_chunks(chunks), target / entry.path if self.is_directory else target
                )


def _extract_entry(entry: ListingEntry, chunks: Iterable[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > entry.size:
                break
        if file.tell() != entry.size:
            raise CheckError(
                f"stored file {entry.sha256} is not of the size that was recorded. {REPAIR_HINT}"
            )


def is_safe_relative_path(path: object) -> bool:
    """Return whether `path` is a normalized relative POSIX path that cannot escape its base directory."""
    if not isinstance(path, str) or "\0" in path or "\\" in path:
        return False
    parts = [part.encode(errors="replace") for part in path.split("/")]
    return all(part not in (b"", b".", b"..") and len(part) <= _MAX_COMPONENT_BYTES for part in parts)
