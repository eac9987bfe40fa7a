"""A Python audit hook that records the files that this process opens.

The records go to a "journal", an append-only file that all of a job's processes share. Each entry is a line
of JSON: the action, the path, the file's hash if it is a small file that is being read, and the file's size
and modification time before the action. More is recorded than is needed, and `registry.project.tracing`
filters the entries afterwards.

A job's subprocesses may not have Sealbook installed, so this module uses only the standard library.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.util import source_from_cache
from stat import S_ISREG
from typing import Any

JOURNAL_VARIABLE = "SEALBOOK_JOURNAL"  # names the journal's directory
ENTRIES_FILE, SETTINGS_FILE = "reads", "reads.json"
OUTPUT_FILE = "output"  # what the job and its children print
# holds the size, in decimal, that `OUTPUT_FILE` had when held-out data was first read
EXPOSED_FILE = "exposed"
HELD_OUT_SPLITS_FILE = "splits"  # the real held-out splits that were read, one to a line
USED_SPLITS_FILE = "used"  # the splits, held out or not, of which a file was opened, one to a line
READ, WRITE, SPAWN, FAILED_CHECK = "read", "write", "spawn", "failed check"

# Files up to this size are hashed when opened, since they may be edited while the job runs.
_MAX_EAGER_HASH_BYTES = 1 << 20
_MODULE_SUFFIXES = (".py", ".pyc", ".so")
_SPAWN_EVENTS = frozenset(["subprocess.Popen", "os.system", "os.posix_spawn"])
_EVENTS = _SPAWN_EVENTS | {"open", "import", "os.rename", "sys.excepthook"}

_journal: Journal | None = None
_are_hooks_installed = False
_thread_state = threading.local()


class SplitFiles:
    """The paths of the files, such as images, that are the examples of a study's data splits.

    Args:
        packed: The paths by split and column, as compressed and base64-encoded JSON, or "" if there are none.
            `split_files.serialize_example_file_paths` creates this string.
    """

    def __init__(self, packed: str) -> None:
        splits = json.loads(zlib.decompress(base64.b64decode(packed))) if packed else {}
        self.held_out = {name for name, split in splits.items() if split["held_out"]}
        self.columns: dict[str, dict[str, list[str]]] = {n: split["columns"] for n, split in splits.items()}

    @cached_property
    def paths(self) -> dict[str, set[str]]:
        """The paths of the files that are examples in each data split, by split name."""
        return {name: set().union(*columns.values()) for name, columns in self.columns.items()}

    def find_splits(self, path: str) -> tuple[str, list[str]]:
        """Find the data splits that have the file at the absolute `path` as an example.

        Returns:
            The file's path as those splits list it, which may differ from `path` by a symlinked directory,
            and the names of the splits. If there are none, the result is `path` and an empty list.
        """
        if (
            not (splits := self._list_splits_containing_path(path))
            and path.rpartition("/")[2] in self._file_names
        ):
            path = self._paths_by_real_path.get(_resolve_parent(path), path)
            splits = self._list_splits_containing_path(path)
        return path, splits

    def _list_splits_containing_path(self, path: str) -> list[str]:
        return [name for name, paths in self.paths.items() if path in paths]

    @cached_property
    def _file_names(self) -> set[str]:
        return {path.rpartition("/")[2] for paths in self.paths.values() for path in paths}

    @cached_property
    def _paths_by_real_path(self) -> dict[str, str]:
        return {_resolve_parent(path): path for paths in self.paths.values() for path in paths}


class Journal:
    """Appends this process's file accesses to a log in `directory` that all of a job's processes share.

    Each combination of an action (read or write) and a path is appended only once.
    """

    def __init__(self, directory: str) -> None:
        self._directory, self._entries_path = directory, os.path.join(directory, ENTRIES_FILE)
        with open(os.path.join(directory, SETTINGS_FILE)) as file:
            self._settings = settings = json.load(file)
        self._root_prefixes = tuple(root.rstrip("/") + "/" for root in settings["folders"])
        self._excluded_prefixes = tuple(settings["left_out"])
        self._source_suffixes = tuple(settings["source_suffixes"])
        self._data_files, self._exposing = set(settings["data_files"]), set(settings["exposing"])
        self._recorded: set[tuple[str, str]] = set()
        self._read_offset = 0
        tracking = settings.get("tracking")  # a loader has none
        self._split_files = SplitFiles(tracking["project"].get("split_files", "") if tracking else "")
        self._used_splits: set[str] = set()

    def load_new_entries(self) -> None:
        """Read the file accesses that the job's other processes have logged, to avoid logging them again.

        Without this, the data loader workers that are started in each epoch would repeat the same entries.
        """
        with suppress(OSError, ValueError), open(self._entries_path, "rb") as file:
            file.seek(self._read_offset)
            for line in file:
                action, path, *_ = json.loads(line)
                self._recorded.add((action, path))
                self._read_offset += len(line)

    def handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record the file access, subprocess or uncaught exception that the audit `event` reports."""
        if event in _SPAWN_EVENTS:
            self._append_entry(SPAWN, "", None, None)
        elif event == "sys.excepthook":
            self._record_failure(*arguments[2:])
        elif event == "os.rename":
            self._record_access(WRITE, self._resolve_project_path(arguments[1]))
        elif event == "import":  # the event has a file name only for an extension module
            self._record_access(READ, self._resolve_project_path(arguments[1]))
        else:
            self._record_open(arguments[0], arguments[1] or "", arguments[2])

    def _record_open(self, raw_path: Any, mode: str, flags: int) -> None:
        is_read = not (flags & (os.O_WRONLY | os.O_TRUNC) or "w" in mode or "a" in mode)
        is_write = flags & (os.O_WRONLY | os.O_RDWR) or "w" in mode or "a" in mode
        if is_read and self._split_files.columns and self._record_example_read(raw_path):
            is_read = False
        if (is_read or is_write) and (path := self._resolve_project_path(raw_path)):
            if path.endswith(".pyc") and "/__pycache__/" in path:
                path = _resolve_bytecode_source(path)
            if is_read:
                self._record_access(READ, path)
            if is_write:
                self._record_access(WRITE, path)

    def _record_example_read(self, raw_path: Any) -> bool:
        """Record a read of the file `raw_path` if it is one of the examples of a data split.

        If the job is allowed to read that split, the split is recorded as used. Otherwise the read is
        recorded like that of any other project file.

        Returns:
            Whether the file is an example of any data split.
        """
        if raw_path is None or isinstance(raw_path, int):
            return False
        path, splits = self._split_files.find_splits(os.path.abspath(os.fsdecode(raw_path)))
        if not splits:
            return False
        held_out = self._split_files.held_out
        readable = [name for name in splits if name in self._settings["tracking"]["readable"]]
        if not readable:
            self._data_files.add(path)
            self._record_access(READ, path)
        elif self._exposing and self._may_contain_held_out_data(path):
            mark_job_exposed(self._directory)
        for name in [name for name in readable if name not in held_out] or readable:
            if name not in self._used_splits:
                if name in held_out:
                    mark_job_exposed(self._directory)
                for file_name in (
                    (HELD_OUT_SPLITS_FILE, USED_SPLITS_FILE) if name in held_out else (USED_SPLITS_FILE,)
                ):
                    with open(os.path.join(self._directory, file_name), "a", encoding="utf-8") as file:
                        file.write(f"{name}\n")
                self._used_splits.add(name)
        return True

    def _record_failure(self, error: BaseException, traceback: Any) -> None:
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        is_check = isinstance(error, AssertionError) or type(error).__name__ == "CheckError"
        if is_check and traceback and os.path.lexists(os.path.join(self._directory, EXPOSED_FILE)):
            file = traceback.tb_frame.f_code.co_filename
            if os.path.isfile(file) and self._resolve_project_path(file):
                self._append_entry(FAILED_CHECK, "", None, None)

    def _resolve_project_path(self, raw_path: Any) -> str | None:
        if raw_path is None or isinstance(raw_path, int):
            return None
        path = os.path.abspath(os.fsdecode(raw_path))
        if "/site-packages/" in path or (
            path.startswith(self._excluded_prefixes) and path not in self._data_files
        ):
            return None
        if path.startswith(self._root_prefixes) or path in self._data_files:
            return path
        directory, file_name = os.path.split(path)
        path = os.path.join(os.path.realpath(directory), file_name)
        if path.startswith(self._excluded_prefixes):
            return None
        if file_name.startswith("__init__.") and file_name.endswith(_MODULE_SUFFIXES):
            # An editable install may be found by a finder of its own, and not through `sys.path`.
            self._root_prefixes += (os.path.dirname(path).replace("/__pycache__", "") + "/",)
        path_entries = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry)
        import_prefixes = tuple(resolve_directory(entry) + "/" for entry in path_entries)
        return (
            path
            if path.startswith(self._root_prefixes + import_prefixes)
            or file_name.endswith(_MODULE_SUFFIXES)
            or path in self._data_files
            else None
        )

    def _record_access(self, action: str, path: str | None) -> None:
        if path is None or (action, path) in self._recorded:
            return
        status = digest = None
        with suppress(OSError):
            status = os.stat(path)
        if action == READ:
            if status is None or not S_ISREG(status.st_mode) or (WRITE, path) in self._recorded:
                return
            if self._may_contain_held_out_data(path):
                mark_job_exposed(self._directory)
            if status.st_size <= _MAX_EAGER_HASH_BYTES and self._settings["hashing"]:
                digest = self._hash_file(path)
        if len(self._recorded) <= self._settings["limit"] or path.endswith(self._source_suffixes):
            self._append_entry(action, path, digest, status)

    def _may_contain_held_out_data(self, path: str) -> bool:
        if self._settings["sealed"] and path in self._data_files:
            return True
        if not self._exposing:
            return False
        name = os.path.relpath(path, self._settings["root"]).encode(errors="backslashreplace")
        return hashlib.sha256(name).hexdigest()[:32] in self._exposing

    def _hash_file(self, path: str) -> str | None:
        """Return the SHA-256 of the file at `path`, or None if it is unreadable.

        The result must equal that of `registry.formats.project_files.hash_project_file`.
        """
        with suppress(OSError), open(path, "rb") as file:
            content = file.read()
            return hashlib.sha256(
                content.replace(b"\r\n", b"\n") if path.endswith(self._source_suffixes) else content
            ).hexdigest()
        return None

    def _append_entry(
        self, action: str, path: str, digest: str | None, status: os.stat_result | None
    ) -> None:
        if (action, path) not in self._recorded:
            self._recorded.add((action, path))
            stamp = status and [status.st_size, status.st_mtime_ns]
            with suppress(OSError), open(self._entries_path, "ab", buffering=0) as file:
                file.write(json.dumps([action, path, digest, stamp]).encode() + b"\n")


