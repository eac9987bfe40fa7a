"""`gc --weights` deletes a finished study's checkpoints, and records that in the ledger."""

import html

from hypothesis import given
from hypothesis import strategies as st

from registry.model.checkpoint_retention import CheckpointReference, CheckpointRetention
from registry.store import deletion_locks
from tests.lab import Lab
from tests.registry import toy
from tests.registry.maintenance.gc.scenarios import (
    capture_store_and_events,
    expect_refusal,
    get_stored_path,
    list_stored_digests,
    patch_first_call,
)
from tests.registry.web.app_server import serve_app

REPAIR_HINT = "`sealbook repair --weights toy`"
SAME_CHECKPOINT_STAGE = 'job.checkpoint("last", {"cut": np.array(103)})'  # as the toy's wide arm with seed 1


def list_checkpoint_digests(lab, study="toy"):
    return set(lab.column("SELECT sha256 FROM checkpoints WHERE study LIKE :s", s=f"{study}%"))


def get_audit_skip_reason(lab, *study):
    return next(row["skipped"] for row in lab.json("audit", *study) if row["check"] == "Stored files")


def test_weights_of_all_versions_are_deleted_and_the_clean_audit_reports_it(lab, inline_jobs):
    study = toy.write_study(lab)
    study.ok("run", "toy.toml", "--set", "train.seed=3", "--until", "train")
    study.ok("run", "toy.toml", "--set", "train.seed=1,2", "--open")
    weights, files, findings = (
        list_checkpoint_digests(study),
        list_stored_digests(study),
        toy.read_deterministic_rows(study),
    )
    size, before = (
        sum(get_stored_path(study, digest).stat().st_size for digest in weights),
        capture_store_and_events(study),
    )
    assert f"checkpoints: 6 files ({size} bytes)" in study.ok("gc", "--weights", "toy", "--dry-run")
    assert capture_store_and_events(study) == before

    assert REPAIR_HINT in study.ok("gc", "--weights", "toy")
    assert list_stored_digests(study) == files - weights
    assert study.column("SELECT kind FROM events ORDER BY event_id")[len(before[1]) :] == ["give up"]
    assert get_audit_skip_reason(study) == "6 files of weights, given up by `gc --weights toy`"
    assert toy.read_deterministic_rows(study) == findings
    before = capture_store_and_events(study)
    assert study.ok("gc", "--weights", "toy") == "There is nothing to remove.\n"
    assert "Jobs: 0 run" in study.ok("run", "toy", "--open")
    assert capture_store_and_events(study) == before


def test_a_study_with_work_left_keeps_its_weights(lab, inline_jobs):
    toy.write_study(lab).ok("run", "toy.toml", "--until", "train")
    assert "toy is unfinished" in expect_refusal(lab, "gc", "--weights", "toy")
    lab.ok("run", "toy")
    before = capture_store_and_events(lab)
    assert "still has held-out jobs to open" in expect_refusal(lab, "gc", "--weights", "toy")
    assert capture_store_and_events(lab) == before
    assert lab.call("run", toy.write_one_stage(lab, "raise ValueError")).code == 1
    assert "one is unfinished" in expect_refusal(lab, "gc", "--weights", "one")
    lab.ok("run", toy.write_one_stage(lab, "pass"))
    assert lab.call("gc", "--weights", "one@1").code == lab.call("gc", "--weights", "none").code == 2


def test_shared_weights_are_deleted_with_the_last_study_that_needs_them(finished_lab):
    finished_lab.ok("run", "toy.toml", "--as", "twin", "--open")
    weights = list_checkpoint_digests(finished_lab)
    assert "still needed by twin" in finished_lab.ok("gc", "--weights", "toy")
    assert weights <= list_stored_digests(finished_lab)
    lost_path = get_stored_path(finished_lab, min(weights))
    content = lost_path.read_bytes()
    lost_path.unlink()
    assert finished_lab.call("audit").code == 1
    lost_path.write_bytes(content)
    finished_lab.ok("gc", "--weights", "twin")
    assert not weights & list_stored_digests(finished_lab)
    assert get_audit_skip_reason(finished_lab, "toy") == "4 files of weights, given up by `gc --weights twin`"


def test_files_of_other_kinds_stay_and_are_reported(lab, inline_jobs):
    body = (
        'job.checkpoint("a", {"w": np.arange(3)})\njob.save("b", {"w": np.arange(3)})\njob.file("c", b"123")'
    )
    lab.ok("run", toy.write_one_stage(lab, body))
    before, output = capture_store_and_events(lab), lab.ok("gc", "--weights", "one")
    assert "also stored as something else" in output
    assert "Kept 1 file (3 bytes) from job.file" in output
    assert capture_store_and_events(lab) == before


