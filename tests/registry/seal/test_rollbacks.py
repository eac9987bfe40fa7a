"""The store has a marker file for each opening and look, so a database rollback is detected."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.audit.retroactive_reasons import apply_retroactive_reasons
from registry.db.seal import recovered_openings
from registry.integrity.rollback_detection import list_unrecorded_openings
from registry.seal import rollback_recovery
from registry.store.opening_markers import OpeningMarkers
from registry.store.volume import StoreError, Volume
from tests.lab import Lab
from tests.registry import projects
from tests.registry.inline import SimulatedCrash, run_jobs_inline
from tests.releases.fixtures import RELEASES

pytestmark = pytest.mark.usefixtures("inline_jobs")

RECOVERED_OPENING_REASON = "examples opened 1 time before, which the database had forgotten"
SHUFFLE_EDIT = ("slice(100, 160)", "np.arange(159, 109, -1)")


def back_up_database(lab):
    """Return a function that restores the database to its current state, and does not change the store."""
    backup = sqlite3.connect(":memory:")
    with lab.client() as client:
        client.backup(backup)

    def restore_database():
        with lab.client() as client, closing(backup):
            backup.backup(client)

    return restore_database


def run_repair(lab):
    with lab.open_registry() as registry:
        return " ".join([*rollback_recovery.recover_openings(registry), *apply_retroactive_reasons(registry)])


def list_problem_messages(lab, *study):
    return [
        row["problem"]
        for row in json.loads(lab.call("audit", *study, "--format", "json").out)
        if not row["ok"]
    ]


def list_marker_paths(lab):
    return [path for path in lab.store.glob("openings/*/*") if path.name != "writable"]


def count_openings(lab):
    return len(lab.sql("SELECT 1 FROM openings"))


def count_held_out_attempts(lab):
    return len(lab.sql("SELECT 1 FROM attempts WHERE stage = 'evaluate'"))


def patch_failing_writes(should_fail):
    def write_or_fail(self, name, chunks, original=Volume.write):
        if should_fail(name):
            raise StoreError("cannot write to the store: Read-only file system.")
        original(self, name, chunks)

    return mock.patch.object(Volume, "write", write_or_fail)


def is_opening_marker(name):
    return name.startswith("openings/") and not name.endswith("writable")


def roll_back_opening(lab):
    """Freeze the study, back up the database, open the study, and restore the backup."""
    lab.ok("run", "p.toml")
    restore = back_up_database(lab)
    lab.ok("run", "p", "--open")
    restore()
    return lab


def test_a_rollback_to_the_freeze_is_detected_and_recovered_and_makes_the_study_exploratory(lab):
    roll_back_opening(projects.write_project(lab))
    for text in ("one", "two", "three", "four", "five"):  # new events reuse the rolled-back IDs
        lab.ok("note", "p", text)
    (problem,) = list_problem_messages(lab, "p")
    assert 'forgotten the opening of "test" by p v1' in problem
    assert "Restore the newer database" in problem and "`sealbook repair`" in problem
    result = lab.call("run", "p", "--open")
    assert (result.code, "`sealbook repair`" in result.err, count_openings(lab)) == (3, True, 0)

    assert 'Put back on record: the opening of "test" by p v1' in run_repair(lab)
    assert run_repair(lab) == ""
    assert "had forgotten the opening" in lab.json("audit", "p")[0]["remarks"]
    lab.ok("report", "p", "-o", "page.html")
    page = (lab.directory / "page.html").read_text()
    assert ("Opened, then forgotten" in page, "Still sealed" in page) == (True, False)
    assert RECOVERED_OPENING_REASON in " ".join(lab.ok("plan", "p").split())
    lab.ok("run", "p", "--open")
    assert projects.get_audited_standing(lab)[:2] == ("exploratory", RECOVERED_OPENING_REASON)


def test_restoring_the_newer_database_undoes_a_rollback_and_keeps_the_standing(lab):
    projects.write_project(lab).ok("run", "p.toml")
    restore_older = back_up_database(lab)
    lab.ok("run", "p", "--open")
    restore_newer = back_up_database(lab)
    restore_older()
    assert list_problem_messages(lab)
    restore_newer()
    assert projects.get_audited_standing(lab) == ("confirmatory", None, None)


def test_a_database_that_is_copied_without_its_wal_is_noticed(lab, tmp_path):
    projects.write_project(lab).ok("run", "p.toml")
    with lab.client() as reader:
        reader.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM event").fetchall()  # a reader keeps the changes in the -wal file
        lab.ok("run", "p", "--open")
        copy = Lab(tmp_path / "copy")
        shutil.copytree(
            lab.directory / ".sealbook", Path(copy.db).parent, ignore=shutil.ignore_patterns("*-wal", "*-shm")
        )
    assert (count_openings(copy), len(list_problem_messages(copy))) == (0, 1)


def test_a_recovered_opening_counts_against_any_later_study_and_is_exported_in_archives(lab, tmp_path):
    projects.write_project(lab).ok("run", "p.toml", "--as", "settled", "--set", "data.draw=1", "--open")
    restore = back_up_database(lab)
    lab.ok("run", "p.toml", "--open")
    restore()
    run_repair(lab)
    assert projects.get_audited_standing(lab, "settled") == ("confirmatory", None, None)

    lab.ok("export", "-o", tmp_path / "all.zip", "--with-data")
    imported_lab = projects.write_project(Lab(tmp_path / "moved"))
    imported_lab.ok("import", tmp_path / "all.zip")
    assert {path.name for path in list_marker_paths(imported_lab)} == {
        path.name for path in list_marker_paths(lab)
    }
    imported_lab.edit("data.py", *SHUFFLE_EDIT)
    imported_lab.ok("run", "p.toml", "--as", "renamed", "--open")
    assert projects.get_audited_standing(imported_lab, "renamed")[:2] == (
        "exploratory",
        RECOVERED_OPENING_REASON,
    )
    imported_lab.ok("run", "p.toml", "--as", "fresh", "--set", "data.draw=2", "--open")
    assert projects.get_audited_standing(imported_lab, "fresh") == ("confirmatory", None, None)
    # Without the rollback, this change would have required an amendment.
    imported_lab.ok("run", "p.toml", "--set", "data.draw=3", "--open")
    assert projects.get_audited_standing(imported_lab)[:2] == (
        "exploratory",
        "added or changed after opening",
    )


def test_copies_that_share_a_store_detect_each_others_openings(any_lab, new_lab, tmp_path):
    first, second = projects.write_project(any_lab), projects.write_project(new_lab(tmp_path / "second"))
    second.env["SEALBOOK_STORE"] = str(first.store)
    first.ok("run", "p.toml")
    first.ok("export", "-o", tmp_path / "copy.zip", "--with-data")
    second.ok("import", tmp_path / "copy.zip")
    first.ok("run", "p", "--open")
    assert second.call("run", "p.toml", "--open").code == 3
    run_repair(second)
    second.ok("run", "p.toml", "--open")
    assert projects.get_audited_standing(second)[:2] == ("exploratory", RECOVERED_OPENING_REASON)
    assert len(list_problem_messages(first)) == 1
    run_repair(first)
    assert projects.get_audited_standing(first)[0] == "confirmatory"  # this registry's opening came first


def test_an_opening_recovered_after_a_later_one_makes_the_later_one_exploratory(lab):
    roll_back_opening(projects.write_project(lab))
    (marker_path,) = list_marker_paths(lab)
    with lab.open_registry() as registry:
        markers = OpeningMarkers(registry.store.volume, registry.id)
        rows = [row | {"opened_at": "2020-01-01T00:00:00Z"} for row in markers.read(marker_path.name)]
    marker_path.unlink()  # the store was restored too; its newer files reappear later
    lab.ok("note", "p", "so that the second opening is another event")
    lab.ok("run", "p", "--open")
    markers.write(marker_path.name, rows)
    assert "are exploratory" in run_repair(lab)
    assert projects.get_audited_standing(lab)[:2] == (
        "exploratory",
        "examples opened before, as came to light after this opening",
    )


def test_a_study_restored_to_just_after_its_opening_finishes_as_it_would_have(lab):
    with run_jobs_inline(crash_in="evaluate"), pytest.raises(SimulatedCrash):
        projects.write_project(lab).call("run", "p.toml", "--open")
    restore = back_up_database(lab)
    lab.ok("run", "p")
    restore()
    lab.ok("run", "p")
    assert projects.get_audited_standing(lab)[:2] == ("confirmatory", None)


@pytest.mark.parametrize(
    ("failing_statement", "reason"),
    [("open('mended')", "was revealed"), ("assert False", "failed a check")],
)
def test_a_rolled_back_look_still_makes_the_retry_exploratory(lab, failing_statement, reason):
    projects.write_project(
        lab, evaluate=f"{projects.READ_TEST}if not os.path.exists('mended'):\n    {failing_statement}"
    )
    with run_jobs_inline(crash_in="evaluate"), pytest.raises(SimulatedCrash):
        lab.call("run", "p.toml", "--open")
    restore = back_up_database(lab)
    assert lab.call("run", "p").code == 1
    if reason == "was revealed":
        lab.ok("logs", 2, "--reveal")
    restore()
    lab.write("mended", "")
    assert "forgotten a look at a held-out job of p v1" in list_problem_messages(lab)[0]
    assert (lab.call("run", "p").code, count_held_out_attempts(lab)) == (3, 1)
    run_repair(lab)
    lab.ok("run", "p")
    standing, reasons, _ = projects.get_audited_standing(lab)
    assert (standing, reason in reasons) == ("exploratory", True)


def test_nothing_is_opened_if_the_store_cannot_be_written(lab):
    projects.write_project(lab).ok("run", "p.toml")
    with patch_failing_writes(lambda name: name.startswith("openings/")):
        result = lab.call("run", "p", "--open")
    assert (result.code, "nothing was opened" in result.err, count_openings(lab)) == (1, True, 0)


def test_no_held_out_job_starts_between_the_commit_and_the_marker_write(lab):
    projects.write_project(lab)
    with patch_failing_writes(is_opening_marker):
        for options in (["--open"], []):
            result = lab.call("run", "p.toml", *options)
            assert (result.code, "no second opening" in " ".join(result.err.split())) == (1, True)
    assert (
        count_openings(lab),
        count_held_out_attempts(lab),
        list_marker_paths(lab),
        list_problem_messages(lab),
    ) == (1, 0, [], [])
    lab.ok("run", "p")
    assert (len(list_marker_paths(lab)), projects.get_audited_standing(lab)) == (
        1,
        ("confirmatory", None, None),
    )


def test_an_opening_that_never_commits_writes_no_marker(lab):
    with (
        mock.patch("registry.seal.opening.record_caveats", side_effect=SimulatedCrash),
        pytest.raises(SimulatedCrash),
    ):
        projects.write_project(lab).call("run", "p.toml", "--open")
    assert (count_openings(lab), list_marker_paths(lab), list_problem_messages(lab)) == (0, [], [])


def test_an_opening_during_an_audit_is_no_rollback(any_lab):
    projects.write_project(any_lab).ok("run", "p.toml")
    with any_lab.open_registry() as registry, registry.db.read() as connection:
        assert recovered_openings.get_opening_event_hashes(connection) == set()
        any_lab.ok("run", "p", "--open")
        assert recovered_openings.get_opening_event_hashes(connection) == set()
        assert list_unrecorded_openings(connection, registry.store, registry.id) == []


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_an_upgrade_writes_markers_for_the_openings_of_an_earlier_release(lab, release):
    release.restore(lab, "registry")
    event_hashes = lab.column("SELECT sha256 FROM events WHERE kind = 'open'")
    assert sorted(path.name for path in list_marker_paths(lab)) == sorted(event_hashes) != []


def test_missing_and_damaged_markers_are_rewritten_and_never_hide_a_rollback(lab):
    projects.write_project(lab).ok("run", "p.toml")
    restore = back_up_database(lab)
    lab.ok("run", "p", "--open")
    (marker_path,) = list_marker_paths(lab)
    content = marker_path.read_bytes()
    marker_path.unlink()  # as with an opening by an earlier release
    lab.ok("run", "p.toml", "--as", "another", "--set", "data.draw=1")
    assert marker_path.read_bytes() == content
    marker_path.write_bytes(content.replace(b'"test"', b'"tesu"'))
    run_repair(lab)
    assert marker_path.read_bytes() == content

    restore()
    marker_path.write_bytes(content[:-1])
    assert "Not put back on record" in run_repair(lab)
    assert str(marker_path) in list_problem_messages(lab)[0]


def test_the_digests_of_a_recovered_opening_are_rebuilt_or_reported_as_lost(lab):
    lab.ok("budget", "set", "cloud", "--cap", 1, "--hourly", 1)
    restore = back_up_database(lab)
    projects.write_project(lab).ok("run", "p.toml", "--open")
    restore()
    run_repair(lab)
    with lab.open_registry() as registry:
        (row,) = registry.db.read_with_retry(recovered_openings.list_recovered_openings_and_looks)
    digests, data = (next(lab.store.glob(f"??/{name}")) for name in (row.digests_sha256, row.sha256))
    digests.unlink()
    assert row.digests_sha256 in list_problem_messages(lab)[0]
    assert (run_repair(lab), digests.exists()) == ("", True)

    digests.write_bytes(b"damaged")
    data.unlink()
    assert "Only the very same split" in run_repair(lab)
    lab.ok("export", "-o", "all.zip", "--with-data")
    lab.ok("run", "p.toml", "--open")
    assert projects.get_audited_standing(lab)[:2] == ("exploratory", RECOVERED_OPENING_REASON)


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers()), min_size=1, max_size=2), st.data())
def test_a_marker_round_trips_and_is_rejected_with_a_flipped_bit(tmp_path_factory, rows, data):
    markers, event = OpeningMarkers(Volume(str(tmp_path_factory.mktemp("store"))), "id"), "a" * 64
    markers.write(event, rows)
    assert (markers.list_event_hashes(), markers.read(event)) == ({event}, rows)
    path = Path(markers.get_marker_url(event))
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    assert markers.read(event) is None


def test_gc_refuses_to_run_until_repair_has_recovered_a_rolled_back_opening(lab):
    projects.write_project(lab).ok("run", "p.toml")
    restore = back_up_database(lab)
    lab.ok("run", "p.toml", "--open")
    restore()
    (head,) = (path.name.partition("-")[2] for path in lab.store.glob("heads/*/*"))
    result = lab.call("gc", "--disown", head)
    assert result.code == 3 and "`sealbook repair`" in result.err
    assert "Put back on record" in lab.call("repair").err
    lab.ok("gc", "--disown", head)
    assert list_problem_messages(lab) == []


def test_a_new_database_inherits_the_openings_of_a_deleted_one(lab):
    projects.write_project(lab).ok("run", "p.toml", "--open")
    for file in lab.store.parent.glob("registry.db*"):
        file.unlink()
    assert "Its store remembers another's openings" in lab.ok("run", "p.toml", "--open")
    assert {(row["standing"], row["reasons"]) for row in lab.sql("SELECT * FROM results")} - {
        ("development", None)
    } == {("exploratory", RECOVERED_OPENING_REASON)}
    assert list_problem_messages(lab) == []


def test_export_is_refused_while_a_rolled_back_opening_is_unrecovered(lab):
    projects.write_project(lab).ok("run", "p.toml")
    restore = back_up_database(lab)
    lab.ok("run", "p.toml", "--open")
    restore()
    result = lab.call("export", "-o", "all.zip")
    assert (result.code, (lab.directory / "all.zip").exists()) == (3, False)
    assert "has forgotten the opening" in result.err
