"""Lists and hashes all the files of a project, up to limits on their count and total size."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from registry import limits
from registry.formats.project_files import UNKNOWN_HASH
from registry.project.boundary import ProjectBoundary
from registry.project.hash_cache import FileHashCache


@dataclass
class ProjectListing:
    """The files of a project, with their `stat` results."""

    # the recorded names of the completely listed directories
    directories: list[str] = field(default_factory=list)
    files: dict[str, os.stat_result] = field(default_factory=dict)  # by recorded name


def list_project_files(
    boundary: ProjectBoundary, directories: Iterable[str], is_ignored: Callable[[str], bool]
) -> ProjectListing:
    """Return the project's files at any depth under `directories`, with their `stat` results.

    The listing stops at `MAX_PROJECT_FILES` files. It is breadth-first so that config files, which are
    usually near the top of the tree, are found before that limit.

    Args:
        boundary: Decides which paths belong to the project.
        is_ignored: Takes a path relative to the project's root, and returns whether to skip that file or
            directory.
    """
    listing = ProjectListing()
    for directory in directories:
        for name, status in _walk_breadth_first(boundary, directory, is_ignored):
            if len(listing.files) >= limits.MAX_PROJECT_FILES:
                return listing
            listing.files[name] = status
        listing.directories.append(boundary.to_recorded_name(directory))
    return listing


def hash_project_files(
    boundary: ProjectBoundary, listing: ProjectListing, required_names: Iterable[str]
) -> dict[str, str]:
    """Return the hash of each file in `listing`, by its path relative to the project's root.

    Files are hashed smallest first. Once their total size exceeds `MAX_SNAPSHOT_BYTES`, the remaining files
    get `UNKNOWN_HASH`.

    Args:
        boundary: Converts the relative paths to absolute ones.
        required_names: Files to hash, if they are readable, even if they are beyond that limit or not in
            `listing`.
    """
    digests, total_bytes = {}, 0
    with FileHashCache() as hashes:
        for name, status in sorted(listing.files.items(), key=lambda file: file[1].st_size):
            total_bytes += status.st_size
            digest = (
                hashes.get_hash(boundary.to_absolute_path(name), status)
                if total_bytes <= limits.MAX_SNAPSHOT_BYTES
                else None
            )
            digests[name] = digest or UNKNOWN_HASH
        for name in required_names:
            if not digests.get(name) and (digest := hashes.get_hash(boundary.to_absolute_path(name))):
                digests[name] = digest
    return digests


def _walk_breadth_first(
    boundary: ProjectBoundary, root: str, is_ignored: Callable[[str], bool]
) -> Iterator[tuple[str, os.stat_result]]:
    queue: deque[tuple[str, tuple[str, ...]]] = deque([(root, ())])
    while queue:
        directory, ancestors = queue.popleft()
        if (real_path := os.path.realpath(directory)) in ancestors:  # a symlink to one of its ancestors
            continue
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if is_ignored(name := boundary.to_recorded_name(entry.path)):
                    continue
                try:
                    if entry.is_dir():
                        if boundary.includes_directory(entry.path):
                            queue.append((entry.path, (*ancestors, real_path)))
                    elif entry.is_file() and boundary.includes_directory_entry(entry.path, entry.name):
                        yield name, entry.stat()
                except OSError:  # the entry was removed concurrently
                    continue
