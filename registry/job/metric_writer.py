"""Writes a running job's metrics to files, so that memory use does not grow with the number of values.

The job's main process writes in batches. A child process writes each call immediately, because a process pool
may terminate its workers without warning. The module `metric_file` defines the format.
"""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from registry import limits
from registry.job import metric_file, spool
from registry.job.metric_file import are_metrics_visible, encode_record, get_metric_path, read_records
from registry.job.metric_reader import MetricSegment
from registry.model.metrics import LogCall

BATCH_VALUES = 20_000
MAX_BUFFERED_VALUES = 500_000  # kept in memory while the disk is full, since a short job needs no disk

# Keyed by process ID, since a fork may copy a lock that is held.
_child_locks: dict[int, AbstractContextManager[object]] = {}


class MetricWriter:
    """A thread-safe, buffered writer that appends the metrics of a job's main process to a file."""

    def __init__(self, attempt_path: Path, job_id: int) -> None:
        self._attempt_path, self._job_id = attempt_path, job_id
        self._path = get_metric_path(attempt_path, job_id)
        self._lock = threading.RLock()  # reentrant, since a signal handler may log too
        self._names: tuple[str, ...] = ()
        self._is_closed = False
        self._reset_state()

    def _reset_state(self) -> None:
        self.stop_reason: str | None = None
        self._value_count = self._written_count = self._size = 0
        self._flush_threshold = BATCH_VALUES
        self._buffer: list[LogCall] = []

    def reserve_metric_quota(self, count: int) -> bool:
        """Count `count` more metric values against the job's limit, and return whether they may be logged.

        The result is False if they would exceed the limit, or if logging has already stopped. `stop_reason`
        then says why.
        """
        if self._value_count + count > limits.MAX_METRIC_VALUES and not self.stop_reason:
            self.stop_reason = describe_metric_limit()
        if self.stop_reason:
            return False
        self._value_count += count
        return True

    def append_call(self, names: Sequence[str], step: int | None, values: list[float | None]) -> bool:
        """Buffer the metric values of one call of `Job.log`, and return whether they were accepted.

        If they were dropped, for example because the job has logged too many values, `stop_reason` says why.

        Raises:
            JobClosedError: The writer has been closed.
        """
        with self._lock:
            if self._is_closed:
                raise spool.JobClosedError
            if not self.reserve_metric_quota(len(names)):
                return False
            if names != (plain_names := self._names):  # a name may be a member of the user's enum
                self._names = plain_names = tuple(map(str.__str__, names))
            self._buffer.append((plain_names, step, values))
            if self._value_count >= self._flush_threshold:
                self.flush()
            return True

    def flush(self) -> None:
        """Append the buffered metric values to the metric file, as one checksummed record.

        If the write fails, the values stay in the buffer.
        """
        with self._lock:
            # A signal handler may call `append_call` at any line. That must neither flush nor be discarded.
            self._flush_threshold = self._value_count + BATCH_VALUES
            if not (calls := self._buffer.copy()):
                return
            record = encode_record(calls, is_visible=are_metrics_visible(self._attempt_path))
            try:
                _write_at_offset(self._path, self._size, record)
            except OSError as error:
                if self._value_count - self._written_count > MAX_BUFFERED_VALUES and not self.stop_reason:
                    self.stop_reason = f"its metrics could not be written to {self._path} ({error.strerror})"
            else:
                self._size, self._written_count = self._size + len(record), self._value_count
                del self._buffer[: len(calls)]

    def clear(self) -> None:
        """Delete the metric file and discard all buffered values.

        This is done before the metrics saved by an earlier attempt of the job are restored.
        """
        with self._lock:
            self._path.unlink(missing_ok=True)
            self._reset_state()
            metric_file.increment_metric_generation(self._attempt_path, self._job_id)

    def close(self) -> None:
        """Make every later call of `append_call` raise `JobClosedError`."""
        with self._lock:
            self._is_closed = True

    def get_segment(self) -> MetricSegment:
        """Return the path and size of the metric file, with the logged calls that are still buffered."""
        with self._lock:
            return MetricSegment(self._path, self._size, self._value_count, list(self._buffer))

    def pop_visible_calls(self) -> list[LogCall]:
        """Remove and return the buffered calls of `Job.log`.

        If the job has accessed held-out data, the calls are discarded and the list is empty, because an
        attempt that does not finish must not reveal such values.
        """
        with self._lock:
            calls, self._buffer = self._buffer, []
        return calls if are_metrics_visible(self._attempt_path) else []


