"""The format of the files that hold a running job's metrics until they are written to the database.

Each process of the job appends to its own file. A file is a series of checksummed records, each with one or
more calls of `Job.log`. A record is *visible* if it was written before the job accessed held-out data. Only
visible records may be shown while the job runs, or kept if its attempt does not finish.
"""

import marshal
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from registry.job.exposure import is_exposed
from registry.model.metrics import LogCall

_HEADER = struct.Struct("<QQI?")  # payload size, value count, payload checksum, visibility
# The process key of the child metrics that a snapshot restored. It sorts before every real process's key.
RESTORED_PROCESS_KEY = "0"


class MetricRecord(NamedTuple):
    """One checksummed record in a file of logged metrics, with its payload not yet decoded.

    Attributes:
        payload: One or more serialized calls of `Job.log`.
        value_count: The number of metric values in the payload.
        is_visible: Whether the values may be shown before the job finishes.
        end_offset: The byte offset in the file at which the record ends.
    """

    payload: bytes
    value_count: int
    checksum: int
    is_visible: bool
    end_offset: int

    @property
    def is_intact(self) -> bool:
        """Whether the payload matches its checksum."""
        return zlib.crc32(self.payload) == self.checksum

    def decode_calls(self) -> list[LogCall]:
        """Return the calls of `Job.log` that the payload holds."""
        calls: list[LogCall] = marshal.loads(self.payload)
        return calls


def are_metrics_visible(attempt_path: Path) -> bool:
    """Return whether the metrics that a job has logged so far may be shown before the job finishes.

    They may be shown only if the job has not accessed held-out data. Call this after collecting the values to
    show: in the other order, a value derived from held-out data could be logged in between.

    Args:
        attempt_path: The directory of the job's attempt.
    """
    return not is_exposed(attempt_path)


def count_metric_values(calls: list[LogCall]) -> int:
    """Return the total number of metric values in `calls`, each of which is one call of `Job.log`."""
    return sum(len(call[0]) for call in calls)


def encode_record(calls: list[LogCall], *, is_visible: bool) -> bytes:
    """Serialize calls of `Job.log` as one checksummed record, to be appended to a file of metrics.

    Args:
        calls: The calls. Their metric names must be of the type `str` itself, not a subclass.
        is_visible: Whether the values may be shown before the job finishes.
    """
    payload = marshal.dumps(calls)  # several times faster than pickle or JSON
    return _HEADER.pack(len(payload), count_metric_values(calls), zlib.crc32(payload), is_visible) + payload


def read_records(
    path: Path, start: int = 0, end: int | None = None, *, visible_only: bool = False
) -> Iterator[MetricRecord]:
    """Yield the records in the metric file `path` between the byte offsets `start` and `end`.

    Reading stops at an incomplete record, which a killed process may leave. A missing file has no records.

    Args:
        visible_only: Whether to also stop at the first record that is corrupt, or that must not be shown
            because it was written after the job accessed held-out data.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        offset, end = file.seek(start), file_size if end is None else min(end, file_size)
        while offset < end and len(header := file.read(_HEADER.size)) == _HEADER.size:
            size, value_count, checksum, is_visible = _HEADER.unpack(header)
            offset += _HEADER.size + size
            if size == 0 or offset > end:
                return
            record = MetricRecord(file.read(size), value_count, checksum, is_visible, offset)
            if visible_only and not (record.is_visible and record.is_intact):
                return
            yield record


def get_metric_path(attempt_path: Path, job_id: int, process_key: str | None = None) -> Path:
    """Return the path of the file to which one process of a job appends its metrics.

    Args:
        process_key: The identifier of a child process, or None for the job's main process.
    """
    return attempt_path / (f"metrics-{job_id}-{process_key}" if process_key else f"metrics-{job_id}")


def list_child_metric_paths(attempt_path: Path, job_id: int) -> list[Path]:
    """Return the metric files of a job's child processes, ordered by when each began to record."""
    return sorted(attempt_path.glob(f"metrics-{job_id}-*"))


def get_metric_generation(attempt_path: Path, job_id: int) -> int:
    """Return how many times a job's metric files have been deleted or replaced.

    When this number changes, a reader must discard the byte offsets that it has saved for those files.
    """
    try:
        return _get_generation_path(attempt_path, job_id).stat().st_size
    except FileNotFoundError:
        return 0


def increment_metric_generation(attempt_path: Path, job_id: int) -> None:
    """Increment the counter that tells readers that a job's metric file has been deleted or replaced."""
    with _get_generation_path(attempt_path, job_id).open("ab") as file:
        file.write(b".")


def _get_generation_path(attempt_path: Path, job_id: int) -> Path:
    return attempt_path / f"metric-generation-{job_id}"
