"""Lists the files that `Job.file` stores when it is passed the path of a file or directory.

Files that are named like credentials are excluded, because a stored file can never be erased.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from registry import limits
from registry.errors import InputError, RefusedError
from registry.project.boundary import is_excluded_directory_name, is_secret_path_name
from registry.store.file_listing import is_safe_relative_path

MAX_FILE_BYTES = 100_000_000_000  # S3 takes 10,000 parts, and the store sends parts of 16 MiB
MAX_DIRECTORY_FILES = 10_000
MAX_PATH_LENGTH = 1000


@dataclass(frozen=True)
class SourceFile:
    """A regular file to be stored, with its size and modification time when it was discovered."""

    path: str  # relative, as it is recorded
    absolute_path: Path
    size: int
    mtime_ns: int


@dataclass(frozen=True)
class DiscoveredFiles:
    """The result of listing a file or directory that a job has asked to store.

    Attributes:
        is_directory: Whether the listed path is a directory.
        files: The files to store.
        excluded_paths: The relative paths of the entries that will not be stored, such as credential files.
    """

    is_directory: bool
    files: list[SourceFile] = field(default_factory=list)
    excluded_paths: list[str] = field(default_factory=list)


def discover_files(source_path: str, registry_files: Sequence[str]) -> DiscoveredFiles:
    """Return the file at `source_path`, or the files under that directory in sorted order, for storage.

    No file is opened. In a directory, credential files and tool caches are excluded.

    Args:
        registry_files: The paths of the registry's own files and directories, which must not be stored.

    Raises:
        RefusedError: The path is named like a credential, or is inside one of `registry_files`.
        InputError: The path does not exist, or has no file that can be stored.
    """
    registry_paths = [Path(path).resolve() for path in registry_files]
    try:
        if not source_path:  # `Path("")` would mean the current directory
            raise ValueError("the path is empty")
        absolute_path = Path(source_path).absolute()
        real_path = Path(os.path.realpath(source_path, strict=True))
        if any(
            is_secret_path_name(path.name)
            for path in {absolute_path, real_path, absolute_path.parent, real_path.parent} - {Path.cwd()}
        ):
            raise RefusedError.quoting(
                "the path",
                f" {source_path}",
                " is named like a credential, and what is stored cannot be erased.\n"
                "If it holds no secret, rename it.",
            )
        if any(map(real_path.is_relative_to, registry_paths)):
            raise RefusedError.quoting("the path", f" {source_path}", " belongs to the registry itself.")
        if not real_path.is_dir():
            return DiscoveredFiles(False, [_stat_source_file(absolute_path.name, absolute_path)])
        return _discover_directory_files(real_path, registry_paths)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError.quoting(
            "Cannot store the file or directory",
            f" {getattr(error, 'filename', None) or source_path!r:.300}",
            f": {cause}.\nGive job.file the path of one that exists, or bytes.",
        ) from None


def _discover_directory_files(root: Path, registry_paths: Sequence[Path]) -> DiscoveredFiles:
    discovered = DiscoveredFiles(True)
    for path in _walk_directory(root, root, registry_paths, discovered.excluded_paths):
        if len(discovered.files) == MAX_DIRECTORY_FILES:
            raise InputError(
                f"A stored directory may hold at most {MAX_DIRECTORY_FILES:,} files. Pack it first, with "
                "shutil.make_archive for example."
            )
        discovered.files.append(_stat_source_file(str(path.relative_to(root)), path))
    if not discovered.files:
        raise InputError.quoting("The directory", f" {root}", " holds no file that can be stored.")
    return discovered


def _walk_directory(
    directory: Path, root: Path, registry_paths: Sequence[Path], excluded_paths: list[str]
) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        real_path = Path(os.path.realpath(path))
        is_linked_inside = path != real_path and real_path.is_relative_to(root)
        names = [path.name, *(real_path.relative_to(root).parts if is_linked_inside else ())]
        directory_names = names if path.is_dir() else names[1:-1]
        if any(
            [
                *map(is_secret_path_name, names),
                *map(is_excluded_directory_name, directory_names),
                *map(real_path.is_relative_to, registry_paths),
            ]
        ):
            excluded_paths.append(str(path.relative_to(root)))
        elif path != real_path and not (
            real_path.is_file() and (is_linked_inside or _is_hub_blob(real_path, root))
        ):
            raise InputError.quoting(
                "The link",
                f" {path}",
                " does not lead to a file in the directory that is being stored.\n"
                "Remove it, or replace it with a copy.",
            )
        elif path.is_dir():
            yield from _walk_directory(path, root, registry_paths, excluded_paths)
        else:
            yield path


def _is_hub_blob(real_path: Path, root: Path) -> bool:
    """Return whether `real_path` is a content file of the Hugging Face cache entry that contains `root`.

    In that cache, the files in MODEL/snapshots are symbolic links to files in MODEL/blobs. So this tests
    whether `root` is under MODEL/snapshots and `real_path` is in MODEL/blobs.
    """
    return real_path.parent.name == "blobs" and root.is_relative_to(real_path.parent.with_name("snapshots"))


def _stat_source_file(path: str, absolute_path: Path) -> SourceFile:
    status = absolute_path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError.quoting(
            "The path", f" {absolute_path}", " is a pipe, a socket or a device, not a file."
        )
    if not is_safe_relative_path(limits.validate_text("the path of a stored file", path, MAX_PATH_LENGTH)):
        raise InputError.quoting("The name of the file", f" {absolute_path}", " has a backslash. Rename it.")
    limits.require_within_limit("The size of a stored file, in bytes,", status.st_size, MAX_FILE_BYTES)
    return SourceFile(path, absolute_path, status.st_size, status.st_mtime_ns)
