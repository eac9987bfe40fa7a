"""Hashes of the files in a user's project: of one file, of the files that a job read, and of all files."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.formats.hashing import hash_bytes, hash_json, to_canonical_json

# Source and settings. Their parsers ignore the difference between CRLF and LF, so their hashes do too.
SOURCE_SUFFIXES = (".py", ".cfg", ".ini", ".json", ".toml", ".yaml", ".yml")
UNKNOWN_HASH = ""  # replaces the hash of a file that was unreadable or too large to hash
_SNAPSHOT_DIGITS = 32
_MAX_LISTED_CHANGES = 10


def normalize_newlines(content: bytes) -> bytes:
    """Return `content` with each CRLF replaced by LF."""
    return content.replace(b"\r\n", b"\n")


def read_content_for_hashing(path: str) -> bytes:
    """Return the bytes from which the hash of the file at `path` is computed.

    They are the file's content, except that each CRLF in a source or config file is replaced by LF.
    """
    content = Path(path).read_bytes()
    return normalize_newlines(content) if path.endswith(SOURCE_SUFFIXES) else content


def hash_project_file(path: str) -> str:
    """Return the SHA-256 of the file at `path`. In source and config files, CRLF is hashed as LF."""
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(1 << 20):
            if path.endswith(SOURCE_SUFFIXES):
                # Read to the end of the line, so that no CRLF is split between blocks.
                block = normalize_newlines(block + file.readline())
            digest.update(block)
    return digest.hexdigest()


def hash_file_name(name: str) -> str:
    """Return a truncated SHA-256 of the file name `name`, to store when the name must stay private."""
    return hash_bytes(name.encode())[:_SNAPSHOT_DIGITS]


def hash_read_set(rows: Iterable[Sequence[object]]) -> str:
    """Return one hash for the set of files that an attempt read.

    Args:
        rows: One record for each file, whose first item is the file's path. Their order does not affect the
            hash.
    """
    return hash_json(sorted(rows, key=lambda row: str(row[0])))


def summarize_change(files: Mapping[str, str | None]) -> dict[str, Any]:
    """Return a summary of the files that have changed since a finished job read them.

    Such a job must run again. The summary becomes part of the hash that identifies the replacement job.

    Args:
        files: The new hash of each changed file, by path. It is None for a file that was removed.

    Returns:
        A dict with the hash of `files` ("sha256"), the number of files ("n"), and the first few paths
        ("paths").
    """
    return {"sha256": hash_json(files), "n": len(files), "paths": sorted(files)[:_MAX_LISTED_CHANGES]}


def build_replacement_job_context(
    context: Mapping[str, Any], change_summary: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the context for a job that replaces a finished job whose input files have changed.

    A context is a dict that is part of a job's key, the hash that identifies the job. The result is a copy of
    `context` with `change_summary` appended to its list "changes", so the new job gets a different key.

    Args:
        context: The context of the finished job.
        change_summary: A dict that describes the changed files, and has the finished job's key under "of".
    """
    return {**context, "changes": [*context.get("changes", ()), change_summary]}


@dataclass(frozen=True)
class ProjectSnapshot:
    """The hashes of the contents of a project's files at one point in time.

    File names are hashed too, because the snapshot is shared with reviewers. The field names are keys of the
    stored JSON.
    """

    folders: Sequence[str]  # the completely listed directories, relative to the project's root
    files: Mapping[str, str]  # by `hash_file_name`

    @classmethod
    def from_hashes(cls, directories: Iterable[str], hashes: Mapping[str, str]) -> "ProjectSnapshot":
        """Create a record of the contents of a project's files from their `hashes`.

        Args:
            directories: The directories whose files are all included in `hashes`, relative to the project's
                root.
            hashes: The hash of each file's content, by its path relative to the project's root.
        """
        return cls(
            sorted(directories),
            {hash_file_name(name): digest[:_SNAPSHOT_DIGITS] for name, digest in hashes.items()},
        )

    @classmethod
    def decode(cls, content: bytes) -> "ProjectSnapshot":
        """Parse the stored JSON `content` of a snapshot."""
        return cls(**json.loads(content))

    def encode(self) -> bytes:
        """Return the snapshot as the canonical JSON that is stored."""
        return to_canonical_json(vars(self)).encode()

    def has_file(self, name: str, digest: str) -> bool | None:
        """Return whether the project had a file `name` with the hash `digest` when this snapshot was taken.

        Return None if the snapshot cannot tell. That happens if the snapshot has the file but not its hash,
        or if the file is outside the directories that the snapshot covers completely and is not in the
        snapshot.
        """
        if (recorded_digest := self.files.get(hash_file_name(name))) is None:
            return False if any(_is_under_directory(name, directory) for directory in self.folders) else None
        return None if recorded_digest == UNKNOWN_HASH else recorded_digest == digest[:_SNAPSHOT_DIGITS]


def _is_under_directory(name: str, directory: str) -> bool:
    path = f"./{name}" if directory == "." else name
    return path.startswith(f"{directory}/") and not path.startswith(f"{directory}/../")
