"""The metric files of a job's main process and its children, as the live view and the recovery read them."""

import errno
import math
from unittest import mock

import pytest

from registry import limits
from registry.execution.worker.metric_recovery import recover_metrics
from registry.job import metric_writer
from registry.job.exposure import OUTPUT, mark_exposed
from registry.job.metric_reader import MetricTailer
from registry.model.metrics import LIVE_POINTS


@pytest.fixture
def writer(tmp_path):
    (tmp_path / OUTPUT).touch()
    return metric_writer.MetricWriter(tmp_path, 1)


def log_in_child(directory, step, value=1.0):
    metric_writer.append_child_metric_call(directory, 1, (("x",), step, [value]))


def poll_steps(tailer, writer):
    writer.flush()
    return tailer.read_new_points(writer.get_segment())["step"]


def recover_steps(directory):
    return [step for _, step, _ in recover_metrics(directory, 1, []).iter_calls()]


def test_the_live_view_gets_each_value_once_even_while_the_disk_is_full(tmp_path, writer):
    tailer = MetricTailer(tmp_path, 1)
    with mock.patch.object(
        metric_writer, "_write_at_offset", side_effect=OSError(errno.ENOSPC, "No space left")
    ):
        writer.append_call(("x", "y"), 0, [1.0, 2.0])
        assert poll_steps(tailer, writer) == [0, 0]
        assert poll_steps(tailer, writer) == []
    log_in_child(tmp_path, 2)
    writer.append_call(("x",), 1, [1.0])
    assert poll_steps(tailer, writer) == [1, 2]
    for step in range(LIVE_POINTS + 5):
        log_in_child(tmp_path, step)
    assert poll_steps(tailer, writer) == list(range(5, LIVE_POINTS + 5))


def test_values_logged_after_an_exposure_are_neither_live_nor_recovered(tmp_path, writer):
    writer.append_call(("x",), 0, [1.0])
    writer.flush()
    log_in_child(tmp_path, 1)
    mark_exposed(tmp_path)
    writer.append_call(("x",), 2, [1.0])
    log_in_child(tmp_path, 3)
    assert MetricTailer(tmp_path, 1).read_new_points(writer.get_segment())["step"] == [0, 1]
    writer.flush()
    writer.append_call(("x",), 4, [1.0])
    assert writer.pop_visible_calls() == []
    assert recover_steps(tmp_path) == [0, 1]


def test_a_snapshot_replaces_earlier_child_values_and_later_repeats(tmp_path, writer):
    tailer = MetricTailer(tmp_path, 1)
    log_in_child(tmp_path, 9)
    assert poll_steps(tailer, writer) == [9]
    metric_writer.restore_child_metrics(tmp_path, 1, [(("x",), 0, [math.nan]), (("x",), 1, [1.0])])
    log_in_child(tmp_path, 0, math.nan)
    log_in_child(tmp_path, 2)
    metric_writer.drop_repeated_child_metrics(tmp_path, 1)
    log_in_child(tmp_path, 1)
    assert tailer.rewind_if_files_replaced()
    assert poll_steps(tailer, writer) == recover_steps(tmp_path) == [0, 1, 2, 1]


def test_the_limit_applies_to_the_sum_over_processes(tmp_path, writer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_METRIC_VALUES", 3)
    writer.append_call(("x", "y"), 0, [1.0, 2.0])
    writer.flush()
    log_in_child(tmp_path, 1)
    log_in_child(tmp_path, 2)
    assert recover_steps(tmp_path) == [0, 1]
