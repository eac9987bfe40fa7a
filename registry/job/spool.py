"""The spool: JSON Lines files through which a job's child processes pass rows to its main process.

Each child appends to its own file in the attempt's directory. Logged metrics go to separate files instead
(see `metric_file`), although a snapshot of the job stores them in this module's format too.
"""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from registry.db import schema
from registry.errors import RefusedError

_PREFIX, _CLOSED_MARKER = "spool-", "spooled"
# Two actions are markers in a process's file. The first means that a snapshot was restored, which replaces
# all earlier entries. The second means that the process resumed later, so its earlier entries may repeat the
# snapshot's.
_RESTORED_ACTION, _RESUMED_ACTION = "restored", "asked"
_MARKER_SUFFIXES = tuple(
    f', "{action}", [null]]\n'.encode() for action in (_RESTORED_ACTION, _RESUMED_ACTION)
)


class JobClosedError(RefusedError):
    """A process or thread tried to record something after its job had ended."""

    def __init__(
        self,
        message: str = "this process or thread outlived its job, so what it records cannot be kept.\n"
        "Wait for subprocesses and daemon threads before the stage returns.",
    ) -> None:
        super().__init__(message)


class SpoolEntry(NamedTuple):
    """One call of a `RunningJob` method, to be replayed in the job's main process."""

    job_id: int
    action: str  # the method of `RunningJob` that was called
    arguments: list[Any]

    @property
    def is_progress(self) -> bool:
        """Whether the entry reports the job's progress."""
        return self.action == "note" and self.arguments[0] == "progress"

    @property
    def is_lineage(self) -> bool:
        """Whether this entry records that the job read a data split or an output of an upstream job."""
        return self.action == "add" and self.arguments[0] == schema.reading.name

    def encode_line(self) -> bytes:
        """Return the entry as one line of JSON."""
        return json.dumps(self).encode() + b"\n"


def write_entry(attempt_path: Path, entry: SpoolEntry) -> None:
    """Append `entry` to the file through which this child process passes records to its job's main process.

    Raises:
        JobClosedError: The job has ended.
    """
    with suppress(FileNotFoundError):
        append_entry(attempt_path / _get_process_file_name(os.getpid()), entry)
    # Checked last, so that an entry that raises no error was written before the spool closed.
    require_spool_open(attempt_path)


def require_spool_open(attempt_path: Path) -> None:
    """Raise `JobClosedError` if the job that uses the directory `attempt_path` no longer accepts records.

    That is the case once `close_spool` has been called, or the directory has been removed.
    """
    if (attempt_path / _CLOSED_MARKER).exists() or not attempt_path.exists():
        raise JobClosedError


def append_entry(path: Path, entry: SpoolEntry) -> None:
    """Append `entry` to the file `path` as one line of JSON.

    The write is unbuffered, because a process pool may terminate its workers without warning.
    """
    with path.open("ab", buffering=0) as file:
        file.write(entry.encode_line())


def read_entries(path: Path) -> Iterator[SpoolEntry]:
    """Yield the entries in the file `path`, ignoring an incomplete last line."""
    return map(_parse_entry, _read_lines(path))


def restore_child_entries(attempt_path: Path, job_id: int, entries: Iterable[SpoolEntry]) -> None:
    """Replace what a job's child processes have recorded with the records saved by an earlier attempt.

    Args:
        attempt_path: The current attempt's directory, which holds the child processes' record files.
        entries: The `RunningJob` method calls that the child processes of the earlier attempt made.
    """
    for path in attempt_path.glob(f"{_PREFIX}*"):
        append_entry(path, SpoolEntry(job_id, _RESTORED_ACTION, [None]))
    with (temporary_path := attempt_path / f"new-{_get_restored_file_name(job_id)}").open("wb") as file:
        file.writelines(entry.encode_line() for entry in entries)
    temporary_path.replace(attempt_path / _get_restored_file_name(job_id))


