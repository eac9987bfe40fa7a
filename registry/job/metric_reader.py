"""Reads the files in which a job's processes have logged metrics.

The metrics are read to store them when an attempt finishes or fails, and to display them while it runs. The
values of the job's main process come first, then those of each child process.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from registry import limits
from registry.errors import SealbookError
from registry.job import metric_file
from registry.job.metric_file import MetricRecord, count_metric_values, read_records
from registry.model.metrics import LIVE_POINTS, LogCall, MetricColumns, build_metric_columns

BATCH_VALUES = 20_000


@dataclass(frozen=True)
class MetricSegment:
    """The metrics that one process of a job has logged.

    They consist of the first `size` bytes of the file `path`, followed by `buffered_calls`, the calls of
    `Job.log` that are still in memory. `value_count` counts the values in both.
    """

    path: Path
    size: int
    value_count: int
    buffered_calls: list[LogCall] = field(default_factory=list)


@dataclass(frozen=True)
class MetricReader:
    """A picklable reader of a job's logged metrics. It is valid only while the job's metric files exist."""

    segments: list[MetricSegment]
    is_truncated: bool = False  # whether the files have more values than the limit allows

    @property
    def count(self) -> int:
        """The total number of metric values that the job's processes logged."""
        return sum(segment.value_count for segment in self.segments)

    def iter_calls(self) -> Iterator[LogCall]:
        """Yield the arguments of each call of `Job.log`, grouped by the process that made the call.

        Raises:
            SealbookError: A metric file is corrupt or missing.
        """
        for segment in self.segments:
            offset = 0
            for record in read_records(segment.path, end=segment.size):
                if not record.is_intact:
                    break
                offset = record.end_offset
                yield from record.decode_calls()
            if offset != segment.size:
                raise SealbookError(
                    f"the file {segment.path}, which held this job's metrics, is damaged or gone.\n"
                    "Keep SEALBOOK_CACHE where nothing clears it while jobs run."
                )
            yield from segment.buffered_calls

    def iter_batches(self) -> Iterator[MetricColumns]:
        """Yield the job's logged metrics in batches of about `BATCH_VALUES` values.

        Each batch is in columnar form, with parallel lists of metric names, steps, values and value kinds.
        """
        batch, value_count = [], 0
        for call in self.iter_calls():
            batch.append(call)
            if (value_count := value_count + len(call[0])) >= BATCH_VALUES:
                yield build_metric_columns(batch)
                batch, value_count = [], 0
        if batch:
            yield build_metric_columns(batch)


def scan_metric_files(
    paths: Iterable[Path], *, visible_only: bool = False, max_values: int | None = None
) -> MetricReader:
    """Return a reader of the metric records that the files `paths` contain at the time of this call.

    Args:
        visible_only: Whether to omit the records that were written after the job accessed held-out data.
        max_values: The maximum number of metric values. The record that would exceed it, and all later ones,
            are omitted. Defaults to the limit for one job.
    """
    capacity = limits.MAX_METRIC_VALUES if max_values is None else max_values
    segments: list[MetricSegment] = []
    for path in paths:
        size = value_count = 0
        for record in read_records(path, visible_only=visible_only):
            if (capacity := capacity - record.value_count) < 0:
                return MetricReader([*segments, MetricSegment(path, size, value_count)], is_truncated=True)
            size, value_count = record.end_offset, value_count + record.value_count
        segments.append(MetricSegment(path, size, value_count))
    return MetricReader(segments)


class MetricTailer:
    """Reads new values from a running job's metric files as they grow, to display them while the job runs."""

    def __init__(self, attempt_path: Path, job_id: int) -> None:
        self._attempt_path, self._job_id = attempt_path, job_id
        self._generation = 0
        self._offsets: dict[Path, int] = {}
        self._sent_buffered_count = 0  # values that were returned from memory, because the disk was full

    def rewind_if_files_replaced(self) -> bool:
        """Return whether the job's metric files have been replaced since the previous call.

        If they have, the next read starts from the beginning of each file. The files are replaced when the
        job resumes from a snapshot of an earlier attempt.
        """
        generation = metric_file.get_metric_generation(self._attempt_path, self._job_id)
        if has_changed := generation != self._generation:
            self._generation, self._offsets, self._sent_buffered_count = generation, {}, 0
        return has_changed

    def read_new_points(self, main_segment: MetricSegment) -> MetricColumns:
        """Return the metric values logged since the previous call, up to the newest `LIVE_POINTS` of them.

        Values that were written after the job accessed held-out data are omitted.

        Args:
            main_segment: The metric file, and the values still in memory, of the job's main process.
        """
        calls, new_count = self._read_tail([main_segment.path], main_segment.size)
        is_visible = metric_file.are_metrics_visible(self._attempt_path)
        buffered_calls = main_segment.buffered_calls if is_visible else []
        buffered_count = count_metric_values(buffered_calls)
        new_count = max(0, new_count + buffered_count - self._sent_buffered_count)
        self._sent_buffered_count = buffered_count
        child_paths = metric_file.list_child_metric_paths(self._attempt_path, self._job_id)
        child_calls, child_count = self._read_tail(child_paths)
        row_count = min(new_count + child_count, LIVE_POINTS)
        last_calls = [*calls, *buffered_calls, *child_calls][-row_count:] if row_count else []
        return {name: column[-row_count:] for name, column in build_metric_columns(last_calls).items()}

    def _read_tail(self, paths: Iterable[Path], end: int | None = None) -> tuple[list[LogCall], int]:
        """Read the metric files `paths` from their saved offsets, and advance those offsets.

        Args:
            end: The byte offset at which to stop, or None to read to the end of each file.

        Returns:
            The newest calls of `Job.log` that were read, enough to hold `LIVE_POINTS` values; and the total
            number of values that were read.
        """
        tail: deque[MetricRecord] = deque()
        tail_count = total_count = 0
        for path in paths:
            for record in read_records(path, self._offsets.get(path, 0), end, visible_only=True):
                self._offsets[path] = record.end_offset
                tail.append(record)
                tail_count, total_count = tail_count + record.value_count, total_count + record.value_count
                while tail_count - tail[0].value_count >= LIVE_POINTS:
                    tail_count -= tail.popleft().value_count
        return [call for record in tail for call in record.decode_calls()], total_count
