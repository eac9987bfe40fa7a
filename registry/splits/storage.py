"""Writes a split's data, and a file of its examples' hashes, to the file store in bounded memory."""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

from registry import progress
from registry.errors import CheckError
from registry.formats import arrays, example_digests_v1, example_digests_v2
from registry.formats.array_file import ArrayFile
from registry.model.data import Split
from registry.store.chunks import hash_chunks
from registry.store.store import Store


def store_split(store: Store, split: Split, known_digests: Collection[str]) -> str:
    """Store the data of `split` and its digest file, and return the SHA-256 of the digest file.

    A digest file holds the hashes of the split's examples, by which splits are compared.

    Args:
        known_digests: The SHA-256 of each digest file already recorded for this data. If one of those files
            is intact and in the current format (2), it is reused.
    """
    stop_event = Event()
    # Hashing and writing release the GIL, so they run while the digests are computed.
    with ThreadPoolExecutor(1) as executor:
        try:
            write_future = executor.submit(store_split_data, store, split, stop_event)
            if usable := [
                digest for digest in sorted(known_digests) if _is_intact_format_2_file(store, digest)
            ]:
                write_future.result()
                return usable[0]
            with _compute_digest_file(split.columns, f'split "{split.name}"') as file:
                write_future.result()
                return store.put_stream(file.iter_chunks, file.size)
        finally:
            stop_event.set()  # so that Ctrl-C does not wait for the rest of the split


def store_split_data(store: Store, split: Split, stop_event: Event | None = None) -> None:
    """Store the data of the loaded `split`, unless the store already has an intact copy.

    Raises:
        CancelledError: `stop_event` was set during the write.
    """
    if split.content is None:
        raise ValueError(f'split "{split.name}" was not loaded')
    with progress.track_task(f'Storing split "{split.name}"', split.content.size) as task:
        store.put_chunks(
            split.sha256,
            _iter_chunks_until_stopped(stop_event or Event(), task.track_chunks(split.content.iter_chunks())),
        )


def restore_digest_files(store: Store, data_sha256: str, digest_hashes: Iterable[str]) -> set[str]:
    """Recompute lost digest files (files of example hashes) from a split's data, and store them.

    Args:
        data_sha256: The hash of the split's data file in `store`.
        digest_hashes: The hashes of the digest files to restore.

    Returns:
        Those of `digest_hashes` whose files could be reproduced.
    """
    missing, restored = set(digest_hashes), set()
    for chunks in _recompute_digest_files(store.get_buffer(data_sha256)) if missing else ():
        if hash_chunks(chunks()) in missing:
            restored.add(store.put_stream(chunks))
        if restored == missing:
            break
    return restored


def _recompute_digest_files(split_file: bytes | memoryview) -> Iterator[Callable[[], Iterable[bytes]]]:
    """Compute the file of example hashes for the encoded split `split_file` in each format, newest first.

    Yields:
        For each format, a function that returns the file's chunks. It is valid only until the next iteration.
    """
    with _compute_digest_file(arrays.decode_arrays(split_file), "a stored split") as file:
        yield file.iter_chunks
    format_1_file = example_digests_v1.encode_digest_file_v1(split_file)
    yield lambda: [format_1_file]


def _iter_chunks_until_stopped(stop_event: Event, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if stop_event.is_set():
            raise CancelledError
        yield chunk


@contextmanager
def _compute_digest_file(columns: arrays.Arrays, description: str) -> Iterator[ArrayFile]:
    total = sum(column.size for column in columns.values())
    with (
        progress.track_task(f"Digesting the examples of {description}", total, "values") as task,
        example_digests_v2.build_digest_file(columns, task.advance) as file,
    ):
        yield file


def _is_intact_format_2_file(store: Store, digest: str) -> bool:
    """Return whether the file with the hash `digest` is an intact file of example hashes in format 2.

    The file in `store` itself is verified, and not a locally cached copy.
    """
    with suppress(CheckError):
        return (
            not store.verify_files([digest])
            and example_digests_v2.read_digest_file(store.get_buffer(digest)) is not None
        )
    return False
