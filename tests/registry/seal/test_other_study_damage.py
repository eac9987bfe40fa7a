"""Another study's missing files neither block a study nor hide a reason for exploratory standing."""

import shutil

import pytest

from registry.audit.retroactive_reasons import apply_retroactive_reasons
from registry.db.seal.snapshots import SnapshotPhase, get_snapshot_hash
from registry.db.storage.files import iter_file_uses
from registry.db.studies.versions import get_version_splits, list_version_ids
from registry.seal.caveats import retroactive
from tests.lab import Lab
from tests.registry import projects
from tests.registry.inline import run_jobs_inline
from tests.registry.seal.caveats.test_history import patch_release_1_digests
from tests.registry.seal.test_rollbacks import SHUFFLE_EDIT, list_problem_messages

pytestmark = pytest.mark.usefixtures("inline_jobs")

CLAIM = '[[claim]]\nname = "high"\nscore = "y"\nexpect = "higher"'
OPENED_BEFORE_REASON = "examples opened 1 time before"
NOT_COMPARED_PREFIX = "for lack of their files, the examples could not be fully compared with "
READ_THRESHOLD = projects.READ_TEST + 'Path("cut.txt").read_text()'


def write_claim_project(lab):
    train = 'job.checkpoint("final", {"w": job.split("train")["x"]})'
    evaluate = projects.READ_TEST + 'job.scores("test", {"y": test["y"]})'
    return projects.write_project(lab, train, evaluate, evaluate_keys=CLAIM)


@pytest.fixture(scope="module")
def opened_lab(tmp_path_factory):
    lab = write_claim_project(Lab(tmp_path_factory.mktemp("opened")))
    with run_jobs_inline():
        lab.ok("run", "p.toml", "--as", "first", "--open")
    return lab


@pytest.fixture
def lab(opened_lab, tmp_path):
    """A copy of the registry in which the study "first" has been opened."""
    return Lab(shutil.copytree(opened_lab.directory, tmp_path / "lab"))


def get_stored_path(lab, digest):
    return lab.store / digest[:2] / digest


def list_split_paths(lab, name="test"):
    """Return the store paths of the data and the digests of the first study's split `name`."""
    with lab.open_registry() as registry:
        split = registry.db.read_with_retry(lambda connection: get_version_splits(connection, 1)[name])
    return [get_stored_path(lab, split.sha256), get_stored_path(lab, split.digests_sha256)]


def remove_files(paths):
    """Delete `paths`, and return a function that restores them."""
    contents = {path: path.read_bytes() for path in paths}
    for path in paths:
        path.unlink()
    return lambda: [path.write_bytes(content) for path, content in contents.items()]


def list_claim_standings(lab):
    return lab.column("SELECT standing FROM claims WHERE study = 'p'")


def get_audited_standing(lab):
    """Assert that the audit of study "p" passes. Return its score's standing, reasons and remarks."""
    assert list_problem_messages(lab, "p") == []
    (row,) = lab.sql("SELECT standing, reasons, remarks FROM results WHERE study = 'p' AND name = 'score'")
    return tuple(row.values())


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"junk")])
def test_a_study_runs_while_all_files_of_an_unrelated_study_are_damaged(lab, damage):
    with lab.open_registry() as registry, registry.db.read() as connection:
        uses = [use for use in iter_file_uses(connection, [1]) if use.holds != "source"]
    assert {use.holds for use in uses} == {"data", "digests", "weights", "snapshot", "arrays"}
    contents = {path: path.read_bytes() for path in (get_stored_path(lab, use.sha256) for use in uses)}
    for path in contents:
        damage(path)

    lab.ok("run", "p.toml", "--set", "data.draw=1")
    assert NOT_COMPARED_PREFIX in " ".join(lab.ok("plan", "p").split())
    assert '"train" of first could not be fully compared' in lab.ok("overlap", "p")
    lab.ok("run", "p", "--open")
    lab.ok("report", "p", "-o", "page.html")
    splits = '"fresh" of first, "test" of first, "train" of first, "validation" of first'
    assert get_audited_standing(lab) == ("confirmatory", None, NOT_COMPARED_PREFIX + splits)
    assert [check["skipped"] for check in lab.json("audit", "p") if check["skipped"]] == []
    assert list_problem_messages(lab, "first")

    for path, content in contents.items():
        path.write_bytes(content)
    assert (list_problem_messages(lab), list_claim_standings(lab)) == ([], ["confirmatory"])


def test_files_that_another_study_loses_after_the_opening_leave_the_audit_clean(lab):
    lab.ok("run", "p.toml", "--set", "data.draw=1", "--open")
    remove_files(list_split_paths(lab))
    assert [check["check"] for check in lab.json("audit", "p") if check["skipped"]] == ["Standing"]


def test_an_unrelated_study_opens_after_an_import_without_data(opened_lab, any_lab, tmp_path):
    opened_lab.ok("export", "-o", tmp_path / "slim.zip", "--without-weights")
    write_claim_project(any_lab).ok("import", tmp_path / "slim.zip")
    any_lab.ok("run", "p.toml", "--set", "data.draw=1", "--open")
    standing, _, remarks = get_audited_standing(any_lab)
    assert (standing, remarks.startswith(NOT_COMPARED_PREFIX)) == ("confirmatory", True)


