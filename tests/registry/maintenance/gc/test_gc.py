"""`gc` removes what nothing needs, and only that."""

import errno
import re
from pathlib import Path

import pytest

from registry.formats.hashing import hash_bytes
from registry.store import holders
from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import SimulatedCrash, run_jobs_inline
from tests.registry.maintenance.gc.scenarios import (
    OTHER_HOST_HOLDER,
    OUTPUT_DIGEST,
    STORING_STAGE,
    back_up_database,
    capture_store_and_events,
    create_failed_study,
    create_orphan,
    expect_refusal,
    get_stored_path,
    list_stored_digests,
    write_store_file,
)
from tests.releases.fixtures import RELEASES

HEX_ID = "0" * 32
RESUMING_STAGE = """
if not job.resumed:
    job.file("early", b"the output")
    job.snapshot()
if os.path.exists("fail"):
    raise RuntimeError
"""


def test_a_failed_attempts_file_is_deleted_immediately_and_its_log_is_kept(lab, inline_jobs):
    protocol = toy.write_one_stage(lab, 'print("Hello.")\n' + STORING_STAGE)
    lab.write("fail", "")
    assert lab.call("run", protocol).code == 1
    before, files = capture_store_and_events(lab), list_stored_digests(lab)
    summary = "1 file (10 bytes):\n  files that no row names: 1 file (10 bytes)\n"
    assert lab.ok("gc", "--dry-run") == f"Would remove {summary}"
    assert capture_store_and_events(lab) == before
    assert lab.ok("gc") == f"Removed {summary}"
    assert list_stored_digests(lab) == files - {OUTPUT_DIGEST}
    assert lab.ok("gc") == "There is nothing to remove.\n"
    assert "Hello." in lab.ok("logs", 1)
    lab.ok("audit")


def test_a_run_leaves_one_head_and_no_pin(finished_lab):
    (event,) = finished_lab.sql("SELECT event_id, sha256 FROM events ORDER BY event_id DESC LIMIT 1")
    assert [path.name for path in finished_lab.store.glob("heads/*/*")] == [
        f"{event['event_id']}-{event['sha256']}"
    ]
    assert not list(finished_lab.store.glob("pins/*"))


def test_no_file_of_another_name_is_touched(finished_lab):
    digest = hash_bytes(b"mine")
    names = [digest, f"zz/{digest}", f"{digest[:2]}/{digest}.bak", f"{digest[:2]}/{digest.upper()}"]
    names += [f"00/{digest}", f"{digest[:2]}/{digest}/inside", f"other/{digest[:2]}/{digest}"]
    names += [
        ".partial-notes",
        f"other/.partial-{HEX_ID}",
        "registries/.DS_Store",
        "pins/notes",
        "tags/notes",
    ]
    names += [f"snapshots/{HEX_ID}/1-{HEX_ID[:16]}/notes", "snapshots/snapshot.zip"]
    for name in names:
        write_store_file(finished_lab, name, b"mine", days_old=9)
    before = capture_store_and_events(finished_lab)
    write_store_file(finished_lab, f"snapshots/{HEX_ID}/1-{HEX_ID[:16]}/snapshot.zip", b"old")
    assert finished_lab.ok("gc").startswith(
        "Removed 1 file (3 bytes):\n  snapshots that no job can resume from"
    )
    assert capture_store_and_events(finished_lab) == before


def test_a_partial_file_is_deleted_once_its_writer_is_known_to_be_dead(finished_lab):
    dead_holder = holders.get_process_holder().rpartition("-")[0] + "-99999999"
    expected_deleted = [
        write_store_file(finished_lab, f"{directory}.partial-{HEX_ID}-{dead_holder}", b"12")
        for directory in ("", "ab/", f"logs/{HEX_ID}/")
    ]
    expected_deleted += [
        write_store_file(finished_lab, f".partial-{HEX_ID}-attempt-1"),
        write_store_file(finished_lab, f"ab/.partial-{HEX_ID}"),
    ]
    expected_deleted += [
        write_store_file(finished_lab, f"ab/.partial-{HEX_ID}-{OTHER_HOST_HOLDER}", days_old=2)
    ]
    expected_kept = [
        write_store_file(finished_lab, f".partial-{HEX_ID}-{OTHER_HOST_HOLDER}"),
        write_store_file(finished_lab, holders.generate_partial_file_name(), days_old=9),
    ]
    assert "half-written files: 6 files (6 bytes)\nKept 2 files" in finished_lab.ok("gc")
    assert [path for path in expected_deleted + expected_kept if path.exists()] == expected_kept


