"""Storing a job's files, directories and arrays, and copying stored files for a downstream job."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from registry import limits
from registry.display import escape_control_characters
from registry.errors import InputError
from registry.formats.arrays import build_array_file
from registry.job import kinds
from registry.job.file_discovery import MAX_FILE_BYTES, DiscoveredFiles, SourceFile, discover_files
from registry.job.running import RunningJob
from registry.redaction.file_contents import redact_file
from registry.redaction.scanner import ScanDepth, SecretError
from registry.store.chunks import iter_file_chunks, split_into_chunks
from registry.store.file_listing import FileListing, ListingEntry, is_safe_relative_path
from registry.store.volume import StoreError

type Content = str | os.PathLike[str] | bytes | bytearray | memoryview

_MAX_LISTED_EXCLUSIONS = 10


def record_file(job_state: RunningJob, name: str, content: Content, recorded_names: set[str]) -> None:
    """Store a file, directory or bytes as an output of a running job. This implements `Job.file`.

    Args:
        name: The name under which later jobs can request the output.
        content: The path of the file or directory, or the bytes.
        recorded_names: The names that the job has already used, to which `name` is added. A repeated name is
            refused before anything is stored.

    Raises:
        InputError: `name` is invalid or repeated, or `content` cannot be stored.
    """
    if not is_safe_relative_path(limits.validate_name("A file's name", name)):
        raise InputError.quoting(
            'A file\'s name must be like "model" or "figures/loss.png"', f", not {name!r}"
        )
    if name in recorded_names:
        raise InputError.quoting(
            "This job has already recorded the file", f" with name {name}", ". Each is recorded once."
        )
    if isinstance(content, bytes | bytearray | memoryview):
        view = memoryview(content)
        limits.require_within_limit("The size of a stored file, in bytes,", view.nbytes, MAX_FILE_BYTES)
        entry = _store_file(
            job_state, PurePosixPath(name).name, view.nbytes, partial(split_into_chunks, view)
        )
        listing = FileListing([entry], is_directory=False)
    elif isinstance(content, str | os.PathLike):
        listing = _store_file_or_directory(job_state, os.fsdecode(content))
    else:
        raise InputError(
            f"job.file takes a path or bytes, not {type(content).__name__}. Save it to a file first."
        )
    common_columns = {"name": name, "in_folder": int(listing.is_directory)}
    job_state.add(
        kinds.FILE,
        (common_columns | vars(entry) | {"position": index} for index, entry in enumerate(listing.entries)),
    )
    recorded_names.add(name)


def store_arrays(job_state: RunningJob, values: Mapping[Any, Any]) -> str:
    """Store the arrays in `values` as a safetensors file, and return the file's SHA-256 hash.

    Raises:
        SecretError: An array of strings contains a known credential, such as an API token.
    """
    file = build_array_file(values)
    if secret := job_state.secrets.get_scanner().find_secret_in_chunks(
        file.iter_text_chunks(), ScanDepth.KNOWN_VALUES
    ):
        raise SecretError.build("a text among the arrays that this job stores", secret, "Leave it out.")
    return job_state.registry.store.put_stream(file.iter_chunks, file.size)


def copy_stored_file(job_state: RunningJob, name: str, listing: FileListing) -> Path:
    """Copy a stored file or directory to a temporary location for a running job, and return the copy's path.

    The copy is removed when the job ends. Reading it does not count as reading one of the project's files.

    Args:
        name: The name under which the file or directory was stored.
        listing: The relative path and content hash of each file to copy.

    Raises:
        StoreError: The copy cannot be written.
    """
    base_name = PurePosixPath(name if listing.is_directory else str(listing.entries[0].path)).name
    try:
        target = Path(tempfile.mkdtemp(prefix="file-", dir=job_state.attempt_path), base_name)
        listing.extract_to(job_state.registry.store, target)
    except OSError as error:
        raise StoreError(
            f"cannot copy a stored file to {job_state.attempt_path}: {error.strerror or error}.\n"
            "SEALBOOK_CACHE can name a directory on another disk."
        ) from None
    return target


def _store_file_or_directory(job_state: RunningJob, source_path: str) -> FileListing:
    registry_files = job_state.order.tracking.project.registry_files
    discovered, entries = discover_files(source_path, registry_files), []
    for file in discovered.files:
        try:
            entries.append(_store_file(job_state, file.path, file.size, partial(_read_file_chunks, file)))
        except SecretError:
            if not discovered.is_directory:
                raise
            notice = (
                f"{source_path} is stored without {file.path}, which holds a secret that cannot be redacted."
            )
            print(escape_control_characters(notice), file=sys.stderr)
    if not entries:
        raise InputError.quoting("The directory", f" {source_path}", " holds no file without a secret.")
    if discover_files(source_path, registry_files).files != discovered.files:
        raise _build_file_changed_error(source_path)
    _report_excluded_paths(discovered, source_path)
    return FileListing(entries, discovered.is_directory)


def _store_file(
    job_state: RunningJob, path: str, size: int, read_chunks: Callable[[], Iterator[bytes]]
) -> ListingEntry:
    scanner, store = job_state.secrets.get_scanner(), job_state.registry.store
    scanner.require_no_secrets(path, "the file name", "Rename it.")
    if redacted := redact_file(scanner, path, read_chunks):
        return ListingEntry(path, len(redacted), store.put(redacted))
    return ListingEntry(path, size, store.put_stream(read_chunks, size))


def _read_file_chunks(source_file: SourceFile) -> Iterator[bytes]:
    try:
        with source_file.absolute_path.open("rb") as file:
            yield from iter_file_chunks(file)
            if file.tell() != source_file.size:
                raise _build_file_changed_error(source_file.absolute_path)
    except OSError as error:
        raise InputError.quoting(
            "Cannot read the file", f" {source_file.absolute_path}", f": {error.strerror}."
        ) from None


def _build_file_changed_error(path: object) -> InputError:
    return InputError.quoting(
        "The file or directory",
        f" {path}",
        " changed while it was being stored, so it was not recorded.\n"
        "Close it first, and give each job its own directory, such as a tempfile.TemporaryDirectory().",
    )


def _report_excluded_paths(discovered: DiscoveredFiles, source_path: str) -> None:
    if discovered.excluded_paths:
        names = ", ".join(
            discovered.excluded_paths[:_MAX_LISTED_EXCLUSIONS]
            + ["..."] * bool(discovered.excluded_paths[_MAX_LISTED_EXCLUSIONS:])
        )
        notice = f"{source_path} was stored without its credentials, caches and tool directories: {names}"
        print(escape_control_characters(notice), file=sys.stderr)