def describe_metric_limit() -> str:
    """Return the message that says that a job has reached the maximum number of metric values."""
    return f"it reached the limit of {limits.MAX_METRIC_VALUES:,} metric values"


def append_child_metric_call(attempt_path: Path, job_id: int, call: LogCall) -> None:
    """Append one call of `Job.log` to the metric file of this child process, unbuffered.

    Raises:
        JobClosedError: The job has ended.
    """
    names, step, values = call
    plain_call = tuple(map(str.__str__, names)), step, values
    record = encode_record([plain_call], is_visible=are_metrics_visible(attempt_path))
    path = get_metric_path(attempt_path, job_id, spool.get_process_key(os.getpid()))
    with _get_child_lock(), suppress(FileNotFoundError), path.open("ab", buffering=0) as file:
        start = file.tell()
        try:
            while record:
                record = record[file.write(record) :]
        except OSError:
            file.truncate(start)  # a partial record would make all later ones unreadable
            raise
    spool.require_spool_open(attempt_path)  # checked last, so a call that does not raise preceded the close


def restore_child_metrics(attempt_path: Path, job_id: int, calls: Iterable[LogCall]) -> None:
    """Replace the metrics that a job's child processes have logged with those saved by an earlier attempt.

    Args:
        calls: The calls of `Job.log` from the snapshot that the job is resuming from.
    """
    for path in metric_file.list_child_metric_paths(attempt_path, job_id):
        path.unlink()
    is_visible = are_metrics_visible(attempt_path)
    records = (encode_record([call], is_visible=is_visible) for call in calls)
    _replace_child_file(attempt_path, job_id, metric_file.RESTORED_PROCESS_KEY, records)


def drop_repeated_child_metrics(attempt_path: Path, job_id: int) -> None:
    """Remove duplicate metrics from the calling child process's metric file after its job has resumed.

    A call of `Job.log` is a duplicate if the snapshot restored from an earlier attempt has an identical call.
    """
    process_key = spool.get_process_key(os.getpid())
    path = get_metric_path(attempt_path, job_id, process_key)
    restored_path = get_metric_path(attempt_path, job_id, metric_file.RESTORED_PROCESS_KEY)
    with _get_child_lock():
        # Calls are compared by `repr`, since NaN is unequal to itself. Each record holds one call.
        logged = {repr(record.decode_calls()) for record in read_records(path)}
        restored = (repr(record.decode_calls()) for record in read_records(restored_path))
        if logged and (repeated := logged.intersection(restored)):
            records = (
                encode_record(calls, is_visible=record.is_visible)
                for record in read_records(path)
                if repr(calls := record.decode_calls()) not in repeated
            )
            _replace_child_file(attempt_path, job_id, process_key, records)


def _replace_child_file(attempt_path: Path, job_id: int, process_key: str, records: Iterable[bytes]) -> None:
    path = get_metric_path(attempt_path, job_id, process_key)
    with (temporary_path := path.with_name(f"new-{path.name}")).open("wb") as file:
        file.writelines(records)
    temporary_path.replace(path)
    metric_file.increment_metric_generation(attempt_path, job_id)


def _get_child_lock() -> AbstractContextManager[object]:
    return _child_locks.setdefault(os.getpid(), threading.RLock())


def _write_at_offset(path: Path, offset: int, content: bytes) -> None:
    """Write `content` to the file `path` at the byte `offset`, through a raw file descriptor.

    A Python file object is avoided because interpreter exit would close it, and after a fork both processes
    would flush its buffer.
    """
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        while content:
            byte_count = os.pwrite(descriptor, content, offset)
            content, offset = content[byte_count:], offset + byte_count
    finally:
        os.close(descriptor)
