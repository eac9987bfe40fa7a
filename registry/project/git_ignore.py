"""Makes git ignore a registry's database and stored files, without ignoring any of the user's files."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from registry.db.engine.location import REGISTRY_DIRECTORY_NAME
from registry.permissions import create_file
from registry.project import git

_HEADER = "# Written by Sealbook. A registry holds sealed data, which must not be committed."
_HEX = "[0-9a-f]"
_ID_DIRECTORIES = ("given-up", "heads", "left-out", "logs", "openings", "registries", "snapshots", "tags")
# These are narrow enough for a store whose directory also holds the user's own `logs/` or `db/`.
_STORE_PATTERNS = (
    f"{_HEX * 2}/{'?' * 64}",
    *(f"{name}/{_HEX * 16}*" for name in _ID_DIRECTORIES),
    "pins/attempt-*",
    "pins/process-*",
    f"**/.partial-{_HEX * 16}*",
)


def add_database_to_git_ignores(file: Path) -> None:
    """Make git ignore the SQLite database `file`, with its journal and lock files."""
    suffixes = ("", "-wal", "-shm", "-journal", ".lock")
    _add_git_ignore_patterns(file.parent, [_escape_pattern(file.name + suffix) for suffix in suffixes])


def add_store_to_git_ignores(directory: Path) -> None:
    """Make git ignore the files of the local store in `directory`."""
    _add_git_ignore_patterns(
        directory.parent if directory.parent.name == REGISTRY_DIRECTORY_NAME else directory, _STORE_PATTERNS
    )


def is_generated_ignore_file(ignore_file: Path) -> bool:
    """Return whether `ignore_file` is a .gitignore that Sealbook wrote."""
    with suppress(OSError):
        return _HEADER in _read_lines(ignore_file)
    return False


def _add_git_ignore_patterns(directory: Path, patterns: Sequence[str]) -> None:
    """Make git ignore `patterns`, which are relative to `directory`. No existing .gitignore is changed.

    If `directory` is empty or is named `.sealbook`, a .gitignore is created in it, which works even if the
    git repository is created later. For any other directory, the patterns are appended to the repository's
    `info/exclude` file.
    """
    ignore_file, lines = directory / ".gitignore", [f"/{pattern}" for pattern in patterns]
    with suppress(OSError):  # a read-only directory or repository must not fail the command
        if directory.name == REGISTRY_DIRECTORY_NAME or not any(directory.iterdir()):
            content = _format_gitignore_content(
                ["*"] if directory.name == REGISTRY_DIRECTORY_NAME else ["/.gitignore", *lines]
            )
            with create_file(ignore_file) as file:
                file.write(content)
        elif not _read_lines(ignore_file).issuperset(lines):
            _append_to_exclude_file(directory, patterns)


def _append_to_exclude_file(directory: Path, patterns: Sequence[str]) -> None:
    if (location := git.find_exclude_file(directory)) is None:
        return
    exclude_file, prefix = location
    existing = _read_lines(exclude_file)
    lines = (f"/{_escape_pattern(prefix)}{pattern}" for pattern in patterns)
    if missing := [line for line in lines if line not in existing]:
        exclude_file.parent.mkdir(exist_ok=True)
        with exclude_file.open("ab") as file:
            file.write(b"\n" + _format_gitignore_content(missing))


def _read_lines(path: Path) -> set[str]:
    return set(os.fsdecode(path.read_bytes()).splitlines()) if path.exists() else set()


def _format_gitignore_content(lines: Sequence[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in (_HEADER, *lines)))


def _escape_pattern(text: str) -> str:
    return re.sub(r"[\\*?\[ ]", r"\\\g<0>", text)
