"""`Store`: files addressed by their SHA-256, on any fsspec file system. Every read is verified."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import BinaryIO

from registry import progress
from registry.errors import CheckError, InputError, RefusedError
from registry.formats.hashing import hash_bytes
from registry.store.atomic_write import create_partial_file
from registry.store.chunks import hash_chunks, iter_file_chunks, tee_chunks, verify_chunks
from registry.store.memory_map import MIN_MAPPED_BYTES, concatenate_chunks, get_file_size, map_file
from registry.store.pins import Pins
from registry.store.tombstones import REPAIR_HINT, Tombstones
from registry.store.verified_files import VerifiedFiles
from registry.store.volume import Volume

DIGEST_PATTERN = re.compile("[0-9a-f]{64}")
_READER_THREADS = 8  # both hashing and remote I/O release the GIL
_MAX_QUEUED_FILES = 1000


class Store:
    """The file store at `url`, in which each file is addressed by its digest: the SHA-256 of its content.

    It also holds, under ordinary names, the logs of attempts and the snapshots from which jobs resume.
    Methods raise `StoreError` if the file system fails, and `CheckError` if a file is missing or damaged.
    """

    def __init__(self, url: str) -> None:
        self.url, self.volume = url, Volume(url)
        self.tombstones, self.pins = Tombstones(self.volume), Pins(self.volume)
        self._cache, self._verified_files = None, VerifiedFiles()
        if not self.volume.directory:
            from registry.store.cache import DownloadCache  # lazy: a local store does not need filelock

            self._cache = DownloadCache.from_environment()

    def put(self, content: bytes) -> str:
        """Store `content` durably and return its digest. A damaged copy under that digest is replaced."""
        digest = hash_bytes(content)
        self.put_chunks(digest, [content])
        return digest

    def put_chunks(self, digest: str, chunks: Iterable[bytes]) -> None:
        """Store the concatenated `chunks` as the file whose SHA-256 is `digest`, unless a valid copy exists.

        This method does not check `chunks` against `digest`. A caller that is not sure that they match must
        pass an iterator that raises an exception on a mismatch. Nothing is stored if the iterator raises.
        """
        name = get_digest_path(digest)
        self.pins.pin_file(digest)
        if self.volume.get_size(name) is None or self._find_file_error(digest):
            self.volume.write(name, chunks)
        self.tombstones.clear_omission_record(digest)

    def put_stream(self, open_chunks: Callable[[], Iterable[bytes]], size: int | None = None) -> str:
        """Store the content that `open_chunks()` yields, and return its SHA-256.

        The content need not fit in memory. A local store hashes it while writing it. A remote store needs the
        hash before the upload, so it calls `open_chunks` twice. `size` is the content's length in bytes, for
        progress reporting.

        Raises:
            InputError: The content changed between the two calls.
        """
        if (directory := self.volume.directory) is None:
            with progress.track_task("Hashing a file", size) as task:
                digest = hash_chunks(task.track_chunks(open_chunks()))
            with progress.track_task("Storing a file", size) as task:
                self.put_chunks(
                    digest,
                    verify_chunks(task.track_chunks(open_chunks()), digest, _build_concurrent_change_error),
                )
            return digest
        with (
            self.volume.translate_errors("write to"),
            create_partial_file(directory, self.volume.directory_mode) as partial_file,
        ):
            with progress.track_task("Storing a file", size) as task:
                digest = hash_chunks(tee_chunks(task.track_chunks(open_chunks()), partial_file.file))
            self.pins.pin_file(digest)
            if self._find_file_error(digest):
                partial_file.move_to_final_path(directory / get_digest_path(digest))
        self.tombstones.clear_omission_record(digest)
        return digest

    def get(self, digest: str) -> bytes:
        """Return the content of the file whose SHA-256 is `digest`, after checking it against that hash.

        If the store is remote, the file is read through the local download cache.
        """
        get_digest_path(digest)  # refuses a malformed hash, which the cache would use as a file name
        return self._cache.get(digest, self.fetch) if self._cache else self.fetch(digest)

    def get_buffer(self, digest: str) -> bytes | memoryview:
        """Return the content of the file whose SHA-256 is `digest`, after checking it against that hash.

        A large file is returned as a writable buffer, which is memory-mapped where possible. Writing to the
        buffer does not change the stored file.
        """
        get_digest_path(digest)
        file = (
            self._cache.open(digest, self.get_size, self.fetch_chunks)
            if self._cache
            else self._open_unverified_file(digest)
        )
        if file is None:
            return concatenate_chunks(self.fetch_chunks(digest))
        with self.volume.translate_errors("read from"), file:
            if (size := get_file_size(file)) >= MIN_MAPPED_BYTES and (
                pages := map_file(file, size)
            ) is not None:
                if not (self._cache or self._verified_files.is_verified(file, digest)):
                    with progress.track_task("Checking a stored file", size) as task:
                        if not self._verified_files.verify_file(file, digest, task):
                            raise self._build_mismatch_error(digest)
                return pages
            chunks = verify_chunks(iter_file_chunks(file), digest, lambda: self._build_mismatch_error(digest))
            return b"".join(chunks) if size < MIN_MAPPED_BYTES else concatenate_chunks(chunks)

    def get_chunks(self, digest: str, size: int) -> Iterator[bytes]:
        """Yield the content of the file whose SHA-256 is `digest`, in chunks.

        A remote file is read through the local download cache if its `size`, in bytes, is within the cache's
        limit. A hash mismatch raises `CheckError` after the last chunk.
        """
        get_digest_path(digest)
        if self._cache and (cached_file := self._cache.open(digest, lambda _: size, self.fetch_chunks)):
            with cached_file:
                yield from verify_chunks(
                    iter_file_chunks(cached_file), digest, lambda: self._build_mismatch_error(digest)
                )
        else:
            yield from self.fetch_chunks(digest)

    def fetch(self, digest: str) -> bytes:
        """Read the file whose SHA-256 is `digest` from the store itself, verify it, and return its content.

        Unlike `get`, this never uses the local download cache, so it detects damage to the store's own copy.
        """
        if (content := self.volume.read(get_digest_path(digest))) is None:
            raise self.tombstones.build_missing_error(digest)
        if hash_bytes(content) != digest:
            raise self._build_mismatch_error(digest)
        return content

    def fetch_chunks(self, digest: str) -> Iterator[bytes]:
        """Yield the chunks of the file whose SHA-256 is `digest`, without using the local download cache.

        `CheckError` is raised before the first chunk if the file is missing, and after the last if its hash
        does not match.
        """
        with self.volume.translate_errors("read from"), self._open_unverified_file(digest) as file:
            yield from verify_chunks(
                iter_file_chunks(file), digest, lambda: self._build_mismatch_error(digest)
            )

    def get_size(self, digest: str) -> int:
        """Return the size in bytes of the stored file whose SHA-256 is `digest`."""
        if (size := self.volume.get_size(get_digest_path(digest))) is None:
            raise self.tombstones.build_missing_error(digest)
        return size

    def verify_files(self, digests: Collection[str]) -> dict[str, CheckError]:
        """Check in parallel that each of `digests` is the SHA-256 of an intact file in the store.

        Returns:
            The error for each file that is missing or damaged, by digest.
        """
        errors_by_digest: dict[str, CheckError] = {}
        remaining = iter(digests)
        with (
            progress.track_task("Checking stored files", self.get_total_size(digests)) as task,
            ThreadPoolExecutor(_READER_THREADS) as executor,
        ):
            while batch := list(islice(remaining, _MAX_QUEUED_FILES)):
                errors = executor.map(partial(self._find_file_error, task=task), batch)
                errors_by_digest |= {
                    digest: error for digest, error in zip(batch, errors, strict=True) if error
                }
        return errors_by_digest

    def get_total_size(self, digests: Iterable[str]) -> int | None:
        """Return the total bytes of the existing files among `digests`, for a progress bar.

        Return None for a remote store, where each size would cost a request.
        """
        if self.volume.directory is None:
            return None
        total = 0
        for digest in digests:
            with suppress(OSError, CheckError):
                total += (self.volume.directory / get_digest_path(digest)).stat().st_size
        return total

    def put_log(self, name: str, content: bytes) -> None:
        """Store `content`, the log of what an attempt printed, as the file `name` under `logs/`."""
        self.volume.write(f"logs/{name}", [content])

    def get_log(self, name: str) -> bytes | None:
        """Return the content of the attempt log `name`, or None if it does not exist."""
        return self.volume.read(f"logs/{name}")

    def write_snapshot_file(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Return a context manager that yields a file for writing the resume snapshot `name`.

        The file replaces the snapshot only if the block exits without an exception.
        """
        return self.volume.open_for_writing(_get_snapshot_path(name))

    @contextmanager
    def open_snapshot_file(self, name: str) -> Iterator[BinaryIO]:
        """Yield the ZIP file of the resume snapshot `name`, open for reading."""
        if (file := self.volume.open(_get_snapshot_path(name))) is None:
            raise CheckError(f"the snapshot {name} is missing from {self.url}.")
        with self.volume.translate_errors("read from"), file:
            yield file

    def has_snapshot(self, name: str) -> bool:
        """Return whether the resume snapshot `name` exists."""
        return self.volume.get_size(_get_snapshot_path(name)) is not None

    def remove_snapshot(self, name: str) -> None:
        """Remove the resume snapshot `name` and its directory, if they exist."""
        self.volume.remove_file_and_directory(_get_snapshot_path(name))

    def add_registry(self, registry_id: str) -> None:
        """Record that the registry `registry_id` keeps its files in this store."""
        self.volume.write(f"registries/{registry_id}", [])

    def require_matching_registry_id(self, registry_id: str) -> None:
        """Raise `RefusedError` unless this store has a record that the registry `registry_id` uses it."""
        if self.volume.read(f"registries/{registry_id}") is None:
            raise RefusedError(
                f"the store {self.url} does not belong to this registry (ID {registry_id}).\n"
                "Point SEALBOOK_STORE at the store that the registry was created with. If that is lost, "
                "`sealbook repair` restores what it can, and more with --from BACKUP."
            )

    def _open_unverified_file(self, digest: str) -> BinaryIO:
        """Open the stored file whose SHA-256 is `digest`, without checking its content against that hash.

        The caller should read it inside `Volume.translate_errors`, so that I/O errors become `StoreError`.
        """
        if (file := self.volume.open(get_digest_path(digest))) is None:
            raise self.tombstones.build_missing_error(digest)
        return file

    def _find_file_error(self, digest: str, task: progress.Task | None = None) -> CheckError | None:
        try:
            if not self.volume.directory:
                chunks = self.fetch_chunks(digest)
                deque(task.track_chunks(chunks) if task else chunks, maxlen=0)
                return None
            with self.volume.translate_errors("read from"), self._open_unverified_file(digest) as file:
                return (
                    None
                    if self._verified_files.verify_file(file, digest, task)
                    else self._build_mismatch_error(digest)
                )
        except CheckError as error:
            # the traceback's frames would keep the last chunks in memory
            return error.with_traceback(None)

    def _build_mismatch_error(self, digest: str) -> CheckError:
        return CheckError(f"stored file {digest} in {self.url} has been changed. {REPAIR_HINT}")


def get_digest_path(digest: str) -> str:
    """Return the path, relative to the root of a file store, of the file whose SHA-256 is `digest`.

    Raises:
        CheckError: `digest` is not 64 lowercase hexadecimal digits.
    """
    if not (isinstance(digest, str) and DIGEST_PATTERN.fullmatch(digest)):
        raise CheckError(f"{digest!r} is not the hash of a stored file.")
    return f"{digest[:2]}/{digest}"


def _build_concurrent_change_error() -> InputError:
    return InputError(
        "The arrays or the file changed while they were being stored, so nothing was recorded.\n"
        "Store them while no other thread or process writes to them."
    )


def _get_snapshot_path(name: str) -> str:
    return f"snapshots/{name}/snapshot.zip"