@pytest.mark.parametrize("lost", [0, 1], ids=["data", "digests"])
def test_either_file_of_an_opened_split_is_enough_to_recognise_its_examples(lab, lost):
    restore_files = remove_files([list_split_paths(lab)[lost]])
    lab.edit("data.py", *SHUFFLE_EDIT)
    lab.ok("run", "p.toml", "--open")
    assert get_audited_standing(lab) == (
        "exploratory",
        OPENED_BEFORE_REASON,
        "also frozen on these examples: first",
    )
    restore_files()
    assert list_problem_messages(lab) == []


def test_release_1_digests_are_enough_to_recognise_opened_examples(tmp_path):
    lab = write_claim_project(Lab(tmp_path))
    with patch_release_1_digests():
        lab.ok("run", "p.toml", "--as", "first", "--open")
    restore_files = remove_files(list_split_paths(lab)[:1])
    lab.edit("data.py", *SHUFFLE_EDIT)
    lab.ok("run", "p.toml", "--open")
    standing, reasons, remarks = get_audited_standing(lab)
    assert (standing, reasons, NOT_COMPARED_PREFIX in remarks) == ("exploratory", OPENED_BEFORE_REASON, True)
    restore_files()
    assert list_problem_messages(lab) == []


def test_digests_still_match_where_another_rule_would_have_read_the_lost_values(lab):
    restore_files = remove_files(list_split_paths(lab)[:1])
    lab.edit("data.py", '"y": y[part]', '"y": y[part].astype("float16")')
    lab.edit("data.py", *SHUFFLE_EDIT)
    lab.ok("run", "p.toml", "--open")
    standing, reasons, remarks = get_audited_standing(lab)
    assert (standing, reasons, NOT_COMPARED_PREFIX in remarks) == ("exploratory", OPENED_BEFORE_REASON, True)
    restore_files()
    assert list_problem_messages(lab) == []


@pytest.mark.parametrize(
    ("split", "replacement", "reason"),
    [
        ("test", SHUFFLE_EDIT, "examples opened before"),
        ("fresh", ("slice(100, 160)}", "slice(400, 460)}"), "examples also in a development split"),
    ],
)
def test_overlap_in_a_restored_file_makes_results_and_claims_exploratory(lab, split, replacement, reason):
    restore_files = remove_files(list_split_paths(lab, split))
    lab.edit("data.py", *replacement)
    lab.edit("data.py", "slice(160, 460)", "slice(160, 200)")
    lab.ok("run", "p.toml", "--open")
    assert (get_audited_standing(lab)[0], list_claim_standings(lab)) == ("confirmatory", ["confirmatory"])

    restore_files()
    (problem,) = list_problem_messages(lab, "p")
    assert reason in problem and "`sealbook repair`" in problem
    with lab.open_registry() as registry:
        assert retroactive.record_missing_reasons(registry)  # as if the repair were killed here
        assert "verdicts of p lack a reason" in list_problem_messages(lab)[0]
        apply_retroactive_reasons(registry)
    assert get_audited_standing(lab)[:2] == ("exploratory", f"{reason}, as came to light after this opening")
    assert list_claim_standings(lab) == ["exploratory"]
    events = lab.sql("SELECT * FROM events")
    with lab.open_registry() as registry:
        assert (apply_retroactive_reasons(registry), lab.sql("SELECT * FROM events")) == ([], events)


def set_up_edit_after_other_opening(lab):
    """Freeze the studies "first" and "p", open "first", then edit a file that the evaluation reads."""
    lab.write("cut.txt", "1")
    projects.write_project(lab, evaluate=READ_THRESHOLD).ok("run", "p.toml", "--as", "first")
    lab.edit("data.py", *SHUFFLE_EDIT)
    lab.ok("run", "p.toml")
    lab.edit("data.py", *reversed(SHUFFLE_EDIT))
    lab.write("another.txt", "so that its snapshot is its own")
    lab.ok("run", "first", "--open")
    lab.edit("data.py", *SHUFFLE_EDIT)
    lab.write("cut.txt", "2")
    return lab


def test_an_edit_after_another_opening_is_a_reason_even_if_its_snapshot_is_missing(tmp_path):
    lab = set_up_edit_after_other_opening(Lab(tmp_path))
    with lab.open_registry() as registry, registry.db.read() as connection:
        (first,) = list_version_ids(connection, "first")
        restore_files = remove_files(
            [get_stored_path(lab, get_snapshot_hash(connection, first, SnapshotPhase.OPENING))]
        )
    lab.ok("run", "p", "--open")
    standing, reasons, _ = get_audited_standing(lab)
    assert (standing, reasons.startswith("cut.txt may have changed after")) == ("exploratory", True)
    restore_files()
    assert list_problem_messages(lab) == []


def test_an_edit_after_another_opening_is_a_reason_once_the_missing_split_is_restored(tmp_path):
    lab = set_up_edit_after_other_opening(Lab(tmp_path))
    restore_files = remove_files(list_split_paths(lab))
    lab.ok("run", "p", "--open")
    assert get_audited_standing(lab)[0] == "confirmatory"
    restore_files()
    assert "are exploratory" in lab.call("repair").err
    standing, reasons, _ = get_audited_standing(lab)
    assert (standing, reasons.startswith("a file changed after another study")) == ("exploratory", True)
