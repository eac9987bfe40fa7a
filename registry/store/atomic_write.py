"""Atomic, durable writes of local files: a file survives a power failure and is never seen incomplete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from registry.permissions import create_directory, create_file
from registry.store.holders import generate_partial_file_name


class PartialFile:
    """A file that is being written under a temporary name."""

    def __init__(self, path: Path, file: BinaryIO, directory_mode: int) -> None:
        self._path, self.file, self._directory_mode = path, file, directory_mode

    def move_to_final_path(self, path: Path) -> None:
        """Sync and close the temporary file, then atomically rename it to `path` on the same file system."""
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        create_directory(path.parent, self._directory_mode)
        self._path.replace(path)
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Flush a file or a directory to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def create_partial_file(directory: Path, directory_mode: int) -> Iterator[PartialFile]:
    """Create a file with a temporary name in `directory`, and yield it as a `PartialFile`.

    The file is removed on exit unless `PartialFile.move_to_final_path` has renamed it.

    Args:
        directory_mode: The permission bits with which `directory` is created if it is missing. The file gets
            the same bits, without execute permission.
    """
    create_directory(directory, directory_mode)
    path = directory / generate_partial_file_name()
    try:
        with create_file(path, directory_mode) as file:
            yield PartialFile(path, file, directory_mode)
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def replace_atomically(path: Path, directory_mode: int) -> Iterator[BinaryIO]:
    """Yield a writable file that atomically replaces `path` if the block exits without an exception.

    Args:
        directory_mode: The permission bits with which any missing parent directories are created. The file
            gets the same bits, without execute permission.
    """
    with create_partial_file(path.parent, directory_mode) as partial:
        yield partial.file
        partial.move_to_final_path(path)
