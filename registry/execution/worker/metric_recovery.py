"""Recovering the metrics of an attempt that did not finish, from the files in the attempt directory."""

from pathlib import Path

from registry import limits
from registry.job.metric_file import count_metric_values, get_metric_path, list_child_metric_paths
from registry.job.metric_reader import MetricReader, MetricSegment, scan_metric_files
from registry.model.metrics import LogCall


def recover_metrics(attempt_path: Path, job_id: int, buffered_calls: list[LogCall]) -> MetricReader:
    """Return a reader of the metrics that an unfinished attempt of job `job_id` logged.

    Metrics logged after the job gained access to held-out data are excluded. The rest are in the order in
    which a successful attempt would have stored them.

    Args:
        attempt_path: The attempt's temporary directory, which holds its metric files.
        buffered_calls: The logging calls, made before any access to held-out data, that the job's main
            process had not yet written to its file when it ended.
    """
    main_path = get_metric_path(attempt_path, job_id)
    (written,) = scan_metric_files([main_path], visible_only=True).segments
    value_count = written.value_count + count_metric_values(buffered_calls)
    children = scan_metric_files(
        list_child_metric_paths(attempt_path, job_id),
        visible_only=True,
        max_values=limits.MAX_METRIC_VALUES - value_count,
    )
    return MetricReader(
        [MetricSegment(main_path, written.size, value_count, buffered_calls), *children.segments]
    )
