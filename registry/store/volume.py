"""`Volume`: named files under one root, on any fsspec file system, with atomic writes."""

import importlib.util
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from registry import disks
from registry.errors import InputError, SealbookError
from registry.log import get_logger
from registry.permissions import choose_subdirectory_mode
from registry.store.atomic_write import replace_atomically

logger = get_logger(__name__)
_READ_BYTES = 4 << 20  # per remote request; each reader buffers a few times this
_PART_BYTES = 16 << 20  # per part of a multipart upload
_MULTIPART_TIMEOUT_SECONDS = 300
_SFTP_SCHEMES = ("sftp://", "ssh://")


class StoreError(SealbookError):
    """The file store could not be read or written. This is an infrastructure failure, not a job's error."""


@dataclass(frozen=True)
class VolumeFile:
    """The name and size, in bytes, of one file in a `Volume`."""

    name: str  # relative to the volume's root
    size: int


class Volume:
    """Named files under the root at `url`: a local directory, an SFTP server or an object store.

    Writes are atomic, and every file system error is raised as `StoreError`. `directory` is the root of a
    local volume, and None for a remote one.
    """

    def __init__(self, url: str) -> None:
        self.url, self._is_sftp = url, url.startswith(_SFTP_SCHEMES)
        try:
            file_system, self._root = _open_file_system(url) if "://" in url else (LocalFileSystem(), url)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot use the store {url}: {error}") from None
        self.directory = Path(self._root) if isinstance(file_system, LocalFileSystem) else None
        # By process ID, since fsspec's remote clients are not fork-safe. A forked child keeps its parent's
        # clients referenced, because their finalizers would close connections that the parent still uses.
        self._file_systems = {os.getpid(): file_system}
        self._uploaders: dict[int, fsspec.AbstractFileSystem] = {}

    @cached_property
    def directory_mode(self) -> int:
        """The permission bits with which directories are created in a local or SFTP store.

        New files get the same bits, without execute permission. For an existing store, the bits are copied
        from its `registries/` directory, so that everyone who can use the store can also use its new files.
        """
        reference_path = self._get_path("registries")
        if self._is_sftp:
            return int(self._fs.get_directory_mode(reference_path))
        with suppress(FileNotFoundError):
            return Path(reference_path).stat().st_mode & 0o777
        return choose_subdirectory_mode(Path(self._root))

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        with self.translate_errors("read from"), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._get_path(name)))
        return None

    def open(self, name: str) -> BinaryIO | None:
        """Open the file `name` for reading, or return None if it does not exist.

        The caller should read it inside `translate_errors`, so that I/O errors become `StoreError`.
        """
        with self.translate_errors("read from"), suppress(FileNotFoundError):
            file: BinaryIO = self._fs.open(
                self._get_path(name), "rb", block_size=_READ_BYTES, cache_type="readahead"
            )
            return file
        return None

    def get_size(self, name: str) -> int | None:
        """Return the size of the file `name` in bytes, or None if it does not exist.

        Use this to test for existence: fsspec's `exists` reports an outage as a missing file.
        """
        with self.translate_errors("read from"), suppress(FileNotFoundError):
            return int(self._fs.size(self._get_path(name)))
        return None

    def get_modification_time(self, name: str) -> float | None:
        """Return the Unix modification time of `name` by the store's clock, or None if it is absent."""
        with self.translate_errors("read from"), suppress(FileNotFoundError):
            return float(self._fs.modified(self._get_path(name)).timestamp())
        return None

    def list_names(self, directory: str) -> set[str]:
        """Return the names of the entries directly in `directory`, which is "" for the root."""
        with self.translate_errors("read from"), suppress(FileNotFoundError):
            paths = self._fs.ls(self._get_path(directory), detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths}
        return set()

    def list_files_recursively(self, directory: str) -> list[VolumeFile]:
        """Return all the files under `directory`, at any depth."""
        directory_path = self._fs._strip_protocol(self._get_path(directory))
        with self.translate_errors("read from"), suppress(FileNotFoundError):
            infos = self._fs.find(directory_path, detail=True)
            return [
                VolumeFile(directory + path.removeprefix(directory_path), info["size"])
                for path, info in infos.items()
            ]
        return []

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Atomically create or replace the file `name` with the concatenated `chunks`."""
        remaining = iter(chunks)
        with self.translate_errors("write to"):
            first_chunks = list(islice(remaining, 2))
            # A single request to an object store is already atomic.
            if not (self.directory or self._is_sftp) and len(first_chunks) < 2:
                self._fs.pipe_file(self._get_path(name), b"".join(first_chunks))
                return
        with self.open_for_writing(name) as file:
            for chunk in chain(first_chunks, remaining):
                file.write(chunk)

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[BinaryIO]:
        """Yield a writable file that atomically replaces `name` if the block raises no exception."""
        with self.translate_errors("write to", name), self._open_replacement_file(name) as file:
            yield file

    def remove(self, name: str) -> None:
        """Remove the file `name` if it exists."""
        with self.translate_errors("write to", name), suppress(FileNotFoundError):
            self._fs.rm_file(self._get_path(name))

    def remove_file_and_directory(self, name: str) -> None:
        """Remove the file `name` and the whole directory that contains it.

        This also removes any temporary file that a killed writer left there. An object store has no
        directories, so there only `name` is removed.
        """
        if self.directory:
            shutil.rmtree((self.directory / name).parent, ignore_errors=True)
        elif self._is_sftp:
            with self.translate_errors("write to"), suppress(FileNotFoundError):
                self._fs.remove_directory(self._get_path(name).rpartition("/")[0])
        else:
            self.remove(name)

    @contextmanager
    def translate_errors(self, verb: str, name: str = "") -> Iterator[None]:
        """Convert any exception in the `with` block, except a `SealbookError`, to a `StoreError`.

        Args:
            verb: Either "read from" or "write to". The error message starts with "cannot VERB the store".
            name: The path in the store of the file that is being written, if any. If a local write fails, the
                file's directory is checked for a full disk or missing write permission, to explain the
                failure.
        """
        try:
            yield
        except SealbookError:
            raise
        except Exception as error:  # each remote file system has errors of its own, such as botocore's
            if self.directory and isinstance(error, OSError) and verb != "read from":
                cause = disks.describe_write_error(
                    error, (self.directory / name).parent if name else self.directory
                )
            else:
                message = getattr(error, "strerror", None) or str(error) or type(error).__name__
                cause = f"{message.rstrip('.')}."
            raise StoreError(f"cannot {verb} the store {self.url}: {cause}") from None

    def _open_replacement_file(self, name: str) -> AbstractContextManager[BinaryIO]:
        if self.directory:
            return replace_atomically(self.directory / name, self.directory_mode)
        path = self._get_path(name)
        return (
            self._fs.replace_atomically(path, self.directory_mode)
            if self._is_sftp
            else self._open_upload(path)
        )

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _open_upload(self, path: str) -> Iterator[BinaryIO]:
        # By default fsspec commits a file when it is closed, even after an error.
        file = self._uploader.open(path, "wb", block_size=_PART_BYTES, autocommit=False)
        try:
            with file:
                yield file
            file.commit()
        except BaseException:
            try:
                file.discard()
            except Exception as error:
                logger.debug("Cannot discard the failed upload of %s: %s", path, type(error).__name__)
            raise

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        if (pid := os.getpid()) not in self._file_systems:
            self._file_systems.setdefault(
                pid, LocalFileSystem() if self.directory else _open_file_system(self.url)[0]
            )
        return self._file_systems[pid]

    @property
    def _uploader(self) -> fsspec.AbstractFileSystem:
        """A separate fsspec file system with a long read timeout, for this process's multipart uploads.

        The request that completes an upload can take longer than the default timeout of s3fs, and fails if it
        is retried.
        """
        if (pid := os.getpid()) not in self._uploaders:
            file_system, _ = _open_file_system(self.url)
            if hasattr(file_system, "read_timeout"):
                file_system.read_timeout = _MULTIPART_TIMEOUT_SECONDS
            self._uploaders.setdefault(pid, file_system)
        return self._uploaders[pid]


def _open_file_system(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if url.startswith(_SFTP_SCHEMES):
        if not importlib.util.find_spec("paramiko"):
            raise ImportError(
                'it needs paramiko. In Sealbook\'s source directory, run: pip install ".[sftp]"'
            )
        from registry.store.sftp import SftpFileSystem

        return (server := SftpFileSystem(url)), server.root
    # Other hosts write to the store too, so fsspec must not cache directory listings.
    file_system, root = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
    return file_system, root