def test_a_file_that_is_being_written_stays(finished_lab):
    with finished_lab.open_registry() as registry, registry.store.volume.open_for_writing("logs/new") as file:
        file.write(b"half")
        finished_lab.ok("gc")
    assert (finished_lab.store / "logs/new").read_bytes() == b"half"


def test_another_hosts_pin_lasts_a_day_by_the_stores_clock_and_not_the_local_one(finished_lab, monkeypatch):
    fresh, old = create_orphan(finished_lab, b"fresh"), create_orphan(finished_lab, b"old")
    write_store_file(finished_lab, f"pins/{OTHER_HOST_HOLDER}/1-{fresh[:16]}")
    write_store_file(finished_lab, f"pins/{OTHER_HOST_HOLDER}0/1-{old[:16]}", days_old=2)
    monkeypatch.setattr("time.time", lambda: 9e9)
    finished_lab.ok("gc")
    assert list_stored_digests(finished_lab) & {fresh, old} == {fresh}
    assert [path.name for path in finished_lab.store.glob("pins/*")] == [OTHER_HOST_HOLDER]


def test_an_expired_lease_keeps_its_files_until_the_loss_is_on_record(any_lab):
    with run_jobs_inline(crash_at=1), pytest.raises(SimulatedCrash):
        any_lab.call("run", toy.write_one_stage(any_lab, STORING_STAGE))
    with any_lab.open_registry() as registry, holders.use_attempt_holder(1):
        registry.store.put(b"the output")
    with any_lab.client() as client:
        client.execute("UPDATE lease SET machine = 'a laptop', expires_at = (SELECT now FROM clock) - 3600")
        assert "Kept 1 file (10 bytes)" in any_lab.ok("gc")
        client.execute("UPDATE lease SET expires_at = expires_at - 86400")
        before = capture_store_and_events(any_lab)
        assert "Would remove 1 file" in any_lab.ok("gc", "--dry-run")
        assert capture_store_and_events(any_lab) == before
        assert "Removed 1 file" in any_lab.ok("gc")
    assert any_lab.column("SELECT kind FROM events ORDER BY event_id")[-1] == "failure"
    assert not list(any_lab.store.glob("pins/*"))


@pytest.fixture
def interrupted_lab(lab, inline_jobs):
    flag = lab.write("fail", "")
    assert lab.call("run", toy.write_one_stage(lab, RESUMING_STAGE)).code == 1
    flag.unlink()
    return lab


def test_a_file_that_only_a_snapshot_names_stays_for_the_attempt_that_resumes(interrupted_lab):
    assert interrupted_lab.ok("gc").startswith("There is nothing to remove.\nKept 1 file (10 bytes)")
    assert "is restoring" in interrupted_lab.call("run", "one.toml", "--retry").text
    assert interrupted_lab.column("SELECT sha256 FROM files") == [OUTPUT_DIGEST]
    interrupted_lab.ok("audit")


def test_the_snapshot_of_a_replaced_job_is_deleted_with_its_files(interrupted_lab):
    interrupted_lab.ok("run", toy.write_one_stage(interrupted_lab, "pass"))
    output = interrupted_lab.ok("gc")
    assert "snapshots that no job can resume from: 1 file" in output
    assert "files that no row names: 1 file (10 bytes)" in output
    assert not list(interrupted_lab.store.glob("snapshots/*/*"))


def test_no_attempt_resumes_from_a_snapshot_whose_file_is_gone(interrupted_lab):
    get_stored_path(interrupted_lab, OUTPUT_DIGEST).unlink()
    assert "starts afresh" in interrupted_lab.call("run", "one.toml", "--retry").text
    interrupted_lab.ok("audit")