def mark_process_resumed(attempt_path: Path, job_id: int) -> None:
    """Append a marker to this child process's file of records, to note that it has resumed from a snapshot.

    When the file is read, the entries before the marker are skipped if the snapshot has identical ones.
    """
    if (path := attempt_path / _get_process_file_name(os.getpid())).exists():
        append_entry(path, SpoolEntry(job_id, _RESUMED_ACTION, [None]))


def _get_restored_file_name(job_id: int) -> str:
    return f"{_PREFIX}0-{job_id}"  # sorts before the files of the processes


@cache
def get_process_key(pid: int) -> str:
    """Return the identifier of the process `pid` that is used in the names of its row and metric files.

    It starts with the time of the first call for `pid`, so the files sort by when each process began to
    record.
    """
    return f"{time.time_ns()}-{pid}"


def _get_process_file_name(pid: int) -> str:
    return f"{_PREFIX}{get_process_key(pid)}"


class SpoolTailer:
    """Incrementally reads the files in which a job's child processes pass rows to its main process."""

    def __init__(self, attempt_path: Path) -> None:
        self._attempt_path = attempt_path
        self._offsets: dict[str, int] = {}

    def read_new_entries(self) -> Iterator[SpoolEntry]:
        """Yield the records that the job's child processes have written since the previous call."""
        for name, size in _get_file_sizes(self._attempt_path).items():
            for line in _read_lines(self._attempt_path / name, self._offsets.get(name, 0), size):
                self._offsets[name] = self._offsets.get(name, 0) + len(line)
                yield _parse_entry(line)


def close_spool(attempt_path: Path) -> None:
    """Create a marker file in `attempt_path` to signal that the job accepts no more records.

    A child process that records something afterwards gets `JobClosedError`.
    """
    (attempt_path / _CLOSED_MARKER).touch()


def _get_file_sizes(attempt_path: Path) -> dict[str, int]:
    """Return the size in bytes of each child process's file of records in `attempt_path`, by file name.

    The files are ordered by when each process began to record.
    """
    names = sorted(name for name in os.listdir(attempt_path) if name.startswith(_PREFIX))  # noqa: PTH208
    return {name: (attempt_path / name).stat().st_size for name in names}


def read_all_entries(attempt_path: Path) -> Iterator[SpoolEntry]:
    """Yield the `RunningJob` method calls that a job's child processes wrote to files in `attempt_path`.

    The calls are grouped by process. If the job resumed from a snapshot of an earlier attempt, calls that
    were made before it resumed are skipped if the snapshot supersedes them or contains identical ones.
    """
    for name, size in _get_file_sizes(attempt_path).items():
        yield from _read_deduplicated_entries(attempt_path / name, size)


def _read_deduplicated_entries(path: Path, size: int) -> Iterator[SpoolEntry]:
    marker_indexes: dict[tuple[str, int], int] = {}  # the index of the last marker, by action and job
    for index, line in enumerate(_read_lines(path, 0, size)):
        if line.endswith(_MARKER_SUFFIXES):
            marker = _parse_entry(line)
            marker_indexes[marker.action, marker.job_id] = index
    repeated = {
        job_id: set(islice(_read_lines(path), index)).intersection(
            _read_lines(path.with_name(_get_restored_file_name(job_id)))
        )
        for (action, job_id), index in marker_indexes.items()
        if action == _RESUMED_ACTION
    }
    for index, line in enumerate(_read_lines(path, 0, size)):
        entry = _parse_entry(line)
        is_replaced = index < marker_indexes.get((_RESTORED_ACTION, entry.job_id), 0) and not entry.is_lineage
        is_repeated = (
            index < marker_indexes.get((_RESUMED_ACTION, entry.job_id), 0) and line in repeated[entry.job_id]
        )
        if not (is_replaced or is_repeated or line.endswith(_MARKER_SUFFIXES)):
            yield entry


def _read_lines(path: Path, start: int = 0, end: float = math.inf) -> Iterator[bytes]:
    """Yield the complete lines of the file `path` between the byte offsets `start` and `end`."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            if (start := start + len(line)) > end or not line.endswith(b"\n"):
                return
            yield line


def _parse_entry(line: bytes) -> SpoolEntry:
    return SpoolEntry(*json.loads(line))
