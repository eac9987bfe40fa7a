"""Memory use does not grow with the number of logged metrics, and too many metrics never fail a job."""

import errno
import gc
import tracemalloc
from unittest import mock

import pytest

from registry import limits
from registry.db import integrity, ledger, schema
from registry.db.engine import bulk
from registry.errors import SealbookError
from registry.job import metric_reader, metric_writer
from registry.job.metric_reader import MetricReader, scan_metric_files
from registry.job.metric_writer import MetricWriter
from registry.store import chunks, resume_snapshots
from tests.registry import toy
from tests.registry.audit.test_tampering import list_failed_checks, tamper_with_table

CHECKPOINT = 'job.checkpoint("last", {"w": np.ones(2)})\n'
IN_CHILD = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=log)
child.start()
child.join()
"""


def build_logging_source(steps):
    return f'def log():\n    for n in range({steps}): job.log({{f"m{{i}}": n + i for i in range(10)}}, n)\n'


@pytest.fixture
def small_batches(monkeypatch):
    for module in (metric_writer, metric_reader):
        monkeypatch.setattr(module, "BATCH_VALUES", 200)
    monkeypatch.setattr(bulk, "_BATCH_ROWS", 300)
    # A snapshot of these jobs would fit in one chunk of the usual size, and so be in memory whole.
    for module in (chunks, resume_snapshots):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 14)


@pytest.mark.usefixtures("inline_jobs", "small_batches")
@pytest.mark.parametrize(
    ("body", "view"),
    [
        ("log()", "metrics"),
        ("log()\n1 / 0", "attempt_metrics"),
        (IN_CHILD, "metrics"),
        ("if not job.resumed:\n    log()\n    job.snapshot()\n    1 / 0", "metrics"),
    ],
    ids=["own", "failed", "child", "resumed"],
)
def test_memory_does_not_grow_with_the_length_of_a_job(lab, body, view):
    def measure_peak_memory(steps):
        protocol = toy.write_one_stage(lab, build_logging_source(steps) + body, name=f"s{steps}")
        gc.collect()  # so that each run has its garbage collected at the same points
        tracemalloc.start()
        try:
            lab.call("run", protocol)
            if "resumed" in body:
                lab.ok("run", protocol, "--retry")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for options in ([], ["--retry"]):  # warm-up runs, so that imports are not measured
        lab.call("run", toy.write_one_stage(lab, build_logging_source(1) + body), *options)
    # Even as a plain list of floats, the additional values would take 640 kB. An internal table of the
    # interpreter may be resized during one run, but not during two in a row.
    short_job_peak = measure_peak_memory(100)
    assert any(measure_peak_memory(steps) - short_job_peak < 500_000 for steps in (2100, 2101))
    assert lab.column(f"SELECT count(*) FROM {view} WHERE study = 's2100'") == [21_000]


@pytest.mark.usefixtures("inline_jobs", "small_batches")
def test_a_batched_commit_has_the_digest_of_its_rows_and_tampering_is_detected(any_lab):
    body = build_logging_source(100) + 'log()\njob.log({np.str_("odd"): float("nan")})'
    any_lab.ok("run", toy.write_one_stage(any_lab, body))
    with any_lab.open_registry() as registry, registry.db.read() as connection:
        rows = list(integrity.stream_table_rows(connection, schema.metric))
    expected_rows = [(f"m{i}", n, n + i, "finite") for n in range(100) for i in range(10)]
    assert [row[3:] for row in rows] == [*expected_rows, ("odd", None, None, "nan")]
    (digests,) = any_lab.column("SELECT digests FROM event WHERE kind = 'commit'")
    assert f'"metric":[1001,"{ledger.compute_rows_digest(schema.metric, rows)[1]}"]' in digests
    for change in ("value = 0.5 WHERE seq = 700", "name = 'x' WHERE seq = 0", "step = 1 WHERE seq = 1000"):
        with tamper_with_table(any_lab, "metric", f"UPDATE metric SET {change}"):
            assert "a row changed in table metric" in list_failed_checks(any_lab)[0]["problem"]


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize("body", ["log()\n", IN_CHILD], ids=["own", "child"])
def test_past_the_limit_recording_stops_with_one_warning_and_the_job_is_kept(lab, monkeypatch, body):
    monkeypatch.setattr(limits, "MAX_METRIC_VALUES", 95)
    monkeypatch.setattr(limits, "MAX_JOB_ROWS", 20)  # which metrics do not count towards
    result = lab.call(
        "run", toy.write_one_stage(lab, build_logging_source(5) + "log()\n" + body + CHECKPOINT)
    )
    assert (
        result.code == 0
        and result.err.count("no more of what it logs is kept: it reached the limit of 95") == 1
    )
    assert lab.column("SELECT count(*) FROM metrics") == [90]
    assert lab.column("SELECT endpoint FROM checkpoints") == ["last"]
    assert "its curves end early" in lab.column("SELECT reason FROM jobs WHERE status = 'done'")[0]


@pytest.mark.usefixtures("small_batches")
def test_a_full_disk_loses_no_metrics_until_the_buffer_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(metric_writer, "MAX_BUFFERED_VALUES", 500)
    disk_full = mock.patch.object(
        metric_writer, "_write_at_offset", side_effect=OSError(errno.ENOSPC, "No space left")
    )
    writer, steps = MetricWriter(tmp_path, 1), iter(range(9999))

    def log_values(count):
        return [writer.append_call(("x",), next(steps), [1.0]) for _ in range(count)]

    with disk_full:
        assert all(log_values(450))
    assert all(log_values(150))
    with disk_full:
        assert log_values(700) == [True] * 600 + [False] * 100
    assert "No space left" in writer.stop_reason
    assert [
        step for batch in MetricReader([writer.get_segment()]).iter_batches() for step in batch["step"]
    ] == list(range(1200))


@pytest.mark.usefixtures("small_batches")
def test_a_corrupt_metric_file_is_never_read_as_complete(tmp_path):
    writer = MetricWriter(tmp_path, 1)
    for step in range(400):
        writer.append_call(("x",), step, [1.0])
    path = writer.get_segment().path
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(SealbookError, match="damaged or gone"):
        list(MetricReader([writer.get_segment()]).iter_batches())
    assert scan_metric_files([path], visible_only=True).count == 200