@cache
def resolve_directory(path: str) -> str:
    """Return the absolute directory `path` with its symlinks resolved.

    The result is cached, so the symlinks in `path` must not change.
    """
    return os.path.realpath(path)


def _resolve_parent(path: str) -> str:
    directory, _, file_name = path.rpartition("/")
    return f"{resolve_directory(directory or '/')}/{file_name}"


def mark_job_exposed(directory: str) -> None:
    """Record that a job is about to read held-out data, unless that has been recorded already.

    This creates a marker file that holds the number of bytes that the job has printed so far. Anything that
    the job prints after that offset may contain held-out values.

    Args:
        directory: The directory that all of the job's processes share, in which the marker file is created.
    """
    if os.path.lexists(path := os.path.join(directory, EXPOSED_FILE)):
        return
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the job may have replaced or closed it
            stream.flush()
    # The size is read first, since another process may print held-out values once the marker exists.
    size = os.path.getsize(os.path.join(directory, OUTPUT_FILE))
    with suppress(FileExistsError), open(path, "x") as marker_file:
        marker_file.write(str(size))


def start_journal(directory: str) -> Journal:
    """Start logging this process's file accesses to a file in `directory`, and return the logging object."""
    global _journal, _are_hooks_installed
    _journal = Journal(directory)
    if not _are_hooks_installed:  # neither hook can be removed
        _are_hooks_installed = True
        sys.addaudithook(_on_audit_event)
        os.register_at_fork(before=lambda: _journal.load_new_entries() if _journal else None)
    return _journal


