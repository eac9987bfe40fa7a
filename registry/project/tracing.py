"""Records which project files the Python code of a job, or of a data loader, opens."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from registry import limits
from registry.formats.project_files import SOURCE_SUFFIXES, UNKNOWN_HASH
from registry.model.project import FileTrace, OpenedFile, Project, ReadKind, TraceSettings
from registry.project import inherited_reads, split_files
from registry.project.boundary import ProjectBoundary, is_source_or_config
from registry.project.hash_cache import FileHashCache
from registry.project.startup import sealbook_journal as journal

# Native code writes these, bypassing the audit hook: torch.save, safetensors, pyarrow, h5py.
NATIVE_WRITE_SUFFIXES = (
    ".arrow",
    ".bin",
    ".ckpt",
    ".feather",
    ".h5",
    ".hdf5",
    ".parquet",
    ".pt",
    ".pth",
    ".safetensors",
)
CLOCK_TOLERANCE_SECONDS = 0.02  # file timestamps come from a clock that lags by up to a tick
_MAX_HASHED_WRITE_BYTES = 64_000_000


@dataclass
class _JournalEntries:
    """The parsed log of the file accesses of a job's processes.

    Each access has a stamp: the file's size and modification time before the access, or None if the file did
    not exist.

    Attributes:
        reads: The hash (if it was computed) and the stamp of each file that was read, by path.
        writes: The stamp of each file that was opened for writing, by path.
        spawned: Whether the job started a subprocess.
        failed_check: Whether a process died of an AssertionError or a CheckError in project code, after the
            job had read held-out data.
    """

    reads: dict[str, tuple[str | None, list[int]]] = field(default_factory=dict)
    writes: dict[str, list[int] | None] = field(default_factory=dict)
    spawned: bool = False
    failed_check: bool = False


@contextmanager
def trace_files(directory: Path, tracking: TraceSettings) -> Iterator[None]:
    """Log the files that are opened within the `with` block to a file in `directory`.

    `collect_trace` reads that log afterwards, which works even if this process was killed.

    Args:
        tracking: The project's location, and the stage's settings for which files to record.
    """
    boundary = ProjectBoundary(tracking.project)
    with FileHashCache() as hashes:
        declared_hashes = [
            (path, hashes.get_hash(path)) for path in boundary.list_declared_files(tracking.files)
        ]
    settings = {
        "tracking": asdict(tracking),
        "began": time.time(),
        "declared": [(path, digest, os.path.getmtime(path)) for path, digest in declared_hashes if digest],
        "data_files": tracking.project.data_files,
        "sealed": tracking.sealed,
        "exposing": tracking.exposing,
    }
    with _open_journal(
        directory, boundary, {"folders": boundary.list_root_directories(), "hashing": True, **settings}
    ):
        yield


@contextmanager
def trace_loader_reads(boundary: ProjectBoundary) -> Iterator[list[str]]:
    """Record the files that a data loader reads within the `with` block.

    Args:
        boundary: Decides which paths are omitted, such as credentials and the Python installation. A file is
            not omitted merely because it is outside the project's root.

    Yields:
        An empty list, which is filled with the files' paths when the block exits.
    """
    paths: list[str] = []
    settings = {"folders": ["/"], "hashing": False, "data_files": [], "sealed": False, "exposing": []}
    with tempfile.TemporaryDirectory() as directory:
        with _open_journal(Path(directory), boundary, settings), _isolate_forkserver():
            yield paths
        paths += filter(boundary.includes_file, _read_journal(Path(directory)).reads)


def collect_trace(
    directory: Path, *, skip_large_files: bool = False, quiet: bool = False, end_time: float | None = None
) -> FileTrace | None:
    """Return the project files that a job has read and written so far, or None if the job never started.

    Args:
        directory: The directory in which `trace_files` logs the job's file accesses.
        skip_large_files: Whether to avoid hashing any file now. Reads of files that were too large to hash
            when they were opened are then omitted, and written files have no hash.
        quiet: Whether to omit the warning that the job opened more than `MAX_PROJECT_FILES` files.
        end_time: The Unix time at which the job ended. The default is now.
    """
    try:
        settings = json.loads((directory / journal.SETTINGS_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    tracking_fields = settings["tracking"]
    tracking = split_files.add_sealed_data_files(
        TraceSettings(**tracking_fields | {"project": Project(**tracking_fields["project"])})
    )
    boundary, entries = ProjectBoundary(tracking.project), _read_journal(directory)
    ignored, start_time = boundary.compile_ignore_patterns(tracking.ignore), settings["began"]
    declared = {path: (digest, modified) for path, digest, modified in settings["declared"]}
    written = {
        path
        for path, initial_stamp in entries.writes.items()
        if _get_file_size_and_mtime(path) != initial_stamp
    }
    written |= {
        path
        for path, (_, stamp) in entries.reads.items()
        if stamp[1] / 1e9 >= start_time - CLOCK_TOLERANCE_SECONDS
        and path not in declared
        and _may_be_untraced_write(boundary.to_recorded_name(path), entries)
    }
    with FileHashCache() as hashes:
        hashes_and_times = declared | {
            path: (
                digest or (_get_file_size_and_mtime(path) == stamp and hashes.get_hash(path)) or UNKNOWN_HASH,
                stamp[1] / 1e9,
            )
            for path, (digest, stamp) in entries.reads.items()
            if (digest or not skip_large_files)
            and (path in tracking.project.data_files or path in declared or boundary.includes_file(path))
        }
        reads = [
            OpenedFile(
                name, digest, modified, _classify_read(path, tracking, declared), rewritten=path in written
            )
            for path, (digest, modified) in hashes_and_times.items()
            if not ignored.match(name := boundary.to_recorded_name(path))
        ]
        writes = {
            name: hashes.get_hash(path)
            if current_stamp[0] <= _MAX_HASHED_WRITE_BYTES and not skip_large_files
            else None
            for path in sorted(written)
            if boundary.includes_file(path)
            and not ignored.match(name := boundary.to_recorded_name(path))
            and (current_stamp := _get_file_size_and_mtime(path))
        }
    if len(entries.reads) + len(entries.writes) >= limits.MAX_PROJECT_FILES and not (
        skip_large_files or quiet
    ):
        print(
            f"This job opened over {limits.MAX_PROJECT_FILES:,} project files, and the rest are not tracked. "
            "List those that matter under the stage's `files`.",
            file=sys.stderr,
        )
    return FileTrace(
        tracking,
        start_time,
        end_time or time.time(),
        inherited_reads.merge_inherited_reads(directory, reads),
        writes,
    )


def has_subprocess_check_failure(directory: Path) -> bool:
    """Return whether a job's Python subprocess died of an AssertionError or a CheckError in project code.

    Only a failure after the job had read held-out data counts.

    Args:
        directory: The directory in which `trace_files` logs the job's file accesses.
    """
    return _read_journal(directory).failed_check


def _classify_read(path: str, tracking: TraceSettings, declared: Container[str]) -> ReadKind:
    return (
        ReadKind.DATA
        if path in tracking.project.data_files
        else ReadKind.DECLARED
        if path in declared
        else ReadKind.READ
    )


def _may_be_untraced_write(name: str, entries: _JournalEntries) -> bool:
    """Return whether the file `name`, which changed during a job, was probably written by the job itself.

    Writes by native code and by non-Python subprocesses are not logged, so this is a heuristic. It is true if
    native code usually writes the file's format, such as `.pt`. It is also true if the job started a
    subprocess and the file is neither source code nor a config.

    Args:
        entries: The parsed log of the job's file accesses, which records whether the job started a
            subprocess.
    """
    return name.endswith(NATIVE_WRITE_SUFFIXES) or (entries.spawned and not is_source_or_config(name))


@contextmanager
def _open_journal(directory: Path, boundary: ProjectBoundary, settings: dict[str, object]) -> Iterator[None]:
    common = {
        "root": boundary.project.root,
        "left_out": [*boundary.excluded_prefixes, f"{directory}/"],
        "source_suffixes": SOURCE_SUFFIXES,
        "limit": limits.MAX_PROJECT_FILES,
    }
    (directory / journal.SETTINGS_FILE).write_text(json.dumps(common | settings))
    with (
        set_environment_variable(journal.JOURNAL_VARIABLE, str(directory)),
        prepend_python_path(os.path.dirname(journal.__file__)),
    ):
        journal.start_journal(str(directory))
        try:
            yield
        finally:
            journal.stop_journal()


@contextmanager
def _isolate_forkserver() -> Iterator[None]:
    """Make `multiprocessing` use a new fork server within the block, and stop that server afterwards.

    A fork server keeps the environment, the modules and the file access log that it started with. A server
    left over from the user's code or from an earlier data loader would therefore start workers whose file
    accesses are not recorded for the current loader.
    """
    from multiprocessing import forkserver

    server: Any = forkserver._forkserver
    saved_state = dict(vars(server))
    server._forkserver_pid = None
    try:
        yield
    finally:
        if server._forkserver_pid is not None:
            os.kill(server._forkserver_pid, signal.SIGKILL)  # `_stop` alone would wait for unjoined workers
            server._stop()
        vars(server).update(saved_state)


def prepend_python_path(directory: str) -> AbstractContextManager[None]:
    """Return a context manager that prepends `directory` to the PYTHONPATH of new subprocesses."""
    return set_environment_variable(
        "PYTHONPATH", os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))
    )


@contextmanager
def set_environment_variable(name: str, value: str) -> Iterator[None]:
    """Set the environment variable `name` to `value` within the block, and restore it afterwards."""
    previous_value, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous_value


def _read_journal(directory: Path) -> _JournalEntries:
    entries = _JournalEntries()
    # A process that was killed may have left half a line.
    with suppress(FileNotFoundError, ValueError), (directory / journal.ENTRIES_FILE).open("rb") as file:
        for action, path, digest, stamp in map(json.loads, file):
            if action == journal.SPAWN:
                entries.spawned = True
            elif action == journal.FAILED_CHECK:
                entries.failed_check = True
            elif action == journal.WRITE:
                entries.writes.setdefault(path, stamp)
            elif path not in entries.writes:  # a job does not depend on what it wrote itself
                entries.reads.setdefault(path, (digest, stamp))
    return entries


def _get_file_size_and_mtime(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
