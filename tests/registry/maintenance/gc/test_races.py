"""`gc` concurrent with other work, and killed.

Each race is forced by running the other side between two steps.
"""

import itertools
import threading
from unittest import mock

import pytest

from registry.maintenance.gc.live_set import LivenessScanner
from registry.store import deletion_locks
from registry.store.store import Store
from registry.store.tombstones import Tombstones
from registry.store.volume import Volume
from tests.lab import Lab, wait_until
from tests.registry import toy
from tests.registry.execution.test_kills import KILL_COUNT
from tests.registry.maintenance.gc.scenarios import (
    OUTPUT_DIGEST,
    STORING_STAGE,
    copy_lab,
    create_failed_study,
    create_orphan,
    expect_refusal,
    list_stored_digests,
    patch_first_call,
    run_and_kill_at_step,
    write_store_file,
)


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (LivenessScanner, "scan_live_set", "before"),
        (deletion_locks, "acquire_deletion_lock", "before"),
        (deletion_locks, "_create_lock_directories", "after"),
        (deletion_locks.DeletionLock, "delete_file", "before"),
        (deletion_locks.DeletionLock, "delete_file", "after"),
    ],
)
def test_a_retry_that_stores_an_orphans_bytes_keeps_them_at_any_step_of_gc(
    lab, inline_jobs, owner, name, when
):
    protocol = create_failed_study(lab)
    with patch_first_call(owner, name, **{when: lambda: lab.ok("run", protocol, "--retry")}):
        lab.ok("gc")
    assert lab.column("SELECT sha256 FROM files") == [OUTPUT_DIGEST]
    lab.ok("audit")


def test_gc_between_every_put_and_its_commit_deletes_nothing(lab, inline_jobs, monkeypatch):
    """Covers the puts of a registration, jobs, the record of their reads, a freeze and an opening."""
    clear_omitted, gc_outputs = Tombstones.clear_omission_record, []

    def clear_omitted_and_run_gc(absences, digest):
        clear_omitted(absences, digest)
        gc_outputs.append(lab.ok("gc"))

    toy.write_study(lab)
    monkeypatch.setattr(Tombstones, "clear_omission_record", clear_omitted_and_run_gc)
    lab.ok("run", "toy.toml", "--set", "train.seed=1", "--until", "train")
    lab.ok("run", toy.write_one_stage(lab, 'job.file("a", b"b")', 'opens = ["test"]', data=True), "--open")
    assert len(gc_outputs) > 12
    assert all(output.startswith("There is nothing to remove.") for output in gc_outputs)
    lab.ok("audit")


def test_an_import_that_ends_while_gc_runs_keeps_its_files(finished_lab, tmp_path):
    source, target = Lab(tmp_path / "source"), Lab(tmp_path / "target")
    source.ok("run", toy.write_one_stage(source, STORING_STAGE))
    source.ok("export", "-o", tmp_path / "a.zip")
    target.env["SEALBOOK_STORE"] = str(finished_lab.store)
    create_orphan(finished_lab, b"the output")
    with patch_first_call(
        deletion_locks, "acquire_deletion_lock", before=lambda: target.ok("import", tmp_path / "a.zip")
    ):
        assert "another registry" in expect_refusal(finished_lab, "gc")
    target.ok("audit")


def test_a_running_job_keeps_what_its_child_stored_and_a_killed_one_does_not(lab):
    child = "import sealbook; sealbook.current_job().file('child', b'of the child')"
    body = (
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}], check=True)"
        + STORING_STAGE
    )
    lab.write("wait", "")
    run = lab.spawn("run", toy.write_one_stage(lab, body))
    try:
        wait_until((lab.directory / "stored").exists)
        create_orphan(lab, b"old")
        output = lab.ok("gc")
        assert output.startswith("Removed 1 file (3 bytes)")
        assert "Kept 2 files (22 bytes)" in output
        assert "one is running" in expect_refusal(lab, "gc", "--weights", "one")
    finally:
        run.kill()
        run.communicate()
    assert lab.ok("gc").startswith("Removed 2 files (22 bytes)")
    assert not list(lab.store.glob("pins/*"))


@pytest.mark.extended
def test_repeated_gc_during_a_study_deletes_none_of_its_files(lab, finished_toy):
    with toy.write_study(lab).open_registry():
        # Each file that the study stores already exists as an orphan.
        for digest in list_stored_digests(finished_toy):
            create_orphan(lab, (finished_toy.store / digest[:2] / digest).read_bytes())
    run = lab.spawn("run", "toy.toml", "--open")
    wait_until(lambda: list(lab.store.glob("pins/*")) or run.poll() is not None)
    wait_until(lambda: lab.ok("gc") and run.poll() is not None, 120)
    assert run.returncode == 0, run.stdout.read()
    run.communicate()
    assert toy.read_deterministic_rows(lab) == toy.read_deterministic_rows(finished_toy)
    lab.ok("audit")


def test_after_a_kill_the_audit_is_clean_and_repeating_gc_finishes_its_work(finished_lab, tmp_path):
    create_orphan(finished_lab, b"old")
    write_store_file(finished_lab, f".partial-{'0' * 32}")
    undisturbed = copy_lab(finished_lab, tmp_path / "undisturbed")
    undisturbed.ok("gc", "--weights", "toy")
    for step in itertools.count(*((1, 1) if KILL_COUNT > 3 else (8, 7))):
        lab = copy_lab(finished_lab, tmp_path / str(step))
        if not run_and_kill_at_step(lab, step, "gc", "--weights", "toy"):
            break
        lab.ok("audit")
        lab.ok("gc", "--weights", "toy")
        assert list_stored_digests(lab) == list_stored_digests(undisturbed)
        assert not [*lab.store.glob("tags/*"), *lab.store.rglob(".partial-*")]
    assert step > 20


@pytest.fixture
def remote_file(tmp_path):
    store = Store(f"memory://{tmp_path}")
    digest = store.put(b"the output")
    store.pins.release_process_pins()
    return store, digest, f"{digest[:2]}/{digest}"


def test_on_a_remote_store_a_writer_waits_until_gc_is_done_with_its_file(remote_file):
    store, digest, name = remote_file
    writer, is_waiting = threading.Thread(target=store.put, args=[b"the output"]), threading.Event()
    with deletion_locks.acquire_deletion_lock(store.volume, [digest]) as deletion_lock:
        store.put(b"another file")  # it need not wait
        with patch_first_call(Volume, "get_size", after=is_waiting.set):
            writer.start()
            assert is_waiting.wait(60)
        assert deletion_lock.delete_file(digest, name)
    writer.join()
    assert store.fetch(digest) == b"the output"


@pytest.mark.parametrize("clock", ["time", "monotonic"])
def test_a_writer_stops_waiting_for_a_paused_gc_which_then_removes_nothing(remote_file, monkeypatch, clock):
    store, digest, name = remote_file
    monkeypatch.setattr(deletion_locks, "WRITER_TIMEOUT_SECONDS", 0)
    with deletion_locks.acquire_deletion_lock(store.volume, [digest]) as deletion_lock:
        store.put(b"the output")
        with mock.patch.object(deletion_locks.time, clock, lambda: 1e12):
            assert not deletion_lock.delete_file(digest, name)
    assert store.fetch(digest) == b"the output"
