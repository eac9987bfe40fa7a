"""Resume snapshots: the saved state from which an interrupted job continues.

A snapshot is one ZIP file in the file store, written atomically. It is not in the ledger or in exports. Each
attempt writes to a single path, so a new snapshot replaces the attempt's previous one.
"""

import errno
import json
import os
import shutil
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from registry.errors import CheckError, InputError
from registry.store.chunks import CHUNK_BYTES
from registry.store.store import Store

_FORMAT_VERSION = 1
_METADATA_MEMBER, _ITEMS_MEMBER = "facts", "items"
# Compression keeps text out of a search of the project directory. On larger files (weights) it wastes time.
_MAX_COMPRESSED_BYTES = 1 << 20
_CORRUPTION_ERRORS = (
    BadZipFile,
    EOFError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


@dataclass(frozen=True)
class _TreeEntry:
    """The metadata of one file, directory or symlink in a directory that is saved in a ZIP file.

    A regular file's content is in the ZIP member whose name is the entry's index in the list of entries.
    """

    path: str
    mode: int
    mtime_ns: int
    link_target: str | None


def build_snapshot_name(registry_id: str, attempt_id: int, start_sha256: str) -> str:
    """Return the name under which an attempt stores the snapshot that its job can resume from.

    Args:
        start_sha256: The hash of the ledger event that started the attempt. It keeps the name unique when
            copies of a registry share a store and assign the same attempt IDs.
    """
    return f"{registry_id}/{attempt_id}-{start_sha256[:16]}"


class SnapshotWriter:
    """Writes the ZIP file of a snapshot, the saved state from which an interrupted job resumes."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive

    def add_member(self, member: str, chunks: Iterable[bytes], *, compressed: bool = True) -> None:
        """Add a file named `member` to the ZIP archive, with the concatenated `chunks` as its content.

        Args:
            compressed: Whether to compress the file with Deflate.
        """
        info = ZipInfo(member)
        info.compress_type = ZIP_DEFLATED if compressed else ZIP_STORED
        with self._archive.open(info, "w", force_zip64=True) as file:
            for chunk in chunks:
                file.write(chunk)

    def add_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Add a JSON file to the ZIP archive that holds `metadata` and the version of the snapshot format."""
        self.add_member(_METADATA_MEMBER, [json.dumps([_FORMAT_VERSION, metadata]).encode()])

    def add_directory(self, directory: Path, read_file: Callable[[str, BinaryIO], Iterable[bytes]]) -> None:
        """Add the files, subdirectories and symlinks under `directory` to the ZIP archive.

        Pipes and sockets are skipped, as are entries that are removed while this method runs.

        Args:
            read_file: Called for each regular file with its path relative to `directory` and the open file.
                It returns the chunks of content to store.

        Raises:
            InputError: An entry cannot be opened or listed.
        """
        items: list[_TreeEntry] = []
        for path, status in _walk_tree(directory):
            file = target = None
            with _handle_access_errors(path):
                file = path.open("rb") if stat.S_ISREG(status.st_mode) else None
                target = _read_link_target(path, directory) if stat.S_ISLNK(status.st_mode) else None
            if file:
                with file:
                    is_small = status.st_size <= _MAX_COMPRESSED_BYTES
                    chunks = read_file(str(path.relative_to(directory)), file)
                    self.add_member(str(len(items)), chunks, compressed=is_small)
            if file or target or stat.S_ISDIR(status.st_mode):
                items.append(
                    _TreeEntry(str(path.relative_to(directory)), status.st_mode, status.st_mtime_ns, target)
                )
        self.add_member(_ITEMS_MEMBER, [json.dumps(list(map(astuple, items))).encode()])


class SnapshotReader:
    """Reads the ZIP file of a snapshot, the saved state from which an interrupted job resumes."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive

    def read_metadata(self) -> dict[str, Any]:
        """Return the dict of metadata that is saved, as JSON, in the snapshot's ZIP archive.

        Raises:
            ValueError: The snapshot has an unsupported format version.
        """
        format_version, metadata = self._read_json(_METADATA_MEMBER)
        if format_version != _FORMAT_VERSION:
            raise ValueError(f"unsupported snapshot format {format_version!r}; expected {_FORMAT_VERSION}")
        return dict(metadata)

    def read_lines(self, member: str) -> Iterator[bytes]:
        """Yield the lines of the ZIP member named `member`."""
        with self._open_member(member) as file:
            yield from file

    def extract_member(self, member: str, target: Path) -> None:
        """Copy the ZIP member named `member` to the new file `target`."""
        with self._open_member(member) as source, target.open("xb") as file:
            shutil.copyfileobj(source, file, CHUNK_BYTES)

    def extract_directory(self, directory: Path) -> None:
        """Restore the snapshot's tree into `directory`, with file modes and modification times.

        Raises:
            ValueError: A stored path leads outside `directory`.
        """
        items = [_TreeEntry(*fields) for fields in self._read_json(_ITEMS_MEMBER)]
        directories = {directory}
        for index, item in enumerate(items):
            path = directory / item.path
            if path.parent not in directories or path.name == "..":  # so nothing is written through a link
                raise ValueError("a path leads outside the directory")
            if item.link_target is not None:
                path.symlink_to(item.link_target)
            elif stat.S_ISDIR(item.mode):
                path.mkdir()
                directories.add(path)
            else:
                self.extract_member(str(index), path)
                path.chmod(item.mode & 0o777)
        for item in items:  # programs often select their latest checkpoint by modification time
            os.utime(directory / item.path, ns=(item.mtime_ns, item.mtime_ns), follow_symlinks=False)

    def _read_json(self, member: str) -> Any:
        with self._open_member(member) as file:
            return json.load(file)

    def _open_member(self, member: str) -> IO[bytes]:
        if self._archive.getinfo(member).compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise BadZipFile(member)
        return self._archive.open(member)


@contextmanager
def write_snapshot(store: Store, name: str) -> Iterator[SnapshotWriter]:
    """Yield a writer for a new snapshot, the saved state from which an interrupted job resumes.

    If the block exits without an exception, the new snapshot replaces the one that `store` has under `name`.
    """
    with store.write_snapshot_file(name) as file, ZipFile(file, "w") as archive:
        yield SnapshotWriter(archive)


@contextmanager
def open_snapshot(store: Store, name: str) -> Iterator[SnapshotReader]:
    """Yield a reader for the snapshot (a job's saved state, for resuming) that `store` has under `name`.

    Raises:
        CheckError: The snapshot is missing, or code in the `with` block reads a damaged part of it.
    """
    corruption_error = CheckError(f"the snapshot {name} in {store.url} is damaged.")
    with store.open_snapshot_file(name) as file:
        try:
            with ZipFile(file) as archive:
                yield SnapshotReader(archive)
        except _CORRUPTION_ERRORS:
            raise corruption_error from None
        except OSError as error:
            if error.errno == errno.EINVAL:  # a corrupt offset points before the start of the file
                raise corruption_error from None
            raise


def _walk_tree(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each path under `directory` with its `lstat` result, parents first, not following symlinks."""
    paths: list[Path] = []
    with _handle_access_errors(directory):
        paths = sorted(directory.iterdir())
    for path in paths:
        status = None
        with _handle_access_errors(path):
            status = path.lstat()
        if status:
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                yield from _walk_tree(path)


def _read_link_target(link: Path, directory: Path) -> str:
    """Return the target of the symlink `link`, made relative if the target is inside `directory`.

    A later attempt restores `directory` at a different path, where an absolute target would be a broken link.
    """
    target = link.readlink()
    for base in (directory, directory.resolve()):
        if target.is_relative_to(base):
            return os.path.relpath(directory / target.relative_to(base), link.parent)
    return str(target)


@contextmanager
def _handle_access_errors(path: Path) -> Iterator[None]:
    """Suppress FileNotFoundError, and convert any other OSError to an `InputError` that names `path`."""
    try:
        with suppress(FileNotFoundError):
            yield
    except OSError as error:
        raise InputError.quoting(
            "The snapshot cannot include the file or directory", f" {path}", f": {error.strerror}."
        ) from None