def stop_journal() -> None:
    """Stop recording this process's file accesses."""
    global _journal
    _journal = None


def join_parent_journal() -> None:
    """Start logging this subprocess's file accesses to the log of the job that started it.

    This does nothing if no job started this process, or if that job has ended.
    """
    with suppress(KeyError, OSError):
        start_journal(os.environ[JOURNAL_VARIABLE]).load_new_entries()


@contextmanager
def pause_journal() -> Iterator[None]:
    """Stop recording this thread's file accesses within the block.

    Use this when Sealbook itself opens files, so that they do not count as read by the job.
    """
    was_paused, _thread_state.is_paused = getattr(_thread_state, "is_paused", False), True
    try:
        yield
    finally:
        _thread_state.is_paused = was_paused


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (journal := _journal) and not getattr(_thread_state, "is_paused", False):
        _thread_state.is_paused = True  # recording opens files too
        try:
            journal.handle_audit_event(event, arguments)
        finally:
            _thread_state.is_paused = False


def _resolve_bytecode_source(bytecode_path: str) -> str | None:
    """Return the path of the source of the `.pyc` file `bytecode_path`, or None if there is no source.

    Python does not open a module's source if the `.pyc` file matches its size and modification time in
    seconds, so a read of the `.pyc` file must be recorded as a read of the source.

    Raises:
        FileNotFoundError: importlib is opening a `.pyc` file that is older than its source. This error makes
            Python compile the source instead.
    """
    try:
        source_path = source_from_cache(bytecode_path)
        is_older = os.stat(bytecode_path).st_mtime_ns < os.stat(source_path).st_ctime_ns
    except (OSError, ValueError):
        return None
    # The opener's frame is above this one, `_record_open`, `handle_audit_event` and `_on_audit_event`.
    if is_older and "importlib" in sys._getframe(4).f_code.co_filename:
        # The bytecode may be stale, and the trace would then name source that never ran. This error makes
        # Python compile the source.
        raise FileNotFoundError(bytecode_path)
    return source_path
