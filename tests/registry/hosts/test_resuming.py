"""Snapshots in an S3 store."""

import random

import fsspec
import pytest

from registry.errors import CheckError
from registry.store import resume_snapshots
from registry.store.store import Store
from tests.registry.job.test_resuming import (
    read_executed_steps,
    restore_test_snapshot,
    retry_expecting_success,
    run_expecting_failure,
    save_test_snapshot,
    write_counting_stage,
)


@pytest.fixture
def s3_environment(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)


def list_snapshot_files(url):
    filesystem, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    return filesystem.find(f"{root}/snapshots")


@pytest.mark.usefixtures("s3_environment")
def test_a_job_resumes_on_a_host_that_shares_only_the_registry(remote_lab, tmp_path):
    protocol = write_counting_stage(remote_lab)
    run_expecting_failure(remote_lab, protocol)
    assert len(list_snapshot_files(remote_lab.store)) == 1
    remote_lab.env["SEALBOOK_CACHE"] = str(tmp_path / "another cache")
    retry_expecting_success(remote_lab, protocol)
    assert read_executed_steps(remote_lab) == "01223"
    assert remote_lab.column("SELECT step FROM metrics WHERE name = 'loss' ORDER BY step") == [0, 1, 2, 3]
    assert not list_snapshot_files(remote_lab.store)


@pytest.mark.usefixtures("s3_environment")
def test_an_interrupted_upload_keeps_the_last_snapshot(s3, tmp_path):
    store, old = Store(s3.create_bucket()), tmp_path / "old"
    old.mkdir()
    (old / "weights").write_bytes(content := random.Random(0).randbytes(20_000_000))  # more than one part
    save_test_snapshot(store, old)
    with pytest.raises(KeyboardInterrupt), resume_snapshots.write_snapshot(store, "r/1") as writer:
        writer.add_directory(old, lambda name, file: [file.read()])
        raise KeyboardInterrupt
    restore_test_snapshot(store, tmp_path / "new")
    assert (tmp_path / "new/weights").read_bytes() == content

    store.remove_snapshot("r/1")
    assert not store.has_snapshot("r/1")
    with pytest.raises(CheckError, match="is missing"):
        restore_test_snapshot(store, tmp_path / "newer")