def test_gc_works_on_a_disk_with_space_for_one_deletion_lock(finished_lab, monkeypatch):
    orphans, real_mkdir = {create_orphan(finished_lab, bytes([n])) for n in range(3)}, Path.mkdir

    def mkdir_if_space(path, *arguments, **options):
        if list(finished_lab.store.glob("tags/*/*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        real_mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", mkdir_if_space)
    finished_lab.ok("gc")
    assert not orphans & list_stored_digests(finished_lab)


def parse_suggested_command(output):
    return re.search(r"run: sealbook (gc .*)", output)[1].split()


def test_a_store_that_another_registry_shares_is_refused_until_that_is_disowned(finished_lab, tmp_path):
    original_digests, other = list_stored_digests(finished_lab), Lab(tmp_path / "other")
    other.env["SEALBOOK_STORE"] = str(finished_lab.store)
    other.ok("run", toy.write_one_stage(other, STORING_STAGE))
    before = capture_store_and_events(finished_lab)
    for options in ([], ["--dry-run"], ["--weights", "toy"]):
        output = expect_refusal(finished_lab, "gc", *options)
        assert "another registry keeps its files" in output
    assert "Would remove 2 files" in finished_lab.ok(*parse_suggested_command(output), "--dry-run")
    assert capture_store_and_events(finished_lab) == before
    finished_lab.ok(*parse_suggested_command(output))
    assert list_stored_digests(finished_lab) == original_digests
    finished_lab.ok("gc")
    assert (
        finished_lab.call(*parse_suggested_command(output)).code
        == finished_lab.call("gc", "--disown", "").code
        == 2
    )


def test_an_old_backup_is_refused_even_once_it_has_run_further_than_the_lost_database(finished_lab):
    backup = back_up_database(finished_lab)
    finished_lab.ok("run", toy.write_one_stage(finished_lab, STORING_STAGE))
    finished_lab.env |= {"SEALBOOK_DB": str(backup), "SEALBOOK_STORE": str(finished_lab.store)}
    assert "which this database lacks" in expect_refusal(finished_lab, "gc")
    finished_lab.ok(
        "run", toy.write_one_stage(finished_lab, "pass", "grid = { n = [1, 2, 3] }", name="longer")
    )
    output = expect_refusal(finished_lab, "gc")
    assert OUTPUT_DIGEST in list_stored_digests(finished_lab)
    finished_lab.ok(*parse_suggested_command(output))
    assert OUTPUT_DIGEST not in list_stored_digests(finished_lab)
    finished_lab.ok("gc")
    finished_lab.ok("audit")


def test_the_store_records_the_last_commit_event_of_a_killed_run(lab, monkeypatch):
    toy.write_study(lab)
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--until", "choose")
    backup = back_up_database(lab)
    monkeypatch.setattr(
        "registry.attempts.head_markers.publish_head_and_release_pins", lambda registry: None
    )  # A killed process runs no exit handler.
    with run_jobs_inline(crash_in="summary"), pytest.raises(SimulatedCrash):
        lab.call("run", "toy", "--open")
    commit = lab.column("SELECT event_id FROM events WHERE kind = 'commit' ORDER BY event_id")[-1]
    lab.env |= {"SEALBOOK_DB": str(backup), "SEALBOOK_STORE": str(lab.store)}
    lab.ok("repair")  # The backup also lacks the opening.
    assert f"knows event {commit} " in expect_refusal(lab, "gc")


def test_a_newer_archive_that_is_imported_into_the_same_store_is_detected(lab, inline_jobs, tmp_path):
    create_failed_study(lab)
    newer_lab = Lab(tmp_path / "ahead")
    lab.ok("export", "-o", tmp_path / "old.zip")
    newer_lab.ok("import", tmp_path / "old.zip")
    newer_lab.ok("run", toy.write_one_stage(newer_lab, "pass", name="later"))
    newer_lab.ok("export", "-o", tmp_path / "new.zip")
    same_store_lab = Lab(tmp_path / "back")
    same_store_lab.env["SEALBOOK_STORE"] = str(lab.store)
    same_store_lab.ok("import", tmp_path / "new.zip")
    assert "which this database lacks" in expect_refusal(lab, "gc")
    assert not list(lab.store.glob("pins/*"))


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_gc_on_a_store_of_an_earlier_release_leaves_a_clean_audit(lab, release):
    release.restore(lab, "registry")
    digest = create_orphan(lab, b"left over")
    lab.ok("gc")
    assert digest not in list_stored_digests(lab)
    lab.ok("audit")