def test_a_checkpoint_that_is_stored_again_and_lost_is_damage_which_gc_does_not_hide(finished_lab):
    finished_lab.ok("gc", "--weights", "toy")
    finished_lab.ok("run", toy.write_one_stage(finished_lab, SAME_CHECKPOINT_STAGE))
    (digest,) = list_checkpoint_digests(finished_lab, "one")
    assert get_audit_skip_reason(finished_lab).startswith("3 files")
    get_stored_path(finished_lab, digest).unlink()
    finished_lab.ok("gc", "--weights", "one")
    audit_result = finished_lab.call("audit", "one", "--format", "json")
    assert audit_result.code == 1
    assert "the ledger does not record the deletion of this copy" in audit_result.text
    assert finished_lab.call("export", "-o", "a.zip").code == 1

    assert "Gave up 1 lost checkpoint." in finished_lab.ok("gc", "--weights", "one", "--with-lost")
    assert "given up by `gc --weights one`" in get_audit_skip_reason(finished_lab, "one")
    finished_lab.ok("export", "-o", "a.zip")


def test_a_study_that_stores_the_same_bytes_during_their_deletion_keeps_them(finished_lab):
    with patch_first_call(
        deletion_locks,
        "acquire_deletion_lock",
        before=lambda: finished_lab.ok("run", toy.write_one_stage(finished_lab, SAME_CHECKPOINT_STAGE)),
    ):
        assert "checkpoints: 3 files" in finished_lab.ok("gc", "--weights", "toy")
    assert get_audit_skip_reason(finished_lab, "one") is None


def test_commands_that_need_deleted_weights_suggest_repair(finished_lab):
    contents = {
        digest: get_stored_path(finished_lab, digest).read_bytes()
        for digest in list_checkpoint_digests(finished_lab)
    }
    finished_lab.ok("gc", "--weights", "toy")
    assert REPAIR_HINT in finished_lab.call("get", 1, "final", "-o", "weights").text
    with serve_app(finished_lab) as client:
        assert REPAIR_HINT in html.unescape(client.get("/studies/toy/jobs/1").text)

    rerun_command = ["run", "toy.toml", "--as", "again"]
    finished_lab.edit("evaluate.py", "cost=0.5", "cost=0.6")
    assert REPAIR_HINT in finished_lab.call(*rerun_command, "--rehearse", "test=validation").text
    assert REPAIR_HINT in expect_refusal(finished_lab, *rerun_command, "--open")
    assert finished_lab.column("SELECT study FROM openings") == ["toy"]

    for digest, content in contents.items():
        get_stored_path(finished_lab, digest).write_bytes(content)
    assert finished_lab.ok("gc") == "There is nothing to remove.\n"
    finished_lab.ok(*rerun_command, "--open")
    assert get_audit_skip_reason(finished_lab) is None


def test_an_opening_whose_jobs_read_no_weights_succeeds(finished_lab):
    finished_lab.ok("gc", "--weights", "toy")
    toy.add_follow_up(finished_lab)
    finished_lab.ok("run", "toy.toml", "--open", "--amend", "one more result")
    assert "afterthought" in toy.get_standings(finished_lab)


def test_an_archive_with_deleted_weights_imports_and_audits_clean(finished_lab, tmp_path):
    finished_lab.ok("gc", "--weights", "toy")
    finished_lab.ok("export", "-o", tmp_path / "a.zip", "--with-data")
    copy = Lab(tmp_path / "copy")
    copy.ok("import", tmp_path / "a.zip")
    assert get_audit_skip_reason(copy) == "4 files of weights, given up by `gc --weights toy`"
    assert REPAIR_HINT in copy.call("get", 1, "final", "-o", "weights").text


@given(
    st.lists(st.tuples(st.sampled_from(["store", "reuse", "give up"]), st.sampled_from("abc")), max_size=12)
)
def test_in_any_history_the_ledger_excuses_a_file_exactly_if_it_was_removed_and_not_stored_again(history):
    needs, waivers, needing_studies, stored_event, is_present = [], {}, set(), None, False
    for step, (action, study) in enumerate(history, 1):
        event = 2 * step
        if action == "store":
            stored_event, is_present = event, True
        if stored_event and action != "give up":
            needs.append(CheckpointReference(study, event - 1, stored_event))
            needing_studies.add(study)
        elif is_present and study in needing_studies:
            waivers[study] = event
            needing_studies.remove(study)
            is_present = bool(needing_studies)
        weights = CheckpointRetention({"file": needs}, {"file": waivers} if waivers else {}, set())
        assert weights.list_retaining_studies("file") == needing_studies
        assert bool(weights.find_deletable_checkpoints()) == bool(stored_event and not is_present)
