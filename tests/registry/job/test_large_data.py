"""A study whose split, checkpoint and file each exceed the peak memory allowed for processing them."""

import itertools
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from registry import progress
from registry.formats import example_digests_v2
from registry.model.data import Split
from registry.splits import loading, storage
from registry.store.store import Store
from tests.lab import Lab
from tests.registry import projects
from tests.registry.inline import run_jobs_inline
from tests.registry.memory import MB, measure_peak_bytes

# These arrays repeat one row, and so take no memory of their own.
LOADER = """
import numpy as np

def load():
    def split(value, rows):
        return {"x": np.broadcast_to(np.float32(value), (rows, 10_000)), "id": value + np.arange(rows)}

    return {"train": split(0.5, 1000), "validation": split(2000, 2), "test": split(3000, 2)}
"""
TRAIN = """
    x = job.split("train")["x"]
    x += 1
    job.checkpoint("final", {"state": {"w": x.T}})
    job.save("doubled", {"x": x})
    job.file("raw", x.data)
    value = float(x[-1, -1] + job.split("train")["x"][-1, -1])
    """
EVALUATE = """
    train = job.input("train")
    value = float(train.weights("final")["state"]["w"].max() + train.load("doubled")["x"].min())
    assert train.file("raw").stat().st_size == 40_000_000
    """
MEMORY_LIMIT_BYTES = 20 * MB


def write_large_project(lab):
    projects.write_project(lab, TRAIN, EVALUATE).write("data.py", LOADER)
    return lab


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    warmup_lab = projects.write_project(
        Lab(tmp_path_factory.mktemp("warm"))
    )  # so that imports are not counted
    lab = write_large_project(Lab(tmp_path_factory.mktemp("large")))
    with run_jobs_inline():
        warmup_lab.ok("run", "p.toml", "--open")
        lab.peak = measure_peak_bytes(lambda: lab.ok("run", "p.toml", "--open"))
    return lab


def stat_stored_files(lab):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in lab.store.glob("??/*")}


@contextmanager
def capture_progress_tasks():
    tasks, task_class = {}, progress.Task
    with mock.patch.object(
        progress,
        "Task",
        lambda description, *arguments: tasks.setdefault(description, task_class(description, *arguments)),
    ):
        yield tasks


def test_a_run_holds_no_copy_and_a_stage_may_change_its_arrays(study):
    assert study.peak < MEMORY_LIMIT_BYTES
    assert projects.list_logged_values(study) == [1.5 + 0.5]
    assert study.column("SELECT estimate FROM results") == [3]


def test_an_audit_and_an_archive_hold_no_copy_and_report_progress(study, lab):
    archive, size = lab.directory / "a.zip", sum(path.stat().st_size for path in stat_stored_files(study))
    with capture_progress_tasks() as tasks:
        assert measure_peak_bytes(lambda: study.ok("audit")) < MEMORY_LIMIT_BYTES
        assert (
            measure_peak_bytes(lambda: study.ok("export", "-o", archive, "--with-data")) < MEMORY_LIMIT_BYTES
        )
        assert measure_peak_bytes(lambda: lab.ok("import", archive)) < MEMORY_LIMIT_BYTES
    for action in ("Checking", "Exporting", "Importing"):
        assert (
            tasks[f"{action} stored files"].completed
            == tasks[f"{action} stored files"].total
            == size
            > 160 * MB
        )
    assert tasks["Exporting rows"].completed == tasks["Importing rows"].completed > 0


def test_a_second_run_hashes_the_data_and_writes_no_file(study, inline_jobs):
    before = stat_stored_files(study)
    with capture_progress_tasks() as tasks:
        study.ok("run", "p.toml")
    assert tasks['Hashing split "train"'].completed > 40 * MB
    assert stat_stored_files(study) == before and not any(
        description.startswith(("Storing", "Digest")) for description in tasks
    )


def test_a_new_version_reuses_valid_digests_and_repairs_corrupt_files(lab, inline_jobs):
    projects.write_project(lab).ok("run", "p.toml")
    with mock.patch.object(example_digests_v2, "build_digest_file", side_effect=AssertionError):
        projects.write_project(lab, "value = 1").ok("run", "p.toml")
    with lab.client() as client:
        hashes = client.execute("SELECT sha256, digests_sha256 FROM split").fetchone()
    for digest in hashes:
        (lab.store / digest[:2] / digest).write_bytes(b"damaged")
    projects.write_project(lab, "value = 2").ok("run", "p.toml")
    lab.ok("audit")


def test_arrays_that_change_after_they_were_hashed_are_not_registered(lab, monkeypatch):
    def load_and_change(*arguments):
        loaded = load(*arguments)
        loaded.splits["train"].columns["y"][0] += 1
        return loaded

    load = loading.run_loader
    monkeypatch.setattr(loading, "run_loader", load_and_change)
    result = projects.write_project(lab).call("run", "p.toml")
    assert result.code == 2 and 'split "train" changed after the loader' in result.err
    assert lab.sql("SELECT * FROM studies") == [] and not list(lab.store.rglob(".partial-*"))


def test_an_interruption_while_digesting_stops_the_writing_and_leaves_no_file(tmp_path, monkeypatch):
    def iter_endless_chunks():
        write_started.set()
        yield from itertools.repeat(b"")

    def raise_interrupt(*_):
        write_started.wait()
        raise KeyboardInterrupt

    write_started, content = threading.Event(), mock.Mock(iter_chunks=iter_endless_chunks, size=0)
    monkeypatch.setattr(example_digests_v2, "build_digest_file", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        storage.store_split(Store(str(tmp_path)), Split("train", False, 1, "0" * 64, (), content=content), ())
    assert not list(tmp_path.glob("00/*"))
